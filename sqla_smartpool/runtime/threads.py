"""The clock, and how threads wait and start work. `loops` has the same for asyncio."""

from __future__ import annotations

import _signal  # type: ignore[import-not-found]
import _thread
import contextlib
import functools
import os
import sys
import threading
import time
from collections.abc import Callable
from contextvars import Context
from typing import ClassVar

from sqla_smartpool.options import JOB_LIMIT, NEVER
from sqla_smartpool.runtime.interrupts import raise_if_interrupted

# Wrapped, so that libraries which freeze time in tests don't find it and replace it.
clock: Callable[[], float] = functools.partial(time.monotonic)
if sys.platform == "linux":  # A connection also ages while the machine is suspended.
    clock = functools.partial(time.clock_gettime, time.CLOCK_BOOTTIME)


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
            del launches.pending[token]
            return False
        _start_with_signals_blocked(launch)
    except BaseException as error:
        launches.pending.pop(token, None)
        raise_if_interrupted(error)
        if not isinstance(error, RuntimeError):
            raise
        return False
    return True


# Signals that report a crash go to the thread that caused it, and must not be blocked.
_CRASHES = {getattr(_signal, name, 0) for name in ("SIGSEGV", "SIGBUS", "SIGFPE", "SIGILL")}
_BLOCKED = _signal.valid_signals() - _CRASHES


def _start_with_signals_blocked(launch: Callable[[], None]) -> None:
    """The kernel gives a signal to any thread that accepts it, even if the program has blocked it.

    A new thread has its creator's mask, so there is no moment at which it accepts one.
    """
    set_mask = getattr(_signal, "pthread_sigmask", None)  # `signal`'s own builds enums, slowly.
    if set_mask is None:
        _thread.start_new_thread(launch, ())
        return
    mask = set_mask(_signal.SIG_BLOCK, ())
    try:
        set_mask(_signal.SIG_BLOCK, _BLOCKED)
        _thread.start_new_thread(launch, ())
    finally:
        set_mask(_signal.SIG_SETMASK, mask)


class Threads:
    """The runtime of every connection that no event loop owns."""

    closed = False
    running = True

    def signal(self) -> ThreadSignal:
        return ThreadSignal()

    def spawn(
        self, work: Callable[[], None], if_cancelled: Callable[[], None] | None = None
    ) -> bool:
        return start_thread(work, "smartpool-worker")

    def caller(self) -> int:
        return threading.get_ident()

    def after_ready_work(self, work: Callable[[], None]) -> None:
        work()

    def cancel(self, worker: object) -> None:
        """A thread can't be cancelled. It is left to end by its driver's timeout."""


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

    def cut_sleep(self) -> None:
        """Cut `sleep` short."""
        raise NotImplementedError

    def wake(self) -> bool:
        self._wanted = True
        if not self._running.locked():
            return start_thread(self._run, self.name)
        self.cut_sleep()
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
