"""Opens and closes connections, and says what kind of failure a connect had."""

from __future__ import annotations

import asyncio
import math
import os
from typing import Any

from sqlalchemy import exc
from sqlalchemy.engine import Dialect
from sqlalchemy.pool import Pool

from sqla_smartpool.core.backoff import Failure
from sqla_smartpool.core.slot import Slot
from sqla_smartpool.drivers import Driver
from sqla_smartpool.drivers import sqlite_fork as sqlite
from sqla_smartpool.manager.engine_state import Lineage
from sqla_smartpool.options import JOB_LIMIT, NEVER, Options
from sqla_smartpool.runtime.interrupts import raise_if_interrupted
from sqla_smartpool.runtime.loops import EventLoop, can_await
from sqla_smartpool.runtime.sockets import Socket, await_hang_up
from sqla_smartpool.runtime.threads import clock
from sqla_smartpool.sqla import compat as internals
from sqla_smartpool.sqla.compat import Record


class Connector:
    def __init__(self, pool: Pool, driver: Driver, options: Options, lineage: Lineage) -> None:
        self.pid = os.getpid()
        self.pool = pool
        self.driver = driver
        self.lineage = lineage
        self.dialect = dialect = internals.dialect_of(pool)
        self.driver_error: Any = getattr(getattr(dialect, "dbapi", None), "Error", ())
        self.rollback_limit = options.stuck_after if driver.rolls_back_at_once else NEVER
        self.is_sqlite = getattr(dialect, "name", None) == "sqlite"
        self._connect_limit = math.ceil(options.stuck_after)
        self._sees_off = options.pool_background and not driver.in_process
        self._unused_records: list[Record] = []

    # Opening

    def open(self, slot: Slot) -> None:
        try:
            record = self._unused_records.pop()
        except IndexError:
            record = Record(self.pool, self)
        record.slot, slot.record = slot, record
        try:
            if self.is_sqlite:
                sqlite.close_inherited()
            record.open()
            if self.is_sqlite:
                record.files = sqlite.files_of(record.live)
                record.read_only = sqlite.forbid_unsafe_writes(record.files, record.live)
        except BaseException:
            if record.socket and not record.socket.is_open():  # The server went, under a listener.
                record.adopted = False
            record.dbapi_connection = None
            self._abort(record)
            raise
        self.lineage.has_connected = True

    def add_timeouts(self, record: Record, params: dict[str, Any]) -> None:
        """So that a worker which the pool has given up on also ends."""
        names = self.driver.timeout_params()
        record.added_params = {name: self._connect_limit for name in names if name not in params}
        params.update(record.added_params)
        record.params = params

    def adopt(self, record: Record) -> None:
        """Get a new connection ready, before any listener uses it."""
        connection = record.live
        self.find_socket(record)
        if record.socket:
            self.driver.clear_timeout(connection, record.added_params)
            record.cancel_key = self.driver.cancel_key(connection)
            if self.lineage.behind_pooler is None:
                self.lineage.behind_pooler = self.driver.is_behind_pooler(connection)
            elif self.lineage.behind_pooler:
                self.driver.wait_for_server(connection)
            if self.lineage.behind_pooler:
                self.driver.adapt_to_pooler(connection, record.params)
                internals.avoid_setup_transactions(self.dialect, connection)
        record.params = record.added_params = {}  # They hold the password.
        record.adopted = True

    def find_socket(self, record: Record) -> None:
        try:
            fd = self.driver.fileno(record.live)
        except Exception as error:  # The user's factory may have wrapped it.
            raise_if_interrupted(error)
            fd = -1
        record.socket = Socket(fd) if fd >= 0 else None

    def classify(self, record: Record, error: BaseException) -> Failure:
        cause = error.orig if isinstance(error, exc.DBAPIError) and error.orig else error
        if record.adopted:  # From a listener. It counts only if the server went away under it.
            transient = isinstance(cause, self.driver_error) and self.dialect.is_disconnect(
                cause, None, None
            )
        elif self.dialect.is_async:  # These let the network's and the server's errors out bare.
            transient = hasattr(cause, "sqlstate") or isinstance(
                cause, (self.driver_error, OSError, asyncio.TimeoutError)
            )
        else:
            transient = isinstance(cause, (self.driver_error, ConnectionError, TimeoutError))
        if not transient or self.driver.in_process:
            return Failure.FATAL
        failure = self.driver.classify(cause)
        probably_a_typo = failure is Failure.DOWN and not self.lineage.has_connected
        return Failure.FATAL if probably_a_typo else failure

    # Closing

    def close(self, slot: Slot) -> None:
        """The closing job. Whatever the holder has done of it already is not done again."""
        if slot.record is not None:
            try:
                slot.record.close()
            finally:
                self.hang_up(slot.record, in_job=True)

    def hang_up(self, record: Record, *, in_job: bool = False) -> None:
        connection, slot = record.live, record.slot
        # An async close is left to the job, which the holder's cancellation can't reach.
        if connection is None or (self.dialect.is_async and not in_job):
            return
        self.pool.logger.debug("Closing connection %r (reason: %s)", connection, slot.reason)
        if self.dialect.is_async and (slot.lost or not can_await(slot.home)):
            self._abort(record)
            return
        slot.deadline = min(slot.deadline, clock() + JOB_LIMIT)
        try:
            if record.socket and slot.lost:
                record.socket.cut()
            elif record.socket:
                self._prepare_close(record, record.socket)
            if record.invalidated and not self.driver.in_process:
                self.dialect.do_terminate(connection)
            else:
                self.dialect.do_close(connection)
            record.live = None
        except BaseException as error:
            self._abort(record)
            raise_if_interrupted(error)
            self.pool.logger.debug("Exception closing connection %r", connection, exc_info=True)

    def _prepare_close(self, record: Record, socket: Socket) -> None:
        try:
            self.driver.cancel_statement(record.live, record.cancel_key, JOB_LIMIT / 2)
        except Exception as error:
            raise_if_interrupted(error)
        if self._sees_off:
            record.twin = socket.twin()

    def _abort(self, record: Record) -> None:
        """Close without waiting for anything."""
        connection, home = record.live, record.slot.home
        if connection is None:
            return
        if record.socket:
            record.socket.cut()
        record.live = None

        def free() -> None:
            try:
                (self.driver.abort if self.dialect.is_async else self.dialect.do_close)(connection)
            except Exception as error:
                raise_if_interrupted(error)

        if not isinstance(home, EventLoop) or home.is_current or not home.call(free):
            free()

    def see_off(self, slot: Slot, *, wait: bool) -> None:
        """Wait, briefly, until the server has let go of a closed connection."""
        record = slot.record
        if record is None or record.twin is None:
            return
        on_loop = self.dialect.is_async
        with record.twin as twin:
            record.twin = None
            if wait and (not on_loop or can_await(slot.home)):
                await_hang_up(twin, min(slot.deadline, clock() + JOB_LIMIT), on_loop=on_loop)

    def is_finished(self, slot: Slot) -> bool:
        record = slot.record
        return record is None or (record.live is None and record.twin is None)

    def reuse_record(self, slot: Slot) -> None:
        record, slot.record = slot.record, None
        if record is not None:
            record.wipe()
            self._unused_records.append(record)


def before_connect(dialect: Dialect, record: Any, args: Any, params: dict[str, Any]) -> None:
    if isinstance(record, Record) and isinstance(record.keeper, Connector):
        record.keeper.add_timeouts(record, params)
