"""A connection belongs to one event loop, and the cap to all of them together."""

import asyncio
import gc
import threading
import time
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import uvloop
from sqlalchemy import event
from sqlalchemy.util import await_only

from sqla_smartpool.runtime.loops import evict_ended_loops
from tests.drivers.rig import on
from tests.event_loops.engines import disposing, fill, on_every_driver, on_network_drivers, use
from tests.support.waiting import aeventually, eventually


def run_then_close(coroutine):
    """Unlike `asyncio.run`, this gives no notice that the loop is ending."""
    loop = asyncio.new_event_loop()
    try:
        return loop.run_until_complete(coroutine)
    finally:
        loop.close()


@on_every_driver
def test_upkeep_on_uvloop(rig):
    times = {"pool_recycle": 0.2, "pool_overflow_linger": 0.01}
    engine = rig.async_engine(pool_size=1, max_overflow=1, pool_min_idle=1, **times)
    pool = engine.pool

    async def main():
        await pool.awarm()
        assert pool.stats().connects >= 1
        first = await fill(rig, engine, 2)
        await aeventually(lambda: sum(pool.stats().closes.values()) >= 2)
        assert await use(rig, engine) not in first
        assert await pool.aclose()

    uvloop.run(main())


@on_network_drivers
@pytest.mark.parametrize(
    "run", [asyncio.run, uvloop.run, run_then_close], ids=["run", "uv", "bare"]
)
def test_consecutive_loops_each_get_the_full_cap_afresh(rig, relay, run):
    engine = rig.async_engine(relay=relay, pool_size=2, max_overflow=0, pool_timeout=10)

    backends = [backend for _ in range(3) for backend in run(fill(rig, engine, 2))]
    asyncio.run(engine.dispose())

    assert len(set(backends)) == 6
    assert relay.peak_flows() == 2


@on_network_drivers
def test_a_paused_loop_gives_up_its_idle_connections_and_can_resume(rig, relay):
    engine = rig.async_engine(relay=relay, pool_size=1, max_overflow=0, pool_timeout=10)
    paused = asyncio.new_event_loop()

    first = paused.run_until_complete(use(rig, engine))
    second = asyncio.run(use(rig, engine))
    third = paused.run_until_complete(use(rig, engine))
    paused.run_until_complete(engine.dispose())
    paused.close()

    assert len({first, second, third}) == 3
    assert relay.peak_flows() == 1


@on_network_drivers
def test_concurrent_loops_share_the_cap_but_no_connection(rig, relay):
    engine = rig.async_engine(relay=relay, pool_size=2, max_overflow=0)
    together = threading.Barrier(2, timeout=30)

    async def main():
        await asyncio.to_thread(together.wait)
        seen = set()
        for _ in range(3):
            seen.update(await asyncio.gather(*(use(rig, engine) for _ in range(3))))
        await asyncio.to_thread(together.wait)
        return seen

    with ThreadPoolExecutor(2) as threads:
        one, other = threads.map(asyncio.run, [main(), main()])

    assert one.isdisjoint(other)
    assert relay.peak_flows() == 2


@on_network_drivers
def test_two_loops_make_the_first_connect_together(rig, relay):
    """SQLAlchemy runs the first connection's listeners under a lock."""
    engine = rig.async_engine(relay=relay, pool_timeout=10, pool_ping_timeout=10)
    relay.delay(0.01)

    async def main():
        return await asyncio.gather(use(rig, engine), use(rig, engine))

    with ThreadPoolExecutor(2) as threads:
        one, other = threads.map(asyncio.run, [main(), main()])

    assert set(one).isdisjoint(other)
    assert engine.pool.stats().connect_failures == 0


@on_every_driver
def test_dispose_outside_any_greenlet_while_the_loop_runs(rig):
    engine = rig.async_engine()

    async def main():
        async with disposing(engine):
            pool, old = engine.pool, await fill(rig, engine, 2)
            engine.sync_engine.dispose()
            await aeventually(lambda: pool.stats().closes == {"disposed": 2})
            assert await use(rig, engine) not in old

    asyncio.run(main())


@on_network_drivers
def test_dispose_outside_any_greenlet_while_the_loop_is_paused(rig):
    engine = rig.async_engine()
    loop = asyncio.new_event_loop()
    old = loop.run_until_complete(fill(rig, engine, 2))

    engine.sync_engine.dispose()

    eventually(lambda: not rig.db.backends())
    assert loop.run_until_complete(use(rig, engine)) not in old
    loop.run_until_complete(engine.dispose())
    loop.close()


@on(["asyncpg"])
def test_close_does_not_wait_for_a_ping_that_was_about_to_begin(rig, relay):
    engine = rig.async_engine(relay=relay, pool_keepalive=0.02, pool_ping_timeout=600)

    async def main():
        await use(rig, engine)
        relay.silence_all()
        time.sleep(0.1)  # The ping falls due, but a busy loop can't start it.
        await engine.pool.aclose(timeout=10)
        assert engine.pool.checkedin() == 0
        relay.heal()

    asyncio.run(main())


@on_network_drivers
@pytest.mark.parametrize("new_loop", [asyncio.new_event_loop, uvloop.new_event_loop])
@pytest.mark.parametrize("stage", ["handshake", "first listeners"])
def test_a_loop_closed_during_a_connect_leaves_nothing_behind(rig, relay, new_loop, stage):
    engine = rig.async_engine(relay=relay, pool_size=1, max_overflow=0, pool_timeout=10)
    stalled = []

    def stall_once(*_):
        if not stalled:
            stalled.append(True)
            await_only(asyncio.sleep(600))

    async def give_up_halfway():
        caller = asyncio.create_task(use(rig, engine))
        await aeventually(relay.open_flows if stage == "handshake" else lambda: stalled)
        caller.cancel()
        await asyncio.wait([caller])

    if stage == "handshake":
        relay.silence_all()
    else:
        event.listen(engine.sync_engine, "connect", stall_once)
    loop = new_loop()
    loop.run_until_complete(give_up_halfway())
    loop.close()

    eventually(lambda: gc.collect() >= 0 and not relay.open_flows())
    relay.heal()
    assert asyncio.run(use(rig, engine))


@on(["psycopg_async", "asyncpg"])
@pytest.mark.filterwarnings("ignore::ResourceWarning")
def test_loops_that_are_dropped_unclosed_do_not_pile_up(rig):
    engine = rig.async_engine(pool_size=1, max_overflow=0, pool_timeout=10)
    loops = weakref.WeakSet()

    for _ in range(8):
        loops.add(loop := asyncio.new_event_loop())
        loop.run_until_complete(use(rig, engine))
    loop.run_until_complete(engine.dispose())

    gc.collect()
    assert len(loops) <= 3


@on(["asyncpg"])
@pytest.mark.parametrize("background", [True, False], ids=["background", "inline"])
def test_a_loop_closed_by_another_thread_during_the_first_connect(rig, background):
    engine = rig.async_engine(pool_timeout=10, pool_background=background)
    loop, stalled = asyncio.new_event_loop(), []

    def stall_once(*_):
        if not stalled:
            stalled.append(True)
            loop.stop()
            await_only(loop.create_future())

    event.listen(engine.sync_engine, "connect", stall_once)
    loop.set_exception_handler(lambda *_: None)
    caller = loop.create_task(use(rig, engine))
    with ThreadPoolExecutor(1) as thread:
        thread.submit(loop.run_forever).result()
    loop.close()

    assert not caller.done()
    assert asyncio.run(asyncio.wait_for(use(rig, engine), 20))


@on(["asyncpg"])
def test_a_waiter_on_a_loop_that_is_closed_gets_no_slot(rig):
    engine = rig.async_engine(pool_size=1, max_overflow=0, pool_timeout=10, pool_background=False)
    holding, waiting = asyncio.new_event_loop(), asyncio.new_event_loop()
    held = holding.run_until_complete(engine.connect().start())
    waiting.set_exception_handler(lambda *_: None)
    caller = waiting.create_task(use(rig, engine))
    waiting.run_until_complete(aeventually(lambda: engine.pool.stats().waiting))

    evict_ended_loops()  # As upkeep may, while the loop is only stopped.
    waiting.close()
    evict_ended_loops()
    holding.run_until_complete(held.close())
    holding.close()

    assert not caller.done()
    assert asyncio.run(use(rig, engine))


@on(["asyncpg"])
def test_one_engines_close_listener_cannot_fail_anothers_checkout(rig, caplog):
    faulty, other = rig.async_engine(), rig.async_engine()
    event.listen(faulty.sync_engine, "close", lambda *_: 1 / 0)
    run_then_close(use(rig, faulty))

    assert asyncio.run(use(rig, other))
    eventually(lambda: "ZeroDivisionError" in caplog.text)


@on(["psycopg_async"])
def test_a_held_connection_is_not_taken_when_its_loop_ends(rig):
    engine = rig.async_engine()
    held = asyncio.run(engine.connect().start())
    evict_ended_loops()

    assert asyncio.run(held.run_sync(rig.backend))
    asyncio.run(held.close())
