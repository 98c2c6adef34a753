"""One pool in one process. It has the ledger decide under the lock, and acts outside it."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, Protocol, TypeVar

from sqlalchemy.pool import Pool

from sqla_smartpool.core.failover import Failover
from sqla_smartpool.core.ledger import Ledger
from sqla_smartpool.core.planner import Demand, Planner
from sqla_smartpool.core.slot import IDLE, Deadline, Job, Reason, Slot, Ticket, Waiter
from sqla_smartpool.core.upkeep import Abilities, Sweep
from sqla_smartpool.drivers import Driver
from sqla_smartpool.manager import diagnosis
from sqla_smartpool.manager.connector import Connector
from sqla_smartpool.manager.engine_state import EngineState
from sqla_smartpool.manager.health import HealthCheck
from sqla_smartpool.manager.jobs import Jobs
from sqla_smartpool.manager.reset import Reset
from sqla_smartpool.manager.session import Sessions
from sqla_smartpool.options import NEVER, Options
from sqla_smartpool.runtime.interrupts import duplicate, raise_if_interrupted
from sqla_smartpool.runtime.loops import EventLoop, Runtime, can_await, current_loop
from sqla_smartpool.runtime.process import keep_forever, this_process
from sqla_smartpool.runtime.threads import THREADS, clock
from sqla_smartpool.runtime.timer import Timer
from sqla_smartpool.sqla import compat
from sqla_smartpool.sqla.record import Record

T = TypeVar("T")


class HostShare(Protocol):
    """The pool's part in a host limit. The planner asks for slots through its `demand`."""

    is_full: bool

    def report(self, *, again: bool = False) -> None: ...
    def describe(self) -> str: ...
    def ledgers(self) -> list[Ledger]: ...
    def is_deadlocked(self, callers: int) -> bool: ...


class PoolManager:
    def __init__(self, pool: Pool, driver: Driver, options: Options, engine: EngineState) -> None:
        self._process = process = this_process()
        self.pid = process.pid
        self.pool, self.driver, self.engine_state = pool, driver, engine
        self.logger, self.observers = pool.logger, engine.observers
        self.dialect = compat.dialect_of(pool)
        self.driver_error: Any = getattr(getattr(self.dialect, "dbapi", None), "Error", ())
        self.is_async: bool = self.dialect.is_async
        self.loop_bound = self.is_async and not driver.in_process  # Connections belong to a loop.
        self.has_workers = options.pool_background and not driver.in_process

        self._io_timeout = options.io_timeout

        self.lock, self.deferred = process.lock, process.deferred
        # True in a finalizer or a signal handler that has interrupted this thread under the lock.
        self.holds_lock: Callable[[], bool] = self.lock._is_owned
        self.ledger = Ledger(options, engine.counters(process))
        self.planner = Planner(self.ledger)
        self.failover = Failover(self.ledger)
        self.host: HostShare | None = None

        compat.renew_listener_locks(pool)
        self.listeners = compat.Listeners(pool)
        self.sessions = Sessions(self, options)
        self.connector = Connector(self, options)
        self.health = HealthCheck(self, options)
        self.reset = Reset(self, options)
        self.roll_back = self.reset.roll_back  # For leases.
        self.jobs = Jobs(self)

        self._timer = None
        if self.has_workers or (options.pool_background and options.has_timers):
            self._timer = Timer.of(process)
            self._timer_handle = self._timer.handle(self)
        process.pools.add(self)

    # The lock

    def locked(self, change: Callable[..., T], *args: Any) -> T:
        """Change the ledger, and leave it whole even if an interruption lands in the change."""
        with self.lock:
            try:
                return change(*args)
            except BaseException:
                self.ledger.repair()
                raise

    def read(self, look: Callable[[], T]) -> T:
        """Look at the ledger, and then run what a finalizer may have put off meanwhile."""
        seen = self.locked(look)
        if self.deferred:
            self.reconcile()
        return seen

    def defer(self, work: Callable[..., Any], *args: Any) -> bool:
        """If this thread is in the middle of a change, leave `work` for the next `reconcile`."""
        if not self.holds_lock():
            return False
        self.deferred.append(functools.partial(work, *args))
        return True

    # Acting on the ledger

    def reconcile(self, *, spares_here: bool = False) -> None:
        """Do whatever the ledger's state calls for. Safe to call at any time, however often.

        With `spares_here`, a pool that has no workers opens its missing spares in this thread.
        """
        if self.holds_lock() or self.pid < 0:
            return
        spares = False
        if (runtime := self.ledger.spares_runtime) and not self._process.exiting:
            here = spares_here and self.can_drive(runtime)
            spares = here or (self.has_workers and runtime.running)
        while True:
            jobs, sweep = self.locked(self._plan, spares)
            if sweep:
                self._act_on(sweep)
            ran_here = [self.jobs.start(job) for job in jobs]
            if not any(ran_here) and not (self.deferred and self._run_deferred()):
                break
        self.schedule_upkeep()
        if self.host:
            self.host.report()

    def _plan(self, spares: bool) -> tuple[list[Job], Sweep | None]:
        ledger, now, sweep = self.ledger, clock(), None
        if now >= ledger.wake_at:
            sweep = Sweep(ledger, self._abilities(), now)
        self.planner.plan(now, spares=spares)
        ledger.keep_ticking(now)
        return ledger.take_pending(), sweep

    def _abilities(self) -> Abilities:
        # The user's code runs with no caller only for a program that has asked for spares.
        may_connect = self.ledger.options.pool_min_idle > 0 or not self.connector.needs_caller()
        return Abilities(
            ping=self.has_workers and self.health.can_ping,
            renew=self.has_workers and may_connect and self.planner.permits > 0,
            survey=self.health.can_survey and not self.connector.behind_pooler,
        )

    def _act_on(self, sweep: Sweep) -> None:
        for slot, deadline in sweep.overdue:
            self.health.on_overdue(slot, deadline)
        for ticket in sweep.leaked:
            self.logger.warning("%s", diagnosis.leak(ticket, self.ledger.options))

    def _run_deferred(self) -> bool:
        try:
            work = self.deferred.popleft()
        except IndexError:
            return False
        try:
            work()
        except Exception as error:  # It isn't this caller's.
            raise_if_interrupted(error)
            self.logger.error("Exception in the pool's deferred work", exc_info=True)
        return True

    def schedule_upkeep(self) -> None:
        """Tell the timer when the ledger next needs it. An empty pool needs no thread."""
        ledger = self.ledger
        if self._timer:
            active = ledger.slots or (ledger.spares_runtime and ledger.options.pool_min_idle)
            self._timer.schedule(self._timer_handle, ledger.wake_at if active else NEVER)

    def set_deadline(self, slot: Slot, deadline: Deadline | None) -> None:
        with self.lock:
            self.ledger.set_deadline(slot, deadline)
        if deadline and deadline.at <= self.ledger.wake_at:
            self.schedule_upkeep()

    def with_deadline(
        self, record: Record, work: Callable[..., T], *args: Any, seconds: float | None = None
    ) -> T:
        """For I/O on a held connection that takes a live server no time."""
        try:
            with self.lock:
                self.ledger.set_deadline(
                    record.slot, Deadline(clock() + (seconds or self._io_timeout))
                )
            if seconds:  # Otherwise the timer will see it in time, at its next tick.
                self.schedule_upkeep()
            return work(*args)
        finally:
            with self.lock:
                self.ledger.set_deadline(record.slot, None)

    def reclaim(self, holder: Ticket | Job, *, repair: bool = True) -> None:
        """Take back whatever a checkout or a job had when it was cut short.

        `repair` is for an exception that can land anywhere, such as a signal handler's.
        """
        if self.pid != this_process().pid or self.defer(self.reclaim, holder):
            return
        with self.lock:
            if repair:
                self.ledger.repair()
            self.locked(self.ledger.reclaim, holder, clock())
        if self.host and repair:
            self.host.report(again=True)
        self.reconcile()

    def listeners_changed(self) -> None:
        """Open connections have missed a new `connect` listener, or have had an old one."""
        self.listeners.note_connect_listeners()
        if not self.driver.in_process:
            self.locked(self.ledger.retire_all, Reason.LISTENERS_CHANGED)

    def ask_siblings_for_room(self) -> None:
        """The server is full, so another pool of this process gives up an idle connection to it."""
        others = (pool for pool in self._process.pools if isinstance(pool, PoolManager))
        for other in others:
            is_sibling = other is not self and other.connector.server == self.connector.server
            if is_sibling and other.locked(other.ledger.yield_to_sibling, clock()):
                other.reconcile()
                return

    # Waiting

    def caller_runtime(self) -> Runtime:
        """How the calling thread or task waits."""
        if not self.is_async:
            return THREADS
        loop = current_loop()
        if self.loop_bound:
            loop.pools.add(self)
        return loop

    def can_drive(self, runtime: Runtime) -> bool:
        """Whether this thread or task can do I/O on a connection of that runtime."""
        return not self.is_async or can_await(runtime)

    def wait_until(self, is_done: Callable[[], bool], deadline: float) -> bool:
        """Keep the pool working until `is_done`, run under the lock. False at the deadline."""
        ledger, signal = self.ledger, self.caller_runtime().signal()
        try:
            self.locked(ledger.watch, signal.wake, True)
            while True:
                self.reconcile(spares_here=True)
                if self.locked(is_done):
                    return True
                if clock() >= deadline:
                    return False
                signal.wait(min(deadline, ledger.wake_at) - clock())
        finally:
            self.locked(ledger.watch, signal.wake, False)

    def timeout_error(self, caller: object, phase: str | None = None) -> BaseException:
        """Count a timeout, under the lock. Its error is the driver's if connects are failing."""
        ledger, last_error, detail = self.ledger, self.jobs.last_error, ""
        ledger.count_timeout()
        if phase is None:
            # A connect that the host limit left little time is not the network's fault.
            starved = clock() - self.planner.starved_at < ledger.options.pool_timeout / 2
            if self.host and (
                self.planner.demand is not Demand.NONE or (starved and ledger.in_use < ledger.cap)
            ):
                phase, detail = "host limit", self.host.describe()
            elif ledger.in_use >= ledger.cap:
                phase = "queue"
            elif last_error and ledger.backoff.failure:
                return duplicate(last_error)
            else:
                phase = "connect"
        return diagnosis.timeout(ledger, phase, caller, last_error, detail)

    # Calls from records and leases

    def retire(self, slot: Slot, reason: Reason) -> None:
        with self.lock:
            # Every close comes through here, and the reason why it had expired says more.
            if reason is not Reason.CLOSED or slot.expires_at > clock():
                self.ledger.retire(slot, reason)

    def close_connection(self, record: Record) -> None:
        # An async close is left to the job, which the holder's cancellation can't reach.
        if not self.is_async:
            self.connector.close_connection(record)

    def on_statement_error(self, record: Record, error: BaseException) -> BaseException | None:
        """Returns the error that the holder should get instead, if any."""
        if self.driver.is_refused_write(error):
            record.activity.refused_write = True
        elif self.driver.has_stale_plan(error):
            for slot in self.locked(self.ledger.slots.copy):
                if slot.record:
                    self.driver.forget_plans(slot.record)
        return self.driver.explain(error, record.driver_notes)

    # Calls from the timer, event loops and fork hooks

    def on_timer(self) -> None:
        if self.ledger.options.pool_min_idle:
            self.health.poll_spares()
        self.health.cut_vanished()
        self.reconcile()

    def is_using(self, loop: EventLoop) -> bool:
        users: list[Slot | Waiter] = self.read(lambda: [*self.ledger.slots, *self.ledger.waiters])
        return any(user.runtime is loop for user in users)

    def on_loop_end(self, loop: Runtime) -> None:
        if not self.defer(self.on_loop_end, loop):
            for job in self.locked(self.ledger.end_runtime, loop, clock()):
                loop.cancel(job.worker)
            self.reconcile()

    def after_fork(self) -> None:
        """In a child: this manager and all that it has are the parent's."""
        self.pid = -1
        self._timer = self.host = None
        for slot in self.ledger.slots:
            if (record := slot.record) is None:
                continue
            if record.pipeline:
                record.pipeline.forget()
            if record.socket:
                record.socket.redirect_to_null()
            elif record.raw_connection is not None:
                keep_forever(record.raw_connection)
                ours = isinstance(slot.holder, Ticket) and slot.holder.caller == THREADS.caller()
                in_use = slot.state is not IDLE and not ours
                self.driver.inherit(record.raw_connection, record.driver_notes, in_use=in_use)
            record.stand_in_after_fork()
