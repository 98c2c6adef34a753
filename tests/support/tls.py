"""A throwaway certificate for the servers, and a client context that trusts it."""

import ssl

import trustme

from tests.support.process import HOST

_authority = trustme.CA()


def server_pem():
    """A private key and its certificate, for one file."""
    return _authority.issue_cert(HOST).private_key_and_cert_chain_pem.bytes().decode()


def client_context():
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    _authority.configure_trust(context)
    return context
