"""pg8000."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from sqla_smartpool.drivers.base import Params
from sqla_smartpool.drivers.postgres import Postgres
from sqla_smartpool.drivers.watching import is_watched, watching
from sqla_smartpool.sqla.record import Record


class Pg8000(Postgres):
    package, lowest_version = "pg8000", "1.29"

    def timeout_params(self) -> tuple[str, ...]:
        return ("timeout",)

    def application_name(self, params: Params, name: str) -> dict[str, Any]:
        return {"application_name": name}

    def clear_timeout(self, connection: Any, added: Params) -> None:
        if "timeout" in added:
            connection._usock.settimeout(None)

    def fileno(self, connection: Any) -> int:
        return int(connection._usock.fileno())

    def needs_rollback(self, connection: Any) -> bool:
        return bool(connection._in_transaction or connection._xid)

    def ping(self, dialect: Any, connection: Any) -> bool:
        """The dialect's would begin a transaction, and leave it open."""
        return self.has_rows(connection, "SELECT 1")

    def query(self, connection: Any, sql: str) -> Sequence[Sequence[Any]]:
        return connection.execute_simple(sql).rows or []

    def fingerprint(self, connection: Any) -> object:
        return connection.autocommit, connection._in_transaction

    def watch(self, record: Record) -> bool:
        connection = record.raw_connection
        if not is_watched(type(connection)):
            methods = "execute_simple", "execute_unnamed", "prepare_statement"
            connection.__class__ = watching(type(connection), methods, record.activity)
        return hasattr(type(connection), "execute_unnamed")

    def forget_notifications(self, connection: Any) -> None:
        connection.notifications.clear()

    def sqlstate(self, error: BaseException) -> str | None:
        fields = error.args[0] if error.args else None
        return fields.get("C") if isinstance(fields, dict) else None

    def backend_pid(self, connection: Any) -> int:
        key = getattr(connection, "_backend_key_data", None) or b""
        return int.from_bytes(key[:4], "big", signed=True)
