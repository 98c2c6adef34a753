"""Sets the pool up from the URL alone: ``postgresql://...?plugin=smartpool&pool_min_idle=2``."""

from __future__ import annotations

import re
from typing import Any
from urllib.parse import unquote

from sqlalchemy.engine import URL, CreateEnginePlugin
from sqlalchemy.exc import ArgumentError
from sqlalchemy.pool import NullPool, SingletonThreadPool, StaticPool

from sqla_smartpool.options import DECLARED, ENGINE_NAMES, Options, parse
from sqla_smartpool.pool import SmartPool
from sqla_smartpool.sqla import compat

_CONSTRUCTOR_NAMES = {option: name for name, option in ENGINE_NAMES.items()}
# As in NullPool, there is no cap and every connection is closed when it is returned.
_LIKE_NULLPOOL = {
    "pool_size": 0,
    "pool_recycle": 0,
    "pool_min_idle": 0,
    "pool_reset_session": False,
}
# SQLAlchemy takes some of these spellings for files.
_SQLITE_MEMORY = re.compile(r":memory:|[?&](mode=memory|vfs=memdb)")


def split_url(url: URL) -> tuple[URL, dict[str, str]]:
    """The URL without this plugin and its parameters, and those parameters."""
    ours, theirs = {}, {}
    for key, values in compat.query_of(url).items():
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


def check_options(given: dict[str, Any]) -> None:
    """Reject what would be wrong whatever ``pool_size`` the host passes."""
    Options(**parse({"pool_size": 0} | given))


def _in_memory(url: URL) -> bool:
    """Each connection to such a database is a database of its own, so it can't be pooled."""
    if url.get_backend_name() == "sqlite" and _SQLITE_MEMORY.search(unquote(str(url))):
        return True
    dialect: Any = url.get_dialect()
    return dialect.get_pool_class(url) in (StaticPool, SingletonThreadPool)


class SmartPoolPlugin(CreateEnginePlugin):
    replaces: tuple[type, ...] = (NullPool,)  # A host that names any other pool class keeps it.

    def __init__(self, url: URL, kwargs: dict[str, Any]) -> None:
        super().__init__(url, kwargs)
        self._options: dict[str, Any] = {}
        asked, poolclass = self.operator_options(url), kwargs.get("poolclass")
        check_options(asked)
        if kwargs.get("pool") is not None:
            return
        if (not poolclass or poolclass in self.replaces) and not _in_memory(self.update_url(url)):
            kwargs["poolclass"] = SmartPool
            if poolclass is NullPool and "pool_size" not in asked:
                asked |= _LIKE_NULLPOOL
        elif not (poolclass and issubclass(poolclass, SmartPool)):
            return
        # Taken out so that engine_from_config doesn't cut them to whole numbers.
        from_host = {name: kwargs.pop(name) for name in DECLARED if name in kwargs}
        self._options = from_host | asked  # The operator has the last word.

    def operator_options(self, url: URL) -> dict[str, Any]:
        return split_url(url)[1]

    def update_url(self, url: URL) -> URL:
        return split_url(url)[0]

    def handle_pool_kwargs(self, pool_cls: Any, pool_args: dict[str, Any]) -> None:
        for name, value in self._options.items():
            pool_args[_CONSTRUCTOR_NAMES.get(name, name)] = value
