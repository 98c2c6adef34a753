"""Which connects to start. It looks only at the ledger's state, so running it again is harmless."""

from __future__ import annotations

import enum
from itertools import islice

from sqla_smartpool.core.backoff import Failure
from sqla_smartpool.core.ledger import Ledger
from sqla_smartpool.core.slot import CLOSING, OPENING, Job, Reason, Waiter
from sqla_smartpool.options import NEVER, PATIENCE

# A few connects run at a time while returned connections keep the queue moving. Once it has
# stood still for a moment the tasks must be long ones, and only new connections will help.
FEW, MANY = 2, 16
STANDSTILL = 0.005


class Demand(enum.IntEnum):
    """What the pool would open a connection for, if the host limit let it."""

    NONE = 0
    SPARE = 1
    CALLER = 2


class Planner:
    def __init__(self, ledger: Ledger) -> None:
        self._ledger = ledger
        self.permits = 0 if ledger.options.pool_host_limit else NEVER  # From the host limit.
        self.demand = Demand.NONE
        self.starved_at = -NEVER  # When a caller last lacked a permit.

    def plan(self, now: float, *, spares: bool = True) -> None:
        ledger = self._ledger
        self.demand = Demand.NONE
        if until := ledger.holders_first_until:
            if now < until:
                ledger.set_alarm(until)
            else:  # No holder has wanted the kept slot for a while.
                ledger.end_holders_first()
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
        ledger = self._ledger
        while ledger.waiters:
            waiter = next(iter(ledger.waiters))
            slot = next((s for s in reversed(ledger.idle) if s.runtime is waiter.runtime), None)
            if slot is None or ledger.holds_back(waiter, ledger.in_use + 1):
                return
            ledger.grant(waiter, slot)

    def _open_for_waiters(self, now: float) -> None:
        ledger = self._ledger
        if ledger.holds_back(next(iter(ledger.waiters)), ledger.in_use + 1):
            return
        if len(ledger.slots) >= ledger.cap:
            self._make_room(now)
            return
        coming = ledger.coming(now)
        while len(ledger.waiters) > len(coming) and len(ledger.slots) < ledger.cap:
            waiter = next(islice(ledger.waiters, len(coming), None))
            if now < (start_at := self._next_connect_at(waiter, now)):
                ledger.set_alarm(start_at)
                break
            if not self._spend_permit(Demand.CALLER):
                self.starved_at = now
                self._make_room(now)
                break
            job = ledger.add(waiter.runtime, now, waiter)
            if job.by_caller:  # It has left the queue, and may have been in another loop's way.
                self._hand_out_idle()
            else:
                coming.append(job)
        if coming:
            ledger.set_alarm(min(job.expected_by for job in coming))

    def _next_connect_at(self, waiter: Waiter, now: float) -> float:
        ledger = self._ledger
        jobs = ledger.working.values()
        connects = [
            job.expected_by for job in jobs if job.kind is OPENING and now < job.expected_by
        ]
        # Callers who connect for themselves cost no thread, and QueuePool lets them all.
        most = 1 if ledger.backoff.failure else NEVER if waiter.connects_itself else MANY
        if len(connects) >= most:
            return min(connects)
        if now < ledger.backoff.login_at and self._rides_out_login(now):
            # The return may never come, so nobody fails for a refusal from before its own time.
            untried = waiter.since > ledger.backoff.refused_at
            own_try = waiter.since + min(PATIENCE, ledger.options.pool_timeout / 2)
            return min(ledger.backoff.login_at, own_try if untried else NEVER)
        if len(connects) < FEW:
            return ledger.backoff.retry_at
        return max(next(iter(ledger.waiters)).since, ledger.handed_over_at) + STANDSTILL

    def _rides_out_login(self, now: float) -> bool:
        """While a password is being changed, the connections that are open still work."""
        options = self._ledger.options
        may_wait = options.pool_timeout > 0 and options.pool_connect_retry > 0
        return may_wait and self._ledger.expects_a_return(now)

    def _make_room(self, now: float) -> None:
        """With a caller waiting, an idle slot must belong to another event loop."""
        ledger = self._ledger
        if (slot := ledger.least_needed()) and not ledger.count(CLOSING):
            ledger.discard(slot, Reason.OTHER_LOOP, now)

    def _spend_permit(self, demand: Demand) -> bool:
        if self.permits < 1:
            self.demand = demand
            return False
        self.permits -= 1
        return True

    def spares_missing(self) -> float:
        ledger = self._ledger
        if ledger.spares_runtime is None:
            return 0
        wanted = ledger.options.pool_min_idle - len(ledger.idle) - len(ledger.coming())
        return max(0, min(wanted, ledger.size - len(ledger.slots)))

    def _open_spares(self, now: float) -> None:
        ledger, missing = self._ledger, self.spares_missing()
        if missing and now < ledger.backoff.spares_at:
            ledger.wake_by(ledger.backoff.spares_at)
            return
        room = (1 if ledger.backoff.failure else FEW) - ledger.count(OPENING)
        for _ in range(int(min(missing, room))):
            if ledger.spares_runtime and self._spend_permit(Demand.SPARE):
                ledger.add(ledger.spares_runtime, now)

    def claim(self, job: Job, worker: object, now: float) -> bool:
        """A worker is about to begin a job. False if nobody needs it any more."""
        ledger = self._ledger
        if not ledger.claim(job, worker, now):
            return False
        if job.kind is OPENING and not self._is_wanted(job, now):
            ledger.remove(job.slot)
            return False
        return True

    def _is_wanted(self, job: Job, now: float) -> bool:
        ledger = self._ledger
        if job.waiter is None:
            return job.slot.expires_at > now
        if job.waiter in ledger.waiters:
            return True
        # Its caller has been served, so it passes to the first one with no connect under way.
        under_way = sum(other.claimed for other in ledger.coming(now) if other is not job)
        waiter = next(islice(ledger.waiters, under_way, None), None)
        if waiter is None or waiter.runtime is not job.slot.runtime:
            return False
        ledger.reassign(job, waiter)
        return True

    def connect_failed(self, job: Job, failure: Failure, now: float) -> list[Waiter]:
        """Returns the callers who should get the error instead of waiting for another try."""
        ledger = self._ledger
        if not ledger.open_failed(job, failure, now):
            return []
        if ledger.backoff.worth_waiting and ledger.options.pool_timeout:
            return []
        if failure is Failure.LOGIN and self._rides_out_login(now):
            return []
        if failure in (Failure.FATAL, Failure.LOGIN):
            # It may be down to that one caller's context.
            return [job.waiter] if job.waiter and job.waiter in ledger.waiters else []
        # One try stands for everyone who was waiting when it began.
        return [waiter for waiter in ledger.waiters if waiter.since <= job.started_at]
