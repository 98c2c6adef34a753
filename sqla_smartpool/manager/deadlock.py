"""Ends a standstill in which every connection's holder is waiting for another connection.

A connection can be handed from one thread or task to another, which may yet return it. So one
waiter is failed early only if nothing suggests that: each holder waits in the context in which it
checked out, and nothing that is still running has its connection within reach.
"""

from __future__ import annotations

import asyncio
import gc
import sys
import threading
import types
from collections.abc import Iterator
from contextvars import Context, ContextVar
from typing import Any

from sqlalchemy import Engine, Pool

from sqla_smartpool.core.ledger import Ledger
from sqla_smartpool.core.slot import Ticket, Waiter
from sqla_smartpool.manager import diagnosis
from sqla_smartpool.manager.manager import PoolManager
from sqla_smartpool.options import NEVER, PATIENCE
from sqla_smartpool.runtime.loops import EventLoop
from sqla_smartpool.runtime.threads import clock

_RECHECK = 0.2
_MOST_OBJECTS = 500_000
# Through these, everything can be reached from anywhere, so they say nothing of who has what.
_SHARED: tuple[type, ...] = (type, types.ModuleType, types.FunctionType, types.FrameType, Context)
_SHARED += (types.CoroutineType, threading.local, asyncio.Future, Engine, Pool)

# When this context last checked out. A thread pool that gives each job a context of its own, as
# FastAPI's does, doesn't pass it on to the thread's next job.
latest_checkout: ContextVar[float] = ContextVar("smartpool_latest_checkout", default=-NEVER)


def look(manager: PoolManager, waiter: Waiter) -> float:
    """A caller that has waited a while calls this, and may fail. Returns when to look again."""
    ledger, host = manager.ledger, manager.host
    ledgers = host.ledgers() if host else [ledger]
    if not manager.locked(lambda: any(other.is_holder(waiter.caller) for other in ledgers)):
        return NEVER
    waiter.ticket.site = diagnosis.call_site(manager.is_async)
    is_full = len(ledger.slots) >= ledger.most_slots()
    if is_full:
        ledgers = [ledger]

    stuck = manager.locked(standstill, ledgers)
    if stuck and all(clock() - holder.since >= PATIENCE for holder in stuck.values()):
        # The newest loses least. One whose first checkout can be placed makes the best message.
        held = max(stuck, key=lambda ticket: (ticket.site is not None, ticket.taken_at))
        callers = len(set(stuck.values()))
        if stuck[held] is waiter and (callers > 1 or not is_full):
            if not _is_sure(stuck):
                return clock() + PATIENCE  # The search can be long, so it isn't repeated soon.
            whole = is_full or (host is not None and host.is_deadlocked(callers))
            with manager.lock:
                if whole and standstill(ledgers) == stuck:
                    detail = host.describe() if host and ledger.in_use < ledger.cap else ""
                    error = diagnosis.deadlock(ledger, held, waiter.ticket, detail)
                    manager.locked(ledger.break_deadlock, waiter, error, clock())
    return clock() + _RECHECK


def standstill(ledgers: list[Ledger]) -> dict[Ticket, Waiter]:
    """Each holder's checkout, and its wait for another. Empty if any slot could still come free."""
    waiting = {waiter.caller: waiter for ledger in ledgers for waiter in ledger.waiters}
    holders = [ticket for ledger in ledgers for ticket in ledger.holders()]
    stuck = {ticket: waiting[ticket.caller] for ticket in holders if ticket.caller in waiting}
    return stuck if len(stuck) == sum(len(ledger.slots) for ledger in ledgers) else {}


def _is_sure(stuck: dict[Ticket, Waiter]) -> bool:
    if any(w.context.get(latest_checkout, -NEVER) < t.taken_at for t, w in stuck.items()):
        return False
    leases = {id(ticket()) for ticket in stuck}
    reached = list(_variables_of_others(list(stuck.values())))
    seen: set[int] = set()
    while reached:
        new = {id(item): item for item in reached if id(item) not in seen and gc.is_tracked(item)}
        seen.update(new)
        if leases & new.keys() or len(seen) > _MOST_OBJECTS:
            return False
        reached = gc.get_referents(*(item for item in new.values() if not _is_shared(type(item))))
    return True


def _is_shared(kind: type) -> bool:
    is_registry = kind.__name__ in ("scoped_session", "async_scoped_session", "PoolManager")
    return is_registry or issubclass(kind, (*_SHARED, asyncio.AbstractEventLoop))


def _variables_of_others(waiters: list[Waiter]) -> Iterator[object]:
    """The local variables of every thread and task that isn't one of these."""
    callers = {waiter.caller for waiter in waiters}
    stacks: dict[int, Any] = sys._current_frames()
    # This thread is known by its code, since gevent changes what `get_ident` returns.
    stacks = {thread: top for thread, top in stacks.items() if top.f_globals is not globals()}
    if "gevent.monkey" in sys.modules:  # Its threads are greenlets, which nothing else lists.
        kind = sys.modules["greenlet"].greenlet
        stacks |= {id(it): it.gr_frame for it in gc.get_objects() if issubclass(type(it), kind)}
    for thread, frame in stacks.items():
        while frame and thread not in callers:
            yield from list(frame.f_locals.values())
            frame = frame.f_back
    stuck_tasks = {caller() for caller in callers if callable(caller)}
    for loop in {w.runtime.loop for w in waiters if isinstance(w.runtime, EventLoop)}:
        for task in asyncio.all_tasks(loop) - stuck_tasks:
            coroutine: Any = task.get_coro()
            while frame := getattr(coroutine, "cr_frame", None):
                yield from list(frame.f_locals.values())
                coroutine = coroutine.cr_await
