"""Sets the pool up from the URL alone: ``postgresql://...?plugin=smartpool&pool_min_idle=2``."""

from __future__ import annotations

from typing import Any

from sqlalchemy.engine import URL, CreateEnginePlugin
from sqlalchemy.exc import ArgumentError
from sqlalchemy.pool import SingletonThreadPool, StaticPool

from sqla_smartpool.options import DECLARED, ENGINE_NAMES
from sqla_smartpool.pool import SmartPool

_CONSTRUCTOR_NAMES = {option: name for name, option in ENGINE_NAMES.items()}


def split_url(url: URL) -> tuple[URL, dict[str, str]]:
    """The URL without this plugin and its parameters, and those parameters."""
    ours, theirs = {}, {}
    for key, values in url.normalized_query.items():
        name = key.strip().lower()
        if name == "plugin":
            values = tuple(plugin for plugin in values if plugin != "smartpool")
        if name in DECLARED or name.startswith("pool_"):
            if name in ours or len(set(values)) > 1:
                raise ArgumentError(f"{name} is in the URL more than once")
            ours[name] = values[0]
        elif values:
            theirs[key] = values[0] if len(values) == 1 else values
    return url.set(query=theirs), ours


def _in_memory(url: URL) -> bool:
    """Each connection to such a database is a database of its own, so it can't be pooled."""
    dialect: Any = url.get_dialect()
    return dialect.get_pool_class(split_url(url)[0]) in (StaticPool, SingletonThreadPool)


class SmartPoolPlugin(CreateEnginePlugin):
    def __init__(self, url: URL, kwargs: dict[str, Any]) -> None:
        super().__init__(url, kwargs)
        self._options: dict[str, Any] = {}
        if kwargs.get("pool") is not None or (not kwargs.get("poolclass") and _in_memory(url)):
            return
        kwargs["poolclass"] = poolclass = kwargs.get("poolclass") or SmartPool
        if issubclass(poolclass, SmartPool):
            # Taken out so that engine_from_config doesn't cut them to whole numbers.
            from_host = {name: kwargs.pop(name) for name in DECLARED if name in kwargs}
            self._options = from_host | split_url(url)[1]  # The URL is the operator's last word.

    def update_url(self, url: URL) -> URL:
        return split_url(url)[0]

    def handle_pool_kwargs(self, pool_cls: Any, pool_args: dict[str, Any]) -> None:
        for name, value in self._options.items():
            pool_args[_CONSTRUCTOR_NAMES.get(name, name)] = value
