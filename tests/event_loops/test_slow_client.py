"""A stalled loop, thread or process is not taken for a dead network."""

import asyncio
import itertools
import os
import signal
import subprocess
import sys
import time

import pytest
from sqlalchemy import event

from tests.drivers.rig import on
from tests.event_loops.engines import disposing, fill, on_network_drivers, use
from tests.support.waiting import aeventually


@on(["asyncpg", "psycopg_async"])
def test_a_loop_whose_turns_outlast_every_deadline_still_connects(rig, monkeypatch):
    for name in ("core.ledger.JOB_LIMIT", "core.upkeep.JOB_LIMIT", "pool.STALL"):
        monkeypatch.setattr(f"sqla_smartpool.{name}", 0.01)
    monkeypatch.setattr("sqla_smartpool.manager.health.STALL", 0.01)
    engine = rig.async_engine(pool_timeout=0.5, pool_ping_timeout=0.25, pool_size=2, max_overflow=0)

    async def hog():
        while True:
            time.sleep(0.06)
            await asyncio.sleep(0)

    async def main():
        async with disposing(engine), engine.connect():
            busy = asyncio.create_task(hog())
            second = await engine.connect()
            busy.cancel()
            await second.close()

    asyncio.run(main())


@on_network_drivers
def test_a_loop_that_blocks_during_a_ping_loses_no_connection(rig):
    engine = rig.async_engine(pool_ping_after=0, pool_ping_timeout=0.1)

    async def main():
        async with disposing(engine):
            before = await fill(rig, engine, 3)
            asyncio.get_running_loop().call_soon(time.sleep, 0.5)
            await use(rig, engine)
            assert await fill(rig, engine, 3) == before

    asyncio.run(main())


@on(["asyncpg"])
def test_a_keepalive_that_a_blocked_loop_cannot_start_closes_nothing(rig, monkeypatch):
    for name in ("ledger", "upkeep"):
        monkeypatch.setattr(f"sqla_smartpool.core.{name}.JOB_LIMIT", 0.02)
    engine = rig.async_engine(pool_keepalive=0.02)

    async def main():
        async with disposing(engine):
            backend = await use(rig, engine)
            time.sleep(0.3)
            await aeventually(lambda: engine.pool.stats().pings_sent)
            assert backend in await fill(rig, engine, 2)
            assert engine.pool.stats().closes == {}

    asyncio.run(main())


@on(["psycopg"])
@pytest.mark.parametrize("stalled", ["thread", "process"])
def test_a_stall_between_a_ping_and_its_answer_loses_no_connection(rig, stalled):
    url = rig.db.url().render_as_string(hide_password=False)
    program = f"""
import os, signal, time
from sqlalchemy import create_engine
from sqla_smartpool import SmartPool

def ping(connection):
    if {stalled == "process"}:
        os.kill(os.getpid(), signal.SIGSTOP)
    connection.pgconn.send_query(b"")
    time.sleep({0.5 * (stalled == "thread")})
    return len(list(iter(connection.pgconn.get_result, None))) == 1

options = dict(pool_ping=ping, pool_ping_after=0, pool_ping_timeout=0.1)
engine = create_engine(input(), poolclass=SmartPool, **options)
engine.connect().close()
engine.connect().close()
assert engine.pool.stats().connects == 1
"""
    with subprocess.Popen(
        [sys.executable, "-c", program], stdin=subprocess.PIPE, text=True
    ) as child:
        child.stdin.write(url)
        child.stdin.close()
        if stalled == "process":
            os.waitpid(child.pid, os.WUNTRACED)
            time.sleep(0.5)
            child.send_signal(signal.SIGCONT)
    assert child.returncode == 0


@on(["asyncpg"])
def test_first_connects_need_no_clock_to_move(rig, monkeypatch, tmp_path):
    engine = rig.async_engine(pool_host_limit=3, pool_host_dir=tmp_path / "new")
    event.listen(
        engine.sync_engine, "connect", lambda connection, _: connection.cursor().execute("SELECT 1")
    )

    async def main():
        async with disposing(engine):
            with monkeypatch.context() as patch:  # As a test library that freezes time does.
                for name in ("time", "monotonic"):
                    patch.setattr(time, name, itertools.repeat(getattr(time, name)()).__next__)
                return await asyncio.gather(*(use(rig, engine) for _ in range(3)))

    assert len(asyncio.run(main())) == 3
