"""What an engine's pools share: `dispose()` replaces the pool, but not what it has learnt."""

from __future__ import annotations

from collections.abc import Callable

from sqla_smartpool.stats import Counters

Observer = Callable[[str, float], None]


class Lineage:
    def __init__(self) -> None:
        self.has_connected = False
        self.behind_pooler: bool | None = None
        self.listening = False  # Whether the dialect has the pool's listeners.
        self.observers: list[Observer] = []
        self._process: object = None

    def counters(self, process: object) -> Counters:
        """A forked child starts afresh."""
        if self._process is not process:
            self._counters, self._process = Counters(), process
        return self._counters
