"""When to try again after a connect fails, and when to stop making callers wait."""

from __future__ import annotations

import enum
import random

from sqla_smartpool.options import NEVER

_FIRST_DELAY = 0.025
_SPARE_PAUSE = 10.0
_jitter = random.SystemRandom()  # Forked workers must not retry in step.


class Failure(enum.Enum):
    FATAL = "no retry will help"
    BUSY = "the server is full or starting"
    DOWN = "the server can't be reached"


class Outage:
    """The failed connects since the last one that succeeded."""

    def __init__(self, ride_out: float) -> None:
        self._ride_out = ride_out
        self._down_since = NEVER
        self._delay = _FIRST_DELAY
        self._last_failure = NEVER, 0
        self.failure: Failure | None = None  # While set, one prober connects at a time.
        self.worth_waiting = False  # Whether callers should wait for another try.
        self.retry_at = -NEVER
        self.spares_at = -NEVER

    def note(self, failure: Failure, now: float, returns: int) -> None:
        """`returns` counts returned connections. If they went on coming, this is a new outage."""
        failed_at, returns_then = self._last_failure
        if returns > returns_then and now > failed_at + self._ride_out:
            self.end()
        self._last_failure = now, returns
        self.failure = None if failure is Failure.FATAL else failure
        if failure is Failure.DOWN:
            self._down_since = min(self._down_since, now)
            self.worth_waiting = now < self._down_since + self._ride_out
        else:
            self._down_since = NEVER
            self.worth_waiting = failure is Failure.BUSY and self._ride_out > 0

        delay = self._delay * _jitter.uniform(0.5, 1)
        self._delay = min(2 * self._delay, 1.0 if failure is Failure.BUSY else 0.5)
        self.retry_at = now + delay if self.worth_waiting else now
        if failure is Failure.DOWN:
            self.spares_at = now + min(delay + (now - self._down_since) / 2, _SPARE_PAUSE)
        else:
            self.spares_at = now + _SPARE_PAUSE

    def end(self) -> None:
        if self.failure is Failure.DOWN:  # A server that was full is likely still tight.
            self.spares_at = -NEVER
        self.failure = None
        self.retry_at = -NEVER
        self._down_since = NEVER
        self._delay = _FIRST_DELAY
