"""The three pieces of I/O that a slot can need (open, ping, close), each reported to the ledger."""

from __future__ import annotations

import asyncio
import contextlib
import traceback
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

from sqla_smartpool.core.backoff import Failure
from sqla_smartpool.core.planner import Planner
from sqla_smartpool.core.slot import CHECKING, CLOSING, OPENING, Slot, State
from sqla_smartpool.manager import diagnosis
from sqla_smartpool.manager.connector import Connector
from sqla_smartpool.manager.health import Liveness
from sqla_smartpool.options import NEVER
from sqla_smartpool.runtime import process as forking
from sqla_smartpool.runtime.interrupts import duplicate, raise_if_interrupted
from sqla_smartpool.runtime.threads import clock


class Jobs:
    def __init__(
        self,
        decide: Callable[..., Any],
        planner: Planner,
        connector: Connector,
        liveness: Liveness,
        expect: Callable[[float], None],
    ) -> None:
        self._decide = decide
        self._expect = expect
        self._planner = planner
        self._ledger = planner.ledger
        self._connector = connector
        self._liveness = liveness
        self.last_error: BaseException | None = None  # Until a connect succeeds.

    def run(self, slot: Slot, state: State, ticket: object, *, on_worker: bool) -> None:
        """A job may be offered twice after an interruption. The first to claim it runs it."""
        if not self._decide(self._claim, slot, state, ticket):
            return
        if on_worker:
            slot.caller = slot.home.caller()
        if state is OPENING:
            for variable, value in slot.waiter.context.items() if slot.waiter else ():
                variable.set(value)
            self.open(slot, on_worker=on_worker)
        elif state is CHECKING:
            with self._guard(on_worker):
                alive = slot.expires_at > clock() and self.ping(slot, NEVER)
            self._decide(self._checked, slot, ticket, alive)
        else:
            with self._guard(on_worker):
                self._connector.close(slot)
            host_limited = self._ledger.options.pool_host_limit is not None
            self._connector.see_off(slot, wait=on_worker or host_limited)
            self._decide(self._closed, slot, ticket)

    def _claim(self, slot: Slot, state: State, ticket: object) -> bool:
        if slot.state is not state or slot.holder is not None or slot not in self._ledger.working:
            return False
        if state is OPENING:
            if not self._planner.confirm(slot, now := clock()):
                self._ledger.remove(slot)
                return False
            slot.deadline = now + self._ledger.options.stuck_after
        slot.holder = ticket
        return True

    def _guard(self, on_worker: bool) -> AbstractContextManager[None]:
        on_thread = on_worker and not self._connector.dialect.is_async
        return forking.in_driver() if on_thread else contextlib.nullcontext()

    def open(self, slot: Slot, *, on_worker: bool) -> None:
        connector, started = self._connector, clock()
        try:
            with self._guard(on_worker):
                connector.open(slot)
        except BaseException as error:
            if not on_worker:
                raise_if_interrupted(error)
            elif isinstance(error, asyncio.CancelledError | GeneratorExit) or slot.home.closed:
                raise
            failure = connector.classify(slot.record, error)
            connector.reuse_record(slot)
            self._report_failure(slot, failure, error)
        else:
            self.last_error = None
            self._decide(self._ledger.opened, slot, clock())
            for observe in connector.lineage.observers:
                observe("connect", clock() - started)

    def _report_failure(self, slot: Slot, failure: Failure, error: BaseException) -> None:
        is_news = self.last_error is None
        self.last_error = duplicate(error)  # Without its traceback, which holds callers' frames.
        raised = self._decide(self._planner.connect_failed, slot, failure, error, clock())
        if not raised:  # pg8000 leaves its socket open, in a frame that only the collector frees.
            traceback.clear_frames(error.__traceback__)
        logger = self._connector.pool.logger
        log = logger.warning if is_news and not raised else logger.debug
        log("Connect failed, and %s: %s", failure.value, diagnosis.one_line(error))

    def ping(self, slot: Slot, deadline: float) -> bool:
        """Ping a slot that the caller holds, by `deadline` at the latest."""
        slot.dirty = True
        slot.taken_at = now = clock()
        if slot.record.socket or slot.state is CHECKING:  # Otherwise nothing could cut it short.
            options = self._ledger.options
            if self._connector.lineage.behind_pooler:  # A saturated one queues the ping.
                slot.patience = deadline if deadline < NEVER else now + options.stuck_after
            slot.deadline = min(now + options.pool_ping_timeout, deadline)
            self._expect(slot.deadline)
        alive = self._liveness.ping(slot.record)
        passed: bool = self._decide(self._end_ping, slot, alive)
        return passed

    def _end_ping(self, slot: Slot, alive: bool) -> bool:
        options, now = self._ledger.options, clock()
        self._ledger.counters.pings_sent += 1
        excused, slot.excused = slot.excused, False
        slot.deadline, slot.patience = NEVER, -NEVER
        if alive and not slot.lost:
            slot.suspect = slot.dirty = False
            slot.heard_at = now
            return True
        slot.retire("dead")
        # A ping that was queued, or had hardly any time, says nothing about the others.
        fair_wait = min(options.pool_ping_timeout, (options.pool_timeout or NEVER) / 2)
        if not slot.lost or (not excused and now - slot.taken_at >= fair_wait * 0.99):
            self._ledger.found_dead(slot, now)
        return False

    def _checked(self, slot: Slot, ticket: object, alive: bool) -> None:
        if alive and slot.holder is ticket and slot.expires_at > clock():
            self._ledger.passed(slot, clock())
        elif slot.state is not CLOSING:
            self._ledger.discard(slot, "dead", clock())

    def _closed(self, slot: Slot, ticket: object) -> None:
        if slot.holder is ticket:
            self._connector.reuse_record(slot)
            self._ledger.remove(slot)
