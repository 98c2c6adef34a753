"""Scenarios that need an interpreter to themselves. Each prints what it saw, as JSON.

Nothing is imported early here: gevent's patching and the order of exit handlers depend on that.
"""

import json
import os
import warnings

TARGET = json.loads(os.environ["SMARTPOOL_TEST_TARGET"])

# Python 3.12+ says this of any live thread, the pool's timer included.
warnings.filterwarnings("ignore", ".*is multi-threaded, use of fork", DeprecationWarning)


def make_engine(via=None, **options):
    from sqlalchemy import create_engine, make_url

    from sqla_smartpool import SmartPool

    url = make_url(TARGET["url"]).set(port=via and via.port)
    return create_engine(url, poolclass=SmartPool, connect_args=TARGET["connect_args"], **options)


def start_relay():
    from sqlalchemy import make_url

    from tests.support.relay import Relay

    url = make_url(TARGET["url"])
    return Relay(url.host, url.port)


def report(seen):
    print(json.dumps(seen), flush=True)
