"""psycopg 3, for threads and for asyncio."""

from __future__ import annotations

import asyncio
import contextlib
from collections.abc import Sequence
from operator import attrgetter
from typing import TYPE_CHECKING, Any

from sqlalchemy.util import await_only

from sqla_smartpool.drivers.base import Params
from sqla_smartpool.drivers.postgres import Libpq
from sqla_smartpool.drivers.watching import is_watched, watching
from sqla_smartpool.runtime.threads import THREADS, clock
from sqla_smartpool.sqla.record import Record

if TYPE_CHECKING:
    from sqla_smartpool.drivers.pipeline import Pipeline

_fingerprint = attrgetter(
    "_autocommit",
    "_isolation_level",
    "_read_only",
    "_deferrable",
    "cursor_factory",
    "server_cursor_factory",
)
_ACTIVE = 1  # A transaction status: a statement is running.
_FATAL_ERROR = 7  # A result's status.
_WAKE_EVERY = 0.1  # So that a signal handler gets to run during a wait.


class Psycopg(Libpq):
    package, lowest_version = "psycopg", "3.1"
    switch_names = ("autocommit", "isolation_level", "read_only", "deferrable")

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
        return not connection.pgconn.status  # 0 is CONNECTION_OK.

    def needs_rollback(self, connection: Any) -> bool:
        return bool(connection.pgconn.transaction_status or connection._tpc or connection._pipeline)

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

    def has_stale_plan(self, error: BaseException) -> bool:
        return self.sqlstate(error) == "0A000" and "CachedQuery" in str(error.diag.source_function)  # type: ignore[attr-defined]

    def forget_plans(self, record: Record) -> None:
        def forget() -> None:  # Its statements are then prepared again, under new names.
            activity.before_next_statement = None
            raw._prepared._names.clear()

        if (connection := record.raw_connection) is not None:
            raw, activity = self.raw(connection), record.activity
            activity.before_next_statement = forget

    def switches(self, connection: Any) -> tuple[Any, ...]:
        return super().switches(self.raw(connection))

    def fingerprint(self, connection: Any) -> object:
        return _fingerprint(connection)

    def make_pipeline(self, record: Record, *, overlaps: bool) -> Pipeline | None:
        from sqla_smartpool.drivers.pipeline import Pipeline, can_serve

        raw = self.raw(record.raw_connection)
        return (
            Pipeline(raw, record.activity, self.wait, overlaps=overlaps) if can_serve(raw) else None
        )

    def watch(self, record: Record) -> bool:
        raw, activity = self.raw(record.raw_connection), record.activity

        # Every way to run a statement converts it, and a server-side cursor its DECLARE too.
        if not is_watched(base := raw.cursor_factory):
            mixins = record.pipeline.cursor_mixins(base) if record.pipeline else ()
            raw.cursor_factory = watching(base, ["_convert_query"], activity, *mixins)
        if not is_watched(base := raw.server_cursor_factory):
            raw.server_cursor_factory = watching(base, ["_convert_query"], activity)
        return is_watched(type(raw.cursor())) and hasattr(raw.cursor_factory, "_convert_query")

    def is_watched(self, connection: Any) -> bool:
        raw = self.raw(connection)
        return is_watched(raw.cursor_factory) and is_watched(raw.server_cursor_factory)

    def forget_notifications(self, connection: Any) -> None:
        if backlog := getattr(self.raw(connection), "_notifies_backlog", None):  # From 3.2.4.
            backlog.clear()

    def backend_pid(self, connection: Any) -> int:
        return int(self.raw(connection).pgconn.backend_pid)

    def take_notes(self, connection: Any) -> Any:
        """The key that cancels its statements, which psycopg drops as it closes."""
        from psycopg import NotSupportedError

        try:
            return self.raw(connection).pgconn.cancel_conn()
        except (AttributeError, NotSupportedError):  # Before psycopg 3.2 or libpq 17.
            return self.raw(connection).pgconn.get_cancel()

    def cancel_statement(self, connection: Any, notes: Any, timeout: float) -> None:
        from psycopg import Error, generators

        # After some interruptions, the connection has been closed with its statement running.
        pgconn = self.raw(connection).pgconn
        if not (pgconn.status or pgconn.transaction_status == _ACTIVE):
            return

        def cancel_blocking() -> None:
            with contextlib.suppress(Error):
                notes.cancel()

        if hasattr(notes, "start"):
            notes.start()
            self.wait_to_connect(generators.cancel(notes), timeout)
        else:
            THREADS.spawn(cancel_blocking)

    def wait_to_connect(self, steps: Any, timeout: float) -> None:
        from psycopg import waiting

        give_up_at = clock() + timeout

        def until_time_is_up() -> Any:
            with contextlib.suppress(StopIteration):
                request = next(steps)
                while clock() < give_up_at:
                    request = steps.send((yield request))

        waiting.wait_conn(until_time_is_up(), _WAKE_EVERY)


class AsyncPsycopg(Psycopg):
    def raw(self, connection: Any) -> Any:
        return connection.driver_connection

    def wait(self, steps: Any, fd: int) -> Any:
        from psycopg import waiting

        if waiting.wait_async.__code__.co_argcount == 2:  # Before 3.1.12, it takes no interval.
            return await_only(waiting.wait_async(steps, fd))
        return await_only(waiting.wait_async(steps, fd, _WAKE_EVERY))

    def wait_to_connect(self, steps: Any, timeout: float) -> None:
        from psycopg import waiting

        await_only(asyncio.wait_for(waiting.wait_conn_async(steps, _WAKE_EVERY), timeout))

    def still_has(self, connection: Any, fd: int) -> bool:
        return not connection.driver_connection.pgconn.status

    def needs_rollback(self, connection: Any) -> bool:
        return super().needs_rollback(connection.driver_connection)

    def fingerprint(self, connection: Any) -> object:
        return _fingerprint(connection.driver_connection)

    def restore_switches(self, connection: Any, saved: tuple[Any, ...]) -> None:
        for name, value in zip(self.switch_names, saved, strict=True):
            getattr(connection, f"set_{name}")(value)

    def abort(self, connection: Any) -> None:
        self.raw(connection).pgconn.finish()
