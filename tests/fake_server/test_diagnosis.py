"""What an operator sees: timeouts, logs and statistics."""

import asyncio
import dataclasses
import logging
import os
import pickle
import pydoc
import re
import sys

import pytest
from sqlalchemy import create_engine, exc
from sqlalchemy.ext.asyncio import AsyncSession, create_async_engine
from sqlalchemy.orm import Session

from sqla_smartpool import PoolTimeoutError, SmartPool
from tests.fake_server.fake import fail
from tests.fake_server.test_checkout import fill
from tests.fake_server.test_liveness import Thing
from tests.support.waiting import eventually


def timeout_of(connect):
    with pytest.raises(PoolTimeoutError) as error:
        connect()
    return error.value


def test_a_timeout_names_the_holders_and_what_to_try(threads):
    engine = create_engine(
        "sqlite://", poolclass=SmartPool, pool_size=2, max_overflow=0, pool_timeout=0.01
    )
    first, session = engine.connect(), Session(engine)
    _, line = session.connection(), sys._getframe().f_lineno

    message = str(threads.submit(timeout_of, engine.connect).result())
    assert "queue phase: 2 in use, 0 idle, 0 opening, 0 waiting, cap 2" in message
    assert "To see where every connection was taken, set pool_leak_threshold" in message
    assert "thread MainThread for " in message
    assert f"{__file__}:{line} in test_a_timeout_names_the_holders" in message
    assert "raise pool_size" in message
    assert "itself" not in message
    assert "already holds 2 itself" in str(timeout_of(engine.connect))
    first.close(), session.close()


def test_a_timeout_names_a_task():
    async def main():
        engine = create_async_engine(
            "sqlite+aiosqlite://", poolclass=SmartPool, pool_size=1, max_overflow=0, pool_timeout=0
        )
        asyncio.current_task().set_name("report\x1b[2J")
        async with AsyncSession(engine) as session:
            _, line = await session.connection(), sys._getframe().f_lineno
            with pytest.raises(PoolTimeoutError) as error:
                await engine.connect()
        await engine.dispose()
        assert "task report?[2J for " in str(error.value)
        assert f"{__file__}:{line} in main" in str(error.value)
        assert "already holds 1 itself" in str(error.value)

    asyncio.run(main())


def test_a_timeout_gives_the_last_connect_error(server):
    pool = server.pool(pool_size=2, max_overflow=0, timeout=0.2, pool_min_idle=1)
    server.on_next("connect", fail, times=999)
    with pytest.raises(Exception, match="it failed"):
        pool.warm()
    server.behave()
    server.hold_next("connect")
    assert "Last connect error: Error: it failed" in str(timeout_of(pool.connect))


def test_a_timeout_is_short_and_pickles():
    pool = SmartPool(Thing, reset_on_return=None, pool_size=1000, max_overflow=0, timeout=0.01)
    held = [pool.connect() for _ in range(1000)]
    error = timeout_of(pool.connect)
    assert len(str(error)) < 1000 and f"{len(held)} in use" in str(error)
    assert os.path.basename(__file__) in str(error)
    copy = pickle.loads(pickle.dumps(error))
    assert isinstance(copy, exc.TimeoutError)
    assert (str(copy), copy.phase) == (str(error), "queue")


def test_every_close_is_logged_with_its_reason(server, caplog):
    caplog.set_level(logging.DEBUG, "sqlalchemy.pool")
    pool = server.pool(pool_size=1, pool_overflow_linger=0, logging_name="orders")
    fill(pool, 2)
    pool.connect().invalidate()
    fill(pool, 1)
    pool.dispose()
    closes = [record for record in caplog.records if record.message.startswith("Closing")]
    reasons = [record.message.rpartition("reason: ")[2] for record in closes]
    assert reasons == ["overflow)", "invalidated)", "disposed)"]
    assert {record.name for record in closes} == {"sqlalchemy.pool.impl.SmartPool.orders"}


@pytest.mark.parametrize("driver", ["psycopg", "psycopg2"])
def test_echo_pool_shows_no_password(db, capsys, driver):
    engine = create_engine(
        db.url(driver), poolclass=SmartPool, echo_pool="debug", pool_logging_name=driver
    )
    engine.connect().close()
    engine.dispose()
    engine.pool.logger.logger.handlers.clear()
    output = capsys.readouterr().out
    assert "checked out from pool" in output and "being returned to pool" in output
    assert db.password not in output + repr(engine.pool)


def test_stats_count_and_survive_dispose(db):
    engine = create_engine(db.url(), poolclass=SmartPool, pool_ping_after=60)
    fill(engine.pool, 3)
    with engine.connect():
        stats = engine.pool.stats()
    assert (stats.in_use, stats.idle, stats.checkouts, stats.returns) == (1, 2, 4, 3)
    assert (stats.peak_in_use, stats.peak_idle, stats.peak_opening) == (3, 3, 1)
    assert (stats.connects, stats.pings_sent, stats.pings_saved) == (3, 0, 1)
    assert 0 < stats.longest_wait < stats.wait_seconds
    assert 0 < stats.longest_hold < stats.hold_seconds
    with pytest.raises(dataclasses.FrozenInstanceError):
        stats.idle = 0

    engine.dispose()
    eventually(lambda: engine.pool.stats().closes == {"disposed": 3})
    assert (engine.pool.stats().checkouts, engine.pool.stats().idle, stats.closes) == (4, 0, {})
    assert repr(engine.pool) == "<SmartPool: 0 in use, 0 idle, 0 opening, 0 waiting, cap 15>"


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_stats_start_afresh_in_a_child(server):
    pool = server.pool()
    fill(pool, 2)
    if (child := os.fork()) == 0:
        os._exit(pool.stats().checkouts + pool.stats().idle)
    assert os.waitpid(child, 0)[1] == 0
    assert pool.stats().checkouts == 2


def test_observers_are_not_called_from_the_collector(server):
    """A metrics library's lock may be held by the very code that the collector interrupts."""
    pool, seen = server.pool(pool_background=False), []
    pool.observe(lambda kind, seconds: seen.append(kind))
    pool.connect().close()
    pool.connect()
    assert seen == ["connect", "wait", "hold", "wait"]
    assert pool.checkedout() == 0


def test_help_shows_the_true_defaults():
    shown = pydoc.render_doc(SmartPool.__init__, renderer=pydoc.plaintext)

    assert "object at" not in shown and "defaults to" not in shown.lower()
    assert re.search(r"pool_size: [^=]*= 5, max_overflow: [^=]*= 10, timeout: [^=]*= 30", shown)


def test_of_gives_the_current_pool_of_any_engine_that_has_one():
    engine = create_engine("sqlite://", poolclass=SmartPool)
    awaited = create_async_engine("sqlite+aiosqlite://", poolclass=SmartPool)
    engine.dispose()

    assert (SmartPool.of(engine), SmartPool.of(awaited)) == (engine.pool, awaited.pool)
    with pytest.raises(exc.ArgumentError, match="poolclass=SmartPool"):
        SmartPool.of(create_engine("sqlite://"))
