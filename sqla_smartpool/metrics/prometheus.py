"""Export pools to Prometheus, through its official client."""

from __future__ import annotations

import os
import threading
from collections.abc import Iterator
from typing import TYPE_CHECKING
from weakref import WeakKeyDictionary

from sqla_smartpool.metrics.series import (
    BUCKETS,
    CLOSES,
    CONNECTIONS,
    COUNTERS,
    GAUGES,
    STATES,
    TIMINGS,
)
from sqla_smartpool.metrics.watchlist import Watchlist
from sqla_smartpool.stats import PoolStats

try:
    from prometheus_client import REGISTRY, CollectorRegistry, Histogram, Metric
    from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily
except ImportError as error:
    raise ImportError(
        "Prometheus metrics need prometheus-client: pip install 'sqla-smartpool[prometheus]'"
    ) from error

if TYPE_CHECKING:
    from sqlalchemy import Engine
    from sqlalchemy.ext.asyncio import AsyncEngine

_lock = threading.Lock()
_collectors: WeakKeyDictionary[CollectorRegistry, _Collector] = WeakKeyDictionary()


def instrument(
    engine: Engine | AsyncEngine, name: str | None = None, registry: CollectorRegistry = REGISTRY
) -> None:
    """Export this engine's pool with the label ``pool=name``, for as long as the engine lives.

    The default name is ``pool_logging_name``, or else ``host:port/database``.
    """
    with _lock:
        if registry not in _collectors:
            collector = _Collector()
            registry.register(collector)
            _collectors[registry] = collector
        _collectors[registry].watchlist.add(engine, name)
        if "PROMETHEUS_MULTIPROC_DIR" in os.environ:
            # Imported only now, because it installs hooks for forks and for the exit.
            from sqla_smartpool.metrics import multiprocess

            multiprocess.add(engine, name)


class _Timings:
    """One engine's histograms. They are in no registry, so they go when the engine does."""

    def __init__(self, name: str) -> None:
        self.histograms = {
            kind: Histogram(_timing_name(kind), text, ["pool"], registry=None, buckets=BUCKETS)
            for kind, text in TIMINGS.items()
        }
        self._series = {kind: parent.labels(name) for kind, parent in self.histograms.items()}

    def __call__(self, kind: str, seconds: float) -> None:
        self._series[kind].observe(seconds)


class _Collector:
    def __init__(self) -> None:
        self.watchlist = Watchlist(_Timings)

    def collect(self) -> Iterator[Metric]:
        pools = list(self.watchlist.read())
        yield from _from_stats({name: stats for name, stats, _ in pools})
        for kind, text in TIMINGS.items():
            family = HistogramMetricFamily(_timing_name(kind), text)
            for _, _, timings in pools:
                for metric in timings.histograms[kind].collect():
                    family.samples += metric.samples
            yield family

    describe = collect


def _from_stats(pools: dict[str, PoolStats]) -> Iterator[Metric]:
    connections = GaugeMetricFamily("smartpool_connections", CONNECTIONS, labels=["pool", "state"])
    closes = CounterMetricFamily("smartpool_closes", CLOSES, labels=["pool", "reason"])
    for name, stats in pools.items():
        for state in STATES:
            connections.add_metric([name, state], getattr(stats, state))
        for reason, count in stats.closes.items():
            closes.add_metric([name, reason], count)
    yield from (connections, closes)

    for field, (_, text) in (GAUGES | COUNTERS).items():
        kind = GaugeMetricFamily if field in GAUGES else CounterMetricFamily
        family = kind(f"smartpool_{field}", text, labels=["pool"])
        for name, stats in pools.items():
            if (value := getattr(stats, field)) is not None:
                family.add_metric([name], value)
        yield family


def _timing_name(kind: str) -> str:
    return f"smartpool_{kind}_seconds"
