"""Which connects start, and who hears of one that fails, with the time given by hand."""

import pytest

from sqla_smartpool.core.backoff import Failure
from sqla_smartpool.core.planner import FEW, MANY, STANDSTILL, Hunger, Planner
from sqla_smartpool.core.slot import CHECKING, CLOSING, HELD, IDLE, OPENING
from sqla_smartpool.options import NEVER
from tests.logic.test_ledger import HOME, OTHER_LOOP, held, idle, make_ledger, queue


def make_planner(callers_connect=False, **options):
    ledger = make_ledger(**options)
    return Planner(ledger, callers_connect=callers_connect), ledger


@pytest.mark.parametrize("callers_connect", [False, True])
def test_a_few_connects_start_and_more_once_the_queue_stands_still(callers_connect):
    planner, ledger = make_planner(callers_connect, pool_size=0)
    waiters = [queue(ledger) for _ in range(MANY + 1)]
    planner.plan(0)
    assert ledger.count(OPENING) == FEW
    assert waiters[-1].alarm == STANDSTILL and waiters[-1].wake.called

    planner.plan(STANDSTILL)
    assert {slot.waiter for slot in ledger.slots} == set(waiters[:MANY])


def test_a_waiter_gets_a_second_connect_only_when_the_first_seems_hung():
    planner, ledger = make_planner(pool_ping_timeout=5)
    waiter = queue(ledger)
    planner.plan(0)
    planner.plan(4.9)
    assert (ledger.count(OPENING), waiter.alarm) == (1, 5)
    assert waiter.wake.call_count == 1  # Waking it at every plan would spin.

    planner.plan(5)
    assert ledger.count(OPENING) == 2


@pytest.mark.parametrize(("job", "connects"), [(CHECKING, 0), (CLOSING, 1)])
def test_a_waiter_counts_on_a_ping_but_not_on_a_close(job, connects):
    planner, ledger = make_planner()
    slot = idle(ledger)
    slot.due = 1
    ledger.start_job(slot, job, 0)
    queue(ledger)
    planner.plan(0)

    assert ledger.count(OPENING) == connects


def test_a_waiter_counts_on_a_spare_that_is_opening():
    planner, ledger = make_planner()
    spare = planner.open_spare(0)
    queue(ledger)
    planner.plan(0)

    assert ledger.slots == {spare}


def test_the_first_waiter_connects_for_itself_even_with_a_spare_on_its_way():
    planner, ledger = make_planner(callers_connect=True)
    planner.open_spare(0)
    first, second = queue(ledger), queue(ledger)
    planner.plan(0)

    assert first.slot and not second.slot


def test_a_callers_own_connect_is_not_timed_as_a_job():
    planner, ledger = make_planner(callers_connect=True)
    waiter = queue(ledger)
    planner.plan(0)

    assert waiter.slot.deadline == NEVER


def test_in_an_outage_one_prober_connects_after_the_backoff():
    planner, ledger = make_planner()
    waiters = [queue(ledger) for _ in range(3)]
    ledger.outage.note(Failure.DOWN, 0, 0)
    planner.plan(0)
    assert not ledger.slots and waiters[-1].alarm == ledger.outage.retry_at

    waiters[-1].alarm = NEVER
    planner.plan(1)
    [prober] = ledger.slots
    assert waiters[-1].alarm == prober.due


@pytest.mark.parametrize("limit", [{"pool_size": 2, "max_overflow": 0}, {"pool_host_limit": 2}])
def test_another_loops_idle_slots_make_room_one_at_a_time(limit):
    planner, ledger = make_planner(**limit)
    slots = [idle(ledger, home=OTHER_LOOP) for _ in range(2)]
    queue(ledger)
    planner.plan(0)
    planner.plan(0)

    assert [slot.state for slot in slots] == [CLOSING, IDLE]


def test_idle_slots_go_to_the_waiters_behind_one_from_another_loop():
    planner, ledger = make_planner()
    slots = [idle(ledger), idle(ledger)]
    stranger, first, second = queue(ledger, home=OTHER_LOOP), queue(ledger), queue(ledger)
    ledger.fail(stranger, OSError())
    planner.plan(0)

    assert [second.slot, first.slot] == slots and not ledger.idle
    assert [slot.state for slot in slots] == [HELD, HELD]


def test_a_permit_opens_one_slot_and_is_not_saved_up():
    planner, ledger = make_planner(pool_host_limit=5)
    planner.plan_with_permit(0)
    queue(ledger), queue(ledger)
    planner.plan(0)
    assert (len(ledger.slots), planner.hunger) == (0, Hunger.CALLER)

    planner.plan_with_permit(0)
    assert (len(ledger.slots), planner.hunger) == (1, Hunger.CALLER)
    planner.plan_with_permit(0)
    assert (len(ledger.slots), planner.hunger) == (2, Hunger.NONE)


def test_spares_need_permits_too():
    planner, ledger = make_planner(pool_host_limit=5, pool_min_idle=2)
    planner.plan_with_permit(0)

    assert (len(ledger.slots), planner.hunger) == (1, Hunger.SPARE)


def test_spares_open_a_few_at_a_time_and_only_when_allowed():
    planner, ledger = make_planner(pool_min_idle=5)
    planner.plan(0, spares=False)
    assert not ledger.slots

    planner.plan(0)
    planner.plan(0)
    assert len(ledger.slots) == FEW


def test_spares_pause_after_a_failure_and_then_probe_one_at_a_time():
    planner, ledger = make_planner(pool_min_idle=5)
    ledger.outage.note(Failure.BUSY, 0, 0)
    planner.plan(1)
    assert not ledger.slots and ledger.wake_at == ledger.outage.spares_at

    planner.plan(ledger.wake_at)
    assert len(ledger.slots) == 1


def test_a_pool_with_its_spares_sets_no_timer_for_them():
    planner, ledger = make_planner(pool_min_idle=1)
    idle(ledger)
    ledger.outage.note(Failure.BUSY, 0, 0)
    ledger.wake_at = NEVER
    planner.plan(1)

    assert ledger.wake_at == NEVER


def test_an_unused_or_disposed_pool_opens_no_spares():
    planner, ledger = make_planner(pool_min_idle=1)
    ledger.home = None
    planner.plan(0)

    assert not ledger.slots


def test_a_crowd_opens_no_more_than_the_cap():
    planner, ledger = make_planner(pool_size=1, max_overflow=0)
    queue(ledger), queue(ledger)
    planner.plan(0)

    assert len(ledger.slots) == 1


def test_a_retired_spare_is_not_opened():
    planner, _ = make_planner()
    slot = planner.open_spare(0)
    assert planner.confirm(slot, 0)

    slot.retire("disposed")
    assert not planner.confirm(slot, 0)


@pytest.mark.parametrize("home", [HOME, OTHER_LOOP], ids=["same loop", "other loop"])
def test_a_connect_whose_caller_was_served_passes_to_the_next_without_one(home):
    planner, ledger = make_planner()
    returned = held(ledger)
    _, _, third = queue(ledger), queue(ledger), queue(ledger, home=home)
    planner.plan(0)
    for_first, for_second = ledger.jobs
    for_second.holder = "worker"
    ledger.give_back(returned, 0)

    assert planner.confirm(for_first, 0) == (home is HOME)
    assert for_first.waiter is third


def test_a_connect_stays_with_a_caller_who_still_waits():
    planner, ledger = make_planner()
    _, second = queue(ledger), queue(ledger)
    planner.plan(0)

    assert planner.confirm(ledger.jobs[1], 0)
    assert ledger.jobs[1].waiter is second


def test_a_fatal_error_goes_only_to_the_caller_it_was_for():
    planner, ledger = make_planner()
    first, second = queue(ledger), queue(ledger)
    planner.plan(0)
    error = OSError()

    assert planner.connect_failed(ledger.jobs[1], Failure.FATAL, error, 1)
    assert (first.error, second.error) == (None, error)


def test_a_caller_who_was_served_meanwhile_is_spared_the_error():
    planner, ledger = make_planner()
    returned, waiter = held(ledger), queue(ledger)
    planner.plan(0)
    ledger.give_back(returned, 0)

    assert not planner.connect_failed(ledger.jobs[0], Failure.FATAL, OSError(), 1)
    assert waiter.error is None


@pytest.mark.parametrize("options", [{"pool_connect_retry": 0}, {"pool_timeout": 0}])
def test_one_try_fails_those_who_were_waiting_when_it_began(options):
    planner, ledger = make_planner(**options)
    first, second = queue(ledger), queue(ledger)
    planner.plan(0)
    late, error = queue(ledger, 1), OSError("refused")
    planner.connect_failed(ledger.jobs[0], Failure.DOWN, error, 2)

    assert first.error is error
    assert second.error is not error and second.error.args == error.args
    assert list(ledger.waiters) == [late]


def test_the_late_failure_of_an_abandoned_connect_starts_no_outage():
    planner, ledger = make_planner()
    slot = planner.open_spare(0)
    ledger.remove(slot)
    planner.connect_failed(slot, Failure.DOWN, OSError(), 60)

    assert (ledger.outage.failure, ledger.counters.connect_failures) == (None, 1)
