"""Which connects to start. It looks only at the ledger's state, so running it again is harmless."""

from __future__ import annotations

import enum
from itertools import islice

from sqla_smartpool.core.backoff import Failure
from sqla_smartpool.core.ledger import Ledger
from sqla_smartpool.core.slot import CLOSING, OPENING, Slot
from sqla_smartpool.options import NEVER
from sqla_smartpool.runtime.interrupts import duplicate

# A few connects run at a time while returned connections keep the queue moving. Once it has
# stood still for a moment the tasks must be long ones, and only new connections will help.
FEW, MANY = 2, 16
STANDSTILL = 0.005


class Hunger(enum.IntEnum):
    """What the pool would open, if the host limit let it."""

    NONE = 0
    SPARE = 1
    CALLER = 2


class Planner:
    def __init__(self, ledger: Ledger, *, callers_connect: bool) -> None:
        self.ledger = ledger
        self.callers_connect = callers_connect
        self.permits = 0 if ledger.options.pool_host_limit else NEVER
        self.hunger = Hunger.NONE
        # A connect that takes longer than this may be hung, so another is started beside it.
        self._connect_due = max(ledger.options.pool_ping_timeout, 2.0)

    def plan(self, now: float, *, spares: bool = True) -> None:
        ledger = self.ledger
        self.hunger = Hunger.NONE
        if ledger.waiters and ledger.idle:
            self._hand_out_idle()
        if ledger.waiters:
            self._open_for_waiters(now)
        elif spares and ledger.options.pool_min_idle:
            self._open_spares(now)

    def plan_with_permit(self, now: float) -> None:
        """The host limit allows one more slot, now or not at all."""
        try:
            self.permits = 1
            self.plan(now)
        finally:
            self.permits = 0

    def _hand_out_idle(self) -> None:
        ledger = self.ledger
        while ledger.waiters:
            waiter = next(iter(ledger.waiters))
            slot = next((s for s in reversed(ledger.idle) if s.home is waiter.home), None)
            if slot is None:
                return
            ledger.idle.remove(slot)
            ledger.grant(waiter, slot)

    def _open_for_waiters(self, now: float) -> None:
        ledger, outage = self.ledger, self.ledger.outage
        if len(ledger.slots) >= ledger.cap:
            self._make_room(now)
            return
        expected = self._expected(now)
        connecting = sum(slot.state is OPENING for slot in expected)
        coming = [slot for slot in expected if not ledger.is_private(slot)]
        while len(ledger.waiters) > len(coming) and len(ledger.slots) < ledger.cap:
            may_start_at = max(outage.retry_at, self._throttled_until(connecting))
            if now < may_start_at:
                self.set_alarm(min([may_start_at, *(slot.due for slot in expected)]))
                return
            if not self._spend_permit(Hunger.CALLER):
                self._make_room(now)
                break
            waiter = next(islice(ledger.waiters, 0 if self.callers_connect else len(coming), None))
            slot = ledger.add(waiter.home, now)
            slot.waiter = waiter
            slot.due = min(now + self._connect_due, waiter.deadline)
            connecting += 1
            expected.append(slot)
            if self.callers_connect:
                slot.deadline = NEVER
                ledger.grant(waiter, slot)
            else:
                coming.append(slot)
                ledger.jobs.append(slot)
        if coming:
            self.set_alarm(min(slot.due for slot in coming))

    def _expected(self, now: float) -> list[Slot]:
        """Jobs that should yield a connection soon. A hung one must not block the next try."""
        return [s for s in self.ledger.working if s.state is not CLOSING and now < s.due]

    def _throttled_until(self, connecting: int) -> float:
        ledger = self.ledger
        if connecting >= (1 if ledger.outage.failure else MANY):
            return NEVER
        if connecting < FEW:
            return -NEVER
        return max(next(iter(ledger.waiters)).since, ledger.handed_over_at) + STANDSTILL

    def set_alarm(self, when: float) -> None:
        """The last waiter keeps time for the queue, since it will be there longest."""
        waiter = next(reversed(self.ledger.waiters), None)
        if waiter and when < waiter.alarm:
            waiter.alarm = when
            waiter.wake()

    def _make_room(self, now: float) -> None:
        """With a caller waiting, an idle slot must belong to another event loop."""
        ledger = self.ledger
        if ledger.idle and not ledger.count(CLOSING):
            ledger.discard(ledger.idle[0], "other loop", now)

    def _spend_permit(self, hunger: Hunger) -> bool:
        if self.permits < 1:
            self.hunger = hunger
            return False
        self.permits -= 1
        return True

    def spares_missing(self) -> float:
        ledger = self.ledger
        if ledger.home is None:
            return 0
        coming = len(ledger.working) - ledger.count(CLOSING)
        wanted = ledger.options.pool_min_idle - len(ledger.idle) - coming
        return max(0, min(wanted, ledger.size - len(ledger.slots)))

    def _open_spares(self, now: float) -> None:
        ledger = self.ledger
        missing = self.spares_missing()
        if missing and now < ledger.outage.spares_at:
            ledger.wake_by(ledger.outage.spares_at)
            return
        room = (1 if ledger.outage.failure else FEW) - ledger.count(OPENING)
        for _ in range(int(min(missing, room))):
            if not self._spend_permit(Hunger.SPARE):
                return
            self.open_spare(now)

    def open_spare(self, now: float) -> Slot:
        slot = self.ledger.add(self.ledger.home, now)
        slot.due = now + self._connect_due
        self.ledger.jobs.append(slot)
        return slot

    def confirm(self, slot: Slot, now: float) -> bool:
        """A worker is about to connect. False if nobody needs that any more."""
        ledger = self.ledger
        if slot.waiter is None:
            return slot.expires_at > now
        if slot.waiter not in ledger.waiters:
            under_way = sum(s.holder is not None for s in self._expected(now) if s is not slot)
            slot.waiter = next(islice(ledger.waiters, under_way, None), None)
        return slot.waiter is not None and slot.waiter.home is slot.home

    def connect_failed(
        self, slot: Slot, failure: Failure, error: BaseException, now: float
    ) -> bool:
        """Fail the callers who shouldn't wait any longer. True if anyone got the error."""
        ledger, opened_for = self.ledger, slot.waiter
        ledger.counters.connect_failures += 1
        if slot.state is not OPENING:
            return False
        ledger.requeue_opener(slot)
        ledger.remove(slot)
        ledger.outage.note(failure, now, ledger.counters.returns)
        if ledger.outage.worth_waiting and ledger.options.pool_timeout:
            return False
        if failure is Failure.FATAL:  # It may be down to that one caller's context.
            failed = [opened_for] if opened_for and opened_for in ledger.waiters else []
        else:  # One try stands for everyone who was waiting when it began.
            failed = [waiter for waiter in ledger.waiters if waiter.since <= slot.born]
        for waiter in failed:
            ledger.fail(waiter, error if waiter is opened_for else duplicate(error))
        return bool(failed)
