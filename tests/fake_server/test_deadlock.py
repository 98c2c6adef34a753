"""Holders that wait for each other, and callers that only look as if they did."""

import asyncio
import contextlib
import contextvars
import queue
import threading

import pytest
from sqlalchemy import create_engine
from sqlalchemy.ext.asyncio import create_async_engine
from sqlalchemy.orm import scoped_session, sessionmaker

from sqla_smartpool import PoolTimeoutError, SmartPool
from sqla_smartpool.core import ledger
from sqla_smartpool.manager import deadlock
from tests.fake_server.fake import assert_full_capacity
from tests.support.waiting import eventually


@pytest.fixture(autouse=True)
def looks(monkeypatch):
    """Each look at a standstill, which here comes soon."""
    seen, look = [], deadlock.look
    monkeypatch.setattr(deadlock, "PATIENCE", 0.02)
    monkeypatch.setattr("sqla_smartpool.pool.PATIENCE", 0.02)
    monkeypatch.setattr(deadlock, "_RECHECK", 0.01)
    monkeypatch.setattr(deadlock, "look", lambda *args: seen.append(1) or look(*args))
    return seen


@pytest.mark.parametrize("latecomers", [0, 30])
def test_one_holder_fails_and_the_rest_succeed_within_the_cap(server, threads, latecomers):
    pool, all_hold = server.pool(timeout=20), threading.Barrier(16)

    def request(ready):
        with contextlib.closing(pool.connect()):
            ready()
            pool.connect().close()

    requests = [threads.submit(request, all_hold.wait) for _ in range(15)]
    eventually(lambda: all_hold.n_waiting == 15)
    requests += [threads.submit(request, int) for _ in range(latecomers)]
    eventually(lambda: pool.stats().waiting == latecomers)
    all_hold.wait()

    [error] = filter(None, [request.exception(30) for request in requests])
    assert error.phase == "deadlock" and str(error).count(f"{__file__}:") == 2
    assert server.peak == 15
    assert_full_capacity(pool)


def test_the_same_with_scoped_sessions(threads, tmp_path):
    engine = create_engine(
        f"sqlite:///{tmp_path}/a.db", poolclass=SmartPool, pool_size=3, max_overflow=0
    )
    session, all_hold = scoped_session(sessionmaker(engine)), threading.Barrier(3)

    def request():
        try:
            session.connection()
            all_hold.wait()
            engine.connect().close()
        finally:
            session.remove()

    errors = [request.exception(40) for request in [threads.submit(request) for _ in range(3)]]
    assert [error.phase for error in errors if error] == ["deadlock"]


def test_the_same_with_tasks(tmp_path):
    async def request(engine):
        async with engine.connect():
            while engine.pool.checkedout() < 3:
                await asyncio.sleep(0)
            async with engine.connect():
                pass

    async def main():
        url = f"sqlite+aiosqlite:///{tmp_path}/a.db"
        engine = create_async_engine(url, poolclass=SmartPool, pool_size=3, max_overflow=0)
        errors = await asyncio.gather(*(request(engine) for _ in range(3)), return_exceptions=True)
        await engine.dispose()
        return [error.phase for error in errors if error]

    assert asyncio.run(main()) == ["deadlock"]


def test_a_caller_that_waits_only_for_itself_gets_its_whole_timeout(server):
    pool = server.pool(pool_size=1, max_overflow=0, timeout=0.1)
    with contextlib.closing(pool.connect()), pytest.raises(PoolTimeoutError) as raised:
        pool.connect()

    assert raised.value.phase == "queue"


@pytest.mark.parametrize(
    "handed", ["through a queue", "by a thread pool", "to a holder that is busy"]
)
def test_nobody_fails_while_another_thread_could_return_a_connection(
    server, threads, looks, handed
):
    pool, all_hold = server.pool(pool_size=2, max_overflow=0), threading.Barrier(2)
    may_return, leases = threading.Event(), queue.Queue()
    out_of_reach = type("Shelf", (), {"leases": []})  # The search never looks inside a class.

    def produce():
        if handed == "by a thread pool":  # As FastAPI does: each job has a context of its own.
            out_of_reach.leases.append(contextvars.copy_context().run(pool.connect))
        else:
            leases.put(pool.connect())
        if all_hold.wait() and handed == "to a holder that is busy":
            may_return.wait()
        pool.connect().close()

    producers = [threads.submit(produce) for _ in range(2)]
    eventually(lambda: len(looks) > 20 or any(producer.done() for producer in producers))
    may_return.set()
    for _ in producers:
        (out_of_reach.leases.pop() if out_of_reach.leases else leases.get()).close()

    assert [producer.exception(20) for producer in producers] == [None, None]


@pytest.mark.parametrize("keeper", ["a timer", "a thread with more objects than are searched"])
def test_nor_if_that_thread_has_it_only_indirectly(server, threads, looks, monkeypatch, keeper):
    pool, all_hold = server.pool(pool_size=2, max_overflow=0), threading.Barrier(2)
    shelf = type("Shelf", (), {"leases": []})
    timer = threading.Timer(60, print, [shelf.leases] if keeper == "a timer" else [])
    if keeper != "a timer":
        monkeypatch.setattr(deadlock, "_MOST_OBJECTS", 10)

    def produce():
        shelf.leases.append(pool.connect())
        all_hold.wait()
        pool.connect().close()

    timer.start()
    producers = [threads.submit(produce) for _ in range(2)]
    eventually(lambda: len(looks) > 20 or any(producer.done() for producer in producers))
    timer.cancel()
    for lease in shelf.leases:
        lease.close()

    assert [producer.exception(20) for producer in producers] == [None, None]


def test_the_slot_kept_for_holders_is_given_out_once_none_wants_it(server, threads, monkeypatch):
    monkeypatch.setattr(ledger, "PATIENCE", 0.05)
    pool = server.pool(pool_size=2, max_overflow=0, timeout=20)
    all_hold, done = threading.Barrier(3), threading.Event()

    def nest_and_stay():
        with contextlib.closing(pool.connect()):
            all_hold.wait()
            pool.connect().close()
            done.wait()

    holders = [threads.submit(nest_and_stay) for _ in range(2)]
    eventually(lambda: all_hold.n_waiting == 2)
    latecomer = threads.submit(lambda: pool.connect().close())
    eventually(lambda: pool.stats().waiting)
    all_hold.wait()
    try:
        assert latecomer.exception(30) is None
    finally:
        done.set()
    assert sum(holder.exception(20) is not None for holder in holders) == 1
