"""Load generators, shared by ``smartpool bench`` and the benchmarks."""

from __future__ import annotations

import math
import time
from collections import Counter
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from threading import Barrier, BrokenBarrierError, Thread
from weakref import WeakKeyDictionary

from sqlalchemy import Connection, Engine, event

from sqla_smartpool.cli.outcome import reason

Task = Callable[[Connection], object]

UNFINISHED = "still running when time ran out"


@dataclass(frozen=True)
class Result:
    """Times are seconds. A wait is how long ``engine.connect()`` took in a task that succeeded."""

    seconds: float
    waits: list[float] = field(repr=False)
    connections_opened: int
    failures: Counter[str]

    @classmethod
    def total(cls, results: Iterable[Result]) -> Result:
        runs = list(results)
        return cls(
            seconds=sum(run.seconds for run in runs),
            waits=[wait for run in runs for wait in run.waits],
            connections_opened=sum(run.connections_opened for run in runs),
            failures=sum((run.failures for run in runs), Counter()),
        )

    @property
    def tasks(self) -> int:
        return len(self.waits)

    @property
    def errors(self) -> int:
        return self.failures.total()

    @property
    def tasks_per_second(self) -> float:
        return self.tasks / self.seconds

    @property
    def p50_wait(self) -> float | None:
        return self._percentile(50)

    @property
    def p99_wait(self) -> float | None:
        return self._percentile(99)

    @property
    def worst_wait(self) -> float | None:
        return self._percentile(100)

    def _percentile(self, percent: int) -> float | None:
        return sorted(self.waits)[math.ceil(self.tasks * percent / 100) - 1] if self.waits else None


def short_task(hold: float = 0.0) -> Task:
    """``SELECT 1``, then keep the connection for ``hold`` seconds."""

    def task(connection: Connection) -> None:
        connection.exec_driver_sql("SELECT 1").scalar()
        if hold:
            time.sleep(hold)

    return task


def waves(engine: Engine, task: Task, *, threads: int, seconds: float, grace: float = 60) -> Result:
    """Start a task on every thread at once, wait for them all, and repeat.

    No wave starts after ``seconds``, so 0 gives exactly one. A task that is still running
    ``grace`` seconds after that counts as an error, and its thread is left behind.
    """
    return _Run(engine, task, threads, seconds, in_step=True).measure(grace)


def closed_loop(
    engine: Engine, task: Task, *, threads: int, seconds: float, grace: float = 60
) -> Result:
    """Like ``waves``, but each thread starts its next task as soon as its last one ends."""
    return _Run(engine, task, threads, seconds, in_step=False).measure(grace)


_connects: WeakKeyDictionary[Engine, list[None]] = WeakKeyDictionary()


def count_connects(engine: Engine) -> int:
    """Connections opened since the first call for this engine.

    That call adds a ``connect`` listener, which makes SmartPool replace its open connections.
    So to measure a warm pool, call this before warming it.
    """
    if engine not in _connects:
        tally = _connects[engine] = []
        event.listen(engine, "connect", lambda *_: tally.append(None))
    return len(_connects[engine])


class _Run:
    def __init__(
        self, engine: Engine, task: Task, threads: int, seconds: float, *, in_step: bool
    ) -> None:
        self._engine = engine
        self._task = task
        self._seconds = seconds
        self._in_step = in_step
        self._gate = Barrier(threads, action=self._open_gate)
        self._started = math.inf
        self._over = False
        self._busy = [True] * threads
        self._waits: list[float] = []
        self._failures: list[str] = []

    def measure(self, grace: float) -> Result:
        opened_before = count_connects(self._engine)
        deadline = time.perf_counter() + self._seconds + grace
        workers = [Thread(target=self._work, args=[n], daemon=True) for n in range(len(self._busy))]
        try:
            for worker in workers:
                worker.start()
            for worker in workers:
                worker.join(deadline - time.perf_counter())
        finally:
            self._over = True
            self._gate.abort()
        return Result(
            seconds=self._elapsed(),
            waits=self._waits.copy(),
            connections_opened=count_connects(self._engine) - opened_before,
            failures=Counter(self._failures + [UNFINISHED] * sum(self._busy)),
        )

    def _elapsed(self) -> float:
        return time.perf_counter() - self._started

    def _open_gate(self) -> None:
        # Decided once for all threads, so that every wave is a whole one.
        self._over = self._elapsed() >= self._seconds
        self._started = min(self._started, time.perf_counter())

    def _work(self, worker: int) -> None:
        with suppress(BrokenBarrierError):
            self._gate.wait()
            while not self._over:
                self._busy[worker] = True
                self._do_task()
                self._busy[worker] = False
                if self._in_step:
                    self._gate.wait()
                elif self._elapsed() >= self._seconds:
                    break

    def _do_task(self) -> None:
        asked = time.perf_counter()
        try:
            with self._engine.connect() as connection:
                wait = time.perf_counter() - asked
                self._task(connection)
        except Exception as error:
            self._failures.append(reason(error))
        else:
            self._waits.append(wait)
