"""Who runs each connect, background check and close, and how its end reaches the ledger."""

from __future__ import annotations

import asyncio
import contextlib
import functools
import traceback
from contextlib import AbstractContextManager
from contextvars import Context
from typing import TYPE_CHECKING

from sqla_smartpool.core.backoff import Failure
from sqla_smartpool.core.slot import CHECKING, CLOSING, OPENING, Job
from sqla_smartpool.manager import diagnosis
from sqla_smartpool.options import NEVER
from sqla_smartpool.runtime import process
from sqla_smartpool.runtime.interrupts import duplicate, raise_if_interrupted
from sqla_smartpool.runtime.threads import clock
from sqla_smartpool.sqla.compat import Arguments

if TYPE_CHECKING:
    from sqla_smartpool.manager.manager import PoolManager


class Jobs:
    def __init__(self, manager: PoolManager) -> None:
        self._manager = manager
        self._locked = manager.locked
        self._ledger, self._planner = manager.ledger, manager.planner
        self._connector, self._health = manager.connector, manager.health
        self.last_error: BaseException | None = None  # Until a connect succeeds.

    def start(self, job: Job) -> bool:
        """Give a job to a worker, or else do it here. True if it was done here."""
        slot, runtime = job.slot, job.slot.runtime
        if runtime.closed and job.kind is not CLOSING:
            self._manager.on_loop_end(runtime)
            return True
        needs_no_worker = job.kind is CLOSING and (
            self._connector.is_closed(slot) or job.forced or not runtime.running
        )
        if self._manager.has_workers and not needs_no_worker:
            give_up = functools.partial(self._manager.reclaim, job, repair=False)
            if runtime.spawn(functools.partial(self._work, job), give_up):
                self._locked(self._ledger.mark_sent, job)
                return False
        self.run_here(job)
        return True

    def run_here(self, job: Job) -> None:
        try:
            if job.kind is OPENING:  # It may not be for this caller, so it mustn't see its context.
                Context().run(self._run, job, on_worker=False)
            else:
                self._run(job, on_worker=False)
        except BaseException:
            self._manager.reclaim(job)
            raise

    def _work(self, job: Job) -> None:
        manager = self._manager
        try:
            self._run(job, on_worker=True)
        except BaseException as error:
            manager.reclaim(job)
            if not isinstance(error, Exception):
                raise
            if not job.slot.runtime.closed:
                manager.logger.error("Exception in the pool's background work", exc_info=True)
        manager.reconcile()
        if not manager.is_async:
            process.worker_ends()

    def _run(self, job: Job, *, on_worker: bool) -> None:
        slot, ledger = job.slot, self._ledger
        worker = slot.runtime.caller() if on_worker else None
        if not self._locked(self._planner.claim, job, worker, clock()):
            return
        if job.kind is OPENING:
            for variable, value in job.waiter.context.items() if job.waiter else ():
                variable.set(value)
            self.open(job)
        elif job.kind is CHECKING:
            with self._fork_guard(job):
                self._health.check_idle(job)
            self._locked(ledger.checked, job, clock())
        else:
            with self._fork_guard(job):
                self._connector.close(slot)
            host_limited = ledger.options.pool_host_limit is not None
            self._connector.wait_for_server_close(slot, wait=on_worker or host_limited)
            self._locked(self._closed, job)

    def _fork_guard(self, job: Job) -> AbstractContextManager[None]:
        on_thread = job.worker and not self._manager.is_async
        return process.in_driver() if on_thread else contextlib.nullcontext()

    def _closed(self, job: Job) -> None:
        if job.slot.holder is job:
            self._connector.recycle_record(job.slot)
            self._ledger.remove(job.slot)

    # Opening

    def open(self, job: Job) -> None:
        """Take the steps of a connect that remain and that belong in this thread.

        The user's code runs in a caller's thread, as on QueuePool: `do_connect` listeners before
        the driver's own connect, and `connect` listeners after it. Only the step in between goes
        to a worker, so that the caller can take another connection that is ready sooner.
        """
        connector, is_new = self._connector, job.slot.alive_at == -NEVER
        record = job.slot.record or self._locked(connector.attach_record, job.slot)
        try:
            with self._fork_guard(job):
                if record.raw_connection is None:
                    arguments = job.arguments or connector.run_users_part(record)
                    if isinstance(arguments, Arguments):
                        if job.by_caller and connector.worker_can_connect(arguments):
                            self._pass_to_worker(job, arguments)
                            return
                        connector.connect(record, arguments, on_worker=bool(job.worker))
                if self._runs_listeners(job):
                    connector.set_up(record)
        except BaseException as error:
            failure = connector.classify(record, error)
            connector.abort(record)
            if not job.worker:
                raise_if_interrupted(error)
            elif (
                isinstance(error, asyncio.CancelledError | GeneratorExit) or job.slot.runtime.closed
            ):
                raise
            self._report_failure(job, failure, error)
        else:
            self.last_error = None
            self._locked(self._ledger.opened, job, clock())
            if is_new:
                self._manager.engine_state.observe("connect", clock() - job.started_at)

    def _pass_to_worker(self, job: Job, arguments: Arguments) -> None:
        now, waiter = clock(), job.waiter
        if waiter and waiter.connects == 1:  # A login may take a minute. Its retries do count.
            waiter.deadline += now - job.started_at
        self._locked(self._ledger.pass_to_worker, job, arguments, now)

    def _runs_listeners(self, job: Job) -> bool:
        """If not, the checkout that gets the connection runs them."""
        is_spare = job.waiter is None and self._ledger.options.pool_min_idle > 0
        return job.by_caller or is_spare or not self._connector.set_up_runs_users_code()

    def _report_failure(self, job: Job, failure: Failure, error: BaseException) -> None:
        def fail_callers() -> bool:
            if job.slot.holder is job:
                self._connector.recycle_record(job.slot)
            failed = self._planner.connect_failed(job, failure, clock())
            for waiter in failed:
                self._ledger.fail(waiter, error if waiter is job.waiter else duplicate(error))
            return bool(failed)

        is_news = self.last_error is None
        self.last_error = duplicate(error)  # Without its traceback, which holds callers' frames.
        raised = self._locked(fail_callers)
        if not raised:  # pg8000 leaves its socket open, in a frame that only the collector frees.
            traceback.clear_frames(error.__traceback__)
        if failure is Failure.FULL:
            self._manager.ask_siblings_for_room()
        logger = self._manager.logger
        log = logger.warning if is_news and not raised else logger.debug
        log("Connect failed, and %s: %s", failure.value, diagnosis.one_line(error))
