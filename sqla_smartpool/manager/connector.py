"""Opens and closes connections, and says what kind of failure a connect had."""

from __future__ import annotations

import asyncio
import contextlib
import math
import re
import traceback
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from sqlalchemy import exc

from sqla_smartpool.core.backoff import Failure
from sqla_smartpool.core.slot import LOST, Deadline, Reason, Slot
from sqla_smartpool.options import JOB_LIMIT, NEVER, Options
from sqla_smartpool.runtime import tcp
from sqla_smartpool.runtime.interrupts import raise_if_interrupted
from sqla_smartpool.runtime.loops import EventLoop, time_limit
from sqla_smartpool.runtime.process import program_name
from sqla_smartpool.runtime.sockets import Socket, wait_for_server_close
from sqla_smartpool.runtime.threads import clock
from sqla_smartpool.sqla import compat
from sqla_smartpool.sqla.compat import Arguments
from sqla_smartpool.sqla.record import Record

if TYPE_CHECKING:
    from sqla_smartpool.manager.manager import PoolManager

# Parameters with which a driver calls the user's code while it connects.
_CALLBACKS = ("connection_factory", "connection_class", "async_creator_fn", "password")
# A worker's connect may last this many times as long as its slot, so that a late one can be used.
_LATE = 4
_DNS_OUTAGE = re.compile(r"Temporary failure in name res|\[Errno -3\]|' \(-3\)|address: Try again")


class Connector:
    def __init__(self, manager: PoolManager, options: Options) -> None:
        self._manager = manager
        self._driver, self._dialect, self._logger = manager.driver, manager.dialect, manager.logger
        self._factory = compat.Factory(manager.pool)
        self.has_creator = not self._factory.is_stock
        known = self._factory.is_stock and self._driver.address(self._factory.params)
        self.server = known or type(self._driver)  # Pools with the same one may share a server.
        self._network_timeout = options.pool_network_timeout
        self._on_worker = manager.has_workers and manager.driver.connects_on_worker
        self._connect_limit = math.ceil(options.io_timeout)
        self._checkout_limit = min(options.pool_timeout or NEVER, options.io_timeout)
        self._always_needs_caller = not (
            self._factory.is_stock and self.worker_can_connect(Arguments([], self._factory.params))
        )
        self._unused_records: list[Record] = []
        self.forget_server()

    def forget_server(self) -> None:
        self.behind_pooler: bool | None = None  # None until a connection has looked.
        self._may_prepare = True
        self._lost_probes = 0
        self._manager.sessions.shared = None

    # Opening

    def needs_caller(self) -> bool:
        """Whether a connect must begin in the thread of the caller who wants it."""
        factory = self._factory
        return self._always_needs_caller or not factory.is_stock or bool(factory.listeners)

    def worker_can_connect(self, arguments: Arguments) -> bool:
        calls_back = any(callable(arguments.params.get(name)) for name in _CALLBACKS)
        return self._on_worker and not calls_back and compat.is_sqlalchemys(self._dialect.connect)

    def attach_record(self, slot: Slot) -> Record:
        """Called under the lock, like `recycle_record`."""
        manager = self._manager
        record = (
            self._unused_records.pop() if self._unused_records else Record(manager.pool, manager)
        )
        record.begin(slot)
        manager.ledger.attach(slot, record)
        return record

    def recycle_record(self, slot: Slot) -> None:
        if record := slot.record:
            self._manager.ledger.attach(slot, None)
            self._unused_records.append(record)

    def run_users_part(self, record: Record) -> Arguments | None:
        """Run the `creator` or the `do_connect` listeners. None if they made the connection."""
        self._driver.release_inherited()
        arguments = self._factory.begin(record)
        if arguments is None:
            self._prepare_connection(record, self._factory.params, {})
        return arguments

    def connect(self, record: Record, arguments: Arguments, *, on_worker: bool) -> None:
        """The driver's own connect. If the user has set a timeout, the pool adds none."""
        timeouts = self._driver.timeouts(
            arguments, self._connect_limit * (_LATE if on_worker else 1)
        )
        hurried = (
            self._driver.failover_attempts(arguments, self._checkout_limit) if timeouts else []
        )
        # The last attempt gives each host its full time, in case the first was only slow.
        params, ran_out = (
            arguments.params | self._driver.name_program(arguments, program_name()),
            False,
        )
        for added, seconds in [*hurried, (timeouts, NEVER)]:
            started = clock()
            try:
                with self._time_limit(arguments, on_worker):
                    self._factory.connect(record, arguments.args, params | added)
                break
            except Exception as error:
                ran_out = ran_out or clock() - started >= seconds / 2
                if (
                    seconds == NEVER
                    or not ran_out
                    or self._driver.classify(error) is not Failure.DOWN
                ):
                    raise
                raise_if_interrupted(error)
        self._prepare_connection(record, arguments.params, added)

    def _time_limit(
        self, arguments: Arguments, on_worker: bool
    ) -> contextlib.AbstractContextManager[None]:
        if on_worker and self._driver.needs_cancelling:
            return time_limit(
                max(_LATE * self._connect_limit, arguments.params.get("connect_timeout") or 0)
            )
        return contextlib.nullcontext()

    def _prepare_connection(
        self, record: Record, params: Mapping[str, Any], added: Mapping[str, Any]
    ) -> None:
        """Get a new connection ready, before any listener uses it."""
        connection, driver = record.raw_connection, self._driver
        self._manager.engine_state.has_connected = True
        self._logger.debug("Created new connection %r", connection)
        self.find_socket(record)
        if record.socket is None:
            return
        driver.clear_timeout(connection, added)
        if self._network_timeout < NEVER:
            tcp.keep_alive(
                record.socket.fd, self._network_timeout, on_by_default=driver.keeps_alive
            )
        raw = self._dialect.get_driver_connection(connection)
        record.has_drivers_class = type(raw).__module__.partition(".")[0] == driver.package
        # A pooler lets a client in before it has a server for it, so each connection asks again.
        if self.behind_pooler is not False and not driver.in_transaction(connection):
            self._look_for_pooler(record, record.socket)
        if self.behind_pooler:
            if not self._may_prepare:
                driver.stop_preparing(connection, params)
            compat.avoid_setup_transactions(self._dialect, connection)

    def _look_for_pooler(self, record: Record, socket: Socket) -> None:
        connection, driver, is_first = record.raw_connection, self._driver, not self.behind_pooler
        try:
            if driver.is_behind_pooler(connection) and is_first:
                self._may_prepare = driver.carries_prepared_statements(connection)
                self.behind_pooler = True
        except Exception as error:
            raise_if_interrupted(error)
            self._logger.debug("Can't tell whether there is a pooler", exc_info=True)
            if not driver.still_has(connection, socket.fd) or socket.is_readable():
                self._lost_probes += 1
                # If it happens again, the question itself seems to end connections.
                if self._lost_probes > 1 and is_first:
                    self.behind_pooler = False
                raise
        if self.behind_pooler is None:
            self.behind_pooler = False

    def find_socket(self, record: Record) -> None:
        try:
            fd = self._driver.fileno(record.raw_connection)
        except Exception as error:  # The user's factory may have wrapped it.
            raise_if_interrupted(error)
            fd = -1
        record.socket = Socket(fd) if fd >= 0 else None

    def set_up_runs_users_code(self) -> bool:
        """The first also runs the dialect's own statements, past the user's listeners and logs."""
        is_stock = self._manager.engine_state.is_set_up and compat.is_sqlalchemys(
            self._dialect.on_connect
        )
        return not is_stock or bool(self._manager.listeners.users_at_connect())

    def set_up(self, record: Record) -> None:
        """The last step of a connect: the `connect` listeners."""
        sessions, factory = self._manager.sessions, self._factory
        sessions.watch(record)
        record.run_connect_listeners()
        self._manager.engine_state.is_set_up = True
        own_code = factory.listeners if factory.is_stock else [factory.creator]
        sessions.note_baseline(record, own_code + self._manager.listeners.users_at_connect())
        try:
            record.driver_notes = self._driver.take_notes(record.raw_connection)
        except Exception as error:  # The user's factory may have wrapped it.
            raise_if_interrupted(error)

    def classify(self, record: Record, error: BaseException) -> Failure:
        cause = error.orig if isinstance(error, exc.DBAPIError) and error.orig else error
        if self._driver.in_process or not self._is_from_driver(cause):
            return Failure.FATAL
        if record.raw_connection is not None:  # It counts only if the server went away meanwhile.
            gone = record.socket and (not record.socket.is_open() or record.socket.is_readable())
            lost = gone or self._dialect.is_disconnect(cause, None, None)
            return Failure.DOWN if lost else Failure.FATAL
        failure = self._driver.classify(cause)
        is_new = not self._manager.engine_state.has_connected
        probably_a_typo = is_new and failure is Failure.DOWN and not _is_dns_outage(cause)
        return Failure.FATAL if probably_a_typo else failure

    def _is_from_driver(self, error: BaseException) -> bool:
        """Async drivers let the network's errors out bare, and so may the user's own code."""
        if isinstance(error, self._manager.driver_error):
            return True
        frames = (frame for frame, _ in traceback.walk_tb(error.__traceback__))
        modules = {str(frame.f_globals.get("__name__")) for frame in frames}
        in_driver = time_limit.__module__ in modules or any(
            module.partition(".")[0] == self._driver.package for module in modules
        )
        is_bare = isinstance(error, OSError | asyncio.TimeoutError) or hasattr(error, "sqlstate")
        return in_driver and is_bare

    # Closing

    def close(self, slot: Slot) -> None:
        """The closing job. Whatever the holder has done of it already is not done again."""
        if record := slot.record:
            try:
                record.announce_close()
            finally:
                self.close_connection(record)

    def close_connection(self, record: Record) -> None:
        connection, slot, manager = record.raw_connection, record.slot, self._manager
        if connection is None:
            return
        if owed := record.owes_reply and record.pipeline:
            owed.forget()
        self._logger.debug("Closing connection %r (reason: %s)", connection, slot.reason.value)
        lost = slot.health is LOST
        if manager.is_async and (lost or not manager.can_drive(slot.runtime)):
            self.abort(record)
            return
        manager.set_deadline(slot, Deadline(clock() + JOB_LIMIT))
        try:
            if record.socket and lost:
                record.socket.shutdown()
            elif record.socket:
                self._prepare_close(record, record.socket, cancel=not owed)
            if record.invalidated and not self._driver.in_process:
                self._dialect.do_terminate(connection)
            else:
                self._dialect.do_close(connection)
            record.raw_connection = None
        except BaseException as error:
            self.abort(record)
            raise_if_interrupted(error)
            # A connection that the pool knows to be dead is expected to fail its goodbye.
            log = (
                self._logger.debug
                if slot.health is LOST or slot.reason is Reason.DEAD
                else self._logger.error
            )
            log("Exception closing connection %r", connection, exc_info=True)

    def _prepare_close(self, record: Record, socket: Socket, *, cancel: bool) -> None:
        try:
            if cancel:
                self._driver.cancel_statement(
                    record.raw_connection, record.driver_notes, JOB_LIMIT / 2
                )
        except Exception as error:
            raise_if_interrupted(error)
        if self._manager.has_workers:
            record.dup = socket.dup()

    def abort(self, record: Record) -> None:
        """Close without waiting for anything, and without telling the listeners."""
        connection, runtime = record.raw_connection, record.slot.runtime
        record.dbapi_connection = None
        if connection is None:
            return
        if record.pipeline:
            record.pipeline.forget()
        if record.socket:
            record.socket.shutdown()
        record.raw_connection = None

        def free() -> None:
            try:
                (self._driver.abort if self._dialect.is_async else self._dialect.do_close)(
                    connection
                )
            except Exception as error:
                raise_if_interrupted(error)

        if not isinstance(runtime, EventLoop) or runtime.is_current or not runtime.call(free):
            free()

    def wait_for_server_close(self, slot: Slot, *, wait: bool) -> None:
        """Wait, briefly, until the server has let go of a closed connection."""
        record = slot.record
        if record is None or record.dup is None:
            return
        with record.dup as dup:
            record.dup = None
            if wait and self._manager.can_drive(slot.runtime):
                until = slot.deadline.at if slot.deadline else NEVER
                on_loop = self._manager.is_async
                wait_for_server_close(dup, min(until, clock() + JOB_LIMIT), on_loop=on_loop)

    def is_closed(self, slot: Slot) -> bool:
        record = slot.record
        return record is None or (record.raw_connection is None and record.dup is None)


def _is_dns_outage(error: BaseException) -> bool:
    """The resolver didn't answer, which is not the same as saying that there is no such name."""
    return bool(_DNS_OUTAGE.search(f"{error} {error.__cause__} {error.__context__}"))
