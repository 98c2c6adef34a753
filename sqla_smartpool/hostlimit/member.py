"""One pool's part in a host limit: what it holds and wants, and how it gives way."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, NamedTuple

from sqla_smartpool.core.ledger import Ledger
from sqla_smartpool.core.planner import Demand
from sqla_smartpool.core.slot import Reason
from sqla_smartpool.manager.manager import PoolManager
from sqla_smartpool.options import NEVER
from sqla_smartpool.runtime.threads import clock

if TYPE_CHECKING:
    from sqla_smartpool.hostlimit.agent import Agent

# A connection unused for less than this is between two statements of a busy process.
_IDLE = 0.01
# pool_timeout=0 waits this long, or idle connections elsewhere would shut it out for good.
_IDLE_HANDOVER = 0.1
# It is churn once this many connections have given way, and one for every so many checkouts.
_CHURN = 10


class Need(NamedTuple):
    demand: Demand
    held: int


_NO_NEED = Need(Demand.NONE, 0)


class Member:
    """One pool, as its group's agent sees it."""

    def __init__(self, manager: PoolManager, agent: Agent) -> None:
        self.manager, self.ledger, self.planner = manager, manager.ledger, manager.planner
        self.limit = manager.ledger.options.pool_host_limit or 0
        self.need = _NO_NEED  # These two are as of the agent's last `look`.
        self.waiting_since = NEVER
        self.is_full = False  # Whether the group had no slot for this pool at the last visit.
        self._agent = agent
        self._known: Need | None = _NO_NEED  # What the agent has seen, or been woken to see.
        agent.members.add(self)

    def report(self, *, again: bool = False) -> None:
        need = (self.planner.demand, len(self.ledger.slots))
        if need != self._known or (again and need != _NO_NEED):
            self._known = Need(*need)
            if not self._agent.wake():
                seconds = self._agent.step_without_thread()
                self._known = None
                self.manager.locked(self.ledger.set_alarm, clock() + seconds)

    def describe(self) -> str:
        return self._agent.describe()

    def ledgers(self) -> list[Ledger]:
        return [member.ledger for member in self._agent.members]

    def is_deadlocked(self, callers: int) -> bool:
        return self._agent.report_standstill(callers)

    def look(self) -> bool:
        """Bring `need` up to date. False if the pool neither holds nor wants a slot."""

        def under_lock() -> None:  # The planner clears its demand for a moment as it plans.
            self.need = self._known = Need(self.planner.demand, len(self.ledger.slots))
            first = next(iter(self.ledger.waiters), None)
            self.waiting_since = first.since if first else NEVER

        self.manager.reconcile()
        self.manager.read(under_lock)
        self._warn_of_churn()
        return self.need != _NO_NEED

    def _warn_of_churn(self) -> None:
        counters, engine = self.ledger.counters, self.manager.engine_state
        closes = counters.closes[Reason.HOST_LIMIT.value]
        if closes >= max(_CHURN, counters.checkouts / _CHURN) and not engine.warned_of_churn:
            engine.warned_of_churn = True
            self.manager.logger.warning(
                "pool_host_limit=%d has made this process reconnect %d times in %d checkouts. "
                "Raise it to the number of busy processes, or let them share connections through "
                "PgBouncer: `smartpool doctor --pgbouncer` sets that up.",
                self.limit,
                closes,
                counters.checkouts,
            )

    def grant(self) -> None:
        """Let it open one connection. If it no longer wants to, the next step frees the lock."""
        self.is_full = False
        self.manager.locked(self.planner.plan_with_permit, clock())
        self.manager.reconcile()

    def give_way(self, turn: float) -> None:
        """Close a connection that is idle, or else the next one back whose turn is over."""
        if self.manager.locked(self.ledger.yield_to_host, min(_IDLE, turn), turn, clock()):
            self.manager.reconcile()

    def refuse(self, error: Callable[[], BaseException], *, after: float = 0) -> None:
        """Fail callers who have waited `after` seconds, and have no connection on its way."""

        def fail_waiters(now: float) -> None:
            ledger = self.ledger
            for waiter in list(ledger.waiters)[len(ledger.coming()) :]:
                if now - waiter.since >= after:
                    ledger.fail(waiter, error())

        self.manager.locked(fail_waiters, clock())

    def note_full(self) -> None:
        """Whoever can't wait for a slot needn't: `warm`, and callers with pool_timeout=0."""
        self.is_full = self.need.demand is not Demand.NONE
        self.manager.locked(self.ledger.wake_watchers)
        if not self.ledger.options.pool_timeout and self.need.demand is Demand.CALLER:
            self.refuse(lambda: self.manager.timeout_error(None), after=_IDLE_HANDOVER)
