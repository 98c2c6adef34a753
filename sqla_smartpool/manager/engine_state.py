"""What an engine's pools share: `dispose()` replaces the pool, but not its history."""

from __future__ import annotations

from collections.abc import Callable

from sqla_smartpool.stats import Counters

Observer = Callable[[str, float], None]


class EngineState:
    def __init__(self) -> None:
        self.has_connected = False
        self.is_set_up = False  # Whether a connection has been through the `connect` listeners.
        self.listening = False  # Whether the dialect has the pool's `handle_error` listener.
        self.warned_of_reset = self.warned_of_churn = False
        self.observers: list[Observer] = []
        self._process: object = None

    def counters(self, process: object) -> Counters:
        """A forked child starts afresh."""
        if self._process is not process:
            self._counters, self._process = Counters(), process
        return self._counters

    def observe(self, kind: str, seconds: float) -> None:
        for observer in self.observers:
            observer(kind, seconds)
