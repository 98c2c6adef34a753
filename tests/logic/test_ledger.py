"""The ledger's decisions, one at a time, with no threads and the time given by hand."""

from contextvars import Context
from unittest.mock import Mock

import pytest

from sqla_smartpool import PoolClosedError
from sqla_smartpool.core.backoff import Failure
from sqla_smartpool.core.ledger import Ledger
from sqla_smartpool.core.slot import CHECKING, CLOSING, GONE, HELD, IDLE, OPENING, Waiter
from sqla_smartpool.options import JOB_LIMIT, NEVER, Options
from sqla_smartpool.stats import Counters

HOME, OTHER_LOOP = object(), object()


def make_ledger(**options):
    ledger = Ledger(Options(**options), Counters())
    ledger.home = HOME
    return ledger


def queue(ledger, now=0, home=HOME, deadline=NEVER):
    waiter = Waiter(object(), home, Mock(), Context(), now, deadline)
    ledger.enqueue(waiter)
    return waiter


def opening(ledger, now=0, home=HOME):
    slot = ledger.add(home, now)
    slot.holder, slot.record = "worker", Mock()
    return slot


def opening_for_itself(ledger):
    waiter, slot = queue(ledger), opening(ledger)
    slot.waiter = waiter
    ledger.grant(waiter, slot)
    return waiter, slot


def idle(ledger, now=0, home=HOME):
    slot = opening(ledger, now, home)
    ledger.opened(slot, now)
    return slot


def check_out(ledger, now=0):
    slot = ledger.take(object(), HOME)
    ledger.lend(slot, now, now, False)
    return slot


def held(ledger, now=0):
    idle(ledger, now)
    return check_out(ledger, now)


# Checkout and return


def test_a_newcomer_does_not_take_an_idle_slot_while_anyone_waits():
    ledger = make_ledger()
    idle(ledger)
    queue(ledger, home=OTHER_LOOP)

    assert ledger.take(object(), HOME) is None


def test_a_slot_goes_only_to_its_own_loop():
    ledger = make_ledger()
    slot = held(ledger)
    waiter = queue(ledger, home=OTHER_LOOP)
    ledger.give_back(slot, 1)
    assert (waiter.slot, slot.state) == (None, IDLE)

    ledger.waiters.clear()
    assert ledger.take(object(), OTHER_LOOP) is None


def test_only_a_slot_straight_from_its_connect_skips_the_checks():
    ledger = make_ledger()
    first, second = queue(ledger), queue(ledger)
    slot = idle(ledger)
    assert first.slot is slot and slot.fresh

    ledger.give_back(slot, 1)
    assert second.slot is slot and not slot.fresh
    assert not idle(ledger).fresh


def test_each_checkout_can_be_reported_as_a_leak_afresh():
    ledger = make_ledger(pool_leak_threshold=1)
    slot = held(ledger)
    slot.site, slot.leak_reported = ("app.py", 1, "view"), True
    ledger.give_back(slot, 2)
    check_out(ledger, 3)

    assert (slot.site, slot.leak_reported) == (None, False)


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

    assert [ledger.lend(ledger.take(object(), HOME), 0, 0, False) for _ in noted] == noted


def test_a_short_use_is_a_sign_of_life():
    ledger = make_ledger(pool_ping_after=0.5)
    slot = held(ledger, 10)
    ledger.give_back(slot, 10.25)

    assert slot.heard_at == slot.used_at == 10.25


def test_only_a_hand_over_shows_that_the_queue_is_moving():
    ledger = make_ledger()
    ledger.give_back(held(ledger), 1)
    assert ledger.handed_over_at == -NEVER

    slot = check_out(ledger, 2)
    queue(ledger, 2)
    ledger.give_back(slot, 3)
    assert ledger.handed_over_at == 3


def test_another_processes_turn_takes_one_slot_that_is_old_enough():
    ledger = make_ledger()
    old, older, young = held(ledger, 1), held(ledger, 0), held(ledger, 9)
    ledger.turn = 5

    assert [ledger.give_back(slot, 10) for slot in (young, old, older)] == [True, False, True]
    assert old.reason == "host limit"


def test_a_slot_that_would_close_on_return_goes_to_a_waiter_instead():
    ledger = make_ledger(pool_idle_timeout=0)
    slot = held(ledger)
    waiter = queue(ledger)

    assert ledger.give_back(slot, 1)
    assert waiter.slot is slot


def test_a_waiter_is_served_even_if_the_pools_last_loop_has_ended():
    ledger = make_ledger()
    slot, waiter = held(ledger), queue(ledger)
    ledger.home = None

    assert ledger.give_back(slot, 1)
    assert waiter.slot is slot


def test_a_shelved_slot_is_nobodys():
    # Or a late clean-up for its last checkout would close it.
    ledger = make_ledger()
    slot = held(ledger)
    ticket = slot.holder
    ledger.give_back(slot, 1)

    assert ledger.held_by(ticket) is None


def test_a_shrunken_pool_closes_down_to_its_cap_and_no_further():
    ledger = make_ledger()
    first, second = held(ledger), held(ledger)
    ledger.configure(Options(pool_size=1, max_overflow=0))
    waiter = queue(ledger)

    assert not ledger.give_back(first, 1)
    ledger.discard(first, "closed", 1)
    assert ledger.give_back(second, 1)
    assert (first.reason, waiter.slot) == ("resized", second)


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

    assert [ledger.give_back(slot, 1) for slot in slots] == kept
    assert slots[-1].reason == reason


def test_a_slot_that_comes_back_to_a_disposed_pool_closes():
    ledger = make_ledger()
    slot = held(ledger)
    ledger.home = None

    assert not ledger.give_back(slot, 1)
    assert slot.reason == "disposed"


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
    ledger.outage.note(Failure.DOWN, 0, 0)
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
        (Failure.BUSY, 0, False, False),
    ],
)
def test_only_a_lone_newcomer_to_a_down_server_skips_the_backoff(failure, others, first, at_once):
    ledger = make_ledger()
    for _ in range(others):
        queue(ledger)
    ledger.outage.note(failure, 0, 0)
    ledger.enqueue(Waiter(object(), HOME, Mock(), Context(), 0, NEVER), first=first)

    assert (ledger.outage.retry_at <= 0) == at_once


def test_a_waiter_is_woken_by_its_slot_or_its_error():
    ledger, error = make_ledger(), OSError()
    served, failed = queue(ledger), queue(ledger)
    idle(ledger)
    ledger.fail(failed, error)

    assert served.wake.called and failed.wake.called
    assert failed.error is error and not ledger.waiters


# Jobs


def test_upkeep_is_due_by_the_deadline_of_each_job():
    ledger = make_ledger()
    slot = opening(ledger, 10)
    assert ledger.wake_at == 10 + JOB_LIMIT

    ledger.wake_at = NEVER
    ledger.opened(slot, 10)
    assert (ledger.wake_at, slot.deadline) == (10 + ledger.tick, NEVER)

    ledger.wake_at = NEVER
    ledger.discard(slot, "idle", 20)
    assert ledger.wake_at == slot.deadline == 20 + JOB_LIMIT


@pytest.mark.parametrize(
    "give_up",
    [
        lambda ledger, slot: ledger.remove(slot),
        lambda ledger, slot: setattr(slot, "lost", True),
        lambda ledger, slot: ledger.retire_all("disposed"),
    ],
    ids=["removed", "cut", "retired"],
)
def test_a_connect_that_was_given_up_on_is_closed_and_counts_until_then(give_up):
    ledger = make_ledger()
    waiter, slot = queue(ledger), opening(ledger)
    give_up(ledger, slot)
    ledger.opened(slot, 1)

    assert (waiter.slot, slot.state) == (None, CLOSING)
    assert ledger.slots == {slot} and ledger.jobs == [slot]
    ledger.remove(slot)
    assert ledger.counters.closes.total() == 1


def test_a_caller_whose_own_connect_is_retired_keeps_its_turn():
    ledger = make_ledger()
    waiter, slot = opening_for_itself(ledger)
    later = queue(ledger)
    slot.retire("disposed")
    ledger.opened(slot, 1)

    assert waiter.slot is None
    assert list(ledger.waiters) == [waiter, later]


def test_a_connect_that_succeeds_ends_the_outage():
    ledger = make_ledger()
    ledger.outage.note(Failure.DOWN, 0, 0)
    idle(ledger, 1)

    assert ledger.outage.failure is None


def test_a_callers_own_connect_is_not_offered_to_the_next_waiter():
    ledger = make_ledger()
    (waiter, slot), later = opening_for_itself(ledger), queue(ledger)
    ledger.opened(slot, 1)

    assert (slot.state, slot.holder, later.slot) == (HELD, waiter.ticket, None)


def test_the_first_reason_to_close_stands():
    ledger = make_ledger()
    young, old = idle(ledger), idle(ledger)
    ledger.discard(young, "idle", 1)
    ledger.discard(old, "closed", old.expires_at)

    assert (young.reason, old.reason) == ("idle", "recycled")


def test_with_no_recycling_a_connection_never_comes_up_for_renewal():
    slot = idle(make_ledger(pool_recycle=NEVER))

    assert slot.renew_at == slot.expires_at == NEVER


def test_a_connect_keeps_an_expiry_that_was_set_meanwhile():
    ledger = make_ledger()
    slot = opening(ledger)
    ledger.retire_all("read only", 5)
    assert ledger.wake_at <= 5
    ledger.opened(slot, 1)

    assert (slot.state, slot.expires_at) == (IDLE, 5)


def test_a_connect_that_never_succeeded_is_no_close():
    ledger = make_ledger()
    slot = opening(ledger)
    ledger.discard(slot, "interrupted", 1)
    ledger.remove(slot)

    assert not ledger.counters.closes


def test_a_replacement_retires_the_old_connection_at_once():
    ledger = make_ledger()
    old, new = idle(ledger), opening(ledger, 10)
    new.replaces, ledger.wake_at = old, NEVER
    ledger.opened(new, 11)

    assert old.expires_at <= ledger.wake_at == 11
    assert new.replaces is None


def test_a_slot_lets_go_of_its_caller_when_its_job_ends():
    # A waiter holds its caller's whole context.
    ledger = make_ledger()
    (_, good), (_, bad) = opening_for_itself(ledger), opening_for_itself(ledger)
    ledger.opened(good, 1)
    ledger.remove(bad)

    assert good.waiter is bad.waiter is bad.holder is None


def test_a_ping_that_was_given_up_on_and_ends_late_counts_as_one_close():
    ledger = make_ledger()
    slot = idle(ledger)
    ledger.start_job(slot, CHECKING, 1)
    ledger.remove(slot)
    ledger.discard(slot, "dead", 2)
    ledger.remove(slot)

    assert ledger.counters.closes == {"dead": 1}


def test_a_ping_clears_suspicion_but_is_not_a_use():
    ledger = make_ledger()
    old, new = idle(ledger, 1), idle(ledger, 2)
    old.suspect = True
    ledger.start_job(old, CHECKING, 3)
    ledger.passed(old, 4)

    assert (old.suspect, old.heard_at) == (False, 4)
    assert list(ledger.idle) == [old, new]


def test_a_pinged_slot_goes_to_a_waiter():
    ledger = make_ledger()
    slot = idle(ledger)
    ledger.start_job(slot, CHECKING, 1)
    waiter = queue(ledger, 1)
    ledger.passed(slot, 2)

    assert waiter.slot is slot


def test_watchers_hear_of_each_job_that_ends():
    ledger, watcher = make_ledger(), Mock()
    good, bad = opening(ledger), opening(ledger)
    ledger.watchers.add(watcher)
    ledger.opened(good, 1)
    ledger.remove(bad)

    assert watcher.call_count == 2


# Whole generations


@pytest.mark.parametrize("silent", [False, True])
def test_a_death_casts_doubt_only_on_those_not_heard_from_since(silent):
    ledger = make_ledger()
    older, dead = idle(ledger, 1), held(ledger, 2)
    newer, unborn = idle(ledger, 3), opening(ledger, 1)
    dead.lost, ledger.wake_at = silent, NEVER
    ledger.found_dead(dead, 4)

    assert older.suspect and not newer.suspect and not unborn.suspect
    assert older.lost == (older.expires_at <= 4) == silent
    assert ledger.wake_at == 4


@pytest.mark.parametrize("silent", [False, True])
def test_a_suspects_death_is_news_only_if_it_was_silent(silent):
    ledger = make_ledger()
    other, dead = idle(ledger, 1), held(ledger, 2)
    dead.suspect, dead.lost = True, silent
    ledger.found_dead(dead, 3)

    assert other.suspect == silent


def test_retiring_everything_brings_upkeep_forward():
    ledger = make_ledger()
    idle(ledger)
    ledger.wake_at = NEVER
    ledger.retire_all("read only", 3)

    assert ledger.wake_at == 3


def test_a_snapshot_has_the_peaks_and_the_times_and_stays_as_it_was():
    ledger = make_ledger()
    waiters, slots = [queue(ledger) for _ in range(3)], [opening(ledger) for _ in range(3)]
    for slot, waited in zip(slots, [2, 4, 1], strict=True):
        ledger.opened(slot, 10)
        ledger.lend(slot, 10 - waited, 10, waited == 1)
    for waiter, hold in zip(waiters, [3, 5, 2], strict=True):
        ledger.give_back(waiter.slot, 10 + hold)
    ledger.discard(slots[0], "idle", 20)
    ledger.start_job(slots[1], CHECKING, 20)
    ledger.give_back(check_out(ledger, 20), 20)
    queue(ledger, 20)

    stats = ledger.snapshot()
    ledger.remove(slots[0])

    assert (stats.in_use, stats.idle, stats.closing, stats.waiting) == (0, 2, 1, 1)
    assert stats.peak_in_use == stats.peak_idle == stats.peak_opening == stats.peak_waiting == 3
    assert (stats.connects, stats.checkouts, stats.returns, stats.pings_saved) == (3, 4, 4, 1)
    assert (stats.wait_seconds, stats.longest_wait) == (7, 4)
    assert (stats.hold_seconds, stats.longest_hold) == (10, 5)
    assert stats.closes == {}


def test_a_pool_with_no_cap_has_a_snapshot():
    assert make_ledger(pool_size=0).snapshot().cap is None


# Recovery from an interruption. Each test leaves the ledger as some cut-off change would.


def test_repair_finishes_a_removal_and_offers_again_only_unclaimed_jobs():
    ledger = make_ledger()
    gone, claimed, unclaimed = opening(ledger), opening(ledger), ledger.add(HOME, 0)
    gone.state = GONE
    ledger.repair()

    assert ledger.slots == ledger.working == {claimed, unclaimed}
    assert ledger.jobs == [unclaimed]


def test_repair_undoes_half_a_take():
    ledger = make_ledger()
    slot, ticket = idle(ledger), object()
    ledger.take(ticket, HOME)
    slot.state = IDLE
    ledger.repair()

    assert list(ledger.idle) == [slot]
    assert ledger.held_by(ticket) is None


@pytest.mark.parametrize("dirty", [False, True])
def test_repair_shelves_a_slot_that_nobody_holds_but_never_lends_a_dirty_one(dirty):
    ledger = make_ledger()
    slot = held(ledger)
    slot.holder, slot.dirty = None, dirty
    ledger.repair()

    assert (slot.state, list(ledger.idle)) == (IDLE, [slot])
    assert (slot.expires_at <= 0) == dirty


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
        ledger.give_back(slot, 1)
    assert waiter.wake.call_count == 2 and not ledger.waiters


@pytest.mark.parametrize(
    ("state", "dirty", "connected", "ends"),
    [
        (HELD, False, True, IDLE),
        (HELD, True, True, CLOSING),
        (OPENING, False, True, CLOSING),
        (OPENING, False, False, GONE),
    ],
)
def test_reclaim_keeps_only_an_untouched_connection(state, dirty, connected, ends):
    ledger = make_ledger()
    slot = held(ledger) if state is HELD else opening(ledger)
    slot.dirty, slot.record = dirty, slot.record if connected else None
    ledger.reclaim(slot.holder, 1)

    assert slot.state is ends


def test_reclaim_finds_a_slot_that_a_checkout_had_only_unshelved():
    ledger = make_ledger()
    slot = idle(ledger)
    ledger.idle.clear()
    ledger.reclaim(object(), 1)

    assert list(ledger.idle) == [slot]


def test_a_slot_that_was_handed_over_but_never_used_is_kept():
    ledger = make_ledger()
    slot = held(ledger)
    waiter = queue(ledger)
    ledger.give_back(slot, 1)
    ledger.reclaim(waiter.ticket, 1)

    assert slot.state is IDLE
