"""Warming, resizing, disposing of and closing a pool."""

from __future__ import annotations

import asyncio
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

from sqlalchemy import exc
from sqlalchemy.util import greenlet_spawn

from sqla_smartpool.core.slot import CLOSING, OPENING, Job, Reason
from sqla_smartpool.errors import PoolClosedError
from sqla_smartpool.manager.manager import PoolManager
from sqla_smartpool.options import JOB_LIMIT, parse
from sqla_smartpool.runtime.interrupts import duplicate
from sqla_smartpool.runtime.threads import THREADS, clock

T = TypeVar("T")


async def from_loop(manager: PoolManager, blocking: Callable[[Any], T], timeout: float | None) -> T:
    return await (greenlet_spawn if manager.is_async else asyncio.to_thread)(blocking, timeout)


def _deadline(manager: PoolManager, timeout: float | None, method: str) -> float:
    if not manager.can_drive(THREADS):
        raise exc.InvalidRequestError(f"This pool is async: use `await pool.a{method}()`")
    options = manager.ledger.options
    if timeout is None:
        return clock() + (options.pool_timeout or options.io_timeout)
    return clock() + float(parse({"timeout": timeout})["pool_timeout"])


def warm(manager: PoolManager, timeout: float | None) -> None:
    deadline = _deadline(manager, timeout, "warm")
    ledger, host, runtime = manager.ledger, manager.host, manager.caller_runtime()
    failures = ledger.counters.connect_failures

    def is_warm() -> bool:
        if ledger.closed:
            raise PoolClosedError()
        error = manager.jobs.last_error
        if error and ledger.counters.connect_failures > failures:
            if not ledger.backoff.worth_waiting:
                raise duplicate(error)
            ledger.hurry_spares()
        ready = len(ledger.idle) >= ledger.options.pool_min_idle
        can_grow = manager.planner.spares_missing() and not (host and host.is_full)
        return ready or not (can_grow or ledger.count(OPENING))

    if host:
        host.is_full = False
    manager.locked(ledger.warm, runtime if manager.loop_bound else THREADS)
    if not manager.wait_until(is_warm, deadline):
        raise manager.locked(manager.timeout_error, runtime.caller())


def resize(manager: PoolManager, changes: Mapping[str, Any]) -> None:
    if not manager.defer(resize, manager, changes):
        manager.locked(manager.ledger.resize, changes)
        manager.reconcile()


def dispose(manager: PoolManager, reason: Reason = Reason.DISPOSED) -> None:
    ledger = manager.ledger

    def discard_all() -> list[Job]:
        ledger.dispose(reason, clock())
        # As on QueuePool, they close in this thread, and so do their `close` listeners.
        return ledger.take_pending(
            lambda job: job.kind is CLOSING and manager.can_drive(job.slot.runtime)
        )

    if manager.defer(dispose, manager, reason):
        return
    manager.connector.forget_server()
    try:
        for job in manager.locked(discard_all):
            manager.jobs.run_here(job)
        manager.reconcile()
    except BaseException:
        manager.locked(ledger.repair)  # It offers again the closes that were taken but not begun.
        manager.reconcile()
        raise
    manager.driver.release_inherited()
    if manager.is_async and manager.can_drive(THREADS):  # The loop may end as soon as this returns.
        manager.wait_until(lambda: not ledger.count(CLOSING), clock() + JOB_LIMIT)


def close(manager: PoolManager, timeout: float | None) -> bool:
    deadline, ledger = _deadline(manager, timeout, "close"), manager.ledger
    if manager.defer(close, manager, 0):
        return False
    manager.locked(ledger.close)
    dispose(manager, Reason.POOL_CLOSED)
    return manager.wait_until(lambda: not ledger.slots, deadline) or not ledger.in_use
