"""Gives SmartPool to an engine inside a program that ``smartpool run`` has started."""

from __future__ import annotations

import json
from typing import Any

from sqlalchemy import URL, AsyncAdaptedQueuePool, NullPool, QueuePool, make_url
from sqlalchemy.dialects import plugins

from sqla_smartpool.plugin import SmartPoolPlugin
from sqla_smartpool.sqla import compat


class FlagsAndURL(SmartPoolPlugin):
    replaces = (NullPool, QueuePool, AsyncAdaptedQueuePool)

    def __init__(self, url: URL, kwargs: dict[str, Any]) -> None:
        flags = kwargs.pop("smartpool_flags")
        if url.get_backend_name() == "sqlite":
            # The host limit is meant for a server, and not for a file that is used beside it.
            flags = {k: v for k, v in flags.items() if not k.startswith("pool_host_")}
        self._flags: dict[str, Any] = flags
        super().__init__(url, kwargs)

    def operator_options(self, url: URL) -> dict[str, Any]:
        return super().operator_options(url) | self._flags


class FlagsOnly(FlagsAndURL):
    """For a URL that doesn't name the plugin. All of its parameters are the driver's."""

    def operator_options(self, url: URL) -> dict[str, Any]:
        return self._flags

    def update_url(self, url: URL) -> URL:
        return url


plugins.register("smartpool_flags", __name__, FlagsOnly.__name__)
plugins.register("smartpool_flags_and_url", __name__, FlagsAndURL.__name__)


def add_plugin(url: str | URL, kwargs: dict[str, Any], flags: str) -> URL:
    """Change the arguments of ``create_engine``, and return the URL to call it with.

    Where the program asks for the plugin itself, ours takes its place, so that only one decides.
    """
    url = make_url(url)
    named = [*compat.query_of(url).get("plugin", ()), *kwargs.get("plugins", ())]
    ours = "smartpool_flags_and_url" if "smartpool" in named else "smartpool_flags"
    kwargs["plugins"] = [*(name for name in named if name != "smartpool"), ours]
    kwargs["smartpool_flags"] = json.loads(flags)
    return url.difference_update_query(["plugin"])
