"""The cap, the order of the queue, and the deadline."""

import contextvars
import threading

import pytest
from sqlalchemy import event, exc

from sqla_smartpool import PoolClosedError, PoolTimeoutError
from sqla_smartpool.core import planner
from sqla_smartpool.runtime.timer import Timer
from tests.fake_server.fake import Error, assert_full_capacity, fail, hang
from tests.support.waiting import eventually


def queue_up(pool, threads, work=None):
    before = pool.stats().waiting
    future = threads.submit(work or pool.connect)
    eventually(lambda: pool.stats().waiting > before)
    return future


def fill(pool, count):
    leases = [pool.connect() for _ in range(count)]
    connections = [lease.dbapi_connection for lease in leases]
    for lease in leases:
        lease.close()
    return connections


def test_nothing_happens_before_first_use(server, monkeypatch):
    woken = []
    monkeypatch.setattr(Timer, "wake", lambda _: woken.append(threading.current_thread()))
    pool = server.pool(pool_min_idle=2)
    pool.status(), pool.stats(), pool.resize(pool_size=3), pool.dispose(), pool.recreate()
    assert not server.calls
    assert threading.current_thread() not in woken


@pytest.mark.parametrize(("lifo", "expected"), [(True, -1), (False, 0)])
def test_order_of_idle_connections(server, lifo, expected):
    pool = server.pool(use_lifo=lifo)
    connections = fill(pool, 3)
    assert pool.connect().dbapi_connection is connections[expected]


def test_waiters_are_served_in_order_and_a_returner_goes_to_the_back(server, threads):
    pool = server.pool(pool_size=1, max_overflow=0)
    order = []

    def take(name):
        lease = pool.connect()
        order.append(name)
        lease.close()

    held = pool.connect()
    for number in range(10):
        queue_up(pool, threads, lambda number=number: take(number))
    held.close()
    take("returner")
    assert order == [*range(10), "returner"]
    assert server.peak == 1


def test_a_waiter_whose_connection_is_dead_keeps_its_turn(server, threads):
    pool = server.pool(pool_size=1, max_overflow=0, reset_on_return=None)
    held = pool.connect()
    first, second = queue_up(pool, threads), queue_up(pool, threads)
    held.kill()
    held.close()
    lease = first.result(20)
    assert not second.done()
    lease.close()
    second.result(20).close()


def test_a_waiter_takes_a_returned_connection_while_its_connect_is_slow(server, threads):
    pool = server.pool()
    held = pool.connect()
    returned = held.dbapi_connection
    gate = server.hold_next("connect")
    waiter = threads.submit(pool.connect)
    eventually(lambda: gate.arrivals)
    held.close()
    assert waiter.result(20).dbapi_connection is returned
    gate.open()
    eventually(lambda: pool.checkedin() == 1)


def test_few_connects_run_while_the_queue_moves_and_none_for_the_served(
    server, threads, monkeypatch
):
    monkeypatch.setattr(planner, "STANDSTILL", 60)
    pool = server.pool(pool_size=30, pool_ping_timeout=60)
    held = pool.connect()
    gate = server.hold_next("connect", times=30)
    waiters = [queue_up(pool, threads, lambda: pool.connect().close()) for _ in range(20)]
    eventually(lambda: len(gate.arrivals) == planner.FEW)
    held.close()
    for waiter in waiters:
        waiter.result(20)
    gate.open()
    eventually(lambda: pool.stats().opening == 0)
    assert server.calls["connect"] == 1 + planner.FEW


def test_long_tasks_on_a_cold_pool_connect_side_by_side(server, threads):
    pool = server.pool(pool_ping_timeout=60)
    gate = server.hold_next("connect", times=15)
    waiters = [threads.submit(pool.connect) for _ in range(20)]
    eventually(lambda: len(gate.arrivals) == 15 and pool.stats().waiting == 20)
    gate.open()
    eventually(lambda: sum(waiter.done() for waiter in waiters) == 15)
    assert server.calls["connect"] == 15


def test_a_closing_connection_counts_against_the_cap(server, threads):
    pool = server.pool(pool_size=1, max_overflow=0)
    fill(pool, 1)
    gate = server.hold_next("close")
    threads.submit(pool.dispose)
    eventually(lambda: gate.arrivals)
    waiter = queue_up(pool, threads)
    assert server.calls["connect"] == 1
    gate.open()
    waiter.result(20)
    assert server.peak == 1


@pytest.mark.parametrize("limit", [0, 2])
def test_max_waiting(server, threads, limit):
    pool = server.pool(pool_size=2, max_overflow=0, pool_max_waiting=limit)
    held = [pool.connect(), pool.connect()]
    for _ in range(limit):
        queue_up(pool, threads)
    with pytest.raises(exc.TimeoutError, match=f"pool_max_waiting={limit}"):
        pool.connect()
    assert pool.stats().waiting == limit and all(held)


def test_timeout_zero_connects_but_never_queues(server):
    pool = server.pool(pool_size=1, max_overflow=1, timeout=0)
    held = [pool.connect(), pool.connect()]
    with pytest.raises(exc.TimeoutError, match="pool_timeout=0"):
        pool.connect()
    assert all(held)


@pytest.mark.parametrize("limits", [{"pool_size": 0}, {"pool_size": 1, "max_overflow": -1}])
def test_no_cap(server, limits):
    assert len(set(fill(server.pool(**limits), 40))) == 40


@pytest.mark.parametrize("phase", ["queue", "ping", "connect"])
def test_the_deadline_covers_each_phase(server, phase):
    pool = server.pool(pool_size=1, max_overflow=0, timeout=0.3, pool_ping_after=0)
    held = None if phase == "connect" else pool.connect()
    if phase == "ping":
        held.close()
        server.on_next("ping", hang)
    elif phase == "connect":
        server.hold_next("connect")
    with pytest.raises(PoolTimeoutError, match=f"in the {phase} phase") as error:
        pool.connect()
    assert error.value.phase == phase
    assert pool.stats().timeouts == 1


def test_a_connect_sees_its_callers_context_and_a_spare_sees_none(server):
    tenant, seen = contextvars.ContextVar("tenant", default=None), []
    for background in (True, False):
        seen.clear()
        server.on_next("connect", lambda _: seen.append(tenant.get()), times=3)
        pool = server.pool(pool_min_idle=2, pool_background=background)
        tenant.set("mine")
        held = pool.connect()
        pool.warm()
        assert sorted(seen, key=str) == [None, None, "mine"]
        held.close()


def test_a_first_connect_that_fails_raises_at_once(server):
    server.on_next("connect", fail)
    pool = server.pool()
    with pytest.raises(Error):
        pool.connect()
    assert_full_capacity(pool)


def test_connects_in_the_callers_thread_when_none_can_start(server, monkeypatch):
    monkeypatch.setattr("sqla_smartpool.runtime.threads.start_thread", lambda work, name: False)
    connectors = []
    server.on_next("connect", lambda _: connectors.append(threading.current_thread()))
    assert_full_capacity(server.pool())
    assert connectors == [threading.current_thread()]


def test_close_fails_waiters_drains_and_is_final(server, threads):
    pool = server.pool(pool_size=1, max_overflow=0)
    held = pool.connect()
    waiter = queue_up(pool, threads)
    assert pool.close(timeout=0) is False
    assert isinstance(waiter.exception(20), PoolClosedError)
    held.commit()
    closing = threads.submit(pool.close)
    held.close()
    assert closing.result(20) is True
    assert not server.open
    for refused in (pool.connect, pool.warm):
        with pytest.raises(PoolClosedError):
            refused()


def test_resize_serves_waiters_and_never_takes_a_held_connection(server, threads):
    pool = server.pool(pool_size=1, max_overflow=0)
    first = pool.connect()
    waiter = queue_up(pool, threads)
    pool.resize(max_overflow="1")
    second = waiter.result(20)
    pool.resize(max_overflow=0)
    assert len(server.open) == 2
    first.close()
    second.close()
    assert len(server.open) == 1
    with pytest.raises(exc.ArgumentError, match="pool_min_idle"):
        pool.resize(min_idle=2)
    pool.resize(pool_size=3, min_idle=3)
    eventually(lambda: pool.checkedin() == 3)
    assert pool.recreate().size() == 3


def test_a_second_close_during_the_first_does_nothing(server, threads):
    pool = server.pool()
    lease, gate = pool.connect(), server.hold_next("reset")
    first = threads.submit(lease.close)
    eventually(lambda: gate.arrivals)
    lease.close()
    gate.open()
    first.result(20)
    assert (pool.checkedin(), pool.checkedout(), server.calls["reset"]) == (1, 0, 1)


def test_a_listener_can_reject_every_old_connection(server):
    pool = server.pool()
    old = fill(pool, 5)

    @event.listens_for(pool, "checkout")
    def reject_old(connection, record, lease):
        if connection in old:
            raise exc.DisconnectionError

    assert pool.connect().dbapi_connection not in old


def test_a_connect_error_that_cannot_be_copied_comes_out(server):
    class TokenError(Exception):
        def __init__(self, response):
            super().__init__(response["status"])

    def refuse(connection):
        raise TokenError({"status": "expired"})

    server.on_next("connect", refuse)
    with pytest.raises(TokenError):
        server.pool().connect()


def test_dispose_closes_in_the_callers_thread(server):
    pool, closers = server.pool(), []
    fill(pool, 10)
    server.on_next("close", lambda _: closers.append(threading.current_thread()), times=10)
    pool.dispose()
    assert closers == [threading.current_thread()] * 10
