"""The two ways that a caller blocks: in the queue, and for the pool to fill or drain."""

from __future__ import annotations

from collections.abc import Callable
from contextvars import copy_context

from . import diagnosis
from .broker import Broker
from .concurrency import Home, clock
from .options import NEVER
from .planner import Hunger, duplicate
from .slots import OPENING, Slot, Waiter


def wait_for_slot(
    broker: Broker, ticket: object, home: Home, since: float, deadline: float, *, first: bool
) -> Slot:
    """Queue until a connection is handed over, the deadline passes or a connect fails."""
    signal = broker.runtime().signal()
    waiter = Waiter(ticket, home, signal.wake, copy_context(), since, deadline)
    try:
        broker.decide(_join, broker, waiter, first)
        while waiter.error is None:
            broker.settle()
            while waiter.slot is None and waiter.error is None:
                seconds = min(waiter.alarm, deadline) - clock()
                if seconds <= 0:
                    break
                signal.wait(seconds)
            waiter.alarm = NEVER
            if (slot := waiter.slot) and slot.state is OPENING:
                broker.jobs.open(slot, on_worker=False)
                broker.settle()
            if (slot := waiter.slot) and slot.state is not OPENING:
                return slot
            if clock() >= deadline:
                broker.decide(_time_out, broker, waiter)
        raise waiter.error
    except BaseException:
        broker.decide(broker.ledger.waiters.pop, waiter, None)
        waiter.error = None  # Or it would keep its own traceback, and the caller's frames, alive.
        raise


def _join(broker: Broker, waiter: Waiter, first: bool) -> None:
    ledger = broker.ledger
    if first or ledger.closed or ledger.has_room_in_queue():
        ledger.enqueue(waiter, first=first)
    else:
        waiter.error = timeout_error(broker, "full")


def _time_out(broker: Broker, waiter: Waiter) -> None:
    if waiter in broker.ledger.waiters:
        del broker.ledger.waiters[waiter]
        waiter.error = timeout_error(broker)


def timeout_error(broker: Broker, phase: str | None = None) -> BaseException:
    """Called under the ledger's lock."""
    ledger, last_error, detail = broker.ledger, broker.jobs.last_error, ""
    ledger.counters.timeouts += 1
    if phase is None:
        if broker.host and broker.planner.hunger is not Hunger.NONE:
            phase, detail = "host limit", broker.host.describe()
        elif ledger.in_use >= ledger.cap:
            phase = "queue"
        elif last_error and ledger.outage.failure:
            return duplicate(last_error)
        else:
            phase = "connect"
    return diagnosis.timeout(ledger, phase, broker.caller(), last_error, detail)


def wait_until(broker: Broker, is_done: Callable[[], bool], deadline: float) -> bool:
    """Keep the pool working until `is_done`, which runs under the lock. False at the deadline."""
    ledger, signal = broker.ledger, broker.runtime().signal()
    try:
        broker.decide(ledger.watchers.add, signal.wake)
        while True:
            broker.settle(spares=True)
            if broker.decide(is_done):
                return True
            if clock() >= deadline:
                return False
            signal.wait(min(deadline, ledger.wake_at) - clock())
    finally:
        broker.decide(ledger.watchers.discard, signal.wake)
