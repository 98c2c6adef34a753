"""Makes a returned connection fit for the next holder, or closes it."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from sqla_smartpool.core.slot import Deadline, Reason
from sqla_smartpool.options import Options
from sqla_smartpool.runtime.interrupts import raise_if_interrupted, was_sent_from_outside
from sqla_smartpool.runtime.threads import clock
from sqla_smartpool.sqla import compat
from sqla_smartpool.sqla.lease import Lease
from sqla_smartpool.sqla.record import Record

if TYPE_CHECKING:
    from sqla_smartpool.manager.manager import PoolManager


class Reset:
    def __init__(self, manager: PoolManager, options: Options) -> None:
        self._manager, self._listeners = manager, manager.listeners
        self._ledger, self._driver, self._dialect = manager.ledger, manager.driver, manager.dialect
        self._style = options.pool_reset_on_return
        self._io_timeout = options.io_timeout

    def on_return(self, lease: Lease, record: Record, was_reset: bool, collecting: bool) -> None:
        """A connection that fails here is closed. Only a listener's or the caller's error shows."""
        manager, in_listener = self._manager, True
        usable = not (collecting and manager.is_async)  # The collector can't await.
        try:
            if self._listeners.reset or self._listeners.class_reset:
                record.announce_reset(was_reset, usable=usable)
            in_listener = False
            if not usable:
                record.forget_settings()
                manager.locked(self._ledger.lose, record.slot, Reason.DROPPED)
                return
            if self._style == "commit":
                self._dialect.do_commit(lease)
            elif self._style and not was_reset and not self._has_nothing_to_roll_back(record):
                self._dialect.do_rollback(lease)
            if record.finalize_callback:
                record.undo_settings()
            if record.refused_write:
                self._leave_if_demoted(record)
        except BaseException as error:
            manager.retire(record.slot, Reason.RESET_FAILED)
            record.invalidate(error)
            raise_if_interrupted(error)
            is_connections = isinstance(error, manager.driver_error)
            if not is_connections and (in_listener or was_sent_from_outside(error)):
                raise
            manager.logger.error("Exception during reset or similar", exc_info=True)

    def _has_nothing_to_roll_back(self, record: Record) -> bool:
        """Only where no code of the user's would miss the call."""
        return (
            record.is_stock
            and not self._driver.needs_rollback(record.raw_connection)
            and compat.has_stock_rollback(self._dialect)
        )

    def roll_back(self, record: Record, connection: Any) -> None:
        """Every rollback comes here, the holder's own included, to get a deadline."""
        if not self._driver.rolls_back_at_once:
            connection.rollback()
            return
        try:
            self._manager.set_deadline(record.slot, Deadline(clock() + self._io_timeout))
            connection.rollback()
        finally:
            self._manager.set_deadline(record.slot, None)

    def _ask(self, record: Record, sql: str) -> bool:
        try:
            self._manager.set_deadline(record.slot, Deadline(clock() + self._io_timeout))
            return self._driver.has_rows(record.raw_connection, sql)
        finally:
            self._manager.set_deadline(record.slot, None)

    def _leave_if_demoted(self, record: Record) -> None:
        """The holder was refused a write. Only the server can say if that was its own doing."""
        record.refused_write = False
        if self._driver.in_transaction(record.raw_connection) or record.slot.expires_at <= clock():
            return
        if self._ask(record, self._driver.read_only_query):
            self._manager.locked(self._manager.failover.server_is_read_only, clock())
            self._manager.reconcile()
