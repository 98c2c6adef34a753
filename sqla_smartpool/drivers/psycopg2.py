"""psycopg2."""

from __future__ import annotations

import contextlib
from collections.abc import Sequence
from operator import attrgetter
from typing import Any

from sqla_smartpool.drivers.postgres import Libpq
from sqla_smartpool.drivers.watching import is_watched, watching
from sqla_smartpool.sqla.record import Record

_SWITCHES = ("autocommit", "isolation_level", "readonly", "deferrable")
_fingerprint = attrgetter(*_SWITCHES, "encoding", "cursor_factory")


class Psycopg2(Libpq):
    package, lowest_version = "psycopg2", "2.9.1"
    switch_names = _SWITCHES

    def fileno(self, connection: Any) -> int:
        return int(connection.fileno())

    def still_has(self, connection: Any, fd: int) -> bool:
        return not connection.closed

    def needs_rollback(self, connection: Any) -> bool:
        return bool(connection.status != 1 or connection.closed)  # 1 is STATUS_READY.

    def in_transaction(self, connection: Any) -> bool:
        return bool(connection.get_transaction_status())

    def query(self, connection: Any, sql: str) -> Sequence[Sequence[Any]]:
        if connection.autocommit or self.needs_rollback(connection):
            return self._fetch(connection, sql)
        saved = super().switches(connection)
        try:
            # With these at their defaults, leaving autocommit again sends nothing.
            connection.set_session("default", "default", "default")
            connection.autocommit = True
            return self._fetch(connection, sql)
        finally:
            if not connection.closed:
                super().restore_switches(connection, saved)

    def _fetch(self, connection: Any, sql: str) -> Sequence[Sequence[Any]]:
        from psycopg2.extensions import cursor as plain_cursor  # type: ignore[import-untyped]

        with contextlib.closing(connection.cursor(cursor_factory=plain_cursor)) as cursor:
            cursor.execute(sql)
            return cursor.fetchall() if cursor.description else []

    def switches(self, connection: Any) -> tuple[Any, ...]:
        return *super().switches(connection), connection.encoding

    def fingerprint(self, connection: Any) -> object:
        return _fingerprint(connection), connection.get_transaction_status()

    def restore_switches(self, connection: Any, saved: tuple[Any, ...]) -> None:
        super().restore_switches(connection, saved[:-1])
        connection.set_client_encoding(saved[-1])  # It sends nothing if that is unchanged.

    def watch(self, record: Record) -> bool:
        connection = record.raw_connection
        # A connection class may have a kind of cursor of its own, so ask for one to see.
        if not is_watched(base := type(connection.cursor())):
            methods = "execute", "executemany", "callproc", "copy_expert", "copy_from"
            connection.cursor_factory = watching(base, methods, record.activity)
        return is_watched(type(connection.cursor()))

    def is_watched(self, connection: Any) -> bool:
        return is_watched(connection.cursor_factory)

    def forget_notifications(self, connection: Any) -> None:
        with contextlib.suppress(TypeError):  # The user may have put a queue of their own there.
            del connection.notifies[:]
