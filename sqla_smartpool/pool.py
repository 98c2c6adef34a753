"""The pool that users see: checkout and return, then the methods that manage it."""

from __future__ import annotations

import contextlib
import inspect
import sys
from collections.abc import Callable
from logging import DEBUG
from os import getpid
from typing import Any

from sqlalchemy import event, exc
from sqlalchemy.engine import ExceptionContext
from sqlalchemy.pool import PoolProxiedConnection

from sqla_smartpool.core.slot import CLOSING, Slot
from sqla_smartpool.drivers import driver_for
from sqla_smartpool.drivers import sqlite_fork as sqlite
from sqla_smartpool.errors import PoolTimeoutError
from sqla_smartpool.manager import diagnosis, lifecycle
from sqla_smartpool.manager.connector import before_connect
from sqla_smartpool.manager.engine_state import Lineage, Observer
from sqla_smartpool.manager.manager import Broker
from sqla_smartpool.manager.waiting import find_good_slot
from sqla_smartpool.options import IN_PROCESS_DEFAULTS, NEVER, Options, parse
from sqla_smartpool.runtime import process as forking
from sqla_smartpool.runtime.interrupts import raise_if_interrupted
from sqla_smartpool.runtime.loops import current_loop
from sqla_smartpool.runtime.threads import THREADS, Daemon, clock
from sqla_smartpool.sqla import compat as internals
from sqla_smartpool.sqla.compat import Lease, Record
from sqla_smartpool.stats import PoolStats

_UNSET: Any = object()


class SmartPool(internals.PoolBase):
    """A connection pool for threads and asyncio: ``create_engine(url, poolclass=SmartPool)``."""

    _is_finalizing = staticmethod(sys.is_finalizing)  # Late in an exit, globals are gone.

    # create_engine finds the options by reading this signature, and skips keyword-only names.
    def __init__(
        self,
        creator: Callable[..., Any],
        pool_size: int | str = _UNSET,
        max_overflow: int | str = _UNSET,
        timeout: float | str | None = _UNSET,
        use_lifo: bool | str = _UNSET,
        pool_min_idle: int | str = _UNSET,
        pool_idle_timeout: float | str | None = _UNSET,
        pool_overflow_linger: float | str | None = _UNSET,
        pool_ping_after: float | str = _UNSET,
        pool_ping_timeout: float | str = _UNSET,
        pool_ping: Callable[[Any], Any] | None = _UNSET,
        pool_keepalive: float | str | None = _UNSET,
        pool_connect_retry: float | str = _UNSET,
        pool_max_waiting: int | str | None = _UNSET,
        pool_leak_threshold: float | str | None = _UNSET,
        pool_background: bool | str = _UNSET,
        pool_host_limit: int | str | None = _UNSET,
        pool_host_group: str | None = _UNSET,
        pool_host_dir: Any = _UNSET,
        **kw: Any,
    ) -> None:
        named = {name: value for name, value in locals().items() if name in _NAMED_OPTIONS}
        base = {name: kw.pop(name) for name in internals.BASE_ARGUMENTS if name in kw}
        self._given = parse({k: v for k, v in (named | kw).items() if v is not _UNSET})
        options = Options(**self._given)
        self._lineage = Lineage()
        self._broker: Broker | None = None
        super().__init__(
            creator,
            echo=options.echo_pool,  # type: ignore[arg-type]
            logging_name=options.pool_logging_name,
            reset_on_return=options.pool_reset_on_return,  # type: ignore[arg-type]
            **base,
        )
        dialect = internals.dialect_of(self)
        if inspect.iscoroutinefunction(options.pool_ping) and not dialect.is_async:
            raise exc.ArgumentError("pool_ping accepts an async function only on an async engine")
        self._join_host_group = None
        if options.pool_host_limit:
            from sqla_smartpool.hostlimit.agent import prepare  # Most pools never need it.

            address = driver_for(dialect).address
            self._join_host_group = prepare(options, internals.connect_params(creator), address)

    def _current_broker(self) -> Broker:
        """This process's side of the pool, made on first use. It opens and starts nothing."""
        process = forking.this_process()
        if self._broker is not None and self._broker.pid == process.pid:
            return self._broker
        with process.lock:
            if self._broker is None or self._broker.pid != process.pid:
                dialect = internals.dialect_of(self)
                driver, given = driver_for(dialect), self._given
                if driver.in_process:
                    pings = {"pool_pre_ping": None} if "pool_ping" in given else {}
                    given = IN_PROCESS_DEFAULTS | pings | given
                broker = Broker(self, driver, Options(**given), self._lineage)
                if self._join_host_group:
                    broker.host = self._join_host_group(broker)
                if driver.connects_on_worker and not self._lineage.listening:
                    event.listen(dialect, "do_connect", before_connect)
                    event.listen(dialect, "handle_error", _on_statement_error)
                elif broker.connector.is_sqlite and not self._lineage.listening:
                    event.listen(dialect, "handle_error", _on_statement_error)
                self._lineage.listening = True
                self._broker = broker
            return self._broker

    def _on_new_dialect(self) -> None:
        """Start again, unless it is in use already: then a second engine is sharing it."""
        if self._broker and not self._broker.ledger.in_use:
            self.dispose()
            self._broker, self._lineage.listening = None, False

    # Checkout. This and the return take the lock themselves, and test for the rare cases before
    # calling out to them: a call costs as much as a tenth of what they do.

    def connect(self, _retrying_since: float | None = None) -> PoolProxiedConnection:
        """Check out a connection. Its ``close()`` returns it."""
        now = clock()
        started = _retrying_since or now
        broker = self._broker
        if broker is None or broker.pid != getpid():
            broker = self._current_broker()
        if broker.is_deciding():
            raise PoolTimeoutError(
                "A signal handler or finalizer asked for a connection while it was interrupting "
                "this pool, which can't go on until it returns"
            )
        ledger, listeners = broker.ledger, broker.listeners
        runtime = current_loop() if broker.is_async else THREADS
        home = runtime if broker.loop_bound else THREADS
        lease = Lease(self)
        ticket = lease.ticket
        try:
            if len(listeners.connect) + len(listeners.class_connect) != broker.listener_count:
                broker.listeners_changed()
            with broker.lock:
                slot = ledger.take(ticket, home)
            if slot is None or slot.expires_at <= now or broker.liveness.needs_ping(slot, now):
                first = _retrying_since is not None  # It has had its wait already.
                slot, ping_saved = find_good_slot(broker, ticket, home, slot, started, now, first)
                now = clock()
            else:
                ping_saved = broker.liveness.enabled

            slot.caller = runtime.caller()
            lease.attach(slot)
            with broker.lock:
                crowded = ledger.lend(slot, started, now, ping_saved)
            if crowded:
                slot.site = diagnosis.call_site(broker.is_async)
            if broker.deferred or ledger.needs_attention(now):
                broker.settle()

            if broker.observers:
                broker.observe("wait", now - started)
            slot.echo = self.logger.isEnabledFor(DEBUG)
            if slot.echo:
                self.logger.debug("Connection %r checked out from pool", lease.dbapi_connection)
            if listeners.checkout or listeners.class_checkout:
                self.dispatch.checkout(lease.dbapi_connection, slot.record, lease)
            return lease
        except BaseException as error:
            rejected = lease.slot is not None and isinstance(error, exc.DisconnectionError)
            self._abandon(broker, lease, error)
            if not rejected or _retrying_since:
                raise
        return self._retry_rejected(broker, started)

    def _retry_rejected(self, broker: Broker, started: float) -> PoolProxiedConnection:
        """A `checkout` listener may reject every connection there is. Then it gets a new one."""
        stats = broker.read(broker.ledger.snapshot)
        for _ in range(stats.idle + stats.in_use + 1):
            with contextlib.suppress(exc.DisconnectionError):
                return self.connect(started)
        raise exc.InvalidRequestError("A checkout listener rejected every connection")

    def _abandon(self, broker: Broker, lease: Lease, error: BaseException) -> None:
        ticket = lease.ticket
        try:
            if lease.is_valid:
                if getattr(error, "invalidate_pool", False):
                    self._on_disconnect(lease.slot)
                lease.invalidate(error)
        finally:
            lease.release()
            broker.reclaim(ticket)

    # Return

    def _check_in(self, lease: Lease, was_reset: bool, collecting: bool = False) -> None:
        broker, slot, ticket = self._broker, lease.slot, lease.ticket
        if broker is None or slot is None or not lease.is_current():
            lease.release()
            return
        if broker.is_deciding():
            broker.defer(self._check_in, lease, was_reset, True)
            return
        if slot.returning:
            return
        if collecting and not broker.is_async and Daemon.is_current():  # It must never block.
            THREADS.spawn(self._check_in, lease, was_reset, True)
            return
        ledger, listeners, record = broker.ledger, broker.listeners, slot.record
        try:
            try:
                slot.returning = True
                if slot.echo:
                    self.logger.debug("Connection %r being returned to pool", record.live)
                if record.dbapi_connection is not None:
                    self._reset(broker, lease, record, was_reset, collecting)
            finally:
                lease.release()
                record.check_in(listeners)

            now = clock()
            if broker.observers and not collecting:  # The collector may be inside their locks.
                broker.observe("hold", now - slot.taken_at)
            with broker.lock:
                must_close = slot.holder is ticket and not ledger.give_back(slot, now)
            if must_close:
                record.close()
                broker.discard(slot, ticket)
            if broker.deferred or (ledger.waiters and ledger.idle):
                broker.settle()
            if not ledger.background and (now >= ledger.wake_at or ledger.lacks_spares()):
                broker.settle(spares=not collecting)
        except BaseException:
            lease.release()
            broker.reclaim(ticket)
            raise

    def _reset(
        self, broker: Broker, lease: Lease, record: Record, was_reset: bool, collecting: bool
    ) -> None:
        """A connection that fails here is closed. Only a listener's or the caller's error shows."""
        style, connector = broker.ledger.options.pool_reset_on_return, broker.connector
        usable = not (collecting and broker.is_async)  # The collector can't await.
        in_listener = True
        try:
            if broker.listeners.reset or broker.listeners.class_reset:
                internals.announce_reset(record, was_reset, usable=usable)
            in_listener = False
            if not usable:
                record.forget_settings()
                record.slot.lost = True
                record.slot.retire("dropped")
            elif style == "commit":
                connector.dialect.do_commit(lease)
            elif style is None or was_reset:
                return
            elif record.socket is None:
                connector.dialect.do_rollback(record.live)
            elif connector.driver.needs_rollback(record.live):
                connector.dialect.do_rollback(lease)  # The lease gives it a deadline.
        except BaseException as error:
            record.slot.retire("reset failed")
            record.invalidate(error)
            raise_if_interrupted(error)
            if in_listener and not isinstance(error, connector.driver_error):
                raise
            self.logger.error("Exception during reset or similar", exc_info=True)

    def _on_dropped(self, ticket: object) -> None:
        """The collector found a lease that was never closed. This can run anywhere."""
        broker = self._broker
        if self._is_finalizing() or broker is None or broker.pid != getpid():
            return
        if broker.defer(self._on_dropped, ticket):
            return
        slot = broker.decide(broker.ledger.held_by, ticket)
        if slot and slot.record and slot.record.is_lent_to(ticket):
            lease = Lease(self)
            lease.ticket = ticket
            lease.attach(slot)
            self._check_in(lease, False, collecting=True)
            if broker.is_async:
                self.logger.warning("An async connection was dropped without close(), and is cut")
        elif slot:
            broker.reclaim(ticket)

    def _on_disconnect(self, slot: Slot | None) -> None:
        broker = self._current_broker()
        if not broker.defer(self._on_disconnect, slot):
            broker.decide(broker.failover.disconnected, slot, clock())
            broker.settle()

    def _on_error(self, slot: Slot, error: BaseException) -> None:
        broker = self._current_broker()
        if slot.record.read_only and "readonly database" in str(error):
            raise sqlite.explain_refused_write()
        if broker.connector.driver.is_read_only_server(error) and not broker.is_deciding():
            broker.decide(broker.failover.refused_write, slot, clock())
            broker.settle()

    # Management

    def warm(self, timeout: float | None = None) -> None:
        """Open the ``pool_min_idle`` spares now, within `timeout` (default: ``pool_timeout``)."""
        lifecycle.warm(self._current_broker(), timeout)

    async def awarm(self, timeout: float | None = None) -> None:
        await lifecycle.from_loop(self, self.warm, timeout)

    def close(self, timeout: float | None = None) -> bool:
        """Refuse checkouts for good, and wait for those under way to end.

        False if some are still out after `timeout` (default: ``pool_timeout``). They are closed
        as they come back.
        """
        return lifecycle.close(self._current_broker(), timeout)

    async def aclose(self, timeout: float | None = None) -> bool:
        return await lifecycle.from_loop(self, self.close, timeout)

    def dispose(self) -> None:
        """Close idle connections now, and the others as they come back. The pool stays usable."""
        lifecycle.dispose(self._current_broker())
        self.logger.info("Pool disposed. %s", self.status())

    def recreate(self) -> SmartPool:
        """An empty pool with the same options, listeners and counters."""
        self.logger.info("Pool recreating")
        forking.this_process()
        arguments = internals.inheritance(self) | self._given
        arguments["echo_pool"] = self.echo
        pool = type(self)(**arguments)
        pool._lineage = self._lineage
        return pool

    def resize(
        self,
        pool_size: int | None = None,
        max_overflow: int | None = None,
        min_idle: int | None = None,
    ) -> None:
        """Change the limits of a running pool. Held connections over the cap close on return."""
        named = {"pool_size": pool_size, "max_overflow": max_overflow, "pool_min_idle": min_idle}
        changes = parse({name: value for name, value in named.items() if value is not None})
        lifecycle.resize(self._current_broker(), changes)
        self._given |= changes

    def stats(self) -> PoolStats:
        broker = self._current_broker()
        return broker.read(broker.ledger.snapshot)

    def observe(self, observer: Observer) -> None:
        """Call ``observer(kind, seconds)`` after each "wait", "hold" and "connect"."""
        self._lineage.observers.append(observer)

    def size(self) -> int:
        return self._current_broker().ledger.options.pool_size

    def timeout(self) -> float | None:
        seconds = self._current_broker().ledger.options.pool_timeout
        return None if seconds == NEVER else seconds

    def checkedin(self) -> int:
        return self.stats().idle

    def checkedout(self) -> int:
        return self.stats().in_use

    def overflow(self) -> int:
        """As in QueuePool: open connections less ``pool_size``, so it starts out negative."""
        broker, size = self._current_broker(), self.size()
        ledger = broker.ledger
        return size and broker.read(lambda: len(ledger.slots) - ledger.count(CLOSING)) - size

    def status(self) -> str:
        broker = self._current_broker()
        return f"SmartPool: {broker.read(lambda: diagnosis.status(broker.ledger))}"

    def __repr__(self) -> str:
        return f"<{self.status()}>"


_NAMED_OPTIONS = inspect.signature(SmartPool.__init__).parameters.keys() - {"self", "creator", "kw"}


def _on_statement_error(context: ExceptionContext) -> None:
    connection = context.connection
    if connection is None or connection.closed or connection.invalidated:
        return
    lease = connection.connection
    asked_for_read_only = connection.get_execution_options().get("postgresql_readonly")
    if isinstance(lease, Lease) and lease.slot and lease.is_current() and not asked_for_read_only:
        lease.slot.record.pool._on_error(lease.slot, context.original_exception)
