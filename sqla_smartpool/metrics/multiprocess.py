"""Copy the pools' gauges and counters into the files of Prometheus's multiprocess mode.

A scrape in that mode is answered from files, by any one process, so it can't ask the pools.
Each process therefore has a thread that writes what has changed. Writing at each checkout
instead would miss the process whose checkouts all time out, which is the one to alert on.
"""

from __future__ import annotations

import atexit
import os
import threading
import time
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING

from prometheus_client import Counter, Gauge

from sqla_smartpool.metrics.series import CLOSES, CONNECTIONS, COUNTERS, GAUGES, STATES
from sqla_smartpool.metrics.watchlist import Watchlist
from sqla_smartpool.stats import PoolStats

if TYPE_CHECKING:
    from sqlalchemy import Engine
    from sqlalchemy.ext.asyncio import AsyncEngine

_SECONDS_BETWEEN_WRITES = 1.0

# A series is the name of a metric, followed by the values of its labels.
Values = Mapping[tuple[str, ...], float]


def _gauge(name: str, text: str, *labels: str) -> Gauge:
    return Gauge(
        f"smartpool_{name}", text, ["pool", *labels], registry=None, multiprocess_mode="livesum"
    )


def _counter(name: str, text: str, *labels: str) -> Counter:
    return Counter(f"smartpool_{name}", text, ["pool", *labels], registry=None)


_gauges = {name: _gauge(name, text) for name, (_, text) in GAUGES.items()}
_gauges["connections"] = _gauge("connections", CONNECTIONS, "state")
_counters = {name: _counter(name, text) for name, (_, text) in COUNTERS.items()}
_counters["closes"] = _counter("closes", CLOSES, "reason")


def _levels(pool: str, stats: PoolStats) -> Values:
    """Nothing for an unused pool, or a server's master process would add its cap to the sum."""
    if not (stats.connects or stats.peak_opening or stats.peak_waiting):
        return {}
    levels: dict[tuple[str, ...], float] = {
        (name, pool): value for name in GAUGES if (value := getattr(stats, name)) is not None
    }
    return levels | {("connections", pool, state): getattr(stats, state) for state in STATES}


def _totals(pool: str, stats: PoolStats) -> Values:
    totals: dict[tuple[str, ...], float] = {(name, pool): getattr(stats, name) for name in COUNTERS}
    return totals | {("closes", pool, reason): count for reason, count in stats.closes.items()}


class _Writer:
    """What one process has written. A forked child has new files, and so a new writer."""

    def __init__(self) -> None:
        self.lock = threading.RLock()
        self._pid = os.getpid()
        self._exiting = False
        self._levels: Values = {}
        self._totals: dict[Callable[..., None], Values] = {}  # By each engine's own observer.

    def keep_writing(self) -> None:
        # Under gevent this is a greenlet, and a forked child inherits it.
        while os.getpid() == self._pid:
            self.write()
            time.sleep(_SECONDS_BETWEEN_WRITES)

    def write(self) -> None:
        with self.lock:
            levels: dict[tuple[str, ...], float] = {}
            totals = {}
            for pool, stats, observer in _watchlist.read():
                totals[observer] = _totals(pool, stats)
                self._add(self._totals.get(observer, {}), totals[observer])
                if not self._exiting:
                    levels.update(_levels(pool, stats))
            for series, level in (dict.fromkeys(self._levels, 0) | levels).items():
                if level != self._levels.get(series):
                    _gauges[series[0]].labels(*series[1:]).set(level)
            self._levels, self._totals = levels, totals

    def finish(self) -> None:
        """Write the last counts, and take this process's connections out of the sums."""
        self._exiting = True
        self.write()

    @staticmethod
    def _add(before: Values, now: Values) -> None:
        # A zero is written too, because an alert can only see a rise from a series that exists.
        for series, total in now.items():
            if total != before.get(series):
                _counters[series[0]].labels(*series[1:]).inc(total - before.get(series, 0))


_writers: dict[int, _Writer] = {}


def _writer() -> _Writer:
    """This process's writer, started on first use."""
    pid = os.getpid()
    if pid not in _writers:
        writer = _Writer()
        if _writers.setdefault(pid, writer) is writer:  # Several threads may get here at once.
            name = "smartpool-metrics"
            threading.Thread(target=writer.keep_writing, name=name, daemon=True).start()
    return _writers[pid]


def _make_observer(_pool: str) -> Callable[[str, float], None]:
    def start_writer(_kind: str, _seconds: float) -> None:
        """uWSGI runs no fork hooks, so there a worker's first checkout starts its writer."""
        _writer()

    return start_writer


_watchlist = Watchlist(_make_observer)


def add(engine: Engine | AsyncEngine, name: str | None) -> None:
    _watchlist.add(engine, name)
    _writer().write()


def _start_afresh() -> None:
    _writers.clear()
    _writer()


@atexit.register
def _finish() -> None:
    if writer := _writers.get(os.getpid()):
        writer.finish()


if hasattr(os, "register_at_fork"):
    # A write takes a lock inside the client, which a fork at that moment would leave held.
    os.register_at_fork(
        before=lambda: _writer().lock.acquire(),
        after_in_parent=lambda: _writer().lock.release(),
        after_in_child=_start_afresh,
    )
