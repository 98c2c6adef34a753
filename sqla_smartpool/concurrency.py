"""How threads and event loops wait and start work. It is all that differs between them."""

from __future__ import annotations

import _thread
import asyncio
import contextlib
import functools
import os
import sys
import threading
import time
import weakref
from collections.abc import AsyncGenerator, Callable, Coroutine, Iterator
from contextvars import Context
from typing import Any, ClassVar, Generic, Protocol, TypeVar

from sqlalchemy.util import await_only, greenlet_spawn
from sqlalchemy.util.concurrency import in_greenlet

from .options import NEVER

T = TypeVar("T")

clock: Callable[[], float] = time.monotonic
if sys.platform == "linux":  # A connection also ages while the machine is suspended.
    clock = functools.partial(time.clock_gettime, time.CLOCK_BOOTTIME)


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


class ThreadSignal:
    """Wakes one sleeper. A bare lock, as a signal handler can leave an Event half updated."""

    __slots__ = ("_lock",)

    def __init__(self) -> None:
        self._lock = threading.Lock()  # Looked up late, for gevent to patch.
        self._lock.acquire()

    def wake(self) -> None:
        if self._lock.locked():
            try:  # noqa: SIM105 (on the hand-off path)
                self._lock.release()
            except RuntimeError:  # Another waker was first.
                pass

    def wait(self, seconds: float) -> None:
        if seconds > 0:
            self._lock.acquire(True, seconds if seconds < 3600 else 3600)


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
        self._lock = threading.Lock()

    def __enter__(self) -> None:
        while not self._lock.acquire(False):
            await_only(asyncio.sleep(0.002))

    def __exit__(self, *error: object) -> None:
        self._lock.release()


def start_thread(work: Callable[[], None], name: str) -> bool:
    """Run `work` on a daemon thread. False if none can start, as at interpreter shutdown."""

    # Thread.start() blocks, and is not safe in a collector callback or under a signal handler.
    def launch() -> None:
        try:
            threading.Thread(target=Context().run, args=(work,), name=name, daemon=True).start()
        except RuntimeError:
            work()

    if sys.is_finalizing():
        return False
    try:
        _thread.start_new_thread(launch, ())
    except RuntimeError as error:
        if error.__traceback__ and error.__traceback__.tb_next:
            raise  # From a signal handler.
        return False
    return True


class Threads:
    """The home of every connection that no event loop owns."""

    closed = False
    running = True

    def signal(self) -> ThreadSignal:
        return ThreadSignal()

    def spawn(self, work: Callable[[], None]) -> bool:
        return start_thread(work, "smartpool-worker")

    def caller(self) -> int:
        return threading.get_ident()

    def interrupt(self, caller: Any) -> None:
        """A thread can't be. It is left to end by its driver's timeout."""


class Tenant(Protocol):
    def has_slots_in(self, home: EventLoop) -> bool: ...
    def leave(self, home: EventLoop) -> None: ...


class _UnwindOnClose:
    """A bare `loop.close()` calls no hook, but it drops its timers, and one of those holds this.

    A worker left halfway would keep its socket, and SQLAlchemy's first-connect lock, for ever.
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
        in_use = self.running or self._tasks or any(t.has_slots_in(self) for t in self.tenants)
        return not in_use

    def signal(self) -> LoopSignal:
        return LoopSignal(self.loop)

    def caller(self) -> weakref.ref[Any] | None:
        task = asyncio.current_task(self.loop)
        return weakref.ref(task) if task else None

    def interrupt(self, caller: Any) -> None:
        if (task := caller and caller()) in self._tasks:
            self.call(task.cancel)

    def spawn(self, work: Callable[[], None]) -> bool:
        """Run `work` in a task that no caller's cancellation reaches."""
        return self.call(functools.partial(self._create_task, work))

    def call(self, work: Callable[[], Any]) -> bool:
        if not self.closed:
            self.loop.call_soon_threadsafe(work, context=Context())
        return not self.closed

    def _create_task(self, work: Callable[[], None]) -> None:
        async def run() -> None:
            await asyncio.sleep(0)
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
        for tenant in self.tenants:
            tenant.leave(self)

    def unhook(self) -> None:
        """Finish the hook of a loop that will never do so itself."""
        with contextlib.suppress(StopIteration, RuntimeError):
            self._hook.aclose().send(None)


THREADS = Threads()
Home = Threads | EventLoop
loops: dict[asyncio.AbstractEventLoop, EventLoop] = {}


def current_loop() -> EventLoop:
    loop = asyncio.get_running_loop()
    home = loops.get(loop)
    if home is None:
        evict_ended_loops()
        home = loops[loop] = EventLoop(loop)
    return home


def evict_ended_loops() -> None:
    for home in loops.copy().values():
        if (home.closed or home.is_vacated) and loops.pop(home.loop, None) is home:
            home.unhook()
            home.evict()


def can_await(home: Home) -> bool:
    """Whether an async connection of this home can be driven from here."""
    return bool(in_greenlet()) and (isinstance(home, Threads) or home.is_current)


class Daemon:
    """A thread that runs `step` when woken or due, and exists only while there is a next step."""

    name = "smartpool"
    _threads: ClassVar[set[tuple[int, int]]] = set()

    @staticmethod
    def is_current() -> bool:
        return (os.getpid(), threading.get_ident()) in Daemon._threads

    def __init__(self) -> None:
        self._pid = os.getpid()
        self._running = threading.Lock()
        self._wanted = False

    def step(self) -> float:
        """Do what is due. Returns the seconds until the next step, or NEVER."""
        raise NotImplementedError

    def sleep(self, seconds: float) -> None:
        raise NotImplementedError

    def ring(self) -> None:
        """Cut `sleep` short."""
        raise NotImplementedError

    def wake(self) -> bool:
        self._wanted = True
        if not self._running.locked():
            return start_thread(self._run, self.name)
        self.ring()
        return True

    def _run(self) -> None:
        me = os.getpid(), threading.get_ident()
        # Checked again after the release, or a wake just before it would be missed.
        while self._wanted and self._running.acquire(False):
            try:
                self._threads.add(me)
                while True:
                    self._wanted = False
                    if self._pid != os.getpid():  # Under gevent, a "thread" survives a fork.
                        return
                    seconds = self.step()
                    if seconds == NEVER:
                        break
                    if not self._wanted:
                        self.sleep(seconds)
            finally:
                self._threads.discard(me)
                self._running.release()
