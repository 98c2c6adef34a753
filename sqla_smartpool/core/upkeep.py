"""What time does to slots: deadlines, recycling, trimming and keepalive. Decisions only."""

from __future__ import annotations

from dataclasses import dataclass

from sqla_smartpool.core.ledger import Ledger
from sqla_smartpool.core.planner import MANY
from sqla_smartpool.core.slot import (
    CHECKING,
    CLOSING,
    HELD,
    OPENING,
    SUSPECT,
    Deadline,
    Job,
    Reason,
    Slot,
    Ticket,
)
from sqla_smartpool.options import JOB_LIMIT, SURVEY_AFTER

# How often the sockets of spares are polled, so that killed ones are replaced.
SPARE_WATCH = 1.0
# Waiters count on a background check for this long before they get a connect of their own.
_CHECK_EXPECTED_IN = 0.05


@dataclass(frozen=True, slots=True)
class Abilities:
    """What this pool can do with no caller's help."""

    ping: bool
    renew: bool
    survey: bool = False


class Sweep:
    """One pass over the slots. It starts jobs, and sets when the next pass is due."""

    def __init__(self, ledger: Ledger, can: Abilities, now: float) -> None:
        self._ledger = ledger
        self._now = now
        # Slots whose I/O is overdue, each with the deadline that it missed. The manager looks at
        # their sockets, since the delay may be the client's own.
        self.overdue: list[tuple[Slot, Deadline]] = []
        self.leaked: list[Ticket] = []  # Held past pool_leak_threshold.

        try:
            ledger.swept()
            for slot in list(ledger.slots):
                if slot.deadline and self._has_come(slot.deadline.at):
                    self._on_deadline(slot, slot.deadline)
                if isinstance(slot.holder, Ticket):
                    self._watch_held(slot.holder)
                if self._has_come(slot.renew_at):
                    ledger.start_renewal(slot, can.renew and self._is_worth_renewing(slot), now)
            self._trim()
            if can.ping:
                self._check_idle(can.survey)
        except BaseException:
            ledger.wake_by(now)
            raise

    def _has_come(self, when: float) -> bool:
        """If it hasn't, the next pass is due by then."""
        if when > self._now:
            self._ledger.wake_by(when)
        return when <= self._now

    def _on_deadline(self, slot: Slot, deadline: Deadline) -> None:
        ledger, job = self._ledger, self._ledger.working.get(slot)
        if job and not job.claimed:
            self._on_unclaimed(job)
        elif job and (job.cut or (job.kind is OPENING and not _has_socket(slot))):
            ledger.remove(slot)  # Nothing can cut it short. Its worker ends in its own time.
        else:
            self.overdue.append((slot, deadline))
            ledger.wake_by(self._now + JOB_LIMIT)

    def _on_unclaimed(self, job: Job) -> None:
        """No worker has begun it. A busy event loop will in the end, but a stopped one may not."""
        ledger, slot, now = self._ledger, job.slot, self._now
        if job.kind is CLOSING:
            ledger.lose(slot, Reason.TIMED_OUT)
            ledger.discard(slot, Reason.TIMED_OUT, now, forced=True)
        elif slot.runtime.running and not ledger.closed:
            ledger.set_deadline(slot, Deadline(now + JOB_LIMIT))
        elif job.kind is OPENING:
            ledger.remove(slot)
        else:
            ledger.checked(job, now)

    def _watch_held(self, ticket: Ticket) -> None:
        threshold = self._ledger.options.pool_leak_threshold
        if ticket.site and not ticket.leak_reported and self._has_come(ticket.taken_at + threshold):
            self._ledger.note_leak(ticket)
            self.leaked.append(ticket)

    def _is_worth_renewing(self, slot: Slot) -> bool:
        ledger, now = self._ledger, self._now
        of_use = (slot.state is HELD or slot.used_at > slot.opened_at) and now < slot.expires_at
        room = len(ledger.slots) < ledger.cap and now >= ledger.backoff.spares_at
        return of_use and room and slot.runtime is ledger.spares_runtime

    def _trim(self) -> None:
        ledger = self._ledger
        for slot in list(ledger.idle):
            if self._has_come(slot.expires_at):
                ledger.discard(slot, slot.reason, self._now)
        for slot in [slot for slot in ledger.idle if not slot.pinned]:
            surplus_at, reason = ledger.surplus(slot)
            if not self._has_come(surplus_at):
                break
            ledger.discard(slot, reason, self._now)
        if ledger.idle and ledger.waiters:  # Nothing is surplus for now, so look again later.
            self._has_come(self._now + ledger.tick)

    def _check_idle(self, can_survey: bool) -> None:
        ledger, now = self._ledger, self._now
        if ledger.idle and ledger.options.pool_min_idle:
            self._has_come(now + SPARE_WATCH)
        room = MANY - ledger.count(CHECKING)
        # Spares were asked for, so they stay however full the server is.
        for rank, slot in enumerate(list(reversed(ledger.idle))):
            may_leave = can_survey and rank >= ledger.options.pool_min_idle and not slot.pinned
            surveys = (
                may_leave and not slot.surveyed and self._has_come(slot.used_at + SURVEY_AFTER)
            )
            keepalive_at = slot.alive_at + ledger.options.pool_keepalive
            if not (surveys or slot.health is SUSPECT or self._has_come(keepalive_at)):
                continue
            if not slot.runtime.running:
                self._has_come(now + JOB_LIMIT)
            elif room > 0:
                room -= 1
                ledger.start_check(slot, now + _CHECK_EXPECTED_IN, now, surveys)
            else:
                self._has_come(now + _CHECK_EXPECTED_IN)


def _has_socket(slot: Slot) -> bool:
    return slot.record is not None and slot.record.socket is not None
