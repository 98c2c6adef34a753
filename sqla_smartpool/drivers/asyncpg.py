"""asyncpg."""

from __future__ import annotations

import contextlib
from collections.abc import Awaitable, Sequence
from operator import attrgetter
from typing import Any, TypeVar

from sqlalchemy.util import await_only

from sqla_smartpool.drivers.base import Attempt, Params, listed
from sqla_smartpool.drivers.postgres import Postgres
from sqla_smartpool.drivers.watching import is_watched, watching
from sqla_smartpool.runtime.interrupts import raise_if_interrupted
from sqla_smartpool.sqla import compat
from sqla_smartpool.sqla.compat import Arguments
from sqla_smartpool.sqla.record import Record

T = TypeVar("T")
_switches = attrgetter(*compat.ASYNCPG_SWITCHES)


class Asyncpg(Postgres):
    package, lowest_version = "asyncpg", "0.28"  # Before it, unnamed statements get lost.
    keeps_alive = False
    switch_names = compat.ASYNCPG_SWITCHES

    def timeouts(self, arguments: Arguments, seconds: int) -> dict[str, Any]:
        users_own = arguments.params.keys() & {"timeout", "async_creator_fn"}
        # Its timeout would also cover a password callback, which may take as long as it likes.
        has_callback = callable(arguments.params.get("password"))
        return {} if users_own or has_callback else {"timeout": seconds}

    def failover_attempts(self, arguments: Arguments, seconds: float) -> list[Attempt]:
        """Its one timeout covers all hosts, so each try leaves out one more from the front."""
        hosts, ports = listed(arguments.params.get("host")), arguments.params.get("port")
        if not isinstance(ports, list | tuple) or len(ports) != len(hosts):
            ports = [ports[0] if isinstance(ports, list | tuple) else ports or 5432] * len(hosts)
        share = seconds / len(hosts)
        return [
            ({"host": hosts[first:], "port": ports[first:], "timeout": share}, share)
            for first in range(len(hosts) if hosts[1:] else 0)
        ]

    def application_name(self, params: Params, name: str) -> dict[str, Any]:
        return {
            "server_settings": {"application_name": name, **(params.get("server_settings") or {})}
        }

    def fileno(self, connection: Any) -> int:
        return int(connection.driver_connection._transport.get_extra_info("socket").fileno())

    def still_has(self, connection: Any, fd: int) -> bool:
        return not connection.driver_connection.is_closed()

    def needs_rollback(self, connection: Any) -> bool:
        return compat.asyncpg_in_transaction(connection)

    def in_transaction(self, connection: Any) -> bool:
        return bool(connection.driver_connection.is_in_transaction())

    def fingerprint(self, connection: Any) -> object:
        return _switches(connection), connection.driver_connection.is_in_transaction()

    def watch(self, record: Record) -> bool:
        adapter = record.raw_connection
        raw_methods = ["execute", "executemany", "prepare", "cursor"]
        raw_methods += ["fetch", "fetchval", "fetchrow", "fetchmany"]
        for target, methods in [
            (adapter, [compat.ASYNCPG_STATEMENT_METHOD]),
            (adapter.driver_connection, raw_methods),
        ]:
            if not is_watched(type(target)):
                target.__class__ = watching(type(target), methods, record.activity)
        return True

    def forget_notifications(self, connection: Any) -> None:
        connection.driver_connection._listeners.clear()

    def ping(self, dialect: Any, connection: Any) -> bool:
        """One round trip where the dialect's takes three, and nothing is prepared."""
        return self.has_rows(connection, "SELECT 1")

    def has_rows(self, connection: Any, *statements: str) -> bool:
        status = _await(connection, connection.driver_connection.execute("\n;".join(statements)))
        return bool(status.startswith("SELECT") and status != "SELECT 0")

    def query(self, connection: Any, sql: str, name: str = "") -> Sequence[Sequence[Any]]:
        statement = _await(connection, connection.driver_connection.prepare(sql, name=name))
        return [tuple(row) for row in _await(connection, statement.fetch())]

    def has_rows_when_prepared(self, connection: Any, name: str, sql: str) -> bool:
        return bool(self.query(connection, sql, name))

    def backend_pid(self, connection: Any) -> int:
        return int(connection.driver_connection.get_server_pid())

    def stop_preparing(self, connection: Any, params: Params) -> None:
        if params.get("prepared_statement_cache_size"):
            return
        compat.drop_statement_cache(connection)
        if "statement_cache_size" not in params:
            with contextlib.suppress(AttributeError):  # Before 0.29.
                connection.driver_connection._stmt_cache_enabled = False
        if "prepared_statement_name_func" not in params:
            compat.use_unnamed_statements(connection)

    def abort(self, connection: Any) -> None:
        connection.driver_connection.terminate()


def _await(connection: Any, step: Awaitable[T]) -> T:
    """Its errors share no base class, so they come out as SQLAlchemy's adapter would raise them."""
    try:
        return await_only(step)
    except Exception as error:
        raise_if_interrupted(error)
        compat.raise_as_dbapi_error(connection, error)
        raise
