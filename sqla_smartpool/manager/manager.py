"""One pool in one process: it decides under the lock, and acts outside it."""

from __future__ import annotations

import functools
from collections.abc import Callable
from contextvars import Context
from typing import Any, Protocol, TypeVar

from sqlalchemy.pool import Pool

from sqla_smartpool.core.failover import Failover
from sqla_smartpool.core.ledger import Ledger
from sqla_smartpool.core.planner import Planner
from sqla_smartpool.core.slot import CLOSING, HELD, IDLE, OPENING, Slot, State, Waiter
from sqla_smartpool.core.upkeep import Sweep
from sqla_smartpool.drivers import Driver
from sqla_smartpool.drivers import sqlite_fork as sqlite
from sqla_smartpool.manager import diagnosis
from sqla_smartpool.manager.connector import Connector
from sqla_smartpool.manager.engine_state import Lineage
from sqla_smartpool.manager.health import Liveness
from sqla_smartpool.manager.jobs import Jobs
from sqla_smartpool.options import Options
from sqla_smartpool.runtime import process as forking
from sqla_smartpool.runtime.interrupts import raise_if_interrupted
from sqla_smartpool.runtime.loops import EventLoop, Home, can_await, current_loop
from sqla_smartpool.runtime.threads import THREADS, clock
from sqla_smartpool.runtime.timer import Maintainer
from sqla_smartpool.sqla import compat as internals

T = TypeVar("T")


class HostShare(Protocol):
    """The pool's part in a host limit."""

    is_full: bool

    def report(self, *, again: bool = False) -> None: ...
    def describe(self) -> str: ...


class Broker:
    def __init__(self, pool: Pool, driver: Driver, options: Options, lineage: Lineage) -> None:
        process = forking.this_process()
        self.pid = process.pid
        self.pool = pool
        self.observers = lineage.observers
        self.lock, self.deferred = process.lock, process.deferred
        # True in a finalizer or a signal handler that has interrupted `decide` on this thread.
        self.is_deciding: Callable[[], bool] = self.lock._is_owned

        self.connector = Connector(pool, driver, options, lineage)
        self.liveness = Liveness(self.connector, options)
        self.is_async: bool = self.connector.dialect.is_async
        self.loop_bound = self.is_async and not driver.in_process
        background = options.pool_background and not driver.in_process
        self.ledger = Ledger(options, lineage.counters(process), background=background)
        callers_connect = not (background and driver.connects_on_worker)
        self.planner = Planner(self.ledger, callers_connect=callers_connect)
        self.jobs = Jobs(self.decide, self.planner, self.connector, self.liveness, self.expect)
        self.failover = Failover(self.ledger)
        self.host: HostShare | None = None
        internals.renew_listener_locks(pool)
        self.listeners = internals.Listeners(pool)
        self.listener_count = len(self.listeners.connect) + len(self.listeners.class_connect)

        self._maintainer = None
        if background or (options.pool_background and options.has_timers):
            self._maintainer = Maintainer.of(process)
            self._maintainer.add(self)
        self._exiting = process.exiting
        process.residents.add(self)

    def decide(self, change: Callable[..., T], *args: Any) -> T:
        """Change the ledger, and leave it whole even if an interruption lands in the change."""
        with self.lock:
            try:
                return change(*args)
            except BaseException:
                self.ledger.repair()
                raise

    def read(self, look: Callable[[], T]) -> T:
        """Look at the ledger, and run what a finalizer may have put off meanwhile."""
        seen = self.decide(look)
        if self.deferred:
            self.settle()
        return seen

    def defer(self, work: Callable[..., Any], *args: Any) -> bool:
        """If the ledger is mid-update on this thread, leave `work` for the next `settle`."""
        if not self.is_deciding():
            return False
        self.deferred.append(functools.partial(work, *args))
        return True

    def settle(self, *, spares: bool = False) -> None:
        """Do whatever the ledger's state calls for. Safe to call at any time, however often.

        With `spares`, a pool that has no workers opens its missing spares in this thread.
        """
        if self.is_deciding() or self.pid < 0:
            return
        home = self.ledger.home
        here = spares and home is not None and (not self.is_async or can_await(home))
        on_workers = self.ledger.background and home is not None and home.running
        spares = (here or on_workers) and not self._exiting
        while True:
            jobs, sweep = self.decide(self._plan, spares)
            if sweep:
                self._act_on(sweep)
            ran_here = [self._start(slot) for slot in jobs]
            if not any(ran_here) and not (self.deferred and self._run_deferred()):
                break
        self._wake_maintainer()
        if self.host:
            self.host.report()

    def _plan(self, spares: bool) -> tuple[list[Slot], Sweep | None]:
        ledger, now, sweep = self.ledger, clock(), None
        if now >= ledger.wake_at:
            sweep = Sweep(self.planner, now, self.liveness.can_ping, _peer_acknowledges)
        if ledger.wake_at > now + ledger.tick and ledger.in_use:
            ledger.wake_at = now + ledger.tick
        self.planner.plan(now, spares=spares)
        jobs, ledger.jobs = ledger.jobs, []
        return jobs, sweep

    def _act_on(self, sweep: Sweep) -> None:
        for socket in sweep.overdue:
            socket.cut()
        for slot in sweep.stuck:
            slot.home.interrupt(slot.caller)
        for slot in sweep.leaked:
            self.pool.logger.warning("%s", diagnosis.leak(slot, self.ledger.options))

    def _run_deferred(self) -> bool:
        try:
            work = self.deferred.popleft()
        except IndexError:
            return False
        try:
            work()
        except Exception as error:  # It isn't this caller's.
            raise_if_interrupted(error)
            self.pool.logger.error("Exception returning a connection", exc_info=True)
        return True

    def expect(self, when: float) -> None:
        """Have upkeep run by `when`."""
        # Under the lock, as a sweep under way may have missed the deadline.
        self.decide(self.ledger.wake_by, when)
        self._wake_maintainer()

    def _wake_maintainer(self) -> None:
        """If the ledger's next upkeep comes before the time that it is sleeping until."""
        in_use = self.ledger.slots or self.ledger.home
        if self._maintainer and in_use and self.ledger.wake_at < self._maintainer.next_step:
            self._maintainer.wake()

    # Jobs

    def _start(self, slot: Slot) -> bool:
        """Give a job to a worker, or else do it here. True if it was done here."""
        state, home = slot.state, slot.home
        if home.closed and state is not CLOSING:
            self.leave(home)
            return True
        needs_no_worker = state is CLOSING and (
            self.connector.is_finished(slot) or slot.stranded or not home.running
        )
        if self.ledger.background and not needs_no_worker and home.spawn(self._work, slot, state):
            return False
        self.run_here(slot, state)
        return True

    def run_here(self, slot: Slot, state: State) -> None:
        ticket = object()
        try:
            if state is OPENING:  # It is not for this caller, so it must not see its context.
                Context().run(self.jobs.run, slot, state, ticket, on_worker=False)
            else:
                self.jobs.run(slot, state, ticket, on_worker=False)
        except BaseException:
            self.reclaim(ticket)
            raise

    def _work(self, slot: Slot, state: State) -> None:
        ticket = object()
        try:
            self.jobs.run(slot, state, ticket, on_worker=True)
        except BaseException as error:
            self.reclaim(ticket)
            if not isinstance(error, Exception):
                raise
            if not slot.home.closed:
                self.pool.logger.error("Exception in the pool's background work", exc_info=True)
        self.settle()
        if not self.is_async:
            forking.worker_ends()

    def close_now(self, change: Callable[[float], None]) -> None:
        """Apply a change that discards slots, and close those in this thread where it can."""

        def take_closes() -> set[Slot]:
            change(clock())
            jobs = self.ledger.jobs
            ours = {
                slot
                for slot in jobs
                if slot.state is CLOSING and (not self.is_async or can_await(slot.home))
            }
            self.ledger.jobs = [slot for slot in jobs if slot not in ours]
            return ours

        try:
            closes = self.decide(take_closes)
            self._wake_maintainer()
            for slot in closes:
                self.run_here(slot, CLOSING)
            self.settle()
        except BaseException:
            self.reclaim(object())  # Offers the closes that were taken but not begun.
            raise

    def discard(self, slot: Slot, ticket: object) -> None:
        def if_still_held(now: float) -> None:
            if slot.holder is ticket:
                self.ledger.discard(slot, "closed", now)

        self.decide(if_still_held, clock())
        self.settle()

    def observe(self, kind: str, seconds: float) -> None:
        for observer in self.observers:
            observer(kind, seconds)

    def listeners_changed(self) -> None:
        """Open connections have missed a new `connect` listener."""
        self.listener_count = len(self.listeners.connect) + len(self.listeners.class_connect)
        if not self.connector.driver.in_process:
            self.decide(self.ledger.retire_all, "listeners changed")

    def reclaim(self, ticket: object) -> None:
        """Take back whatever a checkout or a job had when it was cut short."""
        if self.pid == forking.this_process().pid and not self.defer(self.reclaim, ticket):
            self.decide(self.ledger.reclaim, ticket, clock())
            if self.host:
                self.host.report(again=True)
            self.settle()

    # Calls from the maintainer, event loops and fork hooks

    def tend(self) -> None:
        if self.ledger.options.pool_min_idle:
            for slot in self.decide(lambda: list(self.ledger.idle)):
                if self.liveness.is_stirring(slot):
                    slot.suspect = True
        self.settle()

    def runtime(self) -> Home:
        """How the calling thread or task waits."""
        if not self.is_async:
            return THREADS
        loop = current_loop()
        if self.loop_bound:
            loop.tenants.add(self)
        return loop

    def caller(self) -> Any:
        """The calling thread or task, as slots record it."""
        return (current_loop() if self.is_async and can_await(THREADS) else THREADS).caller()

    def is_using(self, home: EventLoop) -> bool:
        users: list[Slot | Waiter] = self.read(lambda: [*self.ledger.slots, *self.ledger.waiters])
        return any(user.home is home for user in users)

    def leave(self, home: EventLoop) -> None:
        """A loop is ending, and its connections with it."""

        def give_up(now: float) -> list[Slot]:
            ledger = self.ledger
            if ledger.home is home:
                ledger.home = None
            theirs = [slot for slot in ledger.slots if slot.home is home]
            for slot in theirs:
                slot.retire("loop ended")
                if slot.state is IDLE or home.closed:
                    ledger.discard(slot, "loop ended", now)
            for waiter in [w for w in ledger.waiters if w.home is home and home.closed]:
                del ledger.waiters[waiter]
            return [s for s in theirs if s.state is not HELD and not ledger.is_private(s)]

        if not self.defer(self.leave, home):
            for slot in self.decide(give_up, clock()):
                if slot.state is not CLOSING and slot.holder is not None:
                    home.interrupt(slot.caller)
            self.settle()

    def disown(self) -> None:
        self.pid = self.connector.pid = -1
        self._maintainer = self.host = None
        for slot in self.ledger.slots:
            if slot.record is not None:
                forking.disown(slot.record)
                quiet = slot.state is IDLE or slot.caller == THREADS.caller()
                raw = slot.record.live
                raw = (
                    raw.driver_connection._connection
                    if self.is_async and slot.record.files
                    else raw
                )
                sqlite.inherit(slot.record.files, raw if quiet else None)
        self.ledger.home = None
        self.ledger.waiters.clear()

    def wind_down(self) -> None:
        self._exiting = True


def _peer_acknowledges(slot: Slot) -> bool:
    return bool(slot.record.socket and slot.record.socket.is_acknowledged())
