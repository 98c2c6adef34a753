"""The drivers that are built on libpq: psycopg 3, for threads and for asyncio, and psycopg2."""

from __future__ import annotations

import asyncio
import contextlib
import os
from collections.abc import Sequence
from typing import Any

from sqlalchemy.util import await_only

from sqla_smartpool.drivers.base import Attempt, Params, listed
from sqla_smartpool.drivers.postgres import Postgres
from sqla_smartpool.runtime.threads import THREADS
from sqla_smartpool.sqla.compat import Arguments

_ACTIVE = 1  # A transaction status: a statement is running.
_FATAL_ERROR = 7  # A result's status.
_WAKE_EVERY = 0.1  # So that a signal handler gets to run during a wait.


class Libpq(Postgres):
    def timeouts(self, arguments: Arguments, seconds: int) -> dict[str, Any]:
        params = arguments.params
        dsn = " ".join(map(str, [*arguments.args, params.get("dsn"), params.get("conninfo")]))
        users_own = any(
            name in params or name in dsn or f"PG{name.upper()}" in os.environ
            for name in ("connect_timeout", "service")  # A service file may have a timeout in it.
        )
        return {} if users_own else {"connect_timeout": seconds}

    def failover_attempts(self, arguments: Arguments, seconds: float) -> list[Attempt]:
        """libpq gives each host the whole of `connect_timeout`, which is at least 2."""
        params = arguments.params
        hosts = listed(params.get("host") or params.get("hostaddr") or os.environ.get("PGHOST"))
        share = max(2, int(seconds / len(hosts)))
        return [({"connect_timeout": share}, share)] if hosts[1:] else []


class Psycopg2(Libpq):
    package = "psycopg2"

    def fileno(self, connection: Any) -> int:
        return int(connection.fileno())

    def still_has(self, connection: Any, fd: int) -> bool:
        return not connection.closed

    def needs_rollback(self, connection: Any) -> bool:
        return bool(connection.status != 1 or connection.closed)  # 1 is STATUS_READY.


class Psycopg(Libpq):
    package = "psycopg"

    def raw(self, connection: Any) -> Any:
        """psycopg's own connection."""
        return connection

    def wait(self, steps: Any, fd: int) -> Any:
        """Run one of psycopg's generators. Its own way would hold a cancellation up."""
        from psycopg import waiting

        return waiting.wait(steps, fd, _WAKE_EVERY)

    def fileno(self, connection: Any) -> int:
        return int(self.raw(connection).pgconn.socket)

    def still_has(self, connection: Any, fd: int) -> bool:
        return not self.raw(connection).pgconn.status  # 0 is CONNECTION_OK.

    def needs_rollback(self, connection: Any) -> bool:
        raw = self.raw(connection)
        return bool(raw.pgconn.transaction_status or raw._tpc or raw._pipeline)

    def ping(self, dialect: Any, connection: Any) -> bool:
        """An empty query, which is quicker than the dialect's."""
        self.query(connection, "")
        return True

    def query(self, connection: Any, sql: str) -> Sequence[Sequence[Any]]:
        raw = self.raw(connection)
        encoding = raw.info.encoding if sql else "ascii"
        raw.pgconn.send_query(sql.encode(encoding))
        last = self._last_result(raw.pgconn)
        return [
            [
                (last.get_value(row, column) or b"").decode(encoding)
                for column in range(last.nfields)
            ]
            for row in range(last.ntuples)
        ]

    def _last_result(self, pgconn: Any) -> Any:
        from psycopg import errors, generators

        results = self.wait(generators.execute(pgconn), pgconn.socket)
        for result in results:
            if result.status == _FATAL_ERROR:
                raise errors.error_from_result(result)
        return results[-1]

    def has_rows_when_prepared(self, connection: Any, name: str, sql: str) -> bool:
        import psycopg

        # Before libpq 17, psycopg drops its statements in a way that no pooler can follow.
        psycopg.capabilities.has_send_close_prepared(check=True)
        pgconn = self.raw(connection).pgconn
        pgconn.send_prepare(name.encode(), sql.encode())
        self._last_result(pgconn)
        pgconn.send_query_prepared(name.encode(), None)
        return bool(self._last_result(pgconn).ntuples)

    def stop_preparing(self, connection: Any, params: Params) -> None:
        raw = self.raw(connection)
        if "prepare_threshold" not in params and raw.prepare_threshold == 5:
            raw.prepare_threshold = None

    def backend_pid(self, connection: Any) -> int:
        return int(self.raw(connection).pgconn.backend_pid)

    def cancel_statement(self, connection: Any, notes: Any, timeout: float) -> None:
        if connection.info.transaction_status == _ACTIVE:
            connection.cancel_safe(timeout=timeout)


class AsyncPsycopg(Psycopg):
    def raw(self, connection: Any) -> Any:
        return connection.driver_connection

    def wait(self, steps: Any, fd: int) -> Any:
        from psycopg import waiting

        return await_only(waiting.wait_async(steps, fd, _WAKE_EVERY))

    def take_notes(self, connection: Any) -> Any:
        """The key that cancels its statements, which psycopg drops as it closes."""
        from psycopg import NotSupportedError

        try:
            return self.raw(connection).pgconn.cancel_conn()
        except (AttributeError, NotSupportedError):  # Before psycopg 3.2 or libpq 17.
            return self.raw(connection).pgconn.get_cancel()

    def cancel_statement(self, connection: Any, notes: Any, timeout: float) -> None:
        from psycopg import Error, generators, waiting

        # Cancelled twice, as anyio does it, psycopg hangs up with the statement still running.
        if not (connection.closed or connection.info.transaction_status == _ACTIVE):
            return

        def cancel_blocking() -> None:
            with contextlib.suppress(Error):
                notes.cancel()

        if not hasattr(notes, "start"):
            THREADS.spawn(cancel_blocking)
        else:
            notes.start()
            sending = waiting.wait_conn_async(generators.cancel(notes), _WAKE_EVERY)
            await_only(asyncio.wait_for(sending, timeout))

    def abort(self, connection: Any) -> None:
        self.raw(connection).pgconn.finish()
