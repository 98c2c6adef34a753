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
from collections.abc import AsyncGenerator, Callable, Coroutine, Iterator
from contextvars import Context
from typing import Any

from sqlalchemy.exc import MissingGreenlet
from sqlalchemy.util import await_only, greenlet_spawn

from sqla_smartpool.options import NEVER
from sqla_smartpool.runtime.interrupts import raise_if_interrupted
from sqla_smartpool.runtime.registry import Client, Registry
from sqla_smartpool.runtime.threads import Threads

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
    """A lock for the tasks of any loop. It isn't fair, so it is only for what happens once."""

    def __init__(self) -> None:
        self._guard = threading.Lock()
        self._holder: asyncio.AbstractEventLoop | None = None
        self._sleepers: list[LoopSignal] = []

    def __enter__(self) -> None:
        loop = asyncio.get_running_loop()
        while True:
            self._sleepers.append(signal := LoopSignal(loop))
            if self._acquire(loop):
                return
            signal.wait(0.05)  # Nobody says when the holder's loop closes.

    def _acquire(self, loop: asyncio.AbstractEventLoop) -> bool:
        with self._guard:
            is_free = self._holder is None or self._holder.is_closed()  # Its task can't release it.
            if is_free:
                self._holder = loop
            return is_free

    def __exit__(self, *error: object) -> None:
        if self._holder is asyncio._get_running_loop():
            self._holder = None
        sleepers, self._sleepers = self._sleepers, []
        for signal in sleepers:
            signal.wake()


@contextlib.contextmanager
def time_limit(seconds: float) -> Iterator[None]:
    """`asyncio.timeout` for a worker task, in SQLAlchemy's greenlet and on Python 3.10."""
    loop, task = asyncio.get_running_loop(), asyncio.current_task()
    assert task
    ends_at, timer = loop.time() + seconds, loop.call_later(seconds, task.cancel)
    try:
        yield
    except asyncio.CancelledError:
        if loop.time() < ends_at - 0.01:
            raise
        raise asyncio.TimeoutError from None
    finally:
        timer.cancel()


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
    """The runtime of the connections opened on one asyncio loop."""

    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self.loop = loop
        self.pools: Registry[Client] = Registry()
        self._tasks: set[asyncio.Task[None]] = set()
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
        in_use = self.running or self._tasks or any(pool.is_using(self) for pool in self.pools)
        return not in_use

    def signal(self) -> LoopSignal:
        return LoopSignal(self.loop)

    def caller(self) -> weakref.ref[Any] | None:
        task = asyncio.current_task(self.loop)
        return weakref.ref(task) if task else None

    def cancel(self, worker: object) -> None:
        task = worker() if isinstance(worker, weakref.ref) else None
        if task in self._tasks:
            self.call(task.cancel)

    def spawn(self, work: Callable[[], None], if_cancelled: Callable[[], None]) -> bool:
        """Run `work` in a task that no caller's cancellation reaches.

        A program that cancels all tasks does reach it. If that comes before it has begun,
        `if_cancelled` runs instead.
        """
        return self.call(functools.partial(self._create_task, work, if_cancelled))

    def call(self, work: Callable[[], Any]) -> bool:
        if not self.closed:
            self.loop.call_soon_threadsafe(work, context=Context())
        return not self.closed

    def after_ready_work(self, work: Callable[[], None], turns: int = 3) -> None:
        """Run `work` once the loop has read what has arrived, and resumed its tasks."""
        if turns and self.running:
            self.call(functools.partial(self.after_ready_work, work, turns - 1))
        else:
            work()

    def _create_task(self, work: Callable[[], None], if_cancelled: Callable[[], None]) -> None:
        async def run() -> None:
            try:
                await asyncio.sleep(0)
            except asyncio.CancelledError:
                if_cancelled()
                raise
            await greenlet_spawn(work)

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
        for pool in self.pools:
            try:
                pool.on_loop_end(self)
            except Exception as error:  # From a listener of a pool that may not be the caller's.
                raise_if_interrupted(error)
                _log.exception("Exception closing the connections of an ended event loop")

    def unhook(self) -> None:
        """Finish the hook of a loop that will never do so itself."""
        with contextlib.suppress(StopIteration, RuntimeError):
            self._hook.aclose().send(None)


Runtime = Threads | EventLoop
known_loops: dict[asyncio.AbstractEventLoop, EventLoop] = {}


def current_loop() -> EventLoop:
    loop = asyncio._get_running_loop()
    if loop is None:
        raise MissingGreenlet(
            "This is an async engine, so it can be used only under an event loop, through await",
            code="xd2s",
        )
    runtime = known_loops.get(loop)
    if runtime is None:
        evict_ended_loops()
        runtime = known_loops[loop] = EventLoop(loop)
    return runtime


def evict_ended_loops() -> None:
    for runtime in known_loops.copy().values():
        if (runtime.closed or runtime.is_vacated) and known_loops.pop(
            runtime.loop, None
        ) is runtime:
            runtime.unhook()
            runtime.evict()


def in_greenlet() -> bool:
    """Whether this code runs in SQLAlchemy's bridge, from which it can await."""
    greenlet = sys.modules.get("greenlet")
    current = greenlet and greenlet.getcurrent()
    return type(current).__name__ == "_AsyncIoGreenlet"


def can_await(runtime: Runtime) -> bool:
    """Whether an async connection of this runtime can be driven from here."""
    return in_greenlet() and (isinstance(runtime, Threads) or runtime.is_current)
