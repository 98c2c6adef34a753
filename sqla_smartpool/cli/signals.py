"""Let Ctrl-C and SIGTERM stop a command, but never halfway through its set-up or clean-up."""

from __future__ import annotations

import signal
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

_STOPPING = [n for n in signal.Signals if n.name in ("SIGINT", "SIGTERM", "SIGHUP")]


class HeldSignals:
    """In this block, a signal waits for the block's end or for ``allowed()``, and then exits."""

    def __init__(self) -> None:
        self._caught: int | None = None
        self._is_allowed = False
        self._previous: dict[int, Any] = {}

    def __enter__(self) -> HeldSignals:
        for number in _STOPPING:
            if signal.getsignal(number) != signal.SIG_IGN:  # As under nohup.
                self._previous[number] = signal.signal(number, self._catch)
        return self

    def __exit__(self, *_exception: object) -> None:
        for number, handler in self._previous.items():
            signal.signal(number, handler)
        self._exit_if_caught()

    @contextmanager
    def allowed(self) -> Iterator[None]:
        self._is_allowed = True
        try:
            self._exit_if_caught()
            yield
        finally:
            self._is_allowed = False

    def _catch(self, number: int, _frame: object) -> None:
        self._caught = self._caught or number
        if self._is_allowed:
            self._is_allowed = False  # A second signal must not interrupt the clean-up.
            self._exit_if_caught()

    def _exit_if_caught(self) -> None:
        if self._caught:
            raise SystemExit(128 + self._caught)
