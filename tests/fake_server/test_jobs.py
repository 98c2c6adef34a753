"""A job's claim on its slot, and what it tells the ledger when it ends."""

import asyncio
import threading
import weakref
from unittest.mock import Mock

import pytest

from sqla_smartpool.core.backoff import Failure
from sqla_smartpool.core.planner import Planner
from sqla_smartpool.core.slot import CHECKING, CLOSING, GONE, IDLE, OPENING
from sqla_smartpool.manager.jobs import Jobs
from sqla_smartpool.options import NEVER
from sqla_smartpool.runtime import process as forking
from tests.logic.test_ledger import held, idle, make_ledger


class Bench:
    """Real jobs and a real ledger, with the I/O mocked and the clock in `now`."""

    def __init__(self, monkeypatch, **options):
        self.now = 10
        monkeypatch.setattr("sqla_smartpool.manager.jobs.clock", lambda: self.now)
        self.ledger = make_ledger(**options)
        self.ledger.home = self.home = Mock(closed=False)
        self.planner = Planner(self.ledger, callers_connect=False)
        self.connector, self.liveness, self.expect = Mock(), Mock(), Mock()
        self.connector.lineage = Mock(observers=[], behind_pooler=False)
        self.connector.dialect.is_async = False
        self.connector.classify.return_value = Failure.DOWN
        self.jobs = Jobs(
            lambda change, *args: change(*args),
            self.planner,
            self.connector,
            self.liveness,
            self.expect,
        )

    def job(self, state):
        if state is OPENING:
            return self.planner.open_spare(self.now)
        slot = idle(self.ledger, home=self.home)
        self.ledger.start_job(slot, state, self.now)
        return slot

    def io(self, state):
        calls = {OPENING: self.connector.open, CLOSING: self.connector.close}
        return calls.get(state, self.liveness.ping)

    def run(self, slot, state=None, on_worker=True):
        self.jobs.run(slot, state or slot.state, object(), on_worker=on_worker)


@pytest.fixture
def make_bench(monkeypatch):
    return lambda **options: Bench(monkeypatch, **options)


@pytest.fixture
def bench(make_bench):
    return make_bench()


@pytest.mark.parametrize("state", [OPENING, CHECKING, CLOSING])
def test_a_job_that_is_offered_twice_runs_once(bench, state):
    slot, io = bench.job(state), bench.io(state)
    io.side_effect = lambda _: io.call_count > 1 or bench.run(slot, state) or True
    bench.run(slot, state)
    bench.run(slot, state)

    assert io.call_count == 1


def test_a_ping_that_became_a_close_is_not_sent(bench):
    slot = bench.job(CHECKING)
    bench.ledger.start_job(slot, CLOSING, bench.now)
    bench.run(slot, CHECKING)

    assert not bench.liveness.ping.called and slot.holder is None


def test_a_connect_that_nobody_needs_frees_its_slot(bench):
    slot = bench.job(OPENING)
    slot.retire("disposed")
    bench.run(slot)

    assert slot.state is GONE and not bench.connector.open.called


def test_a_connect_gets_longer_than_its_wait_for_a_worker(bench):
    slot, seen = bench.job(OPENING), []
    bench.connector.open.side_effect = lambda slot: seen.append((slot.deadline, slot.caller))
    bench.run(slot)

    assert seen == [(bench.now + bench.ledger.options.stuck_after, bench.home.caller())]


@pytest.mark.parametrize("state", [OPENING, CHECKING, CLOSING])
@pytest.mark.parametrize(
    ("on_worker", "is_async", "waited_for"),
    [(True, False, True), (False, False, False), (True, True, False)],
)
def test_a_fork_waits_for_worker_threads_only(bench, state, on_worker, is_async, waited_for):
    bench.connector.dialect.is_async, seen = is_async, []
    in_drivers = forking.this_process().in_drivers
    bench.io(state).side_effect = lambda _: seen.append(threading.get_ident() in in_drivers)
    bench.run(bench.job(state), on_worker=on_worker)

    assert seen == [waited_for]


@pytest.mark.parametrize(
    ("on_worker", "host_limit", "waits"),
    [(True, None, True), (False, None, False), (False, 2, True)],
)
def test_a_caller_waits_for_the_server_to_let_go_only_under_a_host_limit(
    make_bench, on_worker, host_limit, waits
):
    bench = make_bench(pool_host_limit=host_limit)
    bench.run(slot := bench.job(CLOSING), on_worker=on_worker)

    bench.connector.see_off.assert_called_once_with(slot, wait=waits)


def test_a_close_that_was_taken_over_leaves_the_slot_to_its_new_job(bench):
    slot = bench.job(CLOSING)
    bench.connector.close.side_effect = lambda slot: bench.ledger.discard(slot, "loop ended", 10)
    bench.run(slot)

    assert slot.state is CLOSING and not bench.connector.reuse_record.called


@pytest.mark.parametrize(("error", "closed"), [(asyncio.CancelledError, False), (OSError, True)])
def test_a_connect_that_ends_with_its_loop_is_no_outage(bench, error, closed):
    bench.connector.open.side_effect, bench.home.closed = error, closed

    with pytest.raises(error):
        bench.run(bench.job(OPENING))
    assert bench.ledger.outage.failure is None


def test_each_outage_is_warned_of_once(bench):
    bench.connector.open.side_effect = [OSError("one"), OSError("one"), None, OSError("two")]
    for _ in range(4):
        bench.run(bench.job(OPENING))

    warnings = bench.connector.pool.logger.warning.call_args_list
    assert ["one" in call.args[-1] for call in warnings] == [True, False]
    assert bench.connector.reuse_record.call_count == 3


def test_an_error_that_nobody_gets_lets_go_of_the_drivers_socket(bench):
    sockets = weakref.WeakSet()

    def connect(slot):
        sockets.add(socket := threading.Event())
        error = OSError(repr(socket))
        raise error  # A cycle: this frame holds the error, which holds the frame.

    bench.connector.open = connect
    bench.run(bench.job(OPENING))

    assert not sockets


@pytest.mark.parametrize("when", ["before", "during"])
def test_a_slot_that_is_retired_around_its_ping_closes(bench, when):
    slot = bench.job(CHECKING)
    if when == "before":
        slot.retire("disposed")
    bench.liveness.ping.side_effect = lambda record: slot.retire("disposed") or True
    bench.run(slot)

    assert (slot.state, slot.reason) == (CLOSING, "disposed")
    assert bench.liveness.ping.called == (when == "during")


def test_a_slot_that_began_to_close_during_its_ping_closes_once(bench):
    slot = bench.job(CHECKING)
    bench.ledger.jobs.clear()
    bench.liveness.ping.side_effect = lambda record: bench.ledger.discard(slot, "loop ended", 10)
    bench.run(slot)

    assert bench.ledger.jobs == [slot]


def test_a_background_ping_has_a_deadline_even_with_no_socket(bench):
    slot = bench.job(CHECKING)
    slot.record.socket = None
    bench.run(slot)

    bench.expect.assert_called_once_with(bench.now + bench.ledger.options.pool_ping_timeout)
    assert slot.state is IDLE


@pytest.mark.parametrize(
    ("pooler", "deadline", "patience"), [(False, 20, -NEVER), (True, 20, 20), (True, NEVER, 40)]
)
def test_only_a_ping_through_a_pooler_may_be_given_longer(bench, pooler, deadline, patience):
    slot, seen = held(bench.ledger), []
    bench.connector.lineage.behind_pooler = pooler
    bench.liveness.ping.side_effect = lambda record: seen.append(slot.patience)
    bench.jobs.ping(slot, deadline)

    assert seen == [patience]


def test_a_good_ping_leaves_no_doubt_and_no_deadline(bench):
    slot = held(bench.ledger)
    slot.suspect = slot.excused = True

    assert bench.jobs.ping(slot, NEVER)
    assert not (slot.suspect or slot.dirty or slot.excused)
    assert (slot.heard_at, slot.deadline) == (bench.now, NEVER)


@pytest.mark.parametrize(
    ("lost", "excused", "seconds", "blames_others"),
    [
        (False, False, 0, True),
        (True, False, 5, True),
        (True, False, 1, False),
        (True, True, 5, False),
    ],
    ids=["refused", "silent", "hardly waited", "queued in a pooler"],
)
def test_a_failed_ping_casts_doubt_on_others_only_if_it_had_a_fair_chance(
    bench, lost, excused, seconds, blames_others
):
    slot, other = held(bench.ledger), idle(bench.ledger)

    def ping(record):
        bench.now += seconds
        slot.lost, slot.excused = lost, excused
        return lost  # An answer that comes as the socket is cut is of no use.

    bench.liveness.ping.side_effect = ping

    assert not bench.jobs.ping(slot, NEVER)
    assert (slot.reason, other.suspect) == ("dead", blames_others)
