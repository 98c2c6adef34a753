"""Recycling, trimming and spares, on a clock that the test moves."""

import sys
import threading

import pytest
from sqlalchemy import event

from sqla_smartpool.core.backoff import Backoff, Failure
from sqla_smartpool.runtime import threads as concurrency
from tests.fake_server.fake import Error, fail
from tests.fake_server.test_checkout import fill, queue_up
from tests.support.waiting import eventually


class Clock:
    """Moves only forward, by what the test says, and then runs the pool's upkeep."""

    def __init__(self):
        self.now = concurrency.clock()

    def __call__(self):
        return self.now

    def advance(self, pool, seconds):
        self.now += seconds
        pool._manager.on_timer()
        eventually(lambda: not pool._manager.ledger.working)


@pytest.fixture
def clock(monkeypatch):
    fake = Clock()
    for name, module in list(sys.modules.items()):
        ours = name.startswith("sqla_smartpool.") and name != "sqla_smartpool.runtime.timer"
        if ours and hasattr(module, "clock"):
            monkeypatch.setattr(module, "clock", fake)
    # The test is the timer, which also shows that checkouts don't depend on it.
    monkeypatch.setattr("sqla_smartpool.runtime.timer.Timer.schedule", lambda *_: None)
    return fake


def test_overflow_lingers_and_an_unused_pool_shrinks_to_its_minimum(server, clock):
    pool = server.pool(pool_min_idle=2)
    fill(pool, 15)
    clock.advance(pool, 4.9)
    assert len(server.open) == 15
    clock.advance(pool, 0.2)
    assert len(server.open) == 5
    clock.advance(pool, 114)
    assert len(server.open) == 5
    clock.advance(pool, 1)
    assert pool.stats().closes == {"overflow": 10, "idle": 3}
    assert server.calls["ping"] == 0


def test_an_empty_pool_has_no_timer(server, clock):
    pool = server.pool()
    fill(pool, 2)
    clock.advance(pool, 121)
    clock.advance(pool, 5)
    assert not server.open
    assert pool._manager.ledger.wake_at == float("inf")


@pytest.mark.parametrize(
    ("options", "kept"),
    [
        ({"pool_overflow_linger": 0}, 5),
        ({"pool_idle_timeout": 0}, 0),
        ({"pool_idle_timeout": 0, "pool_min_idle": 2}, 2),
    ],
)
def test_zero_closes_on_return(server, clock, options, kept):
    fill(server.pool(**options), 8)
    eventually(lambda: len(server.open) == kept)


def test_lives_are_spread_over_the_last_fifth_of_pool_recycle(server, clock):
    pool = server.pool(pool_size=50, recycle=100, pool_idle_timeout=-1)
    first = set(fill(pool, 50))
    clock.advance(pool, 80)
    assert first <= server.open
    clock.advance(pool, 12.5)
    assert 0 < len(first & server.open) < 50
    clock.advance(pool, 7.5)
    assert not first & server.open


def test_a_busy_pools_caller_never_waits_for_a_recycle(server, clock):
    pool = server.pool(recycle=100, pool_ping_after=60)
    fill(pool, 1)
    for _ in range(350):
        clock.advance(pool, 1)
        connects = server.calls["connect"]
        pool.connect().close()
        assert server.calls["connect"] == connects
    assert pool.stats().closes["recycled"] >= 3


def test_age_is_judged_at_checkout_without_the_timer(server, clock):
    pool = server.pool(recycle=100)
    [old] = fill(pool, 1)
    clock.now += 101
    assert pool.connect().dbapi_connection is not old
    eventually(lambda: old.closed)


def test_a_held_connection_outlives_its_age(server, clock):
    pool = server.pool(recycle=100)
    held = pool.connect()
    clock.advance(pool, 500)
    connection = held.dbapi_connection
    assert not connection.closed
    held.close()
    assert connection.closed


def test_recycle_zero_still_serves(server):
    pool = server.pool(recycle=0)
    assert fill(pool, 1) != fill(pool, 1)


def test_spares_are_kept_up_but_never_past_pool_size(server, clock):
    pool = server.pool(pool_size=3, pool_min_idle=2, recycle=100)
    held = [pool.connect()]
    eventually(lambda: pool.checkedin() == 2)
    held += [pool.connect(), pool.connect()]
    clock.advance(pool, 1)
    assert len(server.open) == 3
    first = server.open
    held.clear()
    clock.advance(pool, 101)
    eventually(lambda: len(server.open - first) == 2 and not server.open & first)


def test_warm_raises_what_a_connect_raises(server):
    pool = server.pool(pool_min_idle=1)
    server.on_next("connect", fail)
    with pytest.raises(Error):
        pool.warm()
    pool.warm()
    assert pool.checkedin() == 1


def test_without_background_the_callers_do_the_upkeep(server, clock):
    pool = server.pool(pool_background=False, pool_min_idle=2)
    threads = set()
    for phase in ("connect", "close"):
        server.on_next(phase, lambda _: threads.add(threading.current_thread()), times=99)
    fill(pool, 1)
    assert len(server.open) == 2
    fill(pool, 9)
    clock.now += 6
    fill(pool, 1)
    assert len(server.open) == 5
    assert threads == {threading.current_thread()}


def test_a_leak_is_logged_once_with_its_place(server, clock, caplog):
    pool = server.pool(pool_leak_threshold=60)
    held, line = pool.connect(), sys._getframe().f_lineno
    clock.advance(pool, 59)
    assert not caplog.messages
    clock.advance(pool, 2)
    clock.advance(pool, 100)
    [message] = caplog.messages
    assert f"{__file__}:{line} in test_a_leak_is_logged_once" in message
    held.close()


def test_a_long_hold_counts_as_quiet(server, clock):
    pool = server.pool()
    for seconds, pings in [(0.4, 0), (0.6, 1)]:
        lease = pool.connect()
        lease.cursor()
        clock.now += seconds
        lease.close()
        pool.connect().close()
        assert server.calls["ping"] == pings


def test_checkouts_that_send_nothing_do_not_put_off_the_keepalive(server, clock):
    pool = server.pool(pool_keepalive=10, pool_ping_after=60)
    for _ in range(11):
        pool.connect().close()
        clock.advance(pool, 1)
    assert server.calls["ping"] == 1


def test_no_replacement_opens_ahead_where_that_would_run_the_users_code(server, clock):
    pool, logins = server.pool(recycle=100, pool_ping_after=600), []
    event.listen(server.dialect, "do_connect", lambda *_: logins.append(threading.current_thread()))
    for _ in range(150):
        pool.connect().close()
        clock.advance(pool, 1)
    assert logins == [threading.current_thread()] * 2


def test_a_login_may_take_longer_than_the_pool_timeout(server, clock):
    pool, logins = server.pool(), []

    @event.listens_for(server.dialect, "do_connect")
    def log_in(*args):
        logins.append(clock.now)
        clock.now += 60
        pool._manager.on_timer()

    assert pool.connect().is_valid
    assert len(logins) == 1


def test_a_waiter_who_is_served_at_the_last_moment_still_gets_its_ping(server, clock, threads):
    pool = server.pool(pool_size=1, max_overflow=0, pool_ping_after=0)
    held = pool.connect()
    waiter = queue_up(pool, threads)
    clock.now += 29.95
    held.close()
    assert waiter.result(20).is_valid
    assert server.calls["ping"] == 1


def test_an_old_blip_does_not_use_up_the_next_outages_retries():
    outage = Backoff(ride_out=10)
    outage.note(Failure.DOWN, now=0, returns=0)
    outage.note(Failure.DOWN, now=60, returns=500)
    assert outage.worth_waiting
    outage.note(Failure.DOWN, now=120, returns=500)
    assert not outage.worth_waiting
