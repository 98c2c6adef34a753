"""The one timer thread of a process. It holds pools weakly, and waits on no connection."""

from __future__ import annotations

import logging
import weakref
from typing import Protocol

from sqla_smartpool.core.ledger import Ledger
from sqla_smartpool.options import NEVER
from sqla_smartpool.runtime.loops import evict_ended_loops
from sqla_smartpool.runtime.process import Process
from sqla_smartpool.runtime.threads import Daemon, Registry, ThreadSignal, clock

_log = logging.getLogger("sqlalchemy.pool.impl.SmartPool")


class Tended(Protocol):
    ledger: Ledger

    def tend(self) -> None: ...


class Maintainer(Daemon):
    name = "smartpool-maintainer"

    def __init__(self) -> None:
        super().__init__()
        self.next_step = NEVER  # Whoever needs an earlier one calls `wake`.
        self._pools: Registry[Tended] = Registry()
        self._signal = ThreadSignal()

    @staticmethod
    def of(process: Process) -> Maintainer:
        maintainer: Maintainer = process.services.setdefault(Maintainer, Maintainer())
        return maintainer

    def add(self, pool: Tended) -> None:
        self._pools.add(pool)
        weakref.finalize(pool, self.ring).atexit = False  # With the last pool, the thread ends.

    def step(self) -> float:
        self.next_step = NEVER
        evict_ended_loops()
        for pool in self._pools:
            if pool.ledger.wake_at <= clock():
                try:
                    pool.tend()
                except Exception:
                    _log.exception("Upkeep failed")
                    pool.ledger.wake_at = clock() + 1
        self.next_step = min((pool.ledger.wake_at for pool in self._pools), default=NEVER)
        return self.next_step - clock()

    def sleep(self, seconds: float) -> None:
        self._signal.wait(seconds)

    def ring(self) -> None:
        self._signal.wake()
