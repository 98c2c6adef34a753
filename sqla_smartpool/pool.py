"""The pool that users see: checkout and return, then the methods that manage it."""

from __future__ import annotations

import asyncio
import inspect
import sys
from collections.abc import Callable
from contextvars import copy_context
from logging import DEBUG
from os import getpid
from typing import TYPE_CHECKING, Any

from sqlalchemy import event, exc, util
from sqlalchemy.engine import Dialect, Engine, ExceptionContext
from sqlalchemy.pool import PoolProxiedConnection

from sqla_smartpool.core.slot import CLOSING, GONE, LOST, Slot, Ticket, Waiter
from sqla_smartpool.drivers import driver_for
from sqla_smartpool.errors import PoolTimeoutError
from sqla_smartpool.manager import deadlock, diagnosis, lifecycle
from sqla_smartpool.manager.engine_state import EngineState, Observer
from sqla_smartpool.manager.health import GRACE, STALL, Step
from sqla_smartpool.manager.manager import PoolManager
from sqla_smartpool.options import IN_PROCESS_DEFAULTS, JOB_LIMIT, NEVER, PATIENCE, Options, parse
from sqla_smartpool.runtime.loops import LoopSignal, Runtime, current_loop
from sqla_smartpool.runtime.process import this_process
from sqla_smartpool.runtime.threads import THREADS, Daemon, ThreadSignal, clock
from sqla_smartpool.sqla import compat
from sqla_smartpool.sqla.lease import Lease, PoolBase
from sqla_smartpool.sqla.record import Record
from sqla_smartpool.stats import PoolStats

if TYPE_CHECKING:
    from sqlalchemy.ext.asyncio import AsyncEngine


class _Default:
    """Stands for an option that was not given, and shows its default in `help`."""

    def __init__(self, name: str) -> None:
        self._value = getattr(Options(), name)

    def __repr__(self) -> str:
        return repr(None if self._value == NEVER else self._value)


def _default(name: str) -> Any:
    return _Default(name)


_DROPPED = (
    "The garbage collector is trying to clean up non-checked-in connection of an async engine. "
    "It was dropped without close(), and is terminated. Close it, or use `async with`."
)


class SmartPool(PoolBase):
    """A connection pool for threads and asyncio: ``create_engine(url, poolclass=SmartPool)``.

    It takes QueuePool's arguments. It serves waiters in order, checks connections without a round
    trip, gives each holder a clean session, and starts afresh after a fork.
    """

    _is_finalizing = staticmethod(sys.is_finalizing)  # Late in an exit, globals are gone.

    # create_engine finds the options by reading this signature, and skips keyword-only names.
    def __init__(
        self,
        creator: Callable[..., Any],
        pool_size: int | str = _default("pool_size"),
        max_overflow: int | str = _default("max_overflow"),
        timeout: float | str | None = _default("pool_timeout"),
        use_lifo: bool | str = _default("pool_use_lifo"),
        pool_min_idle: int | str = _default("pool_min_idle"),
        pool_idle_timeout: float | str | None = _default("pool_idle_timeout"),
        pool_overflow_linger: float | str | None = _default("pool_overflow_linger"),
        pool_ping_after: float | str = _default("pool_ping_after"),
        pool_ping_timeout: float | str = _default("pool_ping_timeout"),
        pool_ping: Callable[[Any], Any] | None = _default("pool_ping"),
        pool_keepalive: float | str | None = _default("pool_keepalive"),
        pool_connect_retry: float | str = _default("pool_connect_retry"),
        pool_max_waiting: int | str | None = _default("pool_max_waiting"),
        pool_leak_threshold: float | str | None = _default("pool_leak_threshold"),
        pool_background: bool | str = _default("pool_background"),
        pool_host_limit: int | str | None = _default("pool_host_limit"),
        pool_host_group: str | None = _default("pool_host_group"),
        pool_host_dir: Any = _default("pool_host_dir"),
        pool_reset_session: bool | str | None = _default("pool_reset_session"),
        pool_pipeline: bool | str = _default("pool_pipeline"),
        pool_network_timeout: float | str | None = _default("pool_network_timeout"),
        **kw: Any,
    ) -> None:
        """Opens nothing. Times are seconds, and any value may be a string.

        ``kw`` takes ``recycle`` (1800), ``pre_ping`` (None: check the socket, and ping if in
        doubt), ``reset_on_return`` ("rollback"), ``echo``, ``logging_name`` and ``events``.
        docs/options.md explains every option. A bad one raises ``ArgumentError``.
        """
        named = {name: value for name, value in locals().items() if name in _NAMED_OPTIONS}
        base = {name: kw.pop(name) for name in compat.BASE_ARGUMENTS if name in kw}
        self._given = parse({k: v for k, v in (named | kw).items() if not isinstance(v, _Default)})
        options = Options(**self._given)
        self._engine_state = EngineState()
        self._manager: PoolManager | None = None
        super().__init__(
            creator,
            echo=options.echo_pool,  # type: ignore[arg-type]
            logging_name=options.pool_logging_name,
            reset_on_return=options.pool_reset_on_return,  # type: ignore[arg-type]
            **base,
        )
        dialect = compat.dialect_of(self)
        if inspect.iscoroutinefunction(options.pool_ping) and not dialect.is_async:
            raise exc.ArgumentError("pool_ping accepts an async function only on an async engine")
        self._join_host_group = None
        if options.pool_host_limit:
            from sqla_smartpool.hostlimit.agent import prepare  # Most pools never need it.

            address = driver_for(dialect).address
            self._join_host_group = prepare(options, compat.Factory(self).params, address)

    @classmethod
    def of(cls, engine: Engine | AsyncEngine) -> SmartPool:
        """The engine's current pool. ``engine.dispose()`` replaces it, so don't keep it."""
        pool = getattr(engine, "pool", None)
        if not isinstance(pool, cls):
            raise exc.ArgumentError(f"This needs an engine made with poolclass={cls.__name__}")
        return pool

    def _current_manager(self) -> PoolManager:
        """This process's side of the pool, made on first use. It opens and starts nothing."""
        process = this_process()
        if self._manager is not None and self._manager.pid == process.pid:
            return self._manager
        with process.lock:
            if self._manager is None or self._manager.pid != process.pid:
                dialect = compat.dialect_of(self)
                driver, given = driver_for(dialect), self._given
                if driver.in_process:
                    pings = {"pool_pre_ping": None} if "pool_ping" in given else {}
                    given = IN_PROCESS_DEFAULTS | pings | given
                manager = PoolManager(self, driver, Options(**given), self._engine_state)
                if self._join_host_group:
                    manager.host = self._join_host_group(manager)
                if isinstance(dialect, Dialect) and not self._engine_state.listening:
                    event.listen(dialect, "handle_error", _on_statement_error)
                    self._engine_state.listening = True
                self._manager = manager
            return self._manager

    def _on_new_dialect(self) -> None:
        """Start again, unless it is in use already: then a second engine is sharing it."""
        if self._manager and not self._manager.ledger.in_use:
            self.dispose()
            self._manager, self._engine_state.listening = None, False

    # Checkout. This and the return take the lock themselves, and test for the rare cases before
    # calling out to them: a call costs as much as a tenth of what they do.

    def connect(self) -> PoolProxiedConnection:
        """Check out a connection. Its ``close()`` returns it."""
        now = started = clock()
        manager = self._manager
        if manager is None or manager.pid != getpid():
            manager = self._current_manager()
        if manager.holds_lock():
            raise PoolTimeoutError(
                "A signal handler or finalizer asked for a connection while it was interrupting "
                "this pool, which can't go on until it returns"
            )
        ledger, listeners, health = manager.ledger, manager.listeners, manager.health
        caller_runtime = current_loop() if manager.is_async else THREADS
        runtime = caller_runtime if manager.loop_bound else THREADS
        tries_left = None  # Counted once a `checkout` listener has rejected a connection.
        while True:
            lease = Lease(self)
            ticket = lease.ticket
            assert ticket
            try:
                if listeners.noted != [*listeners.connect, *listeners.class_connect]:
                    manager.listeners_changed()
                with manager.lock:
                    slot = ledger.take(ticket, runtime)
                record = slot.record if slot else None
                if slot is None or record is None or health.next_step(slot, record, now):
                    again = tries_left is not None
                    record = _find_good_connection(manager, ticket, runtime, slot, started, again)
                    slot, now = record.slot, clock()

                ticket.caller, ticket.taken_at = caller_runtime.caller(), now
                deadlock.latest_checkout.set(now)
                lease.attach(record)
                with manager.lock:
                    crowded = ledger.lend(slot, now - started, health.enabled)
                if crowded or (now > started and manager.host):
                    ticket.site = diagnosis.call_site(manager.is_async)
                if manager.deferred or ledger.needs_attention(now):
                    manager.reconcile()

                if manager.observers:
                    manager.engine_state.observe("wait", now - started)
                if self.logger.isEnabledFor(DEBUG):
                    ticket.echo = True
                    self.logger.debug("Connection %r checked out from pool", record.raw_connection)
                if listeners.checkout or listeners.class_checkout:
                    self.dispatch.checkout(record.raw_connection, record, lease)
                    manager.sessions.after_checkout_listeners(record)
                return lease
            except BaseException as error:
                rejected = lease.record is not None and isinstance(error, exc.DisconnectionError)
                self._abandon(manager, lease, ticket, error)
                if not rejected:
                    raise
            # The listener may reject every connection there is. Then it gets a new one.
            stats = self.stats()
            tries_left = stats.idle + stats.in_use if tries_left is None else tries_left - 1
            if tries_left < 0:
                raise exc.InvalidRequestError("A checkout listener rejected every connection")
            now = clock()

    def _abandon(
        self, manager: PoolManager, lease: Lease, ticket: Ticket, error: BaseException
    ) -> None:
        try:
            if lease.record and lease.is_valid:
                if getattr(error, "invalidate_pool", False):
                    self._on_disconnect(lease.record.slot)
                lease.invalidate(error)
        finally:
            lease.release()
            # These are never raised halfway through a change to the ledger.
            ordinary = PoolTimeoutError, asyncio.CancelledError, manager.driver_error
            manager.reclaim(ticket, repair=not isinstance(error, ordinary))

    # Return

    def _check_in(self, lease: Lease, was_reset: bool, collecting: bool = False) -> None:
        manager, record, ticket = self._manager, lease.record, lease.ticket
        if manager is None or record is None or ticket is None or not lease.is_current():
            lease.release()
            return
        if manager.holds_lock():
            manager.defer(self._check_in, lease, was_reset, True)
            return
        if ticket.returning:
            return
        if collecting and not manager.is_async and Daemon.is_current():  # It must never block.
            THREADS.spawn(lambda: self._check_in(lease, was_reset, True))
            return
        ledger, listeners, slot = manager.ledger, manager.listeners, record.slot
        try:
            try:
                ticket.returning = True
                if ticket.echo:
                    self.logger.debug("Connection %r being returned to pool", record.raw_connection)
                if record.dbapi_connection is not None:
                    manager.reset.on_return(lease, record, was_reset, collecting)
            finally:
                lease.release()
                was_detached, record.fairy_ref = record.fairy_ref is None, None
                if (listeners.checkin or listeners.class_checkin) and not was_detached:
                    self.dispatch.checkin(record.dbapi_connection, record)

            now, activity = clock(), record.activity
            used, saved = activity.used, activity.round_trips_saved
            if activity.session_was_reset:
                manager.sessions.restore_info(record)
            if used or activity.effects or activity.session_was_reset:
                activity.clear()
            held = now - ticket.taken_at
            if manager.observers and not collecting:  # The collector may hold their locks.
                manager.engine_state.observe("hold", held)
            with manager.lock:
                must_close = slot.holder is ticket and not ledger.give_back(
                    slot, held, used, now, saved
                )
            if must_close:
                _close_returned(manager, record, ticket, wait=not collecting)
            if manager.deferred or (ledger.waiters and ledger.idle):
                manager.reconcile()
            if not manager.has_workers and (now >= ledger.wake_at or ledger.lacks_spares()):
                manager.reconcile(spares_here=not collecting)
        except BaseException:
            lease.release()
            manager.reclaim(ticket)
            raise

    def _on_dropped(self, ticket: Ticket) -> None:
        """The collector found a lease that was never closed. This can run anywhere."""
        manager = self._manager
        if self._is_finalizing() or manager is None or manager.pid != getpid():
            return
        if manager.defer(self._on_dropped, ticket):
            return
        slot = manager.locked(manager.ledger.held_by, ticket)
        if slot and slot.record and slot.record.fairy_ref is ticket:
            lease = Lease(self)
            lease.ticket = ticket
            lease.attach(slot.record)
            self._check_in(lease, False, collecting=True)
            if manager.is_async:
                self.logger.error(_DROPPED)
                util.warn(_DROPPED)
        elif slot:
            manager.reclaim(ticket)

    def _on_disconnect(self, slot: Slot | None) -> None:
        manager = self._current_manager()
        if not manager.defer(self._on_disconnect, slot):
            manager.locked(manager.failover.disconnected, slot, clock())
            manager.reconcile()

    # Management

    def warm(self, timeout: float | None = None) -> None:
        """Open the ``pool_min_idle`` spares now, within `timeout` (default: ``pool_timeout``)."""
        lifecycle.warm(self._current_manager(), timeout)

    async def awarm(self, timeout: float | None = None) -> None:
        """``warm`` for asyncio."""
        await lifecycle.from_loop(self._current_manager(), self.warm, timeout)

    def close(self, timeout: float | None = None) -> bool:
        """Refuse checkouts for good, and wait for those under way to end.

        False if some are still out after `timeout` (default: ``pool_timeout``). They are closed
        as they come back.
        """
        return lifecycle.close(self._current_manager(), timeout)

    async def aclose(self, timeout: float | None = None) -> bool:
        """``close`` for asyncio."""
        return await lifecycle.from_loop(self._current_manager(), self.close, timeout)

    def dispose(self) -> None:
        """Close idle connections now, and the others as they come back. The pool stays usable."""
        lifecycle.dispose(self._current_manager())
        self.logger.info("Pool disposed. %s", self.status())

    def recreate(self) -> SmartPool:
        """An empty pool with the same options, listeners and counters."""
        self.logger.info("Pool recreating")
        this_process()  # Notices a fork that ran no hooks.
        arguments = compat.inheritance(self) | self._given
        arguments["echo_pool"] = self.echo
        pool = type(self)(**arguments)
        pool._engine_state = self._engine_state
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
        lifecycle.resize(self._current_manager(), changes)
        self._given |= changes

    def stats(self) -> PoolStats:
        """What the pool holds now, and the engine's totals in this process."""
        manager = self._current_manager()
        return manager.read(manager.ledger.snapshot)

    def observe(self, observer: Observer) -> None:
        """Call ``observer(kind, seconds)`` after each "wait", "hold" and "connect"."""
        self._engine_state.observers.append(observer)

    def size(self) -> int:
        """``pool_size``."""
        return self._current_manager().ledger.options.pool_size

    def timeout(self) -> float | None:
        """``pool_timeout``."""
        seconds = self._current_manager().ledger.options.pool_timeout
        return None if seconds == NEVER else seconds

    def checkedin(self) -> int:
        """How many open connections are idle."""
        return self.stats().idle

    def checkedout(self) -> int:
        """How many connections are in use."""
        return self.stats().in_use

    def overflow(self) -> int:
        """As in QueuePool: open connections less ``pool_size``, so it starts out negative."""
        manager, size = self._current_manager(), self.size()
        ledger = manager.ledger
        return size and manager.read(lambda: len(ledger.slots) - ledger.count(CLOSING)) - size

    def status(self) -> str:
        """The pool at this moment, in one line."""
        manager = self._current_manager()
        return f"SmartPool: {manager.read(lambda: diagnosis.status(manager.ledger))}"

    def __repr__(self) -> str:
        return f"<{self.status()}>"


_NAMED_OPTIONS = inspect.signature(SmartPool.__init__).parameters.keys() - {"self", "creator", "kw"}


def _find_good_connection(
    manager: PoolManager,
    ticket: Ticket,
    runtime: Runtime,
    slot: Slot | None,
    started: float,
    again: bool,
) -> Record:
    """The slow way to check out: queue, ping and replace, all under one deadline."""
    ledger, health, caller_runtime = manager.ledger, manager.health, manager.caller_runtime()
    signal = caller_runtime.signal()
    timeout = ledger.options.pool_timeout or ledger.options.io_timeout
    waiter = Waiter(
        ticket,
        runtime,
        signal.wake,
        copy_context(),
        since=started,
        deadline=started + timeout,
        connects_itself=manager.connector.needs_caller(),
        caller=caller_runtime.caller(),
    )
    try:
        if slot is None:
            slot = _wait(manager, waiter, signal, _join_queue(manager, waiter, None, again))
        while True:
            record, now = slot.record, clock()
            assert record
            step = health.next_step(slot, record, now)
            if step is None:
                if waiter.connects:
                    manager.locked(ledger.forget, waiter)
                return record
            if step is Step.SET_UP:
                manager.locked(ledger.resume_opening, slot, waiter, now)
                slot = _wait(manager, waiter, signal, must_plan=False)
                continue
            if step is Step.PING:
                # A caller who is served at the last moment still gets time for an answer.
                if health.ping(record, max(waiter.deadline, now + min(GRACE, timeout / 2))):
                    continue
                record.announce_invalid(exc.DisconnectionError("The connection failed its ping"))
            manager.locked(ledger.touch, slot)
            if manager.driver.connects_on_worker:  # A worker's close can't hold this caller up.
                record.announce_close()
            else:
                record.close()
            if step is Step.PING and slot.health is LOST and clock() >= waiter.deadline:
                raise manager.locked(manager.timeout_error, waiter.caller, "ping")
            slot = _wait(manager, waiter, signal, _join_queue(manager, waiter, slot, again=True))
    except BaseException:
        manager.locked(ledger.leave_queue, waiter)
        raise


def _join_queue(manager: PoolManager, waiter: Waiter, bad: Slot | None, again: bool) -> bool:
    """Queue the waiter, or fail it if the queue is full. True if the planner may have work."""
    ledger = manager.ledger

    def join() -> bool:
        if bad:  # In the same step, so that nobody slips in between.
            ledger.discard_held(bad, waiter.ticket, clock())
        if again or ledger.closed or ledger.has_room_in_queue():
            ledger.enqueue(waiter, again=again)
        else:
            ledger.fail(waiter, manager.timeout_error(waiter.caller, "queue full"))
        return ledger.in_use < ledger.cap or len(ledger.slots) > ledger.in_use

    return manager.locked(join)


def _wait(
    manager: PoolManager, waiter: Waiter, signal: ThreadSignal | LoopSignal, must_plan: bool
) -> Slot:
    """Wait in the queue for a slot.

    Whoever frees a slot hands it over and wakes this caller, so there is nothing to race for.
    The caller also wakes to run the user's part of a connect, to run the planner when the queue's
    alarm is due, to look for a deadlock, and at its deadline. A needless wake-up does no harm: the
    caller plans, and sleeps again.
    """
    ledger, look_at = manager.ledger, waiter.since + PATIENCE
    while True:
        if must_plan or manager.deferred:
            manager.reconcile()
        must_plan = True
        _sleep(manager, waiter, signal, look_at)
        if waiter.job:  # A connect that runs the user's code, so this caller must make it.
            manager.jobs.open(waiter.job)
            manager.reconcile()
        elif waiter.slot is None and clock() >= look_at:
            look_at = deadlock.look(manager, waiter)
        if waiter.slot:
            return waiter.slot
        if waiter.error:  # Such as that of a failed connect: see `Jobs.open`.
            raise waiter.error
        with manager.lock:
            ledger.clear_alarm(waiter)
            if clock() >= waiter.deadline and waiter in ledger.waiters:
                ledger.leave_queue(waiter)
                raise manager.timeout_error(waiter.caller)


def _sleep(
    manager: PoolManager, waiter: Waiter, signal: ThreadSignal | LoopSignal, until: float
) -> None:
    """Until the waiter is given something, or a time comes at which it has work to do."""
    while not (waiter.slot or waiter.job or waiter.error):
        upkeep_at = NEVER if manager.has_workers else manager.ledger.wake_at
        now, wake_at = clock(), min(waiter.alarm, waiter.deadline, upkeep_at, until)
        if wake_at <= now:
            return
        if not (waiter.connects and manager.locked(manager.ledger.is_connecting_for, waiter)):
            signal.wait(wake_at - now)
            continue
        # A connect makes no progress while this process or its loop is stalled, so that time
        # doesn't count. Short sleeps that end late show how much of it there is.
        seconds = min(wake_at - now, STALL)
        signal.wait(seconds)
        if (late := clock() - now - seconds) > STALL:
            waiter.deadline += late


def _close_returned(manager: PoolManager, record: Record, ticket: Ticket, *, wait: bool) -> None:
    """As on QueuePool, the connection is closed by the time that its return is over."""
    slot = record.slot
    record.close()
    manager.locked(manager.ledger.discard_held, slot, ticket, clock())
    manager.reconcile()
    if wait and manager.is_async and manager.can_drive(slot.runtime):  # A worker task closes it.
        manager.wait_until(lambda: slot.state is GONE, clock() + 2 * JOB_LIMIT)


def _on_statement_error(context: ExceptionContext) -> BaseException | None:
    connection = context.connection
    if connection is None or connection.closed or connection.invalidated:
        return None
    lease, error = connection.connection, context.original_exception
    if not isinstance(lease, Lease) or lease.record is None or not lease.is_current():
        return None
    return lease.record.owner.on_statement_error(lease.record, error)
