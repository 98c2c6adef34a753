"""What the pool counts, and the snapshot that ``stats()`` returns."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field


@dataclass(slots=True)
class Counters:
    """Running totals of one engine in one process. Written under the ledger's lock."""

    peak_in_use: int = 0
    peak_idle: int = 0
    peak_opening: int = 0
    peak_waiting: int = 0
    checkouts: int = 0
    returns: int = 0
    timeouts: int = 0
    connects: int = 0
    connect_failures: int = 0
    pings_sent: int = 0
    pings_saved: int = 0
    session_resets: int = 0
    round_trips_saved: int = 0
    wait_seconds: float = 0.0
    longest_wait: float = 0.0
    hold_seconds: float = 0.0
    longest_hold: float = 0.0
    closes: Counter[str] = field(default_factory=Counter)


@dataclass(frozen=True, slots=True)
class PoolStats:
    """The pool at one moment. Peaks and totals survive ``dispose()``; a fork resets them."""

    cap: int | None
    min_idle: int
    in_use: int
    idle: int
    opening: int
    closing: int
    waiting: int
    peak_in_use: int
    peak_idle: int
    peak_opening: int
    peak_waiting: int
    checkouts: int
    returns: int
    timeouts: int
    connects: int
    connect_failures: int
    pings_sent: int
    pings_saved: int
    session_resets: int
    round_trips_saved: int
    wait_seconds: float
    longest_wait: float
    hold_seconds: float
    longest_hold: float
    closes: Mapping[str, int]
