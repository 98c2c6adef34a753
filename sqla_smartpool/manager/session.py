"""Gives each holder the session that the `connect` listeners left."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from types import FunctionType, MethodType
from typing import TYPE_CHECKING, Any, NamedTuple

from sqla_smartpool.core.slot import Reason
from sqla_smartpool.core.statements import CHANGES_SESSION, LOCKS_SESSION, PREPARES, UNKNOWN
from sqla_smartpool.drivers import Postgres
from sqla_smartpool.drivers.session import (
    HOLDS_LOCK,
    OBJECTS,
    Scope,
    Session,
    names_in,
    snapshot_query,
)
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
_SETS = re.compile(r"\bset(\b|_config)", re.IGNORECASE)
_COMPUTED_NAME = re.compile(r"set_config\s*\(\s*[^'%$\s]", re.IGNORECASE)
# A saturated pooler queues a reset behind other clients, and the holder may be one of them.
_POOLER_PATIENCE = 1.0


@dataclass(slots=True)
class Baseline:
    """A connection as its `connect` listeners left it."""

    switches: tuple[Any, ...]
    info: dict[Any, Any]
    fingerprint: object = None  # The driver's, as of the last return that left nothing to undo.
    session: Session | None = None  # None where the server's side can't be put back.


class _Steps(NamedTuple):
    """What one return calls for."""

    session: bool
    switches: bool
    asks_for_lock: bool
    listeners_sets: list[str]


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
                self._driver.switches(record.raw_connection), _copy(record.info)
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
        activity.clear()

    def _snapshot(self, record: Record, users_code: list[Any]) -> Session:
        connection, activity, driver = record.raw_connection, record.activity, self._driver
        connector = self._manager.connector
        calls_unknown = bool(users_code and activity.effects & UNKNOWN)
        # Some statements go unseen, such as a `creator`'s, so their source is a second witness.
        source = _source_strings(users_code)
        names = names_in(" ".join([activity.logged_text(), *filter(_SETS.search, source)]))
        is_opaque = (
            calls_unknown
            or connector.has_creator
            or any(_COMPUTED_NAME.search(sql) for sql, _ in activity.log)
        )
        in_transaction = driver.in_transaction(connection)  # A listener may have left one open.
        try:
            if in_transaction:
                driver.has_rows(connection, "SAVEPOINT smartpool")
            rows = driver.query(connection, snapshot_query(names, search_functions=is_opaque))
        finally:
            if in_transaction:
                driver.has_rows(connection, "ROLLBACK TO smartpool", "RELEASE smartpool")
        if connector.behind_pooler:
            return Session.from_snapshot(rows, Scope.NAMED, None if is_opaque else names)
        scope = Scope.ALL_BUT_UNNAMED_CUSTOM if is_opaque else Scope.ALL
        return Session.from_snapshot(rows, scope, None)

    # A returned connection

    def after_checkout_listeners(self, record: Record) -> None:
        """They get the driver's own connection, so they can commit, or use a cursor, unseen."""
        activity = record.activity
        if self._is_postgres and not record.owes_reply:
            if not self._driver.in_transaction(record.raw_connection):
                activity.end_transaction(committed=True)
            elif self._resets and not activity.used:
                activity.note(None)

    def restore(
        self,
        record: Record,
        baseline: Baseline,
        had_settings: bool,
        listeners_sets: list[str] | None,
    ) -> None:
        """`had_settings` says that SQLAlchemy has made and undone some. `listeners_sets` is the
        SET statements of the `reset` listeners, which must last, or None if there are none."""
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
        if not (changed or switched or asks or (unended and listeners_sets is None)):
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
        connector = self._manager.connector
        hurry = connector.behind_pooler and not (slot.pinned or effects & LOCKS_SESSION)
        steps = _Steps(changed, switched, asks, listeners_sets or [])
        self._manager.with_deadline(
            record, self._undo, record, baseline, steps, seconds=_POOLER_PATIENCE if hurry else None
        )
        if changed or (switched and (activity.exposed or not had_settings)):
            self._count(record, change)

    def _undo(self, record: Record, baseline: Baseline, steps: _Steps) -> None:
        connection, driver, manager = record.raw_connection, self._driver, self._manager
        if not record.owes_reply and driver.in_transaction(connection):
            if not self._resets:
                return
            connection.rollback()
            if driver.in_transaction(connection):
                manager.retire(record.slot, Reason.RESET_FAILED)
                return
        if steps.switches:
            driver.restore_switches(connection, baseline.switches)
        if baseline.session or not self._resets:
            self._undo_on_server(record, baseline.session if steps.session else None, steps)
        elif record.activity.effects & LOCKS_SESSION:  # This server can't be asked or reset.
            manager.locked(manager.ledger.pin, record.slot, True)
        elif steps.session and (record.activity.committed_change or self.always):
            manager.retire(record.slot, Reason.RESET_FAILED)

    def _undo_on_server(self, record: Record, session: Session | None, steps: _Steps) -> None:
        connection, activity, driver = record.raw_connection, record.activity, self._driver
        objects: set[str] = set()
        statements = [HOLDS_LOCK] * steps.asks_for_lock
        if session:
            if session.objects or activity.effects & PREPARES:
                objects = {row[2] for row in driver.query(connection, OBJECTS)}
            changes = None if self.always else activity.logged_text()
            resets = session.reset_statements(objects, changes, bool(activity.effects & UNKNOWN))
            statements = [*resets, *steps.listeners_sets, *statements]
        if not statements:
            return
        holds_lock = record.pipeline.has_rows(statements) if record.pipeline else None
        if holds_lock is None:
            holds_lock = driver.has_rows(connection, *statements)
        if steps.asks_for_lock:
            self._manager.locked(self._manager.ledger.pin, record.slot, holds_lock)
        if session and not session.listens:
            driver.forget_notifications(connection)
        if session and not (session.objects <= objects or record.slot.pinned):
            self._manager.retire(record.slot, Reason.RESET_FAILED)  # A listener's object has gone.

    def _count(self, record: Record, change: str) -> None:
        manager = self._manager
        record.activity.session_was_reset = True
        manager.locked(manager.ledger.count_reset)
        if change and self._warns and not manager.engine_state.warned_of_reset:
            manager.engine_state.warned_of_reset = True
            manager.logger.warning(_WARNING, change)

    def restore_info(self, record: Record) -> None:
        """A program may have noted in `info` what it set. The `checkin` listeners see it first."""
        if record.baseline:
            record.info.clear()
            record.info.update(_copy(record.baseline.info))


def autocommits(record: Record) -> bool:
    return getattr(record.raw_connection, "autocommit", None) is True


def _copy(value: Any, depth: int = 4) -> Any:
    """Plain containers are copied too, since a note may be kept in one."""
    if depth and type(value) is dict:
        return {key: _copy(item, depth - 1) for key, item in value.items()}
    return value.copy() if type(value) in (list, set) else value


def _source_strings(functions: Iterable[Any], depth: int = 3) -> Iterator[str]:
    """The strings that these functions spell out or name, and those of the functions they name."""
    for function in functions:
        if type(function) is str:
            yield function
        elif depth and type(function) in (FunctionType, MethodType):
            code = function.__code__
            named = map(function.__globals__.get, code.co_names)
            yield from _source_strings([*code.co_consts, *named], depth - 1)
