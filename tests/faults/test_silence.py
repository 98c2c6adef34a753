"""The network drops everything, and tells nobody."""

import pytest
from sqlalchemy.exc import OperationalError

from sqla_smartpool import PoolTimeoutError
from tests.faults.harness import (
    PATIENCE,
    assert_full_capacity,
    connect_patiently,
    fill,
    in_thread,
    next_backend,
)
from tests.support.waiting import eventually

HASTY = {"pool_size": 1, "max_overflow": 0, "pool_timeout": 0.2, "pool_ping_timeout": 0.1}


def test_ten_silent_connections_cost_one_ping_timeout(link, relay):
    engine = link.engine(
        relay, pool_size=10, max_overflow=0, pool_ping_after=0, pool_ping_timeout=0.4
    )
    silenced = fill(engine, 10)
    relay.silence_open()
    before = engine.pool.stats()

    assert next_backend(engine) not in silenced

    after = engine.pool.stats()
    assert after.pings_sent - before.pings_sent == 1
    assert after.connects - before.connects == 1
    eventually(lambda: sum(engine.pool.stats().closes.values()) == 10)


def test_callers_who_meet_a_silence_together_each_ping_at_most_once(slow_link, relay):
    engine = slow_link.engine(
        relay, pool_size=10, max_overflow=0, pool_ping_after=0, pool_ping_timeout=0.4
    )
    silenced = fill(engine, 10)
    relay.silence_open()
    before = engine.pool.stats().pings_sent

    connections = [c.result(PATIENCE) for c in [in_thread(engine.connect) for _ in range(3)]]

    assert engine.pool.stats().pings_sent - before <= 3
    for connection in connections:
        connection.close()
    assert fill(engine, 3).isdisjoint(silenced)


@pytest.mark.parametrize("phase", ["ping", "connect"])
def test_pool_timeout_ends_a_checkout_on_a_silent_network(link, relay, phase):
    engine = link.engine(relay, **HASTY | {"pool_ping_timeout": 600}, pool_ping_after=0)
    if phase == "ping":
        fill(engine, 1)
    relay.silence_all()

    error = in_thread(engine.connect).exception(PATIENCE)

    assert isinstance(error, PoolTimeoutError)
    assert error.phase == phase
    relay.heal()
    assert_full_capacity(engine)


@pytest.mark.parametrize("ending", ["rollback", "close", "return"])
def test_rollback_on_a_silent_network_ends(link, relay, ending):
    engine = link.engine(relay, **HASTY)
    connection = connect_patiently(engine)
    connection.exec_driver_sql("INSERT INTO notes DEFAULT VALUES")
    relay.silence_open()

    end = connection.connection.close if ending == "return" else getattr(connection, ending)
    error = in_thread(end).exception(PATIENCE)

    if ending == "return":  # The pool's own rollback: nobody is waiting for its outcome.
        assert error is None
        connection.invalidate()
    else:
        assert isinstance(error, OperationalError)
        assert error.connection_invalidated
    assert_full_capacity(engine)
    assert link.db.sql("SELECT count(*) FROM notes") == [(0,)]


def test_slow_statement_is_never_cut(slow_link):
    with connect_patiently(slow_link.engine(**HASTY)) as connection:
        assert connection.exec_driver_sql("SELECT 1 FROM pg_sleep(0.5)").scalar() == 1
        connection.commit()


@pytest.mark.parametrize("ending", ["dispose", "close"])
def test_closing_on_a_silent_network_ends(link, relay, ending):
    engine = link.engine(relay, pool_timeout=600, pool_ping_timeout=600)
    fill(engine, 3)
    relay.silence_all()

    in_thread(engine.dispose if ending == "dispose" else engine.pool.close).result(PATIENCE)

    eventually(lambda: relay.open_flows() == 0)
