"""Each function brings a caller to a standstill in one phase, for an interruption to land in.

It yields the engine, the call that will block, and a test of whether that call has got there.
"""

import contextlib
import threading
from unittest import mock

from sqlalchemy import event

from sqla_smartpool.drivers import driver_for
from tests.faults.harness import backend

OPTIONS = {"pool_size": 2, "max_overflow": 0, "pool_timeout": 20, "pool_ping_timeout": 15}


@contextlib.contextmanager
def queue(make_engine, relay):
    engine = make_engine(**OPTIONS)
    with engine.connect(), engine.connect():
        yield engine, engine.connect, lambda: engine.pool.stats().waiting


@contextlib.contextmanager
def connect(make_engine, relay, **options):
    engine = make_engine(**OPTIONS, **options)
    relay.silence_all()
    before = relay.accepted()
    yield engine, engine.connect, lambda: relay.accepted() > before


def own_connect(make_engine, relay):
    """With no workers, the caller itself is inside the driver."""
    return connect(make_engine, relay, pool_background=False)


@contextlib.contextmanager
def ping(make_engine, relay, **options):
    engine = make_engine(**OPTIONS | options, pool_ping_after=0)
    with engine.begin() as connection:  # After a rollback, its reply could still be owed.
        backend(connection)
    relay.silence_open()
    driver = driver_for(engine.dialect)
    with mock.patch.object(driver, "ping", wraps=driver.ping) as spy:
        yield engine, engine.connect, lambda: spy.called


@contextlib.contextmanager
def reset(make_engine, relay):
    engine = make_engine(**OPTIONS)
    connection = engine.raw_connection()
    connection.cursor().execute("INSERT INTO notes DEFAULT VALUES")
    resetting = threading.Event()
    event.listen(engine, "reset", lambda *_: resetting.set())
    relay.silence_open()
    yield engine, connection.close, resetting.is_set


PHASES = {phase.__name__: phase for phase in (queue, connect, own_connect, ping, reset)}
