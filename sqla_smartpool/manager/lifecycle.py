"""Warming, resizing, disposing of and closing a pool."""

from __future__ import annotations

import asyncio
import dataclasses
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

from sqlalchemy import exc
from sqlalchemy.pool import Pool
from sqlalchemy.util import greenlet_spawn

from sqla_smartpool.core.slot import CLOSING, HELD, OPENING
from sqla_smartpool.errors import PoolClosedError
from sqla_smartpool.manager.manager import Broker
from sqla_smartpool.manager.waiting import timeout_error, wait_until
from sqla_smartpool.options import JOB_LIMIT, NEVER, parse
from sqla_smartpool.runtime.interrupts import duplicate
from sqla_smartpool.runtime.loops import can_await
from sqla_smartpool.runtime.threads import THREADS, clock
from sqla_smartpool.sqla import compat as internals

T = TypeVar("T")


async def from_loop(pool: Pool, blocking: Callable[[Any], T], timeout: float | None) -> T:
    if internals.dialect_of(pool).is_async:
        return await greenlet_spawn(blocking, timeout)
    return await asyncio.to_thread(blocking, timeout)


def _deadline(broker: Broker, timeout: float | None, method: str) -> float:
    if broker.is_async and not can_await(THREADS):
        raise exc.InvalidRequestError(f"This pool is async: use `await pool.a{method}()`")
    options = broker.ledger.options
    if timeout is None:
        return clock() + (options.pool_timeout or options.stuck_after)
    return clock() + float(parse({"timeout": timeout})["pool_timeout"])


def warm(broker: Broker, timeout: float | None) -> None:
    deadline = _deadline(broker, timeout, "warm")
    ledger, outage = broker.ledger, broker.ledger.outage
    home = broker.runtime() if broker.loop_bound else THREADS
    failures = ledger.counters.connect_failures

    def begin() -> None:
        if not ledger.closed:
            ledger.home = home
            outage.spares_at = -NEVER
        if broker.host:
            broker.host.is_full = False

    def is_warm() -> bool:
        if ledger.closed:
            raise PoolClosedError()
        error = broker.jobs.last_error
        if error and ledger.counters.connect_failures > failures:
            if not outage.worth_waiting:
                raise duplicate(error)
            if outage.spares_at > outage.retry_at:  # Someone is waiting for these spares.
                outage.spares_at = outage.retry_at
                ledger.wake_by(outage.spares_at)
        ready = len(ledger.idle) >= ledger.options.pool_min_idle
        can_grow = broker.planner.spares_missing() and not (broker.host and broker.host.is_full)
        return ready or not (can_grow or ledger.count(OPENING))

    broker.decide(begin)
    if not wait_until(broker, is_warm, deadline):
        raise broker.decide(timeout_error, broker)


def resize(broker: Broker, changes: Mapping[str, Any]) -> None:
    ledger = broker.ledger
    if not broker.defer(resize, broker, changes):
        broker.decide(lambda: ledger.configure(dataclasses.replace(ledger.options, **changes)))
        broker.expect(clock())
        broker.settle()


def dispose(broker: Broker, reason: str = "disposed") -> None:
    ledger = broker.ledger

    def discard_all(now: float) -> None:
        ledger.home = None
        ledger.retire_all(reason)
        for slot in list(ledger.idle):
            ledger.discard(slot, reason, now)
        for slot in ledger.working:
            if not ledger.is_private(slot) and (ledger.closed or slot.waiter is None):
                slot.deadline = min(slot.deadline, now + JOB_LIMIT)

    if not broker.defer(dispose, broker, reason):
        broker.close_now(discard_all)
        if broker.is_async and can_await(THREADS):  # The loop may end as soon as this returns.
            wait_until(broker, lambda: not ledger.count(CLOSING), clock() + JOB_LIMIT)


def close(broker: Broker, timeout: float | None) -> bool:
    deadline, ledger = _deadline(broker, timeout, "close"), broker.ledger

    def refuse() -> None:
        ledger.closed = True
        for waiter in list(ledger.waiters):
            ledger.fail(waiter, PoolClosedError())

    if broker.defer(close, broker, 0):
        return False
    broker.decide(refuse)
    dispose(broker, "pool closed")
    drained = wait_until(broker, lambda: not ledger.slots, deadline)
    return drained or broker.decide(lambda: all(s.state is not HELD for s in ledger.slots))
