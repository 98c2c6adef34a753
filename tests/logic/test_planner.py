"""Which connects start, and who hears of one that fails, with the time given by hand."""

import pytest

from sqla_smartpool.core.backoff import Failure
from sqla_smartpool.core.planner import FEW, MANY, STANDSTILL, Demand, Planner
from sqla_smartpool.core.slot import CLOSING, IDLE, OPENING, RESERVED, Reason
from sqla_smartpool.options import NEVER
from tests.logic.ledgers import (
    HOME,
    OTHER_LOOP,
    checking,
    give_back,
    held,
    idle,
    make_ledger,
    queue,
)


def make_planner(**options):
    ledger = make_ledger(**options)
    return Planner(ledger), ledger


@pytest.mark.parametrize(("connects_itself", "most"), [(False, MANY), (True, MANY + 1)])
def test_a_few_connects_start_and_more_once_the_queue_stands_still(connects_itself, most):
    planner, ledger = make_planner(pool_size=0)
    waiters = [queue(ledger, connects_itself=connects_itself) for _ in range(MANY + 1)]
    planner.plan(0)
    assert ledger.count(OPENING) == FEW
    assert waiters[-1].alarm == STANDSTILL and waiters[-1].wake.called

    planner.plan(STANDSTILL)
    assert [job.waiter for job in ledger.working.values()] == waiters[:most]


@pytest.mark.parametrize(("slowest", "hung_at"), [(0, 5), (17, 34)])
def test_a_waiter_gets_a_second_connect_only_when_the_first_seems_hung(slowest, hung_at):
    planner, ledger = make_planner(pool_ping_timeout=5)
    ledger.opened(ledger.add(HOME, -slowest), 0)
    ledger.take(object(), HOME)
    waiter = queue(ledger)
    planner.plan(0)
    planner.plan(hung_at - 0.1)
    assert (ledger.count(OPENING), waiter.alarm) == (1, hung_at)
    assert waiter.wake.call_count == 1  # Waking it at every plan would spin.

    planner.plan(hung_at)
    assert ledger.count(OPENING) == 2


def test_a_pools_first_connect_is_never_doubled():
    planner, ledger = make_planner()
    queue(ledger, deadline=30)
    planner.plan(0)
    planner.plan(29)

    assert ledger.count(OPENING) == 1


@pytest.mark.parametrize(("closing", "connects"), [(False, 0), (True, 1)])
def test_a_waiter_counts_on_a_check_but_not_on_a_close(closing, connects):
    planner, ledger = make_planner()
    job = checking(ledger, idle(ledger), 0, expected_by=1)
    if closing:
        ledger.discard(job.slot, Reason.DEAD, 0)
    queue(ledger)
    planner.plan(0)

    assert ledger.count(OPENING) == connects


def test_a_waiter_counts_on_a_spare_that_is_opening():
    planner, ledger = make_planner()
    spare = ledger.add(HOME, 0)
    queue(ledger)
    planner.plan(0)

    assert list(ledger.slots) == [spare.slot]


def test_in_an_outage_one_prober_connects_after_the_backoff():
    planner, ledger = make_planner()
    waiters = [queue(ledger, deadline=30) for _ in range(3)]
    ledger.backoff.note(Failure.DOWN, 0, 0)
    planner.plan(0)
    assert not ledger.slots and waiters[-1].alarm == ledger.backoff.retry_at

    waiters[-1].alarm = NEVER
    planner.plan(1)
    [prober] = ledger.pending
    assert waiters[-1].alarm == prober.expected_by


@pytest.mark.parametrize("limit", [{"pool_size": 2, "max_overflow": 0}, {"pool_host_limit": 2}])
def test_another_loops_idle_slots_make_room_one_at_a_time(limit):
    planner, ledger = make_planner(**limit)
    slots = [idle(ledger, runtime=OTHER_LOOP) for _ in range(2)]
    queue(ledger)
    planner.plan(0)
    planner.plan(0)

    assert [slot.state for slot in slots] == [CLOSING, IDLE]


def test_idle_slots_go_to_the_waiters_behind_one_from_another_loop():
    planner, ledger = make_planner()
    slots = [idle(ledger), idle(ledger)]
    stranger, first, second = queue(ledger, runtime=OTHER_LOOP), queue(ledger), queue(ledger)
    ledger.fail(stranger, OSError())
    planner.plan(0)

    assert [second.slot, first.slot] == slots and not ledger.idle
    assert [slot.state for slot in slots] == [RESERVED, RESERVED]


def test_a_permit_opens_one_slot_and_is_not_saved_up():
    planner, ledger = make_planner(pool_host_limit=5)
    planner.plan_with_permit(0)
    queue(ledger), queue(ledger)
    planner.plan(0)
    assert (len(ledger.slots), planner.demand) == (0, Demand.CALLER)

    planner.plan_with_permit(0)
    assert (len(ledger.slots), planner.demand) == (1, Demand.CALLER)
    planner.plan_with_permit(0)
    assert (len(ledger.slots), planner.demand) == (2, Demand.NONE)


def test_spares_need_permits_too():
    planner, ledger = make_planner(pool_host_limit=5, pool_min_idle=2)
    planner.plan_with_permit(0)

    assert (len(ledger.slots), planner.demand) == (1, Demand.SPARE)


def test_spares_open_a_few_at_a_time_and_only_when_allowed():
    planner, ledger = make_planner(pool_min_idle=5)
    planner.plan(0, spares=False)
    assert not ledger.slots

    planner.plan(0)
    planner.plan(0)
    assert len(ledger.slots) == FEW


def test_spares_pause_after_a_failure_and_then_probe_one_at_a_time():
    planner, ledger = make_planner(pool_min_idle=5)
    ledger.backoff.note(Failure.FULL, 0, 0)
    planner.plan(1)
    assert not ledger.slots and ledger.wake_at == ledger.backoff.spares_at

    planner.plan(ledger.wake_at)
    assert len(ledger.slots) == 1


def test_a_pool_with_its_spares_sets_no_timer_for_them():
    planner, ledger = make_planner(pool_min_idle=1)
    idle(ledger)
    ledger.backoff.note(Failure.FULL, 0, 0)
    ledger.wake_at = NEVER
    planner.plan(1)

    assert ledger.wake_at == NEVER


def test_an_unused_or_disposed_pool_opens_no_spares():
    planner, ledger = make_planner(pool_min_idle=1)
    ledger.dispose(Reason.DISPOSED, 0)
    planner.plan(0)

    assert not ledger.slots


def test_a_crowd_opens_no_more_than_the_cap():
    planner, ledger = make_planner(pool_size=1, max_overflow=0)
    queue(ledger), queue(ledger)
    planner.plan(0)

    assert len(ledger.slots) == 1


def test_a_retired_spare_is_not_opened():
    planner, ledger = make_planner()
    wanted, retired = ledger.add(HOME, 0), ledger.add(HOME, 0)
    ledger.retire(retired.slot, Reason.DISPOSED)

    assert [planner.claim(job, "worker", 0) for job in (wanted, retired)] == [True, False]
    assert list(ledger.slots) == [wanted.slot]


@pytest.mark.parametrize("home", [HOME, OTHER_LOOP], ids=["same loop", "other loop"])
def test_a_connect_whose_caller_was_served_passes_to_the_next_without_one(home):
    planner, ledger = make_planner()
    returned = held(ledger)
    _, _, third = queue(ledger), queue(ledger), queue(ledger, runtime=home)
    planner.plan(0)
    for_first, for_second = ledger.pending
    planner.claim(for_second, "worker", 0)
    give_back(ledger, returned, 0)

    assert planner.claim(for_first, "worker", 0) == (home is HOME)
    assert (for_first.waiter is third) == (home is HOME)


def test_a_connect_stays_with_a_caller_who_still_waits():
    planner, ledger = make_planner()
    _, second = queue(ledger), queue(ledger)
    planner.plan(0)

    assert planner.claim(ledger.pending[1], "worker", 0)
    assert ledger.pending[1].waiter is second


def test_a_fatal_error_goes_only_to_the_caller_it_was_for():
    planner, ledger = make_planner()
    _, second = queue(ledger), queue(ledger)
    planner.plan(0)

    assert planner.connect_failed(ledger.pending[1], Failure.FATAL, 1) == [second]


def test_a_caller_who_was_served_meanwhile_is_spared_the_error():
    planner, ledger = make_planner()
    returned, _ = held(ledger), queue(ledger)
    planner.plan(0)
    give_back(ledger, returned, 0)

    assert not planner.connect_failed(ledger.pending[0], Failure.FATAL, 1)


@pytest.mark.parametrize("options", [{"pool_connect_retry": 0}, {"pool_timeout": 0}])
def test_one_try_fails_those_who_were_waiting_when_it_began(options):
    planner, ledger = make_planner(**options)
    first, second = queue(ledger), queue(ledger)
    planner.plan(0)
    queue(ledger, 1)

    assert planner.connect_failed(ledger.pending[0], Failure.DOWN, 2) == [first, second]


def test_the_late_failure_of_an_abandoned_connect_starts_no_outage():
    planner, ledger = make_planner()
    job = ledger.add(HOME, 0)
    ledger.remove(job.slot)
    planner.connect_failed(job, Failure.DOWN, 60)

    assert (ledger.backoff.failure, ledger.counters.connect_failures) == (None, 1)
