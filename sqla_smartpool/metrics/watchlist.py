"""What both exporters share: the engines that they report on, by name and held weakly."""

from __future__ import annotations

import gc
import weakref
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Generic, TypeVar, cast

from sqlalchemy import Engine
from sqlalchemy.exc import ArgumentError

from sqla_smartpool import SmartPool
from sqla_smartpool.stats import PoolStats

if TYPE_CHECKING:
    from sqlalchemy.ext.asyncio import AsyncEngine

Observer = TypeVar("Observer", bound=Callable[[str, float], None])


class Watchlist(Generic[Observer]):
    """Callers of ``add`` must take turns. Readers need no lock, so a fork can't strand one."""

    def __init__(self, make_observer: Callable[[str], Observer]) -> None:
        self._make_observer = make_observer
        self._entries: dict[str, tuple[weakref.ref[Engine], Observer]] = {}  # replaced, not changed

    def add(self, engine: Engine | AsyncEngine, name: str | None) -> None:
        target = getattr(engine, "sync_engine", engine)
        if not isinstance(target, Engine) or not isinstance(target.pool, SmartPool):
            raise ArgumentError("instrument() needs an engine made with poolclass=SmartPool")
        name = name or _default_name(target)
        for known, (reference, _) in self._entries.items():
            if reference() is target:
                if known != name:
                    raise ArgumentError(f"This engine is already instrumented, as {known!r}")
                return
        if self._is_taken(name):
            raise ArgumentError(f"Another engine is instrumented as {name!r}. Pass another name")
        observer = self._make_observer(name)
        target.pool.observe(observer)
        living = {known: entry for known, entry in self._entries.items() if entry[0]()}
        self._entries = living | {name: (weakref.ref(target), observer)}

    def read(self) -> Iterator[tuple[str, PoolStats, Observer]]:
        for name, (reference, observer) in self._entries.items():
            if engine := reference():
                yield name, cast(SmartPool, engine.pool).stats(), observer

    def _is_taken(self, name: str) -> bool:
        if name not in self._entries:
            return False
        gc.collect()  # an engine is a reference cycle, so one that was dropped may linger
        reference, _ = self._entries[name]
        return reference() is not None


def _default_name(engine: Engine) -> str:
    url = engine.url
    server = ":".join(str(part) for part in (url.host, url.port) if part)
    address = "/".join(part for part in (server, url.database) if part)
    return engine.pool.logging_name or address or engine.name
