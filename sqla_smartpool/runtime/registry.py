"""How the runtime knows the pools: weakly, and through one small interface."""

from __future__ import annotations

import weakref
from collections.abc import Iterator
from typing import TYPE_CHECKING, Generic, Protocol, TypeVar

if TYPE_CHECKING:
    from sqla_smartpool.runtime.loops import EventLoop

T = TypeVar("T")


class Client(Protocol):
    """What the timer, the event loops and the fork hooks tell a pool."""

    def on_timer(self) -> None: ...
    def after_fork(self) -> None: ...
    def is_using(self, loop: EventLoop) -> bool: ...
    def on_loop_end(self, loop: EventLoop) -> None: ...


class Registry(Generic[T]):
    """A weak set that any thread, or the collector, may change while another reads it."""

    def __init__(self) -> None:
        self._refs: set[weakref.ref[T]] = set()

    def add(self, member: T) -> None:
        self._refs.add(weakref.ref(member, self._refs.discard))

    def clear(self) -> None:
        self._refs.clear()

    def __iter__(self) -> Iterator[T]:
        return (member for ref in self._refs.copy() if (member := ref()) is not None)
