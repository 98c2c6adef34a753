"""How tasks wait and start work, and what becomes of connections when their event loop ends."""

from __future__ import annotations

import asyncio
import contextlib
import functools
import logging
import os
import sys
import threading
import weakref
from collections.abc import AsyncGenerator, Callable, Coroutine
from contextvars import Context
from typing import Any, Protocol

from sqlalchemy.util import await_only, greenlet_spawn
from sqlalchemy.util.concurrency import in_greenlet

from sqla_smartpool.options import NEVER
from sqla_smartpool.runtime.interrupts import raise_if_interrupted
from sqla_smartpool.runtime.threads import Registry, Threads

_log = logging.getLogger("sqlalchemy.pool.impl.SmartPool")


class LoopSignal:
    """Wakes one sleeping task, from any thread."""

    __slots__ = ("_future", "_loop", "_woken")

    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self._loop = loop
        self._future: asyncio.Future[None] | None = None
        self._woken = False

    def wake(self) -> None:
        if asyncio._get_running_loop() is not self._loop:
            with contextlib.suppress(RuntimeError):  # The loop is closed, and the task with it.
                self._loop.call_soon_threadsafe(self.wake)
            return
        self._woken = True
        if self._future and not self._future.done():
            self._future.set_result(None)

    def wait(self, seconds: float) -> None:
        timer = None
        try:
            self._future = self._loop.create_future()
            if not self._woken:
                timer = self._loop.call_later(seconds, self.wake) if seconds < NEVER else None
                await_only(self._future)
        finally:
            self._woken = False
            if timer:
                timer.cancel()


class AnyLoopLock:
    """For tasks of any loop. It polls, so it is only for what happens once."""

    def __init__(self) -> None:
        self._guard = threading.Lock()
        self._holder: asyncio.AbstractEventLoop | None = None

    def __enter__(self) -> None:
        while not self._acquire():
            await_only(asyncio.sleep(0.002))

    def _acquire(self) -> bool:
        with self._guard:
            is_free = self._holder is None or self._holder.is_closed()  # Its task can't release it.
            if is_free:
                self._holder = asyncio.get_running_loop()
            return is_free

    def __exit__(self, *error: object) -> None:
        if self._holder is asyncio._get_running_loop():
            self._holder = None


class Tenant(Protocol):
    def is_using(self, home: EventLoop) -> bool: ...
    def leave(self, home: EventLoop) -> None: ...


class _UnwindOnClose:
    """A bare `loop.close()` calls no hook, but it drops its timers, and one of those holds this.

    A worker left halfway would keep its socket for ever. Only its own thread can unwind it.
    """

    def __init__(self, loop: asyncio.AbstractEventLoop, worker: Coroutine[Any, Any, None]) -> None:
        self._loop, self._worker, self._owner = loop, worker, self._here()

    @staticmethod
    def _here() -> tuple[int, int]:
        return os.getpid(), threading.get_ident()

    def __call__(self) -> None:
        """The timer is never due."""

    def __del__(self, is_finalizing: Callable[[], bool] = sys.is_finalizing) -> None:
        if not is_finalizing() and self._loop.is_closed() and self._owner == self._here():
            # Drivers clean up after an Exception, but not after the GeneratorExit of a `close()`.
            with contextlib.suppress(Exception), contextlib.closing(self._worker):
                self._worker.throw(RuntimeError("Event loop is closed"))


class EventLoop:
    """The home of the connections opened on one asyncio loop."""

    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self.loop = loop
        self.tenants: Registry[Tenant] = Registry()
        self._tasks: set[asyncio.Task[None]] = set()
        self._requested: set[tuple[Any, ...]] = set()  # Spawned, and with no task yet.
        # A loop finishes its async generators as it shuts down: a hook that needs no task.
        self._hook = self._until_shutdown()
        with contextlib.suppress(StopIteration):
            self._hook.asend(None).send(None)

    @property
    def closed(self) -> bool:
        return self.loop.is_closed()

    @property
    def running(self) -> bool:
        return self.loop.is_running()

    @property
    def is_current(self) -> bool:
        return asyncio._get_running_loop() is self.loop

    @property
    def is_vacated(self) -> bool:
        """Stopped, with nothing of ours on it. A program may drop such a loop unclosed."""
        in_use = self.running or self._tasks or any(t.is_using(self) for t in self.tenants)
        return not in_use

    def signal(self) -> LoopSignal:
        return LoopSignal(self.loop)

    def caller(self) -> weakref.ref[Any] | None:
        task = asyncio.current_task(self.loop)
        return weakref.ref(task) if task else None

    def interrupt(self, caller: Any) -> None:
        if (task := caller and caller()) in self._tasks:
            self.call(task.cancel)

    def spawn(self, work: Callable[..., None], *args: Any) -> bool:
        """Run `work` in a task that no caller's cancellation reaches.

        Equal requests within one turn of the loop share a task. Each checkout that gives up
        offers the unclaimed jobs again, and thousands can give up in one turn.
        """
        request = (work, *args)
        if request in self._requested:
            return not self.closed
        try:
            self._requested.add(request)
            return self.call(functools.partial(self._create_task, request))
        except BaseException:
            self._requested.discard(request)
            raise

    def call(self, work: Callable[[], Any]) -> bool:
        if not self.closed:
            self.loop.call_soon_threadsafe(work, context=Context())
        return not self.closed

    def _create_task(self, request: tuple[Any, ...]) -> None:
        self._requested.discard(request)

        async def run() -> None:
            await asyncio.sleep(0)
            await greenlet_spawn(*request)

        coroutine = run()
        coroutine.send(None)  # Started, it can't warn that a stopped loop never awaited it.
        task = asyncio.Task(coroutine, loop=self.loop, name="smartpool-worker")
        task._log_destroy_pending = False  # type: ignore[attr-defined]
        timer = weakref.ref(self.loop.call_later(1e8, _UnwindOnClose(self.loop, coroutine)))

        def forget(task: asyncio.Task[None]) -> None:
            self._tasks.discard(task)
            if handle := timer():
                handle.cancel()

        self._tasks.add(task)
        task.add_done_callback(forget)

    async def _until_shutdown(self) -> AsyncGenerator[None, None]:
        try:
            yield
        finally:
            if self.is_current:
                self.evict()
                await asyncio.sleep(0)
                while self._tasks and (await asyncio.wait(self._tasks, timeout=2))[0]:
                    await asyncio.sleep(0)

    def evict(self) -> None:
        for tenant in self.tenants:
            try:
                tenant.leave(self)
            except Exception as error:  # From a listener of a pool that may not be the caller's.
                raise_if_interrupted(error)
                _log.exception("Exception closing the connections of an ended event loop")

    def unhook(self) -> None:
        """Finish the hook of a loop that will never do so itself."""
        with contextlib.suppress(StopIteration, RuntimeError):
            self._hook.aclose().send(None)


Home = Threads | EventLoop
homes: dict[asyncio.AbstractEventLoop, EventLoop] = {}


def current_loop() -> EventLoop:
    loop = asyncio.get_running_loop()
    home = homes.get(loop)
    if home is None:
        evict_ended_loops()
        home = homes[loop] = EventLoop(loop)
    return home


def evict_ended_loops() -> None:
    for home in homes.copy().values():
        if (home.closed or home.is_vacated) and homes.pop(home.loop, None) is home:
            home.unhook()
            home.evict()


def can_await(home: Home) -> bool:
    """Whether an async connection of this home can be driven from here."""
    return bool(in_greenlet()) and (isinstance(home, Threads) or home.is_current)
