"""What an engine's pools share: `dispose()` replaces the pool, but not what it has learnt."""

from __future__ import annotations

import _thread
from collections.abc import Callable
from typing import Any

from .stats import Counters

Observer = Callable[[str, float], None]


class Lineage:
    def __init__(self) -> None:
        self.has_connected = False
        self.behind_pooler: bool | None = None
        self.listening = False  # Whether the dialect has the pool's listeners.
        self.observers: list[Observer] = []
        self._process: object = None

    def tally(self, process: object) -> tuple[Any, Counters]:
        """This process's counters and the lock over them. A forked child starts afresh."""
        if self._process is not process:
            # Native even under gevent: nothing waits while holding it. Re-entrant only so that
            # it can tell when this thread is inside already.
            self._tally = _thread.RLock(), Counters()
            self._process = process
        return self._tally
