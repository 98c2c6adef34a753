"""Makes a returned connection fit for the next holder, or closes it."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from sqla_smartpool.core.slot import Reason
from sqla_smartpool.core.statements import CHANGES_SESSION, LOCKS_SESSION, UNPIPELINED, judge
from sqla_smartpool.manager.session import autocommits
from sqla_smartpool.options import Options
from sqla_smartpool.runtime.interrupts import raise_if_interrupted, was_sent_from_outside
from sqla_smartpool.runtime.threads import clock
from sqla_smartpool.sqla import compat
from sqla_smartpool.sqla.lease import Lease
from sqla_smartpool.sqla.record import Record

if TYPE_CHECKING:
    from sqla_smartpool.manager.manager import PoolManager

_LASTING = CHANGES_SESSION | LOCKS_SESSION


class Reset:
    def __init__(self, manager: PoolManager, options: Options) -> None:
        self._manager, self._listeners = manager, manager.listeners
        self._ledger, self._driver, self._dialect = manager.ledger, manager.driver, manager.dialect
        self._sessions = manager.sessions
        self._stock_rollback = compat.stock_rollback(manager.dialect)
        self._fingerprint = manager.driver.fingerprint
        self._style = options.pool_reset_on_return

    def on_return(self, lease: Lease, record: Record, was_reset: bool, collecting: bool) -> None:
        """A connection that fails here is closed. Only a listener's or the caller's error shows."""
        manager, listeners, activity = self._manager, self._listeners, record.activity
        usable = not (collecting and manager.is_async)  # The collector can't await.
        in_listener, listeners_sets = bool(listeners.reset or listeners.class_reset), None
        try:
            if in_listener:
                listeners_sets = self._run_listeners(record, was_reset, usable)
                in_listener = False
            if not usable:
                record.forget_settings()
                manager.locked(self._ledger.lose, record.slot, Reason.DROPPED)
                return
            if self._style == "commit":
                self._dialect.do_commit(lease)
            elif self._style and not was_reset and self._needs_rollback(record):
                self._dialect.do_rollback(lease)
            if had_settings := bool(record.finalize_callback):
                record.undo_settings()
            touched = activity.used or listeners.checkout or listeners.class_checkout
            if (baseline := record.baseline) and (
                activity.effects & _LASTING
                or self._sessions.always
                or (touched and self._fingerprint(record.raw_connection) != baseline.fingerprint)
            ):
                self._sessions.restore(record, baseline, had_settings, listeners_sets)
            if activity.refused_write:
                self._leave_if_demoted(record)
        except BaseException as error:
            manager.retire(record.slot, Reason.RESET_FAILED)
            record.invalidate(error)
            raise_if_interrupted(error)
            is_connections = isinstance(error, manager.driver_error)
            if not is_connections and (in_listener or was_sent_from_outside(error)):
                raise
            manager.logger.error("Exception during reset or similar", exc_info=True)

    def _run_listeners(self, record: Record, was_reset: bool, usable: bool) -> list[str]:
        """What they do calls for no reset. Returns their SET statements, to repeat after one."""
        activity = record.activity
        effects, log, change, activity.log = activity.effects, activity.log, activity.change, []
        record.announce_reset(was_reset, usable=usable)
        sets = [
            sql for sql, values in activity.log if judge(sql).change[:4] == "SET " and not values
        ]
        activity.effects = effects | activity.effects & LOCKS_SESSION
        activity.log, activity.change = log, change
        return [sql for sql in sets if not judge(sql).effects & UNPIPELINED and "%" not in sql]

    def _needs_rollback(self, record: Record) -> bool:
        """False only where it would do nothing, and no code of the user's would miss the call."""
        if not record.has_drivers_class or self._dialect.do_rollback != self._stock_rollback:
            return True
        owes_reply = record.pipeline and record.pipeline.owes_reply
        return not owes_reply and self._driver.needs_rollback(record.raw_connection)

    def roll_back(self, record: Record, connection: Any) -> None:
        """Every rollback comes here, the holder's own included, to get a deadline."""
        pipeline, socket = record.pipeline, record.socket
        if not self._driver.rolls_back_at_once:
            connection.rollback()
        elif not (pipeline and socket and pipeline.roll_back_later(socket.poll)):
            self._manager.with_deadline(record, connection.rollback)
        if (activity := record.activity).transaction_effects:
            activity.end_transaction(committed=bool(activity.change) and autocommits(record))

    def _leave_if_demoted(self, record: Record) -> None:
        """The holder was refused a write. Only the server can say if that was its own doing."""
        manager, connection = self._manager, record.raw_connection
        if record.slot.expires_at <= clock() or self._driver.in_transaction(connection):
            return
        if manager.with_deadline(
            record, self._driver.has_rows, connection, self._driver.read_only_query
        ):
            manager.locked(manager.failover.server_is_read_only, clock())
            manager.reconcile()
