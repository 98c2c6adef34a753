"""Export pools to OpenTelemetry, under the names of its database conventions."""

from __future__ import annotations

import functools
import threading
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING
from weakref import WeakKeyDictionary

from sqla_smartpool.metrics.series import BUCKETS, CLOSES, CONNECTIONS, COUNTERS, GAUGES, TIMINGS
from sqla_smartpool.metrics.watchlist import Watchlist

try:
    from opentelemetry.metrics import (
        CallbackOptions,
        MeterProvider,
        Observation,
        get_meter_provider,
    )
except ImportError as error:
    raise ImportError(
        "OpenTelemetry metrics need opentelemetry-api: pip install 'sqla-smartpool[otel]'"
    ) from error

if TYPE_CHECKING:
    from sqlalchemy import Engine
    from sqlalchemy.ext.asyncio import AsyncEngine

_PREFIX = "db.client.connection."
_POOL = _PREFIX + "pool.name"
_STATE = _PREFIX + "state"
_HISTOGRAMS = {"wait": "wait_time", "hold": "use_time", "connect": "create_time"}

# The conventions' names for fields of PoolStats. Any other is exported as smartpool.<field>.
_CONVENTIONAL = {
    "cap": _PREFIX + "limit",
    "min_idle": _PREFIX + "idle.min",
    "waiting": _PREFIX + "pending_requests",
    "timeouts": _PREFIX + "timeouts",
}
_COUNTED_BY_HISTOGRAMS = ("checkouts", "connects")

_lock = threading.Lock()
_exports: WeakKeyDictionary[MeterProvider, _Export] = WeakKeyDictionary()


def instrument(
    engine: Engine | AsyncEngine,
    name: str | None = None,
    meter_provider: MeterProvider | None = None,
) -> None:
    """Export this engine's pool under ``name``, for as long as the engine lives.

    The default name is ``pool_logging_name``, or else ``host:port/database``.
    The default provider is the global one, even if that is set later.
    """
    provider = meter_provider or get_meter_provider()
    with _lock:
        if provider not in _exports:
            is_global = provider is get_meter_provider()
            _exports[provider] = _global_export() if is_global else _Export(provider)
        _exports[provider].watchlist.add(engine, name)


@functools.cache
def _global_export() -> _Export:
    """One for both the global provider and the proxy that stands in for it until it is set."""
    return _Export(get_meter_provider())


class _Export:
    """One provider's instruments. Its engines share them: a second of one name would be ignored."""

    def __init__(self, provider: MeterProvider) -> None:
        self.watchlist = Watchlist(self._recorder)
        meter = provider.get_meter("sqla_smartpool")
        self._histograms = {
            kind: meter.create_histogram(
                _PREFIX + name, "s", TIMINGS[kind], explicit_bucket_boundaries_advisory=BUCKETS
            )
            for kind, name in _HISTOGRAMS.items()
        }
        level, total = meter.create_observable_up_down_counter, meter.create_observable_counter
        level(_PREFIX + "count", [self._states], "{connection}", CONNECTIONS)
        total("smartpool.closes", [self._closes], "{connection}", CLOSES)
        for field, (unit, description) in (GAUGES | COUNTERS).items():
            if field not in _COUNTED_BY_HISTOGRAMS:
                create = level if field in GAUGES else total
                name = _CONVENTIONAL.get(field, f"smartpool.{field}")
                create(name, [functools.partial(self._field, field)], unit, description)

    def _recorder(self, name: str) -> Callable[[str, float], None]:
        attributes = {_POOL: name}
        return lambda kind, seconds: self._histograms[kind].record(seconds, attributes)

    def _states(self, _options: CallbackOptions) -> Iterator[Observation]:
        for name, stats, _ in self.watchlist.read():
            yield Observation(stats.idle, {_POOL: name, _STATE: "idle"})
            yield Observation(stats.in_use, {_POOL: name, _STATE: "used"})

    def _closes(self, _options: CallbackOptions) -> Iterator[Observation]:
        for name, stats, _ in self.watchlist.read():
            for reason, count in stats.closes.items():
                yield Observation(count, {_POOL: name, "smartpool.close.reason": reason})

    def _field(self, field: str, _options: CallbackOptions) -> Iterator[Observation]:
        for name, stats, _ in self.watchlist.read():
            if (value := getattr(stats, field)) is not None:
                yield Observation(value, {_POOL: name})
