"""Where a caller blocks: for a good connection, or for the pool to fill or drain."""

from __future__ import annotations

from collections.abc import Callable
from contextvars import copy_context

from sqlalchemy import exc

from sqla_smartpool.core.planner import Hunger
from sqla_smartpool.core.slot import OPENING, Slot, Waiter
from sqla_smartpool.manager import diagnosis
from sqla_smartpool.manager.manager import Broker
from sqla_smartpool.options import NEVER
from sqla_smartpool.runtime.interrupts import duplicate
from sqla_smartpool.runtime.loops import Home
from sqla_smartpool.runtime.threads import clock

# With less time left than this, a ping would only get a good connection cut.
_LEAST_PING_TIME = 0.1


def find_good_slot(
    broker: Broker,
    ticket: object,
    home: Home,
    slot: Slot | None,
    started: float,
    now: float,
    first: bool,
) -> tuple[Slot, bool]:
    """Queue, ping and replace, under one deadline. Also says whether a ping was saved."""
    options, liveness = broker.ledger.options, broker.liveness
    timeout = options.pool_timeout or options.stuck_after
    deadline = started + timeout
    if slot is None:
        slot = _wait_for_slot(broker, ticket, home, started, deadline, None, first=first)
        now = clock()
    while True:
        if slot.is_spent(now):
            slot.dirty = True
            slot.record.close()
        elif not liveness.needs_ping(slot, now):
            return slot, liveness.enabled and not slot.fresh
        elif deadline - now < _LEAST_PING_TIME and deadline - now < timeout / 4:
            raise broker.decide(timeout_error, broker, "queue")
        elif broker.jobs.ping(slot, deadline):
            return slot, False
        else:
            slot.record.invalidate(exc.DisconnectionError("The connection failed its ping"))
            if slot.lost and clock() >= deadline:
                raise broker.decide(timeout_error, broker, "ping")
        slot = _wait_for_slot(broker, ticket, home, started, deadline, slot, first=True)
        now = clock()


def _wait_for_slot(
    broker: Broker,
    ticket: object,
    home: Home,
    since: float,
    deadline: float,
    bad: Slot | None,
    *,
    first: bool,
) -> Slot:
    """Queue until a connection is handed over, the deadline passes or a connect fails."""
    ledger, signal = broker.ledger, broker.runtime().signal()
    waiter = Waiter(ticket, home, signal.wake, copy_context(), since, deadline)
    try:
        must_plan = broker.decide(_join, broker, waiter, bad, first)
        while waiter.error is None:
            if must_plan or broker.deferred:
                broker.settle()
            must_plan = True
            while waiter.slot is None and waiter.error is None:
                upkeep_at = NEVER if ledger.background else ledger.wake_at
                seconds = min(waiter.alarm, deadline, upkeep_at) - clock()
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
        broker.decide(ledger.waiters.pop, waiter, None)
        waiter.error = None  # Or it would keep its own traceback, and the caller's frames, alive.
        raise


def _join(broker: Broker, waiter: Waiter, bad: Slot | None, first: bool) -> bool:
    """False if all slots are taken, so that there is nothing to plan."""
    ledger = broker.ledger
    if bad and bad.holder is waiter.ticket:  # In one step, so that nobody slips in between.
        ledger.discard(bad, "closed", clock())
    if first or ledger.closed or ledger.has_room_in_queue():
        ledger.enqueue(waiter, first=first)
    else:
        waiter.error = timeout_error(broker, "full")
    return len(ledger.slots) < ledger.cap or bool(ledger.idle or ledger.working)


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
