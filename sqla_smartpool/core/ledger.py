"""Who holds which slot, and who is next. Nothing else changes a slot, a job or the queue.

It has no I/O, clock or lock: the manager holds the lock around each call, and passes the time in.
Whenever that lock is free:

- A slot counts against the cap from `add` to `remove`, whatever its state.
- `idle` holds the IDLE slots, most recently used last. `working` holds those that have a job.
  The rest belong to checkouts.
- While anyone waits, a slot goes out only to the first waiter, or to the caller who opened it.
  After a deadlock, holders move to the front of the queue.

A signal handler can raise between any two lines here. So each slot's `state` and `holder` are
the truth, and `repair` rebuilds everything else from them.
"""

from __future__ import annotations

import dataclasses
import random
from collections import OrderedDict, deque
from collections.abc import Callable, Iterable, Mapping
from itertools import takewhile
from operator import attrgetter
from typing import TYPE_CHECKING, Any

from sqla_smartpool.core.backoff import Backoff, Failure
from sqla_smartpool.core.slot import (
    CHECKING,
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
    Deadline,
    Job,
    Reason,
    Slot,
    State,
    Ticket,
    Waiter,
)
from sqla_smartpool.errors import PoolClosedError
from sqla_smartpool.options import DEFAULT_LIFETIME, JOB_LIMIT, NEVER, PATIENCE, Options
from sqla_smartpool.stats import Counters, PoolStats

if TYPE_CHECKING:
    from sqla_smartpool.runtime.loops import Runtime
    from sqla_smartpool.sqla.record import Record

_jitter = random.SystemRandom()
_LINGER_WHEN_FULL = 0.1  # Long enough for the gap between two statements of one task.
_NO_TICKET = Ticket(Ticket)
# The pool's own ideas, which neither the user nor the server asked for. A pinned slot is spared.
_BY_CHOICE = {
    Reason.SERVER_FULL,
    Reason.RECYCLED,
    Reason.READ_ONLY,
    Reason.LISTENERS_CHANGED,
    Reason.HOST_LIMIT,
}


class Ledger:
    def __init__(self, options: Options, counters: Counters) -> None:
        self.counters = counters
        self.slots: dict[Slot, None] = {}  # A set that keeps its order.
        self.idle: deque[Slot] = deque()
        self.working: dict[Slot, Job] = {}
        self.waiters: OrderedDict[Waiter, None] = OrderedDict()
        self.pending: list[Job] = []  # Jobs that nobody has been asked to run yet.
        self.watchers: set[Callable[[], None]] = set()  # Woken when a job ends.
        self.backoff = Backoff(options.pool_connect_retry)
        self.spares_runtime: Runtime | None = None  # Where spares open. None: they don't.
        self.disposed_at: float | None = None  # Set until a later checkout uses the pool again.
        self.closed = False
        self.wake_at = NEVER  # When upkeep is next due.
        self.handed_over_at = -NEVER  # When a returned connection last went to a waiter.
        # After a deadlock, holders go first and the last slot is kept for them, until this time.
        self.holders_first_until: float | None = None
        self.slowest_connect: float | None = None
        # Set while another process waits for the host limit. The next returned connection that
        # is older than this is closed, to free its slot.
        self.yield_after_age = NEVER
        self._configure(options)

    def _configure(self, options: Options) -> None:
        self.options = options
        self.size, self.cap, self.tick = options.size, options.cap, options.tick
        self._next_out = -1 if options.pool_use_lifo else 0
        # With up to this many slots, none is surplus at its return, so `give_back` needn't ask.
        self._keep_freely = self.cap if options.pool_overflow_linger else self.size
        if not options.pool_idle_timeout:
            self._keep_freely = 0
        # With more than this many in use, a checkout notes where it was made.
        self._crowded = min(self.cap, options.pool_host_limit or NEVER) / 2
        if options.pool_leak_threshold < NEVER:
            self._crowded = 0

    # Checkout and return

    def take(self, ticket: Ticket, runtime: Runtime) -> Slot | None:
        """An idle slot, if one can go out without overtaking anybody."""
        if self.waiters or not self.idle:
            return None
        slot = self.idle[self._next_out]
        if slot.runtime is not runtime:
            return None
        # In this order, an interruption can hide the slot until `repair`, but not lend it twice.
        del self.idle[self._next_out]
        slot.holder = ticket
        slot.state = RESERVED
        return slot

    def lend(self, slot: Slot, waited: float, checks: bool) -> bool:
        """A checkout has succeeded. True if it is worth noting where it was made."""
        slot.state = HELD
        counters = self.counters
        counters.checkouts += 1
        counters.pings_saved += checks and slot.health is not FRESH
        if waited:
            counters.wait_seconds += waited
            if waited > counters.longest_wait:
                counters.longest_wait = waited
        in_use = len(self.slots) - len(self.idle) - len(self.working)
        if in_use > counters.peak_in_use:
            counters.peak_in_use = in_use
        return in_use > self._crowded

    def give_back(
        self, slot: Slot, held: float, answered: bool, now: float, saved: int = 0
    ) -> bool:
        """A checkout has ended. False if its holder should close the connection instead.

        `answered` says that the holder ran a statement, which shows that the connection works.
        `saved` counts its saved round trips.
        """
        counters = self.counters
        counters.returns += 1
        counters.round_trips_saved += saved
        counters.hold_seconds += held
        if held > counters.longest_hold:
            counters.longest_hold = held
        slot.used_at, slot.surveyed = now, False
        if answered:  # After a long hold, it may have lain quiet ever since the start.
            slot.alive_at = now if held < self.options.pool_ping_after else now - held
        if now - slot.opened_at > self.yield_after_age and not slot.pinned:
            self.yield_after_age = NEVER
            self.retire(slot, Reason.HOST_LIMIT)
        elif self.disposed_at is not None or len(self.slots) > self._keep_freely:
            surplus_at, reason = self.surplus(slot)
            if surplus_at <= now:
                self.retire(slot, reason)
        if slot.expires_at <= now:
            return False
        if self.waiters:
            self.handed_over_at = now
        if slot.health is FRESH:
            slot.health = GOOD
        try:
            self._offer(slot)
        except BaseException:
            self.repair()
            raise
        return True

    def _offer(self, slot: Slot) -> None:
        """Hand a good connection to the longest waiter, or else make it idle."""
        slot.state = RESERVED
        slot.holder = None
        if self.waiters:
            waiter = next(iter(self.waiters))
            held_back = self.holders_first_until and self.holds_back(waiter, self.in_use)
            if waiter.runtime is slot.runtime and not held_back:
                self.grant(waiter, slot)
                return
        if slot.health is FRESH:
            slot.health = GOOD
        slot.state = IDLE
        self.idle.append(slot)
        if len(self.idle) > self.counters.peak_idle:
            self.counters.peak_idle = len(self.idle)

    def surplus(self, slot: Slot) -> tuple[float, Reason]:
        """From when an unused slot is one too many, and why."""
        options = self.options
        if self._count_open() > self.cap and not slot.pinned:
            return -NEVER, Reason.RESIZED
        if self.waiters or (slot.pinned and self.disposed_at is None):
            return NEVER, Reason.IDLE
        if self.disposed_at is not None:
            return -NEVER, Reason.DISPOSED
        others_idle = len(self.idle) - (slot.state is IDLE)
        # With no time to linger, the rule is QueuePool's: keep `pool_size` idle connections.
        others = self._count_open() - 1 if options.pool_overflow_linger else others_idle
        overflow_in = options.pool_overflow_linger if others >= self.size else NEVER
        idle_in = options.pool_idle_timeout if others_idle >= options.pool_min_idle else NEVER
        is_tight = slot.used_at < self.backoff.full_until and others_idle >= options.pool_min_idle
        if is_tight and min(overflow_in, idle_in) > _LINGER_WHEN_FULL:
            return slot.used_at + _LINGER_WHEN_FULL, Reason.SERVER_FULL
        if overflow_in <= idle_in:
            return slot.used_at + overflow_in, Reason.OVERFLOW
        return slot.used_at + idle_in, Reason.IDLE

    # The queue

    def has_room_in_queue(self) -> bool:
        """Waiters that a free slot will serve don't count against the queue's limit."""
        limit = self.options.pool_max_waiting if self.options.pool_timeout else 0
        if limit == NEVER:
            return True
        free = max(0, self.cap - self.in_use - sum(job.by_caller for job in self.working.values()))
        return len(self.waiters) < limit + (min(free, 1) if self.backoff.failure else free)

    def enqueue(self, waiter: Waiter, *, again: bool = False) -> None:
        """`again` is for a caller whose turn had come. It gets its old place back."""
        waiter.slot = waiter.job = None
        if self.closed:
            waiter.error = PoolClosedError()
            return
        if not self.waiters and not again:
            self.backoff.skip_pause()
            self.end_holders_first()
        self.activate(waiter.runtime, waiter.since)
        self.waiters[waiter] = None
        if again:
            earlier = list(takewhile(lambda other: other.since < waiter.since, self.waiters))
            self._move_to_front([*earlier, waiter])
        if self.holders_first_until and self.is_holder(waiter.caller):
            self.holders_first_until = max(self.holders_first_until, waiter.since + PATIENCE)
            self._move_to_front([waiter])
        if len(self.waiters) > self.counters.peak_waiting:
            self.counters.peak_waiting = len(self.waiters)

    def _move_to_front(self, waiters: list[Waiter]) -> None:
        for waiter in reversed(waiters):
            self.waiters.move_to_end(waiter, last=False)

    def grant(self, waiter: Waiter, slot: Slot) -> None:
        if slot.state is IDLE:
            self.idle.remove(slot)
        slot.holder = waiter.ticket
        slot.state = RESERVED
        waiter.slot = slot
        waiter.wake()
        self.waiters.pop(waiter, None)

    def fail(self, waiter: Waiter, error: BaseException) -> None:
        waiter.error = error
        waiter.wake()
        self.waiters.pop(waiter, None)

    def break_deadlock(self, victim: Waiter, error: BaseException, now: float) -> None:
        self.count_timeout()
        self.fail(victim, error)
        self.holders_first_until = now + PATIENCE
        callers = {ticket.caller for ticket in self.holders()}
        self._move_to_front([waiter for waiter in self.waiters if waiter.caller in callers])

    def holds_back(self, waiter: Waiter, in_use_then: int) -> bool:
        """Whether serving this waiter would take the slot that is kept for holders."""
        if not self.holders_first_until:
            return False
        return in_use_then >= self.most_slots() > 1 and not self.is_holder(waiter.caller)

    def most_slots(self) -> float:
        """The cap, or the host limit if that is less."""
        return min(self.cap, self.options.pool_host_limit or NEVER)

    def end_holders_first(self) -> None:
        self.holders_first_until = None

    def leave_queue(self, waiter: Waiter) -> None:
        self.waiters.pop(waiter, None)
        waiter.job = waiter.error = None  # An error would keep the caller's frames alive.

    def forget(self, waiter: Waiter) -> None:
        """It has been served, but a job may still refer to it."""
        waiter.ticket = _NO_TICKET  # A ticket that outlives its lease reports it as dropped.

    def set_alarm(self, when: float) -> None:
        """Have the planner run again at `when`.

        The newest waiter wakes up to do it, because it will be served last.
        """
        waiter = next(reversed(self.waiters), None)
        if waiter and when < waiter.alarm:
            waiter.alarm = when
            waiter.wake()

    def clear_alarm(self, waiter: Waiter) -> None:
        waiter.alarm = NEVER

    def count_timeout(self) -> None:
        self.counters.timeouts += 1

    def count_reset(self) -> None:
        self.counters.session_resets += 1

    # Jobs of every kind

    def _start_job(self, job: Job) -> Job:
        slot = job.slot
        if slot.state is IDLE:
            self.idle.remove(slot)
        slot.holder = job
        slot.state = job.kind
        self.slots[slot] = None
        self.working[slot] = job
        if job.by_caller:  # The user's code may take as long as it likes.
            job.claimed = True
        else:
            self.set_deadline(slot, Deadline(job.started_at + JOB_LIMIT))
            self.pending.append(job)
        return job

    def take_pending(self, wanted: Callable[[Job], bool] | None = None) -> list[Job]:
        jobs = self.pending
        self.pending = [job for job in jobs if not wanted(job)] if wanted else []
        return [job for job in jobs if wanted(job)] if wanted else jobs

    def mark_sent(self, job: Job) -> None:
        job.sent = True

    def claim(self, job: Job, worker: object, now: float) -> bool:
        """A job may be offered twice after an interruption. The first to claim it runs it."""
        if job.claimed or job.slot.holder is not job:
            return False
        job.claimed, job.worker = True, worker
        self.set_deadline(job.slot, Deadline(now + self.options.io_timeout))
        return True

    def _end_job(self, slot: Slot) -> None:
        slot.deadline = None
        self.working.pop(slot, None)
        self.wake_watchers()

    def watch(self, wake: Callable[[], None], watching: bool) -> None:
        (self.watchers.add if watching else self.watchers.discard)(wake)

    def wake_watchers(self) -> None:
        for wake in self.watchers:
            wake()

    # Opening

    def add(
        self,
        runtime: Runtime,
        now: float,
        waiter: Waiter | None = None,
        replaces: Slot | None = None,
    ) -> Job:
        """Take a place under the cap for a new connection."""
        by_caller = bool(waiter and waiter.connects_itself)
        job = Job(Slot(runtime, now), OPENING, now, waiter=waiter, by_caller=by_caller)
        job.replaces = replaces
        job.expected_by = self._connect_expected_by(waiter, now)
        self._start_job(job)
        self.counters.peak_opening = max(self.counters.peak_opening, self.count(OPENING))
        if waiter:
            waiter.connects += 1
            if by_caller:
                waiter.job = job
                waiter.wake()
                del self.waiters[waiter]
        return job

    def _connect_expected_by(self, waiter: Waiter | None, now: float) -> float:
        """A connect that is far slower than any before may be hung, so another starts beside it.

        Until one has succeeded there is no telling: a login may be waiting for a person.
        """
        given_up_at = max(waiter.deadline, now + JOB_LIMIT) if waiter else NEVER
        if self.slowest_connect is None:
            return given_up_at
        usual = max(self.options.pool_ping_timeout, 2.0, 2 * self.slowest_connect)
        return min(now + usual, given_up_at)

    def attach(self, slot: Slot, record: Record | None) -> None:
        slot.record = record

    def reassign(self, job: Job, waiter: Waiter) -> None:
        job.waiter = waiter
        waiter.connects += 1

    def pass_to_worker(self, job: Job, arguments: object, now: float) -> None:
        """The caller has run the user's code. It queues again while a worker connects."""
        assert job.waiter
        self.enqueue(job.waiter, again=True)
        if job.slot.holder is job:
            expected_by = self._connect_expected_by(job.waiter, now)
            rest = Job(job.slot, OPENING, now, expected_by, waiter=job.waiter, arguments=arguments)
            self._start_job(rest)

    def resume_opening(self, slot: Slot, waiter: Waiter, now: float) -> None:
        """A worker opened it. The checkout that got it now runs its `connect` listeners."""
        waiter.slot = None
        waiter.job = self._start_job(Job(slot, OPENING, now, waiter=waiter, by_caller=True))

    def opened(self, job: Job, now: float) -> None:
        """A connect has succeeded, or its set-up has. The slot goes to a caller, or idles."""
        slot, given_up = job.slot, job.slot.holder is not job
        if slot.alive_at == -NEVER:
            self.counters.connects += 1
            self.backoff.succeeded()
            self.slowest_connect = max(self.slowest_connect or 0, now - job.started_at)
            slot.opened_at = slot.used_at = now
            self._set_lifetime(slot)
        slot.alive_at = now
        if slot.health is not LOST:
            slot.health = FRESH
        # One that arrives after its slot was given away is kept too, if there is room for it.
        no_room = self._count_open() >= self.cap and not job.replaces
        ended = self.closed or (given_up and slot.state is not GONE)
        if no_room or ended or slot.is_spent(now):
            self._requeue_opener(job)
            self.discard(slot, Reason.ABANDONED, now)
            return
        if job.replaces:
            self.retire(job.replaces, Reason.RECYCLED)
            self.wake_by(now)
        self.slots[slot] = None
        self._make_available(job, now)

    def _set_lifetime(self, slot: Slot) -> None:
        life = self.options.pool_recycle
        if slot.expires_at == NEVER and not (slot.pinned and life is DEFAULT_LIFETIME):
            slot.expires_at = slot.opened_at + life * _jitter.uniform(0.85, 1)
            # The replacement starts opening a little early, so that nobody waits for it.
            slot.renew_at = slot.expires_at - min(0.05 * life, 10)

    def could_pin(self, slot: Slot) -> bool:
        """Whether pinning would keep a slot that has expired."""
        by_default = self.options.pool_recycle is DEFAULT_LIFETIME
        return slot.reason in _BY_CHOICE and (by_default or slot.reason is not Reason.RECYCLED)

    def pin(self, slot: Slot, pinned: bool) -> None:
        if pinned != slot.pinned:
            slot.pinned = pinned
            if slot.reason in _BY_CHOICE:
                slot.reason, slot.renew_at, slot.expires_at = Reason.RECYCLED, NEVER, NEVER
                if slot.alive_at > -NEVER:
                    self._set_lifetime(slot)

    def open_failed(self, job: Job, failure: Failure, now: float) -> bool:
        """False if the pool had given up on this connect, so that its failure is old news."""
        self.counters.connect_failures += 1
        if job.slot.holder is not job:
            return False
        self._requeue_opener(job)
        self.remove(job.slot)
        self.backoff.note(failure, now, self.counters.returns)
        return True

    def _requeue_opener(self, job: Job) -> None:
        if job.by_caller and job.waiter:
            self.enqueue(job.waiter, again=True)

    def _make_available(self, job: Job, now: float) -> None:
        """A job has ended with a connection that can be lent."""
        slot = job.slot
        slot.state = RESERVED
        self._end_job(slot)
        self.wake_by(min(now + self.tick, slot.renew_at, slot.expires_at))
        if job.by_caller and job.waiter:
            job.waiter.job = None
            self.grant(job.waiter, slot)
        else:
            self._offer(slot)
        if len(self.idle) > 1 and self.idle[-2].used_at > self.idle[-1].used_at:
            self._sort_idle(self.idle)  # A check is not a use.

    # Checking

    def start_check(
        self, slot: Slot, expected_by: float, now: float, surveys: bool = False
    ) -> None:
        slot.surveyed |= surveys
        self._start_job(Job(slot, CHECKING, now, expected_by, surveys=surveys))

    def checked(self, job: Job, now: float) -> None:
        """A background check has ended, or will never begin."""
        slot = job.slot
        if slot.holder is job and slot.expires_at > now:
            self._make_available(job, now)
        elif slot.state is not CLOSING:
            self.discard(slot, Reason.DEAD, now)

    def touch(self, slot: Slot) -> None:
        """A checkout is about to use its slot. If it is interrupted now, the slot must close."""
        if slot.state is RESERVED:
            slot.state = HELD

    def pinged(self, slot: Slot, alive: bool, doubt_since: float | None, now: float) -> bool:
        """True if the connection works. An answer that came as the socket was cut is no use.

        If it doesn't, those that have shown no life after `doubt_since` are in doubt too.
        """
        self.counters.pings_sent += 1
        slot.deadline = None
        if alive and slot.health is not LOST:
            slot.health, slot.alive_at = FRESH, now
            return True
        self.retire(slot, Reason.DEAD)
        if doubt_since is not None and slot.health is not SUSPECT:
            self._doubt_others(doubt_since, silent=slot.health is LOST)
            self.wake_by(now)
        return False

    def _doubt_others(self, since: float, *, silent: bool) -> None:
        """After a silence, asking each in turn would take too long, so they are given up."""
        for slot in self.slots:
            if slot.state is not OPENING and slot.alive_at <= since:
                if silent and not slot.pinned:
                    self.lose(slot, Reason.SUSPECT)
                else:
                    self.suspect(slot)

    def suspect(self, slot: Slot) -> None:
        if slot.health is not LOST:
            slot.health = SUSPECT

    def lose(self, slot: Slot, reason: Reason) -> None:
        """The connection can't be talked to any more."""
        slot.health = LOST
        self.retire(slot, reason)

    # Closing

    def retire(self, slot: Slot, reason: Reason, when: float = -NEVER) -> None:
        """From `when` on, close it rather than lend it."""
        if slot.pinned and reason in _BY_CHOICE:
            return
        # A reason that pinning could undo gives way to one that it can't.
        outranks = slot.reason in _BY_CHOICE and reason not in _BY_CHOICE
        if when < slot.expires_at or (when == slot.expires_at and outranks and slot.state is HELD):
            slot.reason = reason
            slot.renew_at = NEVER
            slot.expires_at = when

    def retire_all(self, reason: Reason, when: float = -NEVER) -> None:
        for slot in self.slots:
            self.retire(slot, reason, when)
        self.wake_by(when)

    def discard(self, slot: Slot, reason: Reason, now: float, *, forced: bool = False) -> None:
        """Start to close a slot. If it has expired already, that reason stands."""
        if slot.expires_at > now:
            self.retire(slot, reason)
        self._start_job(Job(slot, CLOSING, now, forced=forced))

    def discard_held(self, slot: Slot, ticket: Ticket, now: float) -> None:
        if slot.holder is ticket:
            self.discard(slot, Reason.CLOSED, now)

    def remove(self, slot: Slot) -> None:
        if slot.state is CLOSING and slot.alive_at > -NEVER:
            self.counters.closes[slot.reason.value] += 1
        slot.state = GONE
        slot.holder = None
        self.slots.pop(slot, None)
        self._end_job(slot)

    # Time

    def set_deadline(self, slot: Slot, deadline: Deadline | None) -> None:
        slot.deadline = deadline
        if deadline and deadline.at < self.wake_at:
            self.wake_at = deadline.at

    def time_out(self, slot: Slot, now: float) -> None:
        """Its socket is about to be cut. A job gets a moment to notice, and then loses its slot."""
        self.lose(slot, Reason.TIMED_OUT)
        slot.deadline = None
        if (job := self.working.get(slot)) and not job.by_caller:
            job.cut = True
            self.set_deadline(slot, Deadline(now + JOB_LIMIT))

    def wake_by(self, when: float) -> None:
        if when < self.wake_at:
            self.wake_at = when

    def keep_ticking(self, now: float) -> None:
        """Upkeep runs every tick while a slot is in use, so that a return needn't set a timer."""
        if len(self.slots) > len(self.idle):
            linger = _LINGER_WHEN_FULL if now < self.backoff.full_until else NEVER
            self.wake_by(now + min(self.tick, linger))

    def swept(self) -> None:
        """Upkeep is running. Whatever it leaves undone calls `wake_by` again."""
        self.wake_at = NEVER

    def start_renewal(self, slot: Slot, wanted: bool, now: float) -> None:
        slot.renew_at = NEVER
        if wanted:
            self.add(slot.runtime, now, replaces=slot)

    def note_leak(self, ticket: Ticket) -> None:
        ticket.leak_reported = True

    # The life of the pool

    def activate(self, runtime: Runtime, since: float) -> None:
        """A caller wants connections here. One who began before a `dispose()` doesn't undo it."""
        if not self.closed and (self.disposed_at is None or since > self.disposed_at):
            self.disposed_at = None
            self.spares_runtime = runtime

    def warm(self, runtime: Runtime) -> None:
        self.activate(runtime, NEVER)
        self.backoff.end()
        self.hurry_spares()

    def hurry_spares(self) -> None:
        """A caller is waiting for the spares, so they are tried as often as its own connect."""
        if self.backoff.hurry_spares():
            self.wake_by(self.backoff.spares_at)

    def resize(self, changes: Mapping[str, Any]) -> None:
        self._configure(dataclasses.replace(self.options, **changes))
        self.wake_by(-NEVER)

    def dispose(self, reason: Reason, now: float) -> None:
        self.disposed_at, self.spares_runtime = now, None
        self.retire_all(reason)
        for slot in list(self.idle):
            self.discard(slot, reason, now)
        for slot, job in self.working.items():  # Jobs that nobody waits for get a moment to end.
            if not job.by_caller and job.kind is not CLOSING and (self.closed or not job.waiter):
                self.set_deadline(slot, Deadline(now + JOB_LIMIT))

    def close(self) -> None:
        self.closed = True
        for waiter in list(self.waiters):
            self.fail(waiter, PoolClosedError())

    def end_runtime(self, runtime: Runtime, now: float) -> list[Job]:
        """An event loop is ending, and its connections with it. Returns the jobs to cancel."""
        if self.spares_runtime is runtime:
            others = (slot.runtime for slot in self.slots if slot.runtime is not runtime)
            self.spares_runtime = next(others, None)
        for slot in [slot for slot in self.slots if slot.runtime is runtime]:
            self.retire(slot, Reason.LOOP_ENDED)
            is_lent = isinstance(slot.holder, Ticket) and slot.holder.caller
            if slot.state is IDLE or (runtime.closed and not is_lent):
                self.discard(slot, Reason.LOOP_ENDED, now)
        for waiter in [w for w in self.waiters if w.runtime is runtime and runtime.closed]:
            del self.waiters[waiter]
        theirs = (job for slot, job in self.working.items() if slot.runtime is runtime)
        return [job for job in theirs if job.kind is not CLOSING and job.worker]

    def yield_to_host(self, idle_for: float, age: float, now: float) -> bool:
        """Close a connection that is idle, or else the next one back that has reached `age`."""
        self.yield_after_age = NEVER
        if age == NEVER or self.count(CLOSING):
            return False
        if (slot := self.least_needed()) and now - slot.used_at >= idle_for:
            self.discard(slot, Reason.HOST_LIMIT, now)
            return True
        self.yield_after_age = age
        return False

    def yield_to_sibling(self, now: float) -> bool:
        """A full server has refused another pool of this process. True if a slot was given up."""
        if slot := self.least_needed():
            self.backoff.pause_spares(now)
            self.discard(slot, Reason.SERVER_FULL, now)
        return slot is not None

    # Questions

    @property
    def in_use(self) -> int:
        return len(self.slots) - len(self.idle) - len(self.working)

    def count(self, kind: State) -> int:
        """How many jobs of this kind there are."""
        return sum(job.kind is kind for job in self.working.values())

    def _count_open(self) -> int:
        return len(self.slots) - len(self.working) + self.count(CHECKING)

    def coming(self, now: float = -NEVER) -> list[Job]:
        """The jobs that should yield a connection for the queue, less those overdue by `now`."""
        jobs = self.working.values()
        return [job for job in jobs if now < job.expected_by and not job.by_caller]

    def least_needed(self) -> Slot | None:
        """The idle slot to close when another connection needs its place."""
        return next((slot for slot in self.idle if not slot.pinned), None)

    def lacks_spares(self) -> bool:
        return len(self.idle) < self.options.pool_min_idle and len(self.slots) < self.size

    def needs_attention(self, now: float) -> bool:
        """After a checkout: upkeep is due, or has no timer set, or a spare has gone out."""
        if not now < self.wake_at <= now + self.tick:
            return True
        return self.options.pool_min_idle > 0 and self.lacks_spares()

    def holders(self) -> list[Ticket]:
        """The checkouts that have been lent a connection."""
        holders = (slot.holder for slot in self.slots)
        return [holder for holder in holders if isinstance(holder, Ticket) and holder.caller]

    def is_connecting_for(self, waiter: Waiter) -> bool:
        return any(job.waiter is waiter for job in self.working.values())

    def is_holder(self, caller: object) -> bool:
        return any(ticket.caller == caller for ticket in self.holders())

    def expects_a_return(self, now: float) -> bool:
        """Whether a working connection is likely to come back in time to serve a waiter."""
        waiting, longest = {waiter.caller for waiter in self.waiters}, self.options.pool_timeout
        holders = [slot.holder for slot in self.slots if slot.state in (RESERVED, HELD, CHECKING)]
        return any(
            not (isinstance(holder, Ticket) and holder.caller)
            or (holder.caller not in waiting and now - holder.taken_at < longest)
            for holder in holders
        )

    def held_by(self, holder: Ticket | Job) -> Slot | None:
        """The slot of a job or of a checkout, one that a caller is opening for itself included."""
        for job in self.working.values():
            if job.by_caller and job.waiter and job.waiter.ticket is holder:
                return job.slot
        return next((slot for slot in self.slots if slot.holder is holder), None)

    def snapshot(self) -> PoolStats:
        counters = {name: getattr(self.counters, name) for name in Counters.__slots__}
        counters["closes"] = dict(self.counters.closes)
        return PoolStats(
            cap=None if self.cap == NEVER else int(self.cap),
            min_idle=self.options.pool_min_idle,
            in_use=self.in_use,
            idle=len(self.idle) + self.count(CHECKING),
            opening=self.count(OPENING),
            closing=self.count(CLOSING),
            waiting=len(self.waiters),
            **counters,
        )

    # Recovery

    def reclaim(self, holder: Ticket | Job, now: float) -> None:
        """Take back whatever a checkout or a job had when it was cut short."""
        slot = self.held_by(holder)
        if slot is None:
            return
        if slot.state is RESERVED:
            self._offer(slot)
        elif slot.record is None:
            self.remove(slot)
        else:
            self.discard(slot, Reason.INTERRUPTED, now)

    def repair(self) -> None:
        """Finish or undo a change that an exception cut off halfway."""
        self.slots = {slot: None for slot in self.slots if slot.state is not GONE}
        self.working = {}
        for slot in self.slots:
            holder = slot.holder
            if isinstance(holder, Job) and slot.state is not RESERVED:
                slot.state = holder.kind
                self.working[slot] = holder
            elif not isinstance(holder, Ticket) or slot.state is IDLE:
                slot.state, slot.holder, slot.deadline = IDLE, None, None
        self._sort_idle(self.slots)
        self.pending = [job for job in self.working.values() if not (job.sent or job.claimed)]
        for job in self.working.values():
            if job.by_caller and job.waiter and job.waiter in self.waiters:
                job.waiter.job = job
                job.waiter.wake()
                del self.waiters[job.waiter]
        if self.waiters:
            first = next(iter(self.waiters))
            first.slot = first.slot or self.held_by(first.ticket)
            if first.slot or first.error:
                first.wake()
                del self.waiters[first]

    def _sort_idle(self, among: Iterable[Slot]) -> None:
        idle = (slot for slot in among if slot.state is IDLE)
        self.idle = deque(sorted(idle, key=attrgetter("used_at")))
