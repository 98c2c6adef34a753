"""The pool's options: each one's default, what it accepts, and which go together."""

from __future__ import annotations

import math
import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, fields
from typing import Any

from sqlalchemy.exc import ArgumentError
from sqlalchemy.util import asbool

Ping = Callable[[Any], Any]
NEVER = math.inf
JOB_LIMIT = 1.0  # How long a job may wait for a worker, and how long a close may take.
SURVEY_AFTER = 3.0  # A connection that is idle for this long asks how full the server is.
# After this long, a wait may be one that nothing will end: a deadlock, or the pool's own caution.
PATIENCE = 2.0
_LONGEST_TIME = 1e9


class _DefaultInt(int):
    """A default that can be told from the same number given by the user."""


DEFAULT_LIFETIME = _DefaultInt(1800)


def _is_none(value: object) -> bool:
    return value is None or (isinstance(value, str) and value.strip().lower() == "none")


def _number(value: Any, least: float, most: float = _LONGEST_TIME) -> float:
    number = float(value)
    if isinstance(value, bool) or not least <= number <= most:
        raise ValueError
    return number


def _whole(least: int, most: int = 1_000_000) -> Callable[[Any], int]:
    def parse(value: Any) -> int:
        number = _number(value, least, most)
        if not number.is_integer():
            raise ValueError
        return int(number)

    return parse


def _overflow(value: Any) -> int:
    return max(-1, _whole(-1_000_000)(value))  # QueuePool takes any negative number.


def _seconds(value: Any) -> float:
    return _number(value, 0)


def _keepalive_seconds(value: Any) -> float:
    return _number(value, 2)  # TCP's keepalive counts whole seconds, and needs two steps.


def _positive_seconds(value: Any) -> float:
    return _number(value, 0.001)


def _or_never(parse: Callable[[Any], float], *spellings: float) -> Callable[[Any], float]:
    return lambda v: NEVER if _is_none(v) or float(v) in (NEVER, *spellings) else parse(v)


def _or_none(parse: Callable[[Any], Any]) -> Callable[[Any], Any]:
    return lambda value: None if _is_none(value) else parse(value)


def _flag(value: Any) -> bool:
    if not isinstance(value, str) and value not in (True, False):
        raise ValueError
    return asbool(value)


def _reset_style(value: Any) -> str | None:
    if isinstance(value, str) and value.strip().lower() in ("rollback", "commit"):
        return value.strip().lower()
    return "rollback" if not _is_none(value) and _flag(value) else None


def _reset_session(value: Any) -> bool | str:
    return "always" if str(value).strip().lower() == "always" else _flag(value)


def _echo(value: Any) -> bool | str:
    return "debug" if str(value).strip().lower() == "debug" else _flag(value)


def _function(value: Any) -> Any:
    if not callable(value):
        raise ValueError
    return value


def _text(longest: int) -> Callable[[Any], str]:
    def parse(value: Any) -> str:
        text = os.fsdecode(value).strip()
        if not 0 < len(text.encode()) <= longest or "\0" in text:
            raise ValueError
        return text

    return parse


def _directory(value: Any) -> str:
    return os.path.abspath(os.path.expanduser(_text(4000)(value)))


def _option(default: Any, parse: Callable[[Any], Any], accepts: str) -> Any:
    return field(default=default, metadata={"parse": parse, "accepts": accepts})


_COUNT = "a whole number from 0 to 1000000"
_FLAG = "true or false"
_LIFETIME = _or_never(_seconds, -1), "seconds, 0 or more, or -1 for never"
_PERIOD = _or_never(_positive_seconds), "seconds, 0.001 or more, or None"


@dataclass(frozen=True, slots=True)
class Options:
    """Named as ``create_engine`` takes them. A time or count with no limit is ``NEVER``."""

    pool_size: int = _option(5, _whole(0), f"{_COUNT} (0: no limit)")
    max_overflow: int = _option(10, _overflow, f"{_COUNT}, or -1 for no limit")
    pool_timeout: float = _option(30, _or_never(_seconds), "seconds, 0 or more, or None")
    pool_recycle: float = _option(DEFAULT_LIFETIME, *_LIFETIME)
    pool_pre_ping: bool | None = _option(None, _or_none(_flag), "true, false or None")
    pool_use_lifo: bool = _option(True, _flag, _FLAG)
    pool_reset_on_return: str | None = _option("rollback", _reset_style, "rollback, commit or None")
    pool_reset_session: bool | str | None = _option(
        None, _or_none(_reset_session), "true, false, always or None"
    )
    echo_pool: bool | str | None = _option(None, _or_none(_echo), "true, false or debug")
    pool_logging_name: str | None = _option(None, _or_none(str), "a name")
    pool_min_idle: int = _option(0, _whole(0), _COUNT)
    pool_idle_timeout: float = _option(120, *_LIFETIME)
    pool_overflow_linger: float = _option(5, *_LIFETIME)
    pool_ping_after: float = _option(0.5, _seconds, "seconds, 0 or more")
    pool_ping_timeout: float = _option(5, _positive_seconds, "seconds, 0.001 or more")
    pool_ping: Ping | None = _option(None, _or_none(_function), "a callable")
    pool_keepalive: float = _option(NEVER, *_PERIOD)
    pool_network_timeout: float = _option(
        30, _or_never(_keepalive_seconds), "seconds, 2 or more, or None"
    )
    pool_connect_retry: float = _option(10, _seconds, "seconds, 0 or more")
    pool_max_waiting: float = _option(NEVER, _or_never(_whole(0)), f"{_COUNT}, or None")
    pool_leak_threshold: float = _option(NEVER, *_PERIOD)
    pool_background: bool = _option(True, _flag, _FLAG)
    pool_pipeline: bool = _option(True, _flag, _FLAG)
    pool_host_limit: int | None = _option(
        None, _or_none(_whole(1, 10_000)), "a whole number from 1 to 10000, or None"
    )
    pool_host_group: str | None = _option(None, _or_none(_text(80)), "a name of 1 to 80 bytes")
    pool_host_dir: str | None = _option(None, _or_none(_directory), "the path of a directory")

    def __post_init__(self) -> None:
        if self.pool_min_idle > self.size:
            raise ArgumentError(
                f"pool_min_idle accepts at most pool_size ({self.pool_size}), "
                f"not {self.pool_min_idle}: spares never grow the pool past it"
            )
        if self.pool_min_idle and not self.pool_recycle:
            raise ArgumentError("pool_min_idle needs a pool_recycle above 0, or no spare can last")
        if not self.pool_background and (self.pool_keepalive != NEVER or self.pool_host_limit):
            name = "pool_host_limit" if self.pool_host_limit else "pool_keepalive"
            raise ArgumentError(f"{name} needs pool_background=True: it acts on an unused pool")

    @property
    def size(self) -> float:
        """How many connections are not overflow."""
        return self.pool_size or NEVER

    @property
    def cap(self) -> float:
        return NEVER if self.max_overflow < 0 else self.size + self.max_overflow

    @property
    def has_timers(self) -> bool:
        """Whether an unused pool has anything to do."""
        times = self.pool_recycle, self.pool_idle_timeout, self.pool_overflow_linger
        return min(*times, self.pool_leak_threshold) < NEVER

    @property
    def tick(self) -> float:
        """How often upkeep runs while a connection is held: the shortest of the periods."""
        periods = (
            self.pool_ping_timeout,
            self.pool_idle_timeout,
            self.pool_overflow_linger,
            self.pool_keepalive,
            self.pool_leak_threshold,
            self.pool_network_timeout / 6,
            SURVEY_AFTER,
        )
        return max(0.005, min(period for period in periods if period))

    @property
    def io_timeout(self) -> float:
        """How long one connect or rollback may last before the pool gives up on it."""
        # 130 s is about when TCP itself gives up on a connect.
        timeout = 130 if self.pool_timeout == NEVER else self.pool_timeout or 30
        return max(timeout, 2 * self.pool_ping_timeout)


DECLARED = {option.name: option.metadata for option in fields(Options)}

# Closing a connection to an in-process database can destroy its data.
IN_PROCESS_DEFAULTS = {
    "pool_pre_ping": False,
    "pool_recycle": NEVER,
    "pool_idle_timeout": NEVER,
    "pool_overflow_linger": NEVER,
}

# create_engine renames these on their way to a pool's constructor.
ENGINE_NAMES = {
    "timeout": "pool_timeout",
    "recycle": "pool_recycle",
    "pre_ping": "pool_pre_ping",
    "use_lifo": "pool_use_lifo",
    "reset_on_return": "pool_reset_on_return",
    "echo": "echo_pool",
    "logging_name": "pool_logging_name",
}


def parse(given: Mapping[str, Any]) -> dict[str, Any]:
    """Clean values for ``Options(**...)``, from values as people type them."""
    parsed = {}
    for key, value in given.items():
        name = ENGINE_NAMES.get(key, key)
        if name not in DECLARED:
            raise ArgumentError(f"SmartPool has no option {key!r}. It has: {', '.join(DECLARED)}")
        try:
            parsed[name] = DECLARED[name]["parse"](value)
        except (TypeError, ValueError, OverflowError):
            accepts = DECLARED[name]["accepts"]
            raise ArgumentError(f"{name} accepts {accepts}, not {value!r:.60}") from None
    return parsed
