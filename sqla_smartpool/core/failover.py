"""When to leave a server: one that has dropped a connection, or a primary that was demoted."""

from __future__ import annotations

from sqla_smartpool.core.ledger import Ledger
from sqla_smartpool.core.slot import Reason, Slot
from sqla_smartpool.options import NEVER

# A program that keeps writing to a replica must not reconnect for every statement.
_LEAST_GAP = 5.0


class Failover:
    def __init__(self, ledger: Ledger) -> None:
        self._ledger = ledger
        self._read_only_at = -NEVER
        self._disconnected_at = -NEVER

    def server_is_read_only(self, now: float) -> None:
        if self._read_only_at <= now:
            self._read_only_at = max(now, self._read_only_at + _LEAST_GAP)
        self._ledger.retire_all(Reason.READ_ONLY, self._read_only_at)

    def disconnected(self, slot: Slot | None, now: float) -> None:
        """As in SQLAlchemy: all older connections go, but only once for each generation."""
        if slot is None or slot.opened_at > self._disconnected_at:
            self._disconnected_at = now
            self._ledger.retire_all(Reason.DISCONNECT)
