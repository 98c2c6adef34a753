"""Leaves a demoted primary, which still answers pings but refuses writes."""

from __future__ import annotations

from sqla_smartpool.core.ledger import Ledger
from sqla_smartpool.core.slot import Slot
from sqla_smartpool.options import NEVER

# A program that keeps writing to a replica must not reconnect for every statement.
_LEAST_GAP = 5.0


class Failover:
    def __init__(self, ledger: Ledger) -> None:
        self._ledger = ledger
        self._read_only_at = -NEVER
        self._disconnected_at = -NEVER

    def refused_write(self, slot: Slot, now: float) -> None:
        if slot.expires_at > now:
            if self._read_only_at <= now:
                self._read_only_at = max(now, self._read_only_at + _LEAST_GAP)
            self._ledger.retire_all("read-only", self._read_only_at)

    def disconnected(self, slot: Slot | None, now: float) -> None:
        """As in SQLAlchemy: all older connections go, but only once for each generation."""
        if slot is None or slot.born > self._disconnected_at:
            self._disconnected_at = now
            self._ledger.retire_all("disconnect")
