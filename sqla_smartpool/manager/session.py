"""Gives each holder the session that the `connect` listeners left."""

from __future__ import annotations

import re
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from sqla_smartpool.core.slot import Reason
from sqla_smartpool.core.statements import CHANGES_SESSION, LOCKS_SESSION, PREPARES, UNKNOWN
from sqla_smartpool.drivers import Postgres
from sqla_smartpool.drivers.session import HOLDS_LOCK, OBJECTS, Session, snapshot_query
from sqla_smartpool.options import Options
from sqla_smartpool.runtime.interrupts import raise_if_interrupted
from sqla_smartpool.runtime.threads import clock
from sqla_smartpool.sqla.record import Record

if TYPE_CHECKING:
    from sqla_smartpool.manager.manager import PoolManager

_WARNING = (
    "A connection was returned with a change to its session (%s), and the pool has undone it so "
    "that it can't reach the next holder. If it should last, make it in a `connect` listener, or "
    "set pool_reset_session=False. pool_reset_session=True silences this warning."
)


@dataclass(slots=True)
class Baseline:
    """A connection as its `connect` listeners left it."""

    switches: tuple[Any, ...]
    info: dict[Any, Any]
    fingerprint: object = None  # The driver's, as of the last return that left nothing to undo.
    session: Session | None = None  # None where the server's side can't be put back.


class Sessions:
    def __init__(self, manager: PoolManager, options: Options) -> None:
        self._manager, self._driver = manager, manager.driver
        self._is_postgres = isinstance(manager.driver, Postgres)
        self._may_send = options.pool_reset_on_return is not None
        self._resets = self._may_send and options.pool_reset_session is not False
        self._warns = options.pool_reset_session is None
        self.always = self._resets and options.pool_reset_session == "always"
        self._pipelines = options.pool_pipeline
        self.shared: Session | None = None  # With no code of the user's, all begin alike.

    # A new connection

    def watch(self, record: Record) -> None:
        try:
            if self._pipelines and record.pipeline is None and record.socket:
                # A pooler may give its server connection away at the end of the owed reply.
                overlaps = self._manager.connector.behind_pooler is False
                record.pipeline = self._driver.make_pipeline(record, overlaps=overlaps)
            record.activity.watched = self._driver.watch(record)
        except Exception as error:  # The user's factory may have wrapped it.
            raise_if_interrupted(error)
            record.activity.watched = False

    def note_baseline(self, record: Record, users_code: list[Any]) -> None:
        """`users_code` is the functions that had a part in setting the connection up."""
        activity, manager = record.activity, self._manager
        self.watch(record)  # A listener may have chosen another class of cursor.
        pinned = bool(activity.effects & LOCKS_SESSION)
        try:
            record.baseline = Baseline(
                self._driver.switches(record.raw_connection), record.info.copy()
            )
            if self._resets and self._is_postgres:
                session = (not users_code and self.shared) or self._snapshot(record, users_code)
                record.baseline.session, pinned = session, session.holds_lock or pinned
                self.shared = None if users_code else session
        except Exception as error:  # Not every server that speaks the protocol has these views.
            raise_if_interrupted(error)
            if record.socket and (not record.socket.is_open() or record.socket.is_readable()):
                raise
            manager.logger.debug("Can't read the session of a new connection", exc_info=True)
        manager.locked(manager.ledger.pin, record.slot, pinned)
        activity.log = None
        activity.clear()

    def _snapshot(self, record: Record, users_code: list[Any]) -> Session:
        connection, activity, driver = record.raw_connection, record.activity, self._driver
        # What a `creator` ran went unseen, so the statements in its source are a second witness.
        constants = (getattr(getattr(f, "__code__", None), "co_consts", ()) for f in users_code)
        texts = [c for group in constants for c in group if isinstance(c, str)]
        set_up = " ".join(
            [*(activity.log or ()), *(t for t in texts if re.search(r"(?i)\bset(\b|_)", t))]
        )
        calls_unknown = bool(users_code and activity.effects & UNKNOWN)
        search_functions = calls_unknown or self._manager.connector.has_creator
        in_transaction = driver.in_transaction(connection)  # A listener may have left one open.
        try:
            if in_transaction:
                driver.has_rows(connection, "SAVEPOINT smartpool")
            rows = driver.query(
                connection, snapshot_query(set_up, search_functions=search_functions)
            )
        finally:
            if in_transaction:
                driver.has_rows(connection, "ROLLBACK TO smartpool", "RELEASE smartpool")
        is_shared = self._manager.connector.behind_pooler and not calls_unknown
        return Session.from_snapshot(rows, set_up if is_shared else None)

    # A returned connection

    def restore(
        self, record: Record, baseline: Baseline, had_settings: bool, had_listeners: bool
    ) -> None:
        """`had_settings`: SQLAlchemy has set and undone some. `had_listeners`: for `reset`."""
        activity, connection = record.activity, record.raw_connection
        slot, driver = record.slot, self._driver
        if record.dbapi_connection is None:
            return
        if activity.watched and not driver.is_watched(connection):
            activity.note(None)
            self.watch(record)
        if not self._may_send:  # With no way to ask, a lock that was named is taken to be held.
            if activity.effects & LOCKS_SESSION:
                self._manager.locked(self._manager.ledger.pin, slot, True)
            return
        effects = activity.effects | CHANGES_SESSION | UNKNOWN if self.always else activity.effects
        changed = self._resets and self._is_postgres and bool(effects & CHANGES_SESSION)
        switched = self._resets and driver.switches(connection) != baseline.switches
        asks = self._is_postgres and bool(effects & (LOCKS_SESSION | UNKNOWN))
        # A BEGIN in autocommit outlasts the driver's rollback. A listener's transaction may stay.
        unended = self._resets and not record.owes_reply and driver.in_transaction(connection)
        if not (changed or switched or asks or (unended and not had_listeners)):
            if not unended:  # What differed doesn't matter, so the next return needn't look.
                baseline.fingerprint = driver.fingerprint(connection)
            return
        if slot.expires_at <= clock() and not (asks and self._manager.ledger.could_pin(slot)):
            return

        if activity.change and (activity.exposed or autocommits(record)):
            activity.end_transaction(committed=True)
        change = activity.committed_change if changed else ""
        if switched and activity.exposed:
            change = change or "autocommit or another switch of the driver's"
        self._manager.with_deadline(record, self._undo, record, baseline, changed, switched, asks)
        if changed or (switched and (activity.exposed or not had_settings)):
            self._count(record, change)

    def _undo(
        self, record: Record, baseline: Baseline, changed: bool, switched: bool, asks: bool
    ) -> None:
        connection, driver, manager = record.raw_connection, self._driver, self._manager
        if not record.owes_reply and driver.in_transaction(connection):
            if not self._resets:
                return
            connection.rollback()
            if driver.in_transaction(connection):
                manager.retire(record.slot, Reason.RESET_FAILED)
                return
        if switched:
            driver.restore_switches(connection, baseline.switches)
        if self._resets and baseline.session is None:  # The server can't be asked anything.
            if changed and (record.activity.committed_change or self.always):
                manager.retire(record.slot, Reason.RESET_FAILED)
            return
        statements = (
            self._reset_statements(record, baseline.session) if changed and baseline.session else []
        )
        if statements or asks:
            statements += [HOLDS_LOCK] * asks
            holds_lock = record.pipeline.has_rows(statements) if record.pipeline else None
            if holds_lock is None:
                holds_lock = driver.has_rows(connection, *statements)
            if asks:
                manager.locked(manager.ledger.pin, record.slot, holds_lock)
        if changed and baseline.session and not baseline.session.listens:
            driver.forget_notifications(connection)

    def _reset_statements(self, record: Record, session: Session) -> list[str]:
        objects: set[str] = set()
        if session.objects or record.activity.effects & PREPARES:
            objects = {row[2] for row in self._driver.query(record.raw_connection, OBJECTS)}
        if not session.objects <= objects:  # The holder has removed one that a listener made.
            self._manager.retire(record.slot, Reason.RESET_FAILED)
        return session.reset_statements(objects)

    def _count(self, record: Record, change: str) -> None:
        manager = self._manager
        record.activity.session_was_reset = True
        manager.locked(manager.ledger.count_reset)
        if change and self._warns and not manager.engine.warned_of_reset:
            manager.engine.warned_of_reset = True
            manager.logger.warning(_WARNING, change)

    def restore_info(self, record: Record) -> None:
        """A program may have noted in `info` what it set. The `checkin` listeners see it first."""
        if record.baseline:
            record.info.clear()
            record.info.update(record.baseline.info)


def autocommits(record: Record) -> bool:
    return getattr(record.raw_connection, "autocommit", None) is True
