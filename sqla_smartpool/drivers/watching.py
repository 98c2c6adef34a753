"""Lets the pool see each statement where it enters the driver, whoever runs it."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any

Note = Callable[
    [Any, Any, tuple[Any, ...]], None
]  # Takes the object, the statement and its values.


def watching(base: Any, methods: Iterable[str], note: Note, *mixins: type) -> Any:
    """A subclass of `base` that calls `note` before each of these methods."""

    def watched(method: Callable[..., Any]) -> Callable[..., Any]:
        def call(self: Any, *args: Any, **kwargs: Any) -> Any:
            note(self, args[0] if args else kwargs.get("query"), args[1:])
            return method(self, *args, **kwargs)

        return call

    namespace = {name: watched(getattr(base, name)) for name in methods if hasattr(base, name)}
    # With no slots of its own, it can become the class of an object that already exists.
    shape = {"__slots__": (), "__module__": base.__module__, "is_watched": True}
    return type(base)(base.__name__, (*mixins, base), namespace | shape)


def is_watched(kind: object) -> bool:
    """A user's subclass of a watched class is watched too."""
    return getattr(kind, "is_watched", False) is True


def as_text(statement: Any, cursor: Any) -> object:
    """Both psycopgs also take bytes, and objects that compose a statement."""
    if isinstance(statement, bytes):
        return statement.decode("latin-1")
    return statement.as_string(cursor) if hasattr(statement, "as_string") else statement
