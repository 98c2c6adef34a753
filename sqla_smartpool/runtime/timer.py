"""The one timer thread of a process. It holds pools weakly, and waits on no connection."""

from __future__ import annotations

import heapq
import itertools
import logging
import sys
import weakref
from collections import deque
from collections.abc import Callable

from sqla_smartpool.options import JOB_LIMIT, NEVER
from sqla_smartpool.runtime.loops import evict_ended_loops
from sqla_smartpool.runtime.process import Process
from sqla_smartpool.runtime.registry import Client
from sqla_smartpool.runtime.threads import Daemon, ThreadSignal, clock

_log = logging.getLogger("sqlalchemy.pool.impl.SmartPool")

Handle = weakref.ref[Client]


class Timer(Daemon):
    """Other threads only leave requests, so it needs no lock. A step visits only the pools due."""

    name = "smartpool-timer"

    def __init__(self) -> None:
        super().__init__()
        self._requests: deque[tuple[Handle, float]] = deque()
        self._due: dict[Handle, float] = {}  # When each pool is next called.
        self._heap: list[tuple[float, int, Handle]] = []  # The same, and times since replaced.
        self._tie_breaker = itertools.count()
        self._signal = ThreadSignal()

    @staticmethod
    def of(process: Process) -> Timer:
        timer: Timer = process.services.setdefault(Timer, Timer())
        return timer

    def handle(self, pool: Client) -> Handle:
        def forget(handle: Handle, is_finalizing: Callable[[], bool] = sys.is_finalizing) -> None:
            if not is_finalizing():  # Late in an exit, globals are gone.
                self.schedule(handle, NEVER)

        handle = weakref.ref(pool, forget)
        hash(handle)  # Unless it is hashed now, it can't be once the pool has gone.
        return handle

    def schedule(self, handle: Handle, when: float) -> None:
        """Call the pool's `on_timer` by `when`. NEVER lets the thread end, if no other needs it."""
        due = self._due.get(handle, NEVER)
        if when == NEVER and due < NEVER:
            when = -NEVER  # One last call, after which the pool asks for no other.
        if when < due:
            self._requests.append((handle, when))
            self.wake()

    def step(self) -> float:
        evict_ended_loops()
        self._read_requests()
        now = clock()
        while self._heap:
            when, _, handle = self._heap[0]
            is_current = self._due.get(handle) == when
            if is_current and when > now:
                return when - clock()
            heapq.heappop(self._heap)
            if is_current:
                del self._due[handle]
                self._call(handle)
        return NEVER

    def _read_requests(self) -> None:
        while self._requests:
            handle, when = self._requests.popleft()
            if when < self._due.get(handle, NEVER) and (handle() or handle in self._due):
                self._due[handle] = when
                heapq.heappush(self._heap, (when, next(self._tie_breaker), handle))
        if len(self._heap) > 2 * len(self._due) + 100:
            self._heap = sorted(
                entry for entry in self._heap if self._due.get(entry[2]) == entry[0]
            )

    def _call(self, handle: Handle) -> None:
        try:
            if pool := handle():
                pool.on_timer()
        except Exception:
            _log.exception("Upkeep failed")
            self.schedule(handle, clock() + JOB_LIMIT)

    def sleep(self, seconds: float) -> None:
        self._signal.wait(seconds)

    def cut_sleep(self) -> None:
        self._signal.wake()
