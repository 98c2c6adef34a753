"""Who holds which slot, and who is next. No I/O, no clock and no lock: the broker has those.

Invariants, whenever the broker's lock is free:

- A slot counts against the cap from `add` to `remove`, whatever its state.
- `idle` holds the IDLE slots, most recently used last. `working` holds those with a job
  (OPENING, CHECKING, CLOSING). The rest are HELD.
- Nobody overtakes the queue: while anyone waits, a slot goes out only to the first waiter.

A signal handler can raise between any two lines here. So each slot's `state` and `holder` are
the truth, and `repair` rebuilds everything else from them.
"""

from __future__ import annotations

import random
from collections import OrderedDict, deque
from collections.abc import Callable
from operator import attrgetter
from typing import Any

from sqla_smartpool.core.backoff import Failure, Outage
from sqla_smartpool.core.slot import (
    CHECKING,
    CLOSING,
    GONE,
    HELD,
    IDLE,
    OPENING,
    Slot,
    State,
    Waiter,
)
from sqla_smartpool.errors import PoolClosedError
from sqla_smartpool.options import JOB_LIMIT, NEVER, Options
from sqla_smartpool.stats import Counters, PoolStats

_jitter = random.SystemRandom()


class Ledger:
    def __init__(self, options: Options, counters: Counters, *, background: bool = True) -> None:
        self.counters = counters
        self.background = background
        self.slots: set[Slot] = set()
        self.idle: deque[Slot] = deque()
        self.working: set[Slot] = set()
        self.waiters: OrderedDict[Waiter, None] = OrderedDict()
        self.jobs: list[Slot] = []  # Decided, and not yet given to a worker.
        self.watchers: set[Callable[[], None]] = set()  # Woken when a job starts or ends.
        self.outage = Outage(options.pool_connect_retry)
        self.home: Any = None  # Where spares open. None before first use and after disposal.
        self.closed = False
        self.wake_at = NEVER  # When upkeep is next due.
        self.handed_over_at = -NEVER  # When a returned connection last went to a waiter.
        self.turn = NEVER  # Another process waits: the next slot back that is this old goes.
        self.configure(options)

    def configure(self, options: Options) -> None:
        self.options = options
        self.size, self.cap = options.size, options.cap
        self._next_out = -1 if options.pool_use_lifo else 0
        # Up to this many slots, a returned one is kept without a second look.
        self._keep_freely = self.cap if options.pool_overflow_linger else self.size
        if not options.pool_idle_timeout:
            self._keep_freely = 0
        self._crowded = min(self.cap, options.pool_host_limit or NEVER) / 2
        if options.pool_leak_threshold < NEVER:
            self._crowded = 0
        # While a slot is held, upkeep runs this often, so a return never has to set a timer.
        periods = (
            options.pool_ping_timeout,
            options.pool_idle_timeout,
            options.pool_overflow_linger,
            options.pool_keepalive,
            options.pool_leak_threshold,
        )
        self.tick = max(0.005, min(period for period in periods if period))

    @property
    def in_use(self) -> int:
        return len(self.slots) - len(self.idle) - len(self.working)

    def count(self, state: State) -> int:
        """How many slots have this kind of job."""
        return sum(slot.state is state for slot in self.working)

    def wake_by(self, when: float) -> None:
        self.wake_at = min(self.wake_at, when)

    def lacks_spares(self) -> bool:
        return len(self.idle) < self.options.pool_min_idle and len(self.slots) < self.size

    def needs_attention(self, now: float) -> bool:
        """After a checkout: upkeep is due, or has no timer set, or a spare has gone out."""
        if not now < self.wake_at <= now + self.tick:
            return True
        return self.options.pool_min_idle > 0 and self.lacks_spares()

    # Checkout and return

    def take(self, ticket: object, home: Any) -> Slot | None:
        """An idle slot, if one can go out without overtaking anybody."""
        if self.waiters or not self.idle:
            return None
        slot = self.idle[self._next_out]
        if slot.home is not home:
            return None
        # In this order, an interruption can hide the slot until `repair`, but not lend it twice.
        del self.idle[self._next_out]
        slot.holder = ticket
        slot.state = HELD
        return slot

    def lend(self, slot: Slot, started: float, now: float, ping_saved: bool) -> bool:
        """A checkout has succeeded. True if it is worth noting where it was made."""
        slot.taken_at = now
        slot.dirty = True
        slot.returning = slot.leak_reported = False
        counters = self.counters
        counters.checkouts += 1
        counters.pings_saved += ping_saved
        if now > started:
            counters.wait_seconds += now - started
            if now - started > counters.longest_wait:
                counters.longest_wait = now - started
        in_use = len(self.slots) - len(self.idle) - len(self.working)
        if in_use > counters.peak_in_use:
            counters.peak_in_use = in_use
        return in_use > self._crowded

    def give_back(self, slot: Slot, now: float) -> bool:
        """A checkout has ended. False if the holder should close the connection instead."""
        held = now - slot.taken_at
        counters = self.counters
        counters.returns += 1
        counters.hold_seconds += held
        if held > counters.longest_hold:
            counters.longest_hold = held
        slot.site = None
        slot.used_at = now
        # It may have lain quiet for the whole hold.
        slot.heard_at = now if held < self.options.pool_ping_after else slot.taken_at
        if now - slot.born > self.turn:
            self.turn = NEVER
            slot.retire("host limit")
        elif self.home is None or len(self.slots) > self._keep_freely:
            self._retire_if_surplus(slot)
        if slot.expires_at <= now:
            return False
        if self.waiters:
            self.handed_over_at = now
        slot.fresh = slot.dirty = False
        try:
            self.offer(slot)
        except BaseException:
            self.repair()
            raise
        return True

    def offer(self, slot: Slot) -> None:
        """Hand a good connection to the longest waiter, or shelve it."""
        slot.holder = None
        if self.waiters and (waiter := next(iter(self.waiters))).home is slot.home:
            self.grant(waiter, slot)
            return
        slot.fresh = False
        slot.state = IDLE
        self.idle.append(slot)
        if len(self.idle) > self.counters.peak_idle:
            self.counters.peak_idle = len(self.idle)

    def _retire_if_surplus(self, slot: Slot) -> None:
        options = self.options
        staying = len(self.slots) - self.count(CLOSING)
        if staying > self.cap:
            slot.retire("resized")
        elif self.waiters:
            return
        elif self.home is None:
            slot.retire("disposed")
        elif len(self.idle) >= self.size and not options.pool_overflow_linger:
            slot.retire("overflow")
        elif len(self.idle) >= options.pool_min_idle and not options.pool_idle_timeout:
            slot.retire("idle")

    # The queue

    def has_room_in_queue(self) -> bool:
        """Waiters that a free slot will serve don't count against the queue's limit."""
        limit = self.options.pool_max_waiting if self.options.pool_timeout else 0
        if limit == NEVER:
            return True
        free = max(0, self.cap - self.in_use - sum(self.is_private(s) for s in self.working))
        return len(self.waiters) < limit + (min(free, 1) if self.outage.failure else free)

    def enqueue(self, waiter: Waiter, *, first: bool = False) -> None:
        """`first` is for a caller whose turn had come, but whose connection was no good."""
        waiter.slot = None
        if self.closed:
            waiter.error = PoolClosedError()
            return
        if not self.waiters and not first and self.outage.failure is Failure.DOWN:
            self.outage.retry_at = -NEVER  # Nobody was probing, and the server may be back.
        self.home = waiter.home
        self.waiters[waiter] = None
        if first:
            self.waiters.move_to_end(waiter, last=False)
        if len(self.waiters) > self.counters.peak_waiting:
            self.counters.peak_waiting = len(self.waiters)

    def grant(self, waiter: Waiter, slot: Slot) -> None:
        slot.holder = waiter.ticket
        if slot.state is not OPENING:
            slot.state = HELD
        waiter.slot = slot
        waiter.wake()
        self.waiters.pop(waiter, None)

    def fail(self, waiter: Waiter, error: BaseException) -> None:
        waiter.error = error
        waiter.wake()
        self.waiters.pop(waiter, None)

    # Jobs

    def add(self, home: Any, now: float) -> Slot:
        slot = Slot(home, born=now, deadline=now + JOB_LIMIT)
        self.slots.add(slot)
        self.working.add(slot)
        self.counters.peak_opening = max(self.counters.peak_opening, self.count(OPENING))
        self.wake_by(slot.deadline)
        return slot

    def start_job(self, slot: Slot, state: State, now: float) -> None:
        if slot.state is IDLE:
            self.idle.remove(slot)
        slot.holder = None
        slot.deadline = now + JOB_LIMIT
        slot.state = state
        self.slots.add(slot)  # A connect that was given up on can still end with a connection.
        self.working.add(slot)
        self.jobs.append(slot)
        self.wake_by(slot.deadline)

    def discard(self, slot: Slot, reason: str, now: float) -> None:
        """Start to close a slot. An earlier reason for that stands."""
        if slot.expires_at > now:
            slot.retire(reason)
        self.start_job(slot, CLOSING, now)

    def remove(self, slot: Slot) -> None:
        if slot.state is CLOSING and slot.heard_at > -NEVER:
            self.counters.closes[slot.reason] += 1
        slot.state = GONE
        slot.holder = slot.waiter = slot.replaces = None
        self.slots.discard(slot)
        self._end_job(slot)

    def opened(self, slot: Slot, now: float) -> None:
        self.counters.connects += 1
        self.outage.end()
        slot.heard_at = now
        if slot.state is not OPENING or slot.lost or slot.expires_at <= now:
            self.requeue_opener(slot)
            self.discard(slot, "abandoned", now)
            return
        # The replacement starts opening a little early, so nobody waits for it.
        life = self.options.pool_recycle
        if slot.expires_at == NEVER:
            slot.expires_at = now + life * _jitter.uniform(0.85, 1)
            slot.renew_at = slot.expires_at - min(0.05 * life, 10)
        slot.born = slot.used_at = now
        if slot.replaces:
            slot.replaces.retire("recycled")
            self.wake_by(now)
        slot.fresh = True
        self.passed(slot, now)

    def passed(self, slot: Slot, now: float) -> None:
        """A job has ended with a connection that is known to work."""
        private = self.is_private(slot)
        was_idle = slot.state is CHECKING
        slot.heard_at = now
        slot.deadline = NEVER
        slot.waiter = slot.replaces = None
        slot.suspect = slot.dirty = False
        slot.state = HELD
        self._end_job(slot)
        self.wake_by(min(now + self.tick, slot.renew_at))
        if not private:
            self.offer(slot)
        if was_idle and len(self.idle) > 1 and self.idle[-2].used_at > slot.used_at:
            self._sort_idle(self.idle)  # A ping is not a use.

    def is_private(self, slot: Slot) -> bool:
        """Whether a caller is opening this slot in its own thread, for itself."""
        return slot.state is OPENING and slot.waiter is not None and slot.waiter.slot is slot

    def requeue_opener(self, slot: Slot) -> None:
        """A caller's own connect has come to nothing."""
        if slot.waiter and self.is_private(slot):
            self.enqueue(slot.waiter, first=True)

    def _end_job(self, slot: Slot) -> None:
        self.working.discard(slot)
        self.wake_watchers()

    def wake_watchers(self) -> None:
        for wake in self.watchers:
            wake()

    # Whole generations

    def retire_all(self, reason: str, when: float = -NEVER) -> None:
        for slot in self.slots:
            slot.retire(reason, when)
        self.wake_by(when)

    def found_dead(self, dead: Slot, now: float) -> None:
        """One death makes the rest suspect. After a silence, asking each would cost too long."""
        if dead.suspect and not dead.lost:
            return
        for slot in self.slots:
            if slot.state is not OPENING and slot.heard_at <= dead.taken_at:
                slot.suspect = True
                if dead.lost:
                    slot.retire("suspect")
                    slot.lost = True
        self.wake_by(now)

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

    # Recovery from an interruption

    def repair(self) -> None:
        self._sort_idle(self.slots)
        self.slots = {slot for slot in self.slots if slot.state is not GONE}
        self.working = {slot for slot in self.slots if slot.state not in (IDLE, HELD)}
        self.jobs = [slot for slot in self.working if slot.holder is None]
        for slot in self.idle:
            slot.holder = None
        for slot in self.slots - self.working:
            if slot.state is HELD and slot.holder is None:
                slot.state = IDLE
                self.idle.append(slot)
                if slot.dirty:
                    slot.retire("interrupted")
        if self.waiters:
            first = next(iter(self.waiters))
            first.slot = first.slot or self.held_by(first.ticket)
            if first.slot or first.error:
                first.wake()
                del self.waiters[first]

    def held_by(self, ticket: object) -> Slot | None:
        return next((slot for slot in self.slots if slot.holder is ticket), None)

    def reclaim(self, ticket: object, now: float) -> None:
        """Take back whatever a checkout or a job had when it was cut short."""
        self.repair()
        slot = self.held_by(ticket)
        if slot is None:
            return
        if slot.state is HELD and not slot.dirty:
            self.offer(slot)
        elif slot.record is None:
            self.remove(slot)
        else:
            self.discard(slot, "interrupted", now)

    def _sort_idle(self, among: deque[Slot] | set[Slot]) -> None:
        idle = (slot for slot in among if slot.state is IDLE)
        self.idle = deque(sorted(idle, key=attrgetter("used_at")))
