"""Lets the pool see each statement where it enters the driver, whoever runs it."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any

from sqla_smartpool.core.statements import Activity, judge


def watching(base: Any, methods: Iterable[str], activity: Activity, *mixins: type) -> Any:
    """A subclass of `base` that notes the statement passed to each of these methods."""

    def watched(method: Callable[..., Any]) -> Callable[..., Any]:
        def call(self: Any, *args: Any, **kwargs: Any) -> Any:
            sql = args[0] if args else kwargs.get("query")
            activity.used = True
            if type(sql) is not str:
                activity.note(_as_text(sql, self), args[1:])
            elif judge(sql).effects:
                activity.note(sql, args[1:])
            if activity.before_next_statement:
                activity.before_next_statement()
            return method(self, *args, **kwargs)

        return call

    namespace = {name: watched(getattr(base, name)) for name in methods if hasattr(base, name)}
    # With no slots of its own, it can become the class of an object that already exists.
    shape = {"__slots__": (), "__module__": base.__module__, "is_watched": True}
    return type(base)(base.__name__, (*mixins, base), namespace | shape)


def is_watched(kind: object) -> bool:
    """A user's subclass of a watched class is watched too."""
    return getattr(kind, "is_watched", False) is True


def _as_text(statement: Any, cursor: Any) -> object:
    """Both psycopgs also take bytes, and objects that compose a statement."""
    if isinstance(statement, bytes):
        return statement.decode("latin-1")
    return statement.as_string(cursor) if hasattr(statement, "as_string") else statement
