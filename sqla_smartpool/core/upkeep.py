"""What time does to slots: deadlines, recycling, trimming and keepalive. Decisions only."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from sqla_smartpool.core.planner import MANY, Planner
from sqla_smartpool.core.slot import CHECKING, CLOSING, HELD, OPENING, Slot
from sqla_smartpool.options import JOB_LIMIT, NEVER

# How often the sockets of spares are polled, so that killed ones are replaced.
SPARE_WATCH = 1.0
# Waiters count on a background ping for this long before they get a connect of their own.
_PING_DUE = 0.05


class Sweep:
    """One pass over the slots. It starts jobs, and sets when the next pass is due."""

    def __init__(
        self, planner: Planner, now: float, can_ping: bool, is_reachable: Callable[[Slot], bool]
    ) -> None:
        self._planner = planner
        self._ledger = ledger = planner.ledger
        self._now = now
        self._next = NEVER
        self.overdue: list[Any] = []  # Sockets to cut.
        self.stuck: list[Slot] = []  # Connects to cancel, where that can be done.
        self.leaked: list[Slot] = []  # Held past pool_leak_threshold.

        for slot in list(ledger.slots):
            if slot.deadline <= now < slot.patience and is_reachable(slot):
                slot.deadline, slot.excused = slot.patience, True
            if self._has_come(slot.deadline):
                self._give_up_on(slot)
            if slot.state is HELD:
                self._watch_held(slot)
            if ledger.background and self._has_come(slot.renew_at):
                self._renew(slot)
        self._trim()
        if ledger.background and can_ping:
            self._ping_idle()
        ledger.wake_at = min([self._next, *(slot.deadline for slot in ledger.working)])

    def _has_come(self, when: float) -> bool:
        """If it hasn't, the next pass is due by then."""
        if when > self._now:
            self._next = min(self._next, when)
        return when <= self._now

    def _give_up_on(self, slot: Slot) -> None:
        ledger = self._ledger
        was_lost, slot.lost = slot.lost, True
        slot.retire("timed out")
        if slot.holder is None and slot.state is not OPENING:
            slot.stranded = True
            ledger.start_job(slot, CLOSING, self._now)
            return
        if slot.record and slot.record.socket:
            self.overdue.append(slot.record.socket)
        if slot.state is OPENING and slot.holder is not None and not ledger.is_private(slot):
            self.stuck.append(slot)
        if slot.state is HELD or ledger.is_private(slot):
            slot.deadline = NEVER
        elif slot.holder is None or was_lost:
            ledger.remove(slot)
        else:
            slot.deadline = self._now + JOB_LIMIT  # Time to notice the cut.

    def _watch_held(self, slot: Slot) -> None:
        self._has_come(self._now + self._ledger.tick)
        threshold = self._ledger.options.pool_leak_threshold
        if slot.site and not slot.leak_reported and self._has_come(slot.taken_at + threshold):
            slot.leak_reported = True
            self.leaked.append(slot)

    def _renew(self, slot: Slot) -> None:
        """Open the replacement first, if there is room and the connection has been of use."""
        ledger = self._ledger
        slot.renew_at = NEVER
        of_use = (slot.state is HELD or slot.used_at > slot.born) and self._now < slot.expires_at
        room = len(ledger.slots) < ledger.cap and self._planner.permits
        if of_use and room and slot.home is ledger.home and self._now >= ledger.outage.spares_at:
            self._planner.open_spare(self._now).replaces = slot

    def _trim(self) -> None:
        ledger, options = self._ledger, self._ledger.options
        for slot in list(ledger.idle):
            if self._has_come(slot.expires_at):
                ledger.discard(slot, slot.reason, self._now)
        replacing = sum(slot.replaces is not None for slot in ledger.working)
        staying = len(ledger.slots) - ledger.count(CLOSING) - replacing
        while ledger.idle:
            slot = ledger.idle[0]
            if staying > ledger.cap:
                reason = "resized"
            elif staying > ledger.size and self._unused_for(slot, options.pool_overflow_linger):
                reason = "overflow"
            elif len(ledger.idle) > options.pool_min_idle and self._unused_for(
                slot, options.pool_idle_timeout
            ):
                reason = "idle"
            else:
                return
            ledger.discard(slot, reason, self._now)
            staying -= 1

    def _unused_for(self, slot: Slot, seconds: float) -> bool:
        return self._has_come(slot.used_at + seconds)

    def _ping_idle(self) -> None:
        ledger, now = self._ledger, self._now
        if ledger.idle and ledger.options.pool_min_idle:
            self._has_come(now + SPARE_WATCH)
        room = MANY - ledger.count(CHECKING)
        for slot in list(reversed(ledger.idle)):
            if slot.suspect or self._has_come(slot.heard_at + ledger.options.pool_keepalive):
                if room <= 0:
                    self._has_come(now + _PING_DUE)
                    return
                room -= 1
                slot.due = now + _PING_DUE
                ledger.start_job(slot, CHECKING, now)
