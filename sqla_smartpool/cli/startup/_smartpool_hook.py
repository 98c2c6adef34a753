"""Wrap ``create_engine`` when, and only if, the program imports SQLAlchemy.

This Python may have neither SQLAlchemy nor sqla_smartpool, so this module is outside the package,
and imports it only when the first engine is made.
"""

from __future__ import annotations

import functools
import os
import sys
from collections.abc import Callable, Sequence
from importlib.machinery import ModuleSpec, PathFinder
from types import ModuleType

TYPE_CHECKING = False  # Importing typing would slow the start of every Python.
if TYPE_CHECKING:
    from typing import Any

# Async engines and engine_from_config also end up in this module's create_engine.
_HOME = "sqlalchemy.engine.create"
# Read now, because the program may clear its environment before it makes an engine.
_FLAGS = os.environ.get("SMARTPOOL_RUN_FLAGS", "{}")


@functools.cache
def _load_plugin() -> Callable[[Any, dict[str, Any], str], Any] | None:
    try:
        if sys.modules["sqlalchemy"].__version__.startswith("1."):
            raise ImportError("SmartPool needs SQLAlchemy 2")
        from sqla_smartpool.cli.run_plugin import add_plugin
    except ImportError as error:
        import logging

        message = "smartpool run: engines in %s keep their own pools: %s"
        logging.getLogger("sqlalchemy.pool").warning(message, sys.executable, error)
        return None
    return add_plugin


def _wrap_create_engine() -> None:
    original = sys.modules[_HOME].create_engine

    @functools.wraps(original)
    def create_engine(url: Any, **kwargs: Any) -> Any:
        if add_plugin := _load_plugin():
            url = add_plugin(url, kwargs, _FLAGS)
        return original(url, **kwargs)

    # If a .pth file has imported SQLAlchemy already, its other modules have the function too.
    for name, module in sys.modules.copy().items():
        if name.partition(".")[0] == "sqlalchemy" and module is not None:
            names = vars(module)
            names.update({key: create_engine for key in list(names) if names[key] is original})


class _Loader:
    def __init__(self, loader: Any) -> None:
        self._loader = loader

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def exec_module(self, module: ModuleType) -> None:
        self._loader.exec_module(module)
        _wrap_create_engine()


class _Finder:
    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        spec: Any = PathFinder.find_spec(name, path) if name == _HOME else None
        if spec:
            spec.loader = _Loader(spec.loader)
        return spec  # type: ignore[no-any-return]


if _HOME in sys.modules:
    _wrap_create_engine()
else:
    sys.meta_path.insert(0, _Finder())
