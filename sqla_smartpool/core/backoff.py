"""When to try again after a connect fails, and when to stop making callers wait."""

from __future__ import annotations

import enum
import random

from sqla_smartpool.options import NEVER

_FIRST_DELAY = 0.025
_SPARE_PAUSE = 10.0
_LOGIN_DELAYS = (1, 5, 20, 60)  # Few, since a server may lock an account after a few.
_jitter = random.SystemRandom()  # Forked workers must not retry in step.


class Failure(enum.Enum):
    FATAL = "no retry will help"
    LOGIN = "the server refused the login"
    FULL = "the server is full"
    STARTING = "the server is starting or stopping"
    DOWN = "the server can't be reached"


class Backoff:
    """The failed connects since the last one that succeeded. It is part of the ledger."""

    def __init__(self, ride_out: float) -> None:
        self._ride_out = ride_out
        self._down_since = NEVER
        self._delay = _FIRST_DELAY
        self._last_failure = NEVER, 0
        self._refused_logins = 0
        self.refused_at = -NEVER  # When a login was last refused.
        self.login_at = -NEVER  # Until then, callers wait for a working connection instead.
        self.full_until = -NEVER  # Until then, idle connections leave their places to others.
        self.failure: Failure | None = None  # While set, only one connect runs at a time.
        self.worth_waiting = False  # Whether callers should wait for another try.
        self.retry_at = -NEVER
        self.spares_at = -NEVER  # Spares wait longer, since no caller needs them yet.

    def note(self, failure: Failure, now: float, returns: int) -> None:
        """`returns` counts returned connections. If they went on coming, this is a new outage."""
        failed_at, returns_then = self._last_failure
        if returns > returns_then and now > failed_at + self._ride_out:
            self.end()
        self._last_failure = now, returns
        busy = failure in (Failure.FULL, Failure.STARTING)
        self.failure = None if failure is Failure.FATAL else failure
        if failure is Failure.FULL:
            self.full_until = now + _SPARE_PAUSE
        elif failure is Failure.LOGIN:
            self.refused_at = now
        if failure is Failure.LOGIN and now >= self.login_at:
            self.login_at = now + _LOGIN_DELAYS[min(self._refused_logins, len(_LOGIN_DELAYS) - 1)]
            self._refused_logins += 1
        if failure is Failure.DOWN:
            self._down_since = min(self._down_since, now)
            self.worth_waiting = now < self._down_since + self._ride_out
        else:
            self._down_since = NEVER
            self.worth_waiting = busy and self._ride_out > 0

        delay = self._delay * _jitter.uniform(0.5, 1)
        self._delay = min(2 * self._delay, 1.0 if busy else 0.5)
        self.retry_at = now + delay if self.worth_waiting else now
        if failure is Failure.DOWN:
            self.spares_at = now + min(delay + (now - self._down_since) / 2, _SPARE_PAUSE)
        else:
            self.pause_spares(now)

    def pause_spares(self, now: float) -> None:
        self.spares_at = max(now + _SPARE_PAUSE, self.login_at)

    def succeeded(self) -> None:
        self._refused_logins, self.login_at = 0, -NEVER
        self.end()

    def end(self) -> None:
        if self.failure is Failure.DOWN:  # A server that was full is likely still tight.
            self.spares_at = -NEVER
        self.failure = None
        self.retry_at = -NEVER
        self._down_since = NEVER
        self._delay = _FIRST_DELAY

    def skip_pause(self) -> None:
        """A caller finds the queue empty. Nobody has been trying, and the server may be back."""
        if self.failure is Failure.DOWN:
            self.retry_at = -NEVER

    def hurry_spares(self) -> bool:
        """False if they were due by the next try already."""
        later, self.spares_at = self.spares_at > self.retry_at, min(self.spares_at, self.retry_at)
        return later
