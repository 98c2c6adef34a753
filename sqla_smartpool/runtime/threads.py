"""The clock, and how threads wait and start work. `loops` has the same for asyncio."""

from __future__ import annotations

import _thread
import contextlib
import functools
import os
import sys
import threading
import time
import weakref
from collections.abc import Callable, Iterator
from contextvars import Context
from typing import Any, ClassVar, Generic, TypeVar

from sqla_smartpool.options import JOB_LIMIT, NEVER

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


class _Thread(threading.Thread):
    def _delete(self) -> None:
        # Under gevent it survives a fork, which has struck it off threading's list already.
        with contextlib.suppress(KeyError):
            super()._delete()  # type: ignore[misc]


class Launches:
    """Threads that have not begun to run. At exit, one can crash 3.11.2 (gh-108987)."""

    def __init__(self) -> None:
        self.pending: dict[object, int] = {}  # With the pid that asked.
        self.exiting_pid = 0

    def finish(self) -> None:
        """Wait for those under way, and allow no more."""
        self.exiting_pid = pid = os.getpid()
        give_up = clock() + JOB_LIMIT
        while pid in self.pending.copy().values() and clock() < give_up:
            time.sleep(0.0005)


launches = Launches()


def start_thread(work: Callable[[], None], name: str) -> bool:
    """Run `work` on a daemon thread. False if none can start, as at interpreter shutdown."""
    token = object()

    # Thread.start() blocks, and is not safe in a collector callback or under a signal handler.
    def launch() -> None:
        try:
            _Thread(target=Context().run, args=(work,), name=name, daemon=True).start()
        except RuntimeError:
            launches.pending.pop(token, None)
            work()
        finally:
            launches.pending.pop(token, None)

    if sys.is_finalizing():
        return False
    try:
        launches.pending[token] = pid = os.getpid()  # First, so that `finish` can't miss it.
        if launches.exiting_pid == pid:
            raise RuntimeError("can't create a thread at exit")  # As Python 3.12 does.
        _thread.start_new_thread(launch, ())
    except BaseException as error:
        launches.pending.pop(token, None)
        from_a_signal_handler = error.__traceback__ and error.__traceback__.tb_next
        if from_a_signal_handler or not isinstance(error, RuntimeError):
            raise
        return False
    return True


class Threads:
    """The home of every connection that no event loop owns."""

    closed = False
    running = True

    def signal(self) -> ThreadSignal:
        return ThreadSignal()

    def spawn(self, work: Callable[..., None], *args: Any) -> bool:
        return start_thread(functools.partial(work, *args), "smartpool-worker")

    def caller(self) -> int:
        return threading.get_ident()

    def interrupt(self, caller: Any) -> None:
        """A thread can't be. It is left to end by its driver's timeout."""


THREADS = Threads()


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
