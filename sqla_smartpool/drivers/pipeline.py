"""Saves round trips on psycopg 3, with libpq's pipeline mode.

BEGIN is sent together with the first statement. The ROLLBACK after plain reads is sent but not
waited for, so the connection then owes a reply. Until that has been collected, the connection
has a subclass whose `pgconn` collects it. All of psycopg goes through `pgconn`, so no code can
see a reply that is owed. Only the next statement goes round that, and travels behind it.

Whenever an exception leaves replies unread, the connection is closed: libpq would give them to
the next statement as its own.
"""

from __future__ import annotations

import functools
import re
import threading
from collections.abc import Callable, Generator
from typing import Any

import psycopg
from psycopg import generators, pq, waiting
from sqlalchemy.util import await_only

from sqla_smartpool.core.statements import CHANGES_SESSION, UNPIPELINED, Activity, judge
from sqla_smartpool.runtime.interrupts import raise_if_interrupted
from sqla_smartpool.runtime.loops import in_greenlet
from sqla_smartpool.runtime.sockets import wait_readable

Steps = Generator[Any, Any, Any]  # psycopg's I/O, the same for threads and asyncio.

KNOWN_VERSIONS = (3, 2), (3, 3)
# The private names of psycopg's cursor used here. A class that overrides one is left alone.
CURSOR_NAMES = ["_execute_gen", "_start_query", "_convert_query", "_query_cls", "_get_prepared"]
CURSOR_NAMES += ["_execute_send", "_send_prepare", "_send_query_prepared"]
CURSOR_NAMES += ["_check_results", "_set_results"]

_IDLE, _IN_TRANSACTION = int(pq.TransactionStatus.IDLE), int(pq.TransactionStatus.INTRANS)
_SYNC, _FATAL_ERROR = int(pq.ExecStatus.PIPELINE_SYNC), int(pq.ExecStatus.FATAL_ERROR)
_WAKE_EVERY = 0.1
_LONGEST_BLOCK = 30.0


@functools.cache
def why_unavailable() -> str | None:
    version = tuple(map(int, re.findall(r"\d+", psycopg.__version__)[:2]))
    if version not in KNOWN_VERSIONS or not all(hasattr(psycopg.Cursor, n) for n in CURSOR_NAMES):
        return f"psycopg {psycopg.__version__} is not a version that it is known to work on"
    return None if psycopg.Pipeline.is_supported() else "it needs libpq 14 or later"


def can_serve(connection: Any) -> bool:
    stock = psycopg.Connection, psycopg.AsyncConnection
    return type(connection) in stock and why_unavailable() is None


class Pipeline:
    """One connection's. `overlaps` allows a statement to be sent while a reply is still owed."""

    def __init__(
        self,
        connection: Any,
        activity: Activity,
        wait: Callable[[Steps, int], Any],
        *,
        overlaps: bool,
    ) -> None:
        self.owes_reply = False
        self._connection, self._pgconn, self._activity = connection, connection.pgconn, activity
        self._wait, self._overlaps = wait, overlaps
        self._is_async = isinstance(connection, psycopg.AsyncConnection)
        self._may_owe = True
        self._peeking = False  # The connection is making a cursor, which sends nothing.
        self._server_is_leaving = False
        self._lock = threading.RLock()  # Another thread may reach the connection, to cancel.
        self._plain_class, self._owing_class = type(connection), self._make_owing_class()
        connection.add_notice_handler(self._on_notice)

    # BEGIN

    def cursor_mixins(self, base: Any) -> tuple[type, ...]:
        """What a subclass of this cursor class needs, to send BEGIN with its statement."""
        pipeline = self

        class Streaming:
            __slots__ = ()

            def stream(self, *args: Any, **kwargs: Any) -> Any:
                pipeline.collect()  # This one method looks at the cursor's own `pgconn`.
                return base.stream(self, *args, **kwargs)

        if any(getattr(base, name) is not getattr(psycopg.Cursor, name) for name in CURSOR_NAMES):
            return (Streaming,)

        class Pipelined(Streaming):
            __slots__ = ()

            def _execute_gen(self, *args: Any, **options: Any) -> Steps:
                # psycopg calls this under its lock, just before it reaches for `pgconn`.
                return pipeline._execute(self, pipeline._take_over(), *args, **options)

            def execute(self, *args: Any, **kwargs: Any) -> Any:
                try:
                    return base.execute(self, *args, **kwargs)
                except BaseException:
                    pipeline._close_if_unfinished()
                    raise

        class AsyncPipelined(Pipelined):
            __slots__ = ()

            async def execute(self, *args: Any, **kwargs: Any) -> Any:
                try:
                    return await base.execute(self, *args, **kwargs)
                except BaseException:
                    pipeline._close_if_unfinished()
                    raise

            async def executemany(self, *args: Any, **kwargs: Any) -> Any:
                await pipeline._collect_async()
                return await base.executemany(self, *args, **kwargs)

        return (AsyncPipelined if self._is_async else Pipelined,)

    def _execute(
        self, cursor: Any, owed: bool, query: Any, params: Any = None, **options: Any
    ) -> Steps:
        connection, pgconn = self._connection, self._pgconn
        fits = (
            (owed or pgconn.transaction_status == _IDLE)
            and not (connection.autocommit or connection._pipeline or cursor.closed)
            and type(query) is str
            and not judge(query).effects & UNPIPELINED
            and (params or "$" not in query)  # psycopg sends that in a way with other errors.
        )
        if owed and not (fits and self._overlaps):
            yield from self._read_replies(1)
            owed = False
        if not fits:
            yield from psycopg.Cursor._execute_gen(cursor, query, params, **options)
            return

        self._activity.transaction_effects = 0
        # There is one Sync for both, so if BEGIN fails, the server skips the statement.
        pgconn.enter_pipeline_mode()
        pgconn.send_query_params(connection._get_tx_start_command(), None)
        try:
            yield from cursor._start_query(query)  # It sees a command under way, so sends no BEGIN.
            converted = cursor._convert_query(query, params)
            how, name = cursor._get_prepared(converted, options.get("prepare"))
            if not name:
                cursor._execute_send(converted, force_extended=True, binary=options.get("binary"))
            else:
                if how.name == "SHOULD":
                    cursor._send_prepare(name, converted)
                cursor._send_query_prepared(name, converted, binary=options.get("binary"))
        except Exception as error:  # Without a pipeline, the transaction would have begun by now.
            raise_if_interrupted(error)
            pgconn.pipeline_sync()
            yield from self._read_replies(1 + owed)
            raise
        pgconn.pipeline_sync()
        results = yield from self._read_replies(1 + owed)

        self._activity.round_trips_saved += 1
        if before := results[:-1]:
            cursor._check_results(before)
        if (key := connection._prepared.maybe_add_to_cache(converted, how, name)) is not None:
            connection._prepared.validate(key, how, name, results[-1:])
        cursor._check_results(results[-1:])
        cursor._set_results(results[-1:])
        yield from connection._prepared.maintain_gen(connection)

    def _read_replies(self, count: int) -> Steps:
        """Read up to that many Syncs, and leave pipeline mode. Returns the last one's results."""
        pgconn = self._pgconn
        yield from generators.send(pgconn)
        results: list[Any] = []
        while True:
            batch = yield from generators.fetch_many(pgconn)
            status = batch[0].status if batch else None
            if status == _SYNC:
                if (count := count - 1) == 0:
                    pgconn.exit_pipeline_mode()
                    return results
                results = []
                continue
            results += batch
            if not batch or (status == _FATAL_ERROR and (pgconn.status or _is_farewell(batch[0]))):
                farewell = next((r for r in results if r.status == _FATAL_ERROR), None)
                if farewell is None:
                    raise psycopg.OperationalError("the connection is lost")
                raise psycopg.errors.error_from_result(farewell, self._connection.info.encoding)

    def _close_if_unfinished(self) -> None:
        pgconn = self._pgconn
        accounted_for = self.owes_reply or self._connection._pipeline
        if not (accounted_for or pgconn.status) and pgconn.pipeline_status:
            pgconn.finish()

    # ROLLBACK

    def roll_back_later(self, poll_socket: Callable[[], object]) -> bool:
        """Send a ROLLBACK and don't wait for it. False if this transaction needs the usual kind."""
        connection, pgconn, activity = self._connection, self._pgconn, self._activity
        if self.owes_reply:
            return True
        if (
            activity.transaction_effects & ~UNPIPELINED
            or activity.effects & CHANGES_SESSION
            or not (self._may_owe and activity.watched)
            or pgconn.transaction_status != _IN_TRANSACTION
            or connection._pipeline
            or connection._tpc
            or connection._num_transactions
            or connection.isolation_level == psycopg.IsolationLevel.SERIALIZABLE  # Reads lock.
            or poll_socket()  # The server may have gone, and the caller would hear of it.
        ):
            return False
        try:
            pgconn.enter_pipeline_mode()
            pgconn.send_query_params(b"ROLLBACK", None)
            if connection._prepared.clear():  # psycopg starts afresh after every rollback.
                connection._prepared._to_flush.clear()
                pgconn.send_query_params(b"DEALLOCATE ALL", None)
            pgconn.pipeline_sync()
            connection.__class__, self.owes_reply = self._owing_class, True
        except BaseException:
            self.forget()
            pgconn.finish()
            raise
        activity.round_trips_saved += 1
        return True

    def _take_over(self) -> bool:
        """True if a reply is owed. From here on it is the caller's to read."""
        with self._lock:
            if owed := self.owes_reply:
                self.forget()
            return owed

    def _make_owing_class(self) -> type:
        pipeline, plain = self, type(self._connection)

        def pgconn(connection: Any) -> Any:
            if not pipeline._peeking:
                pipeline.collect()
            return pipeline._pgconn

        def cursor(connection: Any, *args: Any, **kwargs: Any) -> Any:
            try:
                pipeline._peeking = not (args or kwargs)
                return plain.cursor(connection, *args, **kwargs)
            finally:
                pipeline._peeking = False

        async def wait(connection: Any, *args: Any, **kwargs: Any) -> Any:
            await pipeline._collect_async()
            return await connection.wait(*args, **kwargs)

        def finalize(connection: Any) -> None:
            connection.__class__ = plain
            connection.__del__()

        namespace = {"pgconn": property(pgconn), "cursor": cursor, "__del__": finalize}
        namespace |= {"wait": wait} if self._is_async else {}
        return type(plain.__name__, (plain,), namespace | {"__module__": plain.__module__})

    # Collecting

    def _collect(self) -> Steps:
        """A connection that fails here is closed, which whoever wanted it will then find."""
        try:
            if self._take_over():
                yield from self._read_replies(1)
        except psycopg.Error:
            self._pgconn.finish()

    def collect(self) -> None:
        with self._lock:
            if not self.owes_reply:
                return
            try:
                fd = self._pgconn.socket
                if self._is_async and in_greenlet():
                    await_only(self._collect_async())
                    return
                if self._is_async:  # It can't be awaited here. That blocks the loop, so only once.
                    self._may_owe = False
                    if self._pgconn.is_busy() and not wait_readable(fd, _LONGEST_BLOCK):
                        self._take_over()
                waiting.wait(self._collect(), fd, _WAKE_EVERY)
            finally:
                self._close_if_unfinished()

    async def _collect_async(self) -> None:
        if self.owes_reply:
            try:
                await waiting.wait_async(self._collect(), self._pgconn.socket, _WAKE_EVERY)
            finally:
                self._close_if_unfinished()

    def collect_if_arrived(self) -> bool:
        """For a socket that is readable. It never waits. False if the server has gone."""
        pgconn = self._pgconn
        try:
            pgconn.consume_input()
            while self.owes_reply and not pgconn.is_busy():
                if (result := pgconn.get_result()) is None:
                    continue
                if result.status == _FATAL_ERROR:
                    raise psycopg.OperationalError
                if result.status == _SYNC:
                    self._take_over()
                    pgconn.exit_pipeline_mode()
                    pgconn.is_busy()  # This reads a farewell that came behind the reply.
        except BaseException as error:
            self._take_over()
            pgconn.finish()
            if not isinstance(error, psycopg.Error):
                raise
        return not (pgconn.status or self._server_is_leaving)

    def forget(self) -> None:
        """The connection is closing, or belongs to a forked child's parent. Nothing may wait."""
        self.owes_reply = False
        self._connection.__class__ = self._plain_class

    def _on_notice(self, notice: Any) -> None:
        self._server_is_leaving |= notice.severity_nonlocalized == "FATAL"

    def has_rows(self, statements: list[str]) -> bool | None:
        """Run the pool's own statements in the owed reply's round trip. None if that can't be."""
        pgconn = self._pgconn
        if not (self.owes_reply and self._overlaps):
            return None
        try:
            self._take_over()
            encoding = self._connection.info.encoding
            for statement in statements:
                pgconn.send_query_params(statement.encode(encoding), None)
            pgconn.pipeline_sync()
            results = self._wait(self._read_replies(2), pgconn.socket)
        finally:
            self._close_if_unfinished()
        for result in results:
            if result.status == _FATAL_ERROR:
                raise psycopg.errors.error_from_result(result, encoding)
        return bool(results[-1].ntuples)


def _is_farewell(result: Any) -> bool:
    """Whether it is the error with which the server ends a connection."""
    severity = pq.DiagnosticField.SEVERITY_NONLOCALIZED
    return result.error_field(severity) in (b"FATAL", b"PANIC")
