"""Put libpq's connection parameters in PgBouncer's terms. What has no equal there is refused."""

from __future__ import annotations

import os
import ssl
from dataclasses import dataclass, field
from pathlib import Path

from sqla_smartpool.cli.outcome import CommandError
from sqla_smartpool.cli.server import Login

# These have done their work once libpq has found the user, the password and the database.
_RESOLVED = {"user", "password", "passfile", "dbname", "service", "servicefile", "port"}
# These are the application's to send, and PgBouncer passes them on.
_FOR_CLIENTS = {"application_name", "fallback_application_name", "client_encoding"}
_NUMBERS = {
    "connect_timeout": "server_connect_timeout",
    "keepalives": "tcp_keepalive",
    "keepalives_idle": "tcp_keepidle",
    "keepalives_interval": "tcp_keepintvl",
    "keepalives_count": "tcp_keepcnt",
    "tcp_user_timeout": "tcp_user_timeout",
}
# These ask for no more than PgBouncer does anyway.
_HARMLESS = {
    ("sslcertmode", "allow"),
    ("channel_binding", "disable"),
    ("gssencmode", "disable"),
    ("gssencmode", "prefer"),
}
_PROTOCOLS = ["tlsv1", "tlsv1.1", "tlsv1.2", "tlsv1.3"]

_NO_SUCH_SETTING = "PgBouncer has no such setting"
_REASONS = {
    "target_session_attrs": "PgBouncer doesn't check whether a server is a primary",
    "options": "PgBouncer can't send it, so use ALTER ROLE ... SET",
    "sslpassword": "PgBouncer can't read an encrypted key",
    "sslcrl": "PgBouncer doesn't check for revoked certificates",
    "sslcrldir": "PgBouncer doesn't check for revoked certificates",
}


@dataclass
class Upstream:
    host: str
    settings: dict[str, object] = field(default_factory=dict)
    for_clients: dict[str, str] = field(default_factory=dict)


def translate(login: Login) -> Upstream:
    """Each step takes what it can carry. A parameter that nobody knows is thus refused too."""
    left = {
        name: value
        for name, value in login.parameters.items()
        if name not in _RESOLVED and (name, value) not in _HARMLESS
    }
    refusals: dict[str, str] = {}
    upstream = Upstream(_take_host(left, refusals) or login.host)
    upstream.for_clients = {
        k: v for k, v in left.items() if k in {*_FOR_CLIENTS, "connect_timeout"}
    }
    upstream.settings = {
        **_take_tls(left, refusals, login),
        **_take_protocols(left),
        **{ours: max(0, int(float(left.pop(k)))) for k, ours in _NUMBERS.items() if k in left},
    }
    for name in sorted(left.keys() - _FOR_CLIENTS):
        refusals[name] = _REASONS.get(name, _NO_SUCH_SETTING)
    if refusals:
        listed = "; ".join(f"{name} ({why})" for name, why in refusals.items())
        raise CommandError(
            f"nothing was written, because PgBouncer would connect without: {listed}. "
            "Each comes from the URL, a PG* variable, a service file or ~/.postgresql"
        )
    return upstream


def _take_host(left: dict[str, str], refusals: dict[str, str]) -> str:
    host, address = left.pop("host", ""), left.pop("hostaddr", "")
    if "," in host + address:
        refusals["failover between hosts"] = "PgBouncer would use them all in turn, so name one"
    elif host and address and host != address:
        refusals["hostaddr"] = "PgBouncer takes a name or an address, but not both"
    return address or host


def _take_tls(left: dict[str, str], refusals: dict[str, str], login: Login) -> dict[str, object]:
    mode = left.pop("sslmode", "prefer")
    if left.get("sslrootcert") == "system":
        del left["sslrootcert"]
        authorities = _system_authorities(refusals)
    else:
        authorities = _take_file(left, "sslrootcert", "root.crt")
    certificate = _take_file(left, "sslcert", "postgresql.crt")
    key = _take_file(left, "sslkey", "postgresql.key")
    if left.get("sslcertmode") == "disable":
        del left["sslcertmode"]
        certificate = None
    if mode == "disable":
        return {"server_tls_sslmode": mode}

    if mode == "allow" and login.uses_tls:
        refusals["sslmode=allow"] = "PgBouncer would never try TLS, so use require"
    if mode == "require" and authorities:
        mode = "verify-ca"  # That is what libpq does whenever it has a root certificate.
    if mode.startswith("verify") and _take_file({}, "sslcrl", "root.crl"):
        refusals["root.crl"] = _REASONS["sslcrl"]
    if certificate and not key:
        refusals["sslkey"] = "PgBouncer needs the certificate's key in a file"
    files = {"ca": authorities, "cert": certificate, "key": certificate and key}
    return {"server_tls_sslmode": mode} | {
        f"server_tls_{kind}_file": path for kind, path in files.items() if path
    }


def _take_file(left: dict[str, str], name: str, default: str) -> str | None:
    """Like libpq, look in ~/.postgresql by default, and do without a file that isn't there."""
    path = Path(left.pop(name, "") or Path.home() / ".postgresql" / default)
    return os.path.abspath(path) if os.path.isfile(path) else None


def _system_authorities(refusals: dict[str, str]) -> str | None:
    bundle = ssl.get_default_verify_paths().cafile
    if bundle is None or ("SSL_CERT_DIR" in os.environ and "SSL_CERT_FILE" not in os.environ):
        refusals["sslrootcert=system"] = "PgBouncer needs the authorities in one file, so name it"
    return bundle and os.path.abspath(bundle)


def _take_protocols(left: dict[str, str]) -> dict[str, object]:
    if not left.keys() & {"ssl_min_protocol_version", "ssl_max_protocol_version"}:
        return {}
    lowest = _PROTOCOLS.index(left.pop("ssl_min_protocol_version", "TLSv1.2").lower())
    highest = _PROTOCOLS.index(left.pop("ssl_max_protocol_version", "TLSv1.3").lower())
    return {"server_tls_protocols": ",".join(f"tlsv1.{n}" for n in range(lowest, highest + 1))}
