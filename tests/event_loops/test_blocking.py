"""Nothing blocks the loop: each step hangs until a task on that same loop heals the network."""

import asyncio
import selectors
import time

import pytest

from sqla_smartpool.runtime.threads import ThreadSignal
from tests.event_loops.engines import disposing, on_network_drivers, use
from tests.support.waiting import aeventually

pytestmark = on_network_drivers
PATIENT = {"pool_timeout": 600, "pool_ping_timeout": 600, "pool_size": 1, "max_overflow": 0}


@pytest.fixture(autouse=True)
def no_blocking_waits(monkeypatch):
    """Catches the waits that are too short to hang a test."""
    blocked = []

    def watch(owner, name):
        original = getattr(owner, name)

        def watched(*args, **kwargs):
            if asyncio._get_running_loop() and asyncio.current_task():
                blocked.append(name)
            return original(*args, **kwargs)

        monkeypatch.setattr(owner, name, watched)

    watch(time, "sleep")
    watch(ThreadSignal, "wait")
    watch(selectors.DefaultSelector, "select")
    yield
    monkeypatch.undo()
    assert blocked == []


@pytest.mark.parametrize("background", [True, False], ids=["background", "inline"])
def test_connect_queue_ping_and_return(rig, relay, background):
    engine = rig.async_engine(relay=relay, pool_ping_after=0, pool_background=background, **PATIENT)
    stats = engine.pool.stats

    async def hanging_until(reached, *steps):
        relay.silence_all()
        work = asyncio.gather(*steps)
        await asyncio.sleep(0.01)
        try:
            await aeventually(reached)
            assert not work.done()
        finally:
            relay.heal()
        return await work

    async def main():
        async with disposing(engine):
            callers = use(rig, engine), use(rig, engine)
            await hanging_until(lambda: stats().opening and stats().waiting, *callers)

            pings = stats().pings_sent
            [held] = await hanging_until(lambda: stats().in_use, engine.connect())
            assert stats().pings_sent == pings + 1

            # After a plain read, the return would not wait for its rollback on psycopg.
            await held.exec_driver_sql("SELECT 1 FOR UPDATE")
            await hanging_until(lambda: stats().in_use, held.close())

    asyncio.run(main())


def test_upkeep_and_close(rig, relay):
    engine = rig.async_engine(relay=relay, pool_min_idle=1, pool_keepalive=0.01, **PATIENT)
    pool = engine.pool

    async def main():
        await pool.awarm()
        relay.silence_all()
        await asyncio.sleep(0.05)
        relay.heal()
        await aeventually(lambda: pool.stats().pings_sent)
        await use(rig, engine)

        relay.silence_all()
        assert await pool.aclose()
        await aeventually(lambda: not relay.open_flows())
        relay.heal()

    asyncio.run(main())
