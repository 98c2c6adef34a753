"""The ledger's decisions, one at a time, with no threads and the time given by hand."""

from unittest.mock import Mock

import pytest

from sqla_smartpool import PoolClosedError
from sqla_smartpool.core.backoff import Failure
from sqla_smartpool.core.slot import (
    CLOSING,
    FRESH,
    GONE,
    GOOD,
    HELD,
    IDLE,
    LOST,
    OPENING,
    RESERVED,
    SUSPECT,
    Reason,
)
from sqla_smartpool.options import JOB_LIMIT, NEVER
from tests.logic.ledgers import (
    HOME,
    OTHER_LOOP,
    Loop,
    check_out,
    checking,
    give_back,
    held,
    idle,
    make_ledger,
    new_ticket,
    new_waiter,
    opening,
    opening_for_itself,
    queue,
)

# Checkout and return


def test_a_newcomer_does_not_take_an_idle_slot_while_anyone_waits():
    ledger = make_ledger()
    idle(ledger)
    queue(ledger, runtime=OTHER_LOOP)

    assert ledger.take(new_ticket(), HOME) is None


def test_a_slot_goes_only_to_its_own_loop():
    ledger = make_ledger()
    slot = held(ledger)
    waiter = queue(ledger, runtime=OTHER_LOOP)
    give_back(ledger, slot, 1)
    assert (waiter.slot, slot.state) == (None, IDLE)

    ledger.waiters.clear()
    assert ledger.take(new_ticket(), OTHER_LOOP) is None


def test_only_a_slot_straight_from_its_connect_skips_the_checks():
    ledger = make_ledger()
    first, second = queue(ledger), queue(ledger)
    slot = idle(ledger)
    assert first.slot is slot and slot.health is FRESH

    give_back(ledger, slot, 1)
    assert second.slot is slot and slot.health is GOOD
    assert idle(ledger).health is GOOD


@pytest.mark.parametrize(
    ("options", "noted"),
    [
        ({}, [False, False, True]),
        ({"pool_host_limit": 2}, [False, True, True]),
        ({"pool_leak_threshold": 60}, [True, True, True]),
    ],
)
def test_the_place_of_a_checkout_is_noted_only_when_it_may_be_needed(options, noted):
    ledger = make_ledger(pool_size=4, max_overflow=0, **options)
    for _ in noted:
        idle(ledger)

    assert [ledger.lend(ledger.take(new_ticket(), HOME), 0, False) for _ in noted] == noted


def test_a_short_use_is_a_sign_of_life():
    ledger = make_ledger(pool_ping_after=0.5)
    slot = held(ledger, 10)
    give_back(ledger, slot, 10.25)

    assert slot.alive_at == slot.used_at == 10.25


def test_a_checkout_that_sent_nothing_is_no_sign_of_life():
    ledger = make_ledger()
    slot = held(ledger, 10)
    give_back(ledger, slot, 10.25, answered=False)

    assert (slot.alive_at, slot.used_at) == (10, 10.25)


def test_only_a_hand_over_shows_that_the_queue_is_moving():
    ledger = make_ledger()
    give_back(ledger, held(ledger), 1)
    assert ledger.handed_over_at == -NEVER

    slot = check_out(ledger, 2)
    queue(ledger, 2)
    give_back(ledger, slot, 3)
    assert ledger.handed_over_at == 3


def test_another_processes_turn_takes_one_slot_that_is_old_enough():
    ledger = make_ledger()
    old, older, young = held(ledger, 1), held(ledger, 0), held(ledger, 9)
    ledger.yield_after_age = 5

    assert [give_back(ledger, slot, 10) for slot in (young, old, older)] == [True, False, True]
    assert old.reason.value == "host limit"


def test_a_slot_that_would_close_on_return_goes_to_a_waiter_instead():
    ledger = make_ledger(pool_idle_timeout=0)
    slot = held(ledger)
    waiter = queue(ledger)

    assert give_back(ledger, slot, 1)
    assert waiter.slot is slot


def test_a_waiter_is_served_even_if_another_loop_has_ended():
    ledger = make_ledger()
    slot, waiter = held(ledger), queue(ledger)
    ledger.end_runtime(OTHER_LOOP, 1)

    assert give_back(ledger, slot, 1)
    assert waiter.slot is slot


def test_a_shelved_slot_is_nobodys():
    # Or a late clean-up for its last checkout would close it.
    ledger = make_ledger()
    slot = held(ledger)
    ticket = slot.holder
    give_back(ledger, slot, 1)

    assert ledger.held_by(ticket) is None


def test_a_shrunken_pool_closes_down_to_its_cap_and_no_further():
    ledger = make_ledger()
    first, second = held(ledger), held(ledger)
    ledger.resize({"pool_size": 1, "max_overflow": 0})
    waiter = queue(ledger)

    assert not give_back(ledger, first, 1)
    ledger.discard(first, Reason.CLOSED, 1)
    assert give_back(ledger, second, 1)
    assert (first.reason.value, waiter.slot) == ("resized", second)


@pytest.mark.parametrize(
    ("options", "kept", "reason"),
    [
        ({"pool_overflow_linger": 0}, [True, True, False], "overflow"),
        ({"pool_idle_timeout": 0, "pool_min_idle": 1}, [True, False, False], "idle"),
        ({"pool_idle_timeout": 0, "pool_min_idle": 2}, [True, True, False], "idle"),
    ],
)
def test_a_zero_time_closes_only_the_surplus(options, kept, reason):
    ledger = make_ledger(pool_size=2, **options)
    slots = [held(ledger) for _ in kept]

    assert [give_back(ledger, slot, 1) for slot in slots] == kept
    assert slots[-1].reason.value == reason


def test_a_slot_that_comes_back_to_a_disposed_pool_closes():
    ledger = make_ledger()
    slot = held(ledger)
    ledger.dispose(Reason.DISPOSED, 0)

    assert not give_back(ledger, slot, 1)
    assert slot.reason.value == "disposed"


def test_a_checkout_calls_for_upkeep_only_when_there_is_some():
    ledger = make_ledger(pool_size=2, pool_min_idle=1)
    idle(ledger)
    ledger.wake_at = 10
    assert not ledger.needs_attention(9)
    assert ledger.needs_attention(10)
    assert ledger.needs_attention(9 - ledger.tick)  # Too far off to notice a stuck rollback.

    check_out(ledger)
    assert ledger.needs_attention(9)
    held(ledger)
    ledger.wake_at = 10
    assert not ledger.needs_attention(9)  # A spare would now be overflow.


# The queue


def test_callers_who_will_get_a_free_slot_do_not_fill_the_queue():
    ledger = make_ledger(pool_size=4, max_overflow=0, pool_max_waiting=1)
    held(ledger)
    opening_for_itself(ledger)
    opening(ledger)
    for _ in range(3):
        assert ledger.has_room_in_queue()
        queue(ledger)

    assert not ledger.has_room_in_queue()


def test_in_an_outage_only_the_prober_is_spared_the_queues_limit():
    ledger = make_ledger(pool_max_waiting=1)
    ledger.backoff.note(Failure.DOWN, 0, 0)
    for _ in range(2):
        assert ledger.has_room_in_queue()
        queue(ledger)

    assert not ledger.has_room_in_queue()


def test_a_closed_pool_queues_nobody():
    ledger = make_ledger()
    ledger.closed = True

    assert isinstance(queue(ledger).error, PoolClosedError)
    assert not ledger.waiters


@pytest.mark.parametrize(
    ("failure", "others", "first", "at_once"),
    [
        (Failure.DOWN, 0, False, True),
        (Failure.DOWN, 1, False, False),
        (Failure.DOWN, 0, True, False),
        (Failure.FULL, 0, False, False),
    ],
)
def test_only_a_lone_newcomer_to_a_down_server_skips_the_backoff(failure, others, first, at_once):
    ledger = make_ledger()
    for _ in range(others):
        queue(ledger)
    ledger.backoff.note(failure, 0, 0)
    ledger.enqueue(new_waiter(), again=first)

    assert (ledger.backoff.retry_at <= 0) == at_once


def test_a_waiter_is_woken_by_its_slot_or_its_error():
    ledger, error = make_ledger(), OSError()
    served, failed = queue(ledger), queue(ledger)
    idle(ledger)
    ledger.fail(failed, error)

    assert served.wake.called and failed.wake.called
    assert failed.error is error and not ledger.waiters


def test_callers_who_queue_again_get_their_old_places_back():
    ledger = make_ledger()
    first, second, late = new_waiter(1), new_waiter(2), queue(ledger, 3)
    ledger.enqueue(first, again=True)
    ledger.enqueue(second, again=True)

    assert list(ledger.waiters) == [first, second, late]


# Jobs


def test_upkeep_is_due_by_the_deadline_of_each_job():
    ledger = make_ledger()
    job = opening(ledger, 10)
    assert ledger.wake_at == 10 + JOB_LIMIT
    assert job.slot.deadline.at == 10 + ledger.options.io_timeout

    ledger.swept()
    ledger.opened(job, 10)
    assert (ledger.wake_at, job.slot.deadline) == (10 + ledger.tick, None)

    ledger.swept()
    ledger.discard(job.slot, Reason.IDLE, 20)
    assert ledger.wake_at == job.slot.deadline.at == 20 + JOB_LIMIT


def test_a_job_is_claimed_once_and_not_after_it_has_been_replaced():
    ledger = make_ledger()
    first, second = (checking(ledger, idle(ledger), 1) for _ in range(2))
    ledger.discard(second.slot, Reason.LOOP_ENDED, 1)

    assert [ledger.claim(job, "worker", 1) for job in (first, first, second)] == [
        True,
        False,
        False,
    ]


@pytest.mark.parametrize(
    "give_up",
    [
        lambda ledger, slot: ledger.time_out(slot, 1),
        lambda ledger, slot: ledger.retire_all(Reason.DISPOSED),
    ],
    ids=["cut", "retired"],
)
def test_a_connect_that_is_of_no_use_is_closed_and_counts_until_then(give_up):
    ledger = make_ledger()
    waiter, job = queue(ledger), opening(ledger)
    give_up(ledger, job.slot)
    ledger.opened(job, 1)

    assert (waiter.slot, job.slot.state) == (None, CLOSING)
    assert list(ledger.slots) == [job.slot] and ledger.pending == [job.slot.holder]
    ledger.remove(job.slot)
    assert ledger.counters.closes.total() == 1


def test_a_late_connection_is_kept_and_the_one_started_in_its_place_is_not():
    ledger = make_ledger(pool_size=1, max_overflow=0)
    waiter, late = queue(ledger), opening(ledger)
    ledger.remove(late.slot)
    successor = opening(ledger, 30)
    ledger.opened(late, 35)
    assert waiter.slot is late.slot

    ledger.opened(successor, 40)
    assert (successor.slot.state, successor.slot.reason) == (CLOSING, Reason.ABANDONED)


def test_a_caller_whose_own_connect_is_retired_keeps_its_turn():
    ledger = make_ledger()
    waiter, job = opening_for_itself(ledger)
    later = queue(ledger, 1)
    ledger.retire(job.slot, Reason.DISPOSED)
    ledger.opened(job, 1)

    assert waiter.slot is waiter.job is None
    assert list(ledger.waiters) == [waiter, later]


def test_a_connect_that_succeeds_ends_the_outage():
    ledger = make_ledger()
    ledger.backoff.note(Failure.DOWN, 0, 0)
    idle(ledger, 1)

    assert ledger.backoff.failure is None


def test_a_callers_own_connect_has_no_deadline_and_goes_to_nobody_else():
    ledger = make_ledger()
    (waiter, job), later = opening_for_itself(ledger), queue(ledger)
    assert job.slot.deadline is None
    ledger.opened(job, 1)

    assert (job.slot.state, job.slot.holder, later.slot) == (RESERVED, waiter.ticket, None)


def test_a_caller_who_passes_its_connect_on_takes_whatever_is_ready_first():
    ledger = make_ledger()
    returned = held(ledger)
    waiter, job = opening_for_itself(ledger)
    ledger.pass_to_worker(job, "arguments", 1)
    give_back(ledger, returned, 2)

    assert waiter.slot is returned
    assert [rest.arguments for rest in ledger.take_pending()] == ["arguments"]


def test_the_first_reason_to_close_stands():
    ledger = make_ledger()
    young, old = idle(ledger), idle(ledger)
    ledger.discard(young, Reason.IDLE, 1)
    ledger.discard(old, Reason.CLOSED, old.expires_at)

    assert (young.reason, old.reason) == (Reason.IDLE, Reason.RECYCLED)


def test_with_no_recycling_a_connection_never_comes_up_for_renewal():
    slot = idle(make_ledger(pool_recycle=NEVER))

    assert slot.renew_at == slot.expires_at == NEVER


def test_a_connect_keeps_an_expiry_that_was_set_meanwhile():
    ledger = make_ledger()
    job = opening(ledger)
    ledger.retire_all(Reason.READ_ONLY, 5)
    assert ledger.wake_at <= 5
    ledger.opened(job, 1)

    assert (job.slot.state, job.slot.expires_at) == (IDLE, 5)


def test_a_connect_that_never_succeeded_is_no_close():
    ledger = make_ledger()
    slot = opening(ledger).slot
    ledger.discard(slot, Reason.INTERRUPTED, 1)
    ledger.remove(slot)

    assert not ledger.counters.closes


def test_a_replacement_retires_the_old_connection_at_once():
    ledger = make_ledger()
    old = idle(ledger)
    new = opening(ledger, 10, replaces=old)
    ledger.swept()
    ledger.opened(new, 11)

    assert old.expires_at <= ledger.wake_at == 11


def test_a_check_that_was_given_up_on_and_ends_late_counts_as_one_close():
    ledger = make_ledger()
    job = checking(ledger, idle(ledger), 1)
    ledger.remove(job.slot)
    ledger.checked(job, 2)
    ledger.remove(job.slot)

    assert ledger.counters.closes == {"dead": 1}


def test_a_slot_that_began_to_close_during_its_check_closes_once():
    ledger = make_ledger()
    job = checking(ledger, idle(ledger), 1)
    ledger.take_pending()
    ledger.discard(job.slot, Reason.LOOP_ENDED, 1)
    ledger.checked(job, 2)

    assert ledger.pending == [job.slot.holder]


def test_a_ping_clears_suspicion_but_is_not_a_use():
    ledger = make_ledger()
    old, new = idle(ledger, 1), idle(ledger, 2)
    ledger.suspect(old)
    job = checking(ledger, old, 3)
    assert ledger.pinged(old, True, 3, 4)
    ledger.checked(job, 4)

    assert (old.health, old.alive_at) == (GOOD, 4)
    assert list(ledger.idle) == [old, new]


def test_a_checked_slot_goes_to_a_waiter():
    ledger = make_ledger()
    job = checking(ledger, idle(ledger), 1)
    waiter = queue(ledger, 1)
    ledger.checked(job, 2)

    assert waiter.slot is job.slot


def test_watchers_hear_of_each_job_that_ends():
    ledger, watcher = make_ledger(), Mock()
    good, bad = opening(ledger), opening(ledger)
    ledger.watch(watcher, True)
    ledger.opened(good, 1)
    ledger.remove(bad.slot)

    assert watcher.call_count == 2


# Whole generations


@pytest.mark.parametrize("silent", [False, True])
def test_a_death_casts_doubt_only_on_those_not_heard_from_since(silent):
    ledger = make_ledger()
    older, dead = idle(ledger, 1), held(ledger, 2)
    newer, unborn = idle(ledger, 3), opening(ledger, 1).slot
    if silent:
        ledger.time_out(dead, 4)
    ledger.swept()
    # An answer that comes as the socket is cut is of no use.
    assert not ledger.pinged(dead, silent, 2, 4)

    assert (older.health, newer.health, unborn.health) == (LOST if silent else SUSPECT, GOOD, GOOD)
    assert (older.expires_at <= 4) == silent
    assert ledger.wake_at == 4


@pytest.mark.parametrize("silent", [False, True])
def test_a_suspects_death_is_news_only_if_it_was_silent(silent):
    ledger = make_ledger()
    other, dead = idle(ledger, 1), held(ledger, 2)
    ledger.suspect(dead)
    if silent:
        ledger.time_out(dead, 3)
    ledger.pinged(dead, False, 2, 3)

    assert (other.health is not GOOD) == silent


def test_retiring_everything_brings_upkeep_forward():
    ledger = make_ledger()
    idle(ledger)
    ledger.swept()
    ledger.retire_all(Reason.READ_ONLY, 3)

    assert ledger.wake_at == 3


def test_the_end_of_one_loop_leaves_the_others_connections_and_spares_alone():
    ledger, second = make_ledger(), Loop()
    slot = held(ledger)
    ledger.leave_queue(queue(ledger, runtime=second))
    ledger.end_runtime(second, 1)

    assert give_back(ledger, slot, 2)
    assert ledger.spares_runtime is HOME


@pytest.mark.parametrize(("began", "revived"), [(4, False), (6, True)])
def test_only_a_checkout_that_began_after_a_dispose_undoes_it(began, revived):
    ledger = make_ledger()
    ledger.dispose(Reason.DISPOSED, 5)
    queue(ledger, began)

    assert (ledger.spares_runtime is HOME) == (ledger.disposed_at is None) == revived


def test_a_snapshot_has_the_peaks_and_the_times_and_stays_as_it_was():
    ledger = make_ledger()
    waiters, jobs = [queue(ledger) for _ in range(3)], [opening(ledger) for _ in range(3)]
    for job, waited in zip(jobs, [2, 4, 1], strict=True):
        ledger.opened(job, 10)
        ledger.lend(job.slot, waited, True)
    for waiter, hold in zip(waiters, [3, 5, 2], strict=True):
        ledger.give_back(waiter.slot, hold, True, 10 + hold)
    ledger.discard(jobs[0].slot, Reason.IDLE, 20)
    checking(ledger, jobs[1].slot, 20)
    ledger.lend(slot := ledger.take(new_ticket(), HOME), 0, True)
    ledger.give_back(slot, 0, True, 20)
    queue(ledger, 20)

    stats = ledger.snapshot()
    ledger.remove(jobs[0].slot)

    assert (stats.in_use, stats.idle, stats.closing, stats.waiting) == (0, 2, 1, 1)
    assert stats.peak_in_use == stats.peak_idle == stats.peak_opening == stats.peak_waiting == 3
    assert (stats.connects, stats.checkouts, stats.returns, stats.pings_saved) == (3, 4, 4, 1)
    assert (stats.wait_seconds, stats.longest_wait) == (7, 4)
    assert (stats.hold_seconds, stats.longest_hold) == (10, 5)
    assert stats.closes == {}


def test_a_pool_with_no_cap_has_a_snapshot():
    assert make_ledger(pool_size=0).snapshot().cap is None


# Recovery from an interruption. Each test leaves the ledger as some cut-off change would.


def test_repair_finishes_a_removal_and_offers_again_only_jobs_that_no_worker_has():
    ledger = make_ledger()
    gone, claimed = opening(ledger), opening(ledger)
    sent, dropped = ledger.add(HOME, 0), ledger.add(HOME, 0)
    ledger.take_pending()
    ledger.mark_sent(sent)
    gone.slot.state = GONE
    ledger.repair()

    assert list(ledger.working.values()) == [claimed, sent, dropped]
    assert list(ledger.slots) == list(ledger.working)
    assert ledger.pending == [dropped]


@pytest.mark.parametrize("how_far", ["out of the stack", "to its holder", "back from its holder"])
def test_repair_shelves_a_slot_that_was_on_its_way(how_far):
    ledger = make_ledger()
    slot, ticket = idle(ledger), new_ticket()
    ledger.take(ticket, HOME)
    slot.state = RESERVED if how_far == "back from its holder" else IDLE
    slot.holder = ticket if how_far == "to its holder" else None
    ledger.repair()

    assert (slot.state, list(ledger.idle)) == (IDLE, [slot])
    assert ledger.held_by(ticket) is None


@pytest.mark.parametrize("outcome", ["slot", "error"])
def test_repair_wakes_a_waiter_that_was_half_served(outcome):
    ledger = make_ledger()
    slot = held(ledger)
    first, second = queue(ledger), queue(ledger)
    if outcome == "slot":
        slot.holder = first.ticket
    else:
        first.error = OSError()
    ledger.repair()

    assert first.wake.called and getattr(first, outcome)
    assert list(ledger.waiters) == [second]


def test_an_interrupted_return_leaves_the_ledger_whole():
    ledger = make_ledger()
    slot = held(ledger)
    waiter = queue(ledger)
    waiter.wake.side_effect = [KeyboardInterrupt, None]

    with pytest.raises(KeyboardInterrupt):
        give_back(ledger, slot, 1)
    assert waiter.wake.call_count == 2 and not ledger.waiters


@pytest.mark.parametrize(
    ("state", "connected", "ends"),
    [
        (RESERVED, True, IDLE),
        (HELD, True, CLOSING),
        (OPENING, True, CLOSING),
        (OPENING, False, GONE),
    ],
)
def test_reclaim_keeps_only_an_untouched_connection(state, connected, ends):
    ledger = make_ledger()
    if state is OPENING:
        slot = opening(ledger).slot
        ledger.attach(slot, slot.record if connected else None)
    else:
        idle(ledger)
        slot = check_out(ledger) if state is HELD else ledger.take(new_ticket(), HOME)
    ledger.reclaim(slot.holder, 1)

    assert slot.state is ends


def test_a_slot_that_was_handed_over_but_never_used_is_kept():
    ledger = make_ledger()
    slot = held(ledger)
    waiter = queue(ledger)
    give_back(ledger, slot, 1)
    ledger.reclaim(waiter.ticket, 1)

    assert slot.state is IDLE


# Advisory locks


@pytest.mark.parametrize(("options", "kept"), [({}, True), ({"pool_recycle": 1800}, False)])
def test_a_pinned_slot_outlives_the_default_lifetime_but_not_one_that_was_asked_for(options, kept):
    ledger = make_ledger(**options)
    slot = held(ledger)
    ledger.pin(slot, True)

    assert give_back(ledger, slot, 5000) == kept
    ledger.pin(slot, False)
    assert slot.expires_at <= 1800


@pytest.mark.parametrize(
    ("reasons", "kept"),
    [
        ([Reason.READ_ONLY], True),
        ([Reason.READ_ONLY, Reason.DISPOSED], False),
        ([Reason.DEAD], False),
    ],
)
def test_pinning_undoes_only_a_retirement_that_was_the_pools_own_idea(reasons, kept):
    ledger = make_ledger()
    slot = held(ledger)
    for reason in reasons:
        ledger.retire(slot, reason)
    ledger.pin(slot, True)

    assert give_back(ledger, slot, 1) == kept
