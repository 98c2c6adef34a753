"""Loads in one process. Each is `load(engine, callers, seconds)`, and returns its figures."""

import asyncio
import functools
import itertools
import random
import statistics
import time
from concurrent.futures import ThreadPoolExecutor

from sqla_smartpool.cli import workloads
from tests.benchmarks.rivals import on_loop

select_one = workloads.short_task()

_BATCH = 20  # Between looks at the clock, which would otherwise blur the fastest pools.


def checkout(engine):
    engine.pool.connect().close()


def connect(engine):
    engine.connect().close()


def whole_task(engine):
    with engine.connect() as connection:
        select_one(connection)


def time_of(operation, *arguments):
    started = time.perf_counter()
    operation(*arguments)
    return time.perf_counter() - started


def repeat(operation):
    """`operation(engine)` over and over, on one thread."""

    def load(engine, callers, seconds):
        started = time.perf_counter()
        for count in itertools.count(_BATCH, _BATCH):
            for _ in range(_BATCH):
                operation(engine)
            if (elapsed := time.perf_counter() - started) >= seconds:
                return {"rate": count / elapsed}

    return load


def threads(generator, task):
    """`workloads.waves` or `workloads.closed_loop`."""

    def load(engine, callers, seconds):
        result = generator(engine, task, threads=callers, seconds=seconds)
        return {
            "rate": result.tasks_per_second,
            "time": result.seconds,
            "worst_wait": result.worst_wait,
            "errors": result.errors,
        }

    return load


busy_threads = threads(workloads.closed_loop, select_one)


def random_arrivals(task, per_second):
    """The same Poisson arrivals for everyone. Time counts from when a task was due."""

    def load(engine, callers, seconds):
        def serve(due):
            with engine.connect() as connection:
                task(connection)
            return time.perf_counter() - due

        draw, served = random.Random(0), []
        with ThreadPoolExecutor(callers) as executor:
            due = time.perf_counter()
            for _ in range(round(seconds * per_second)):
                due += draw.expovariate(per_second)
                time.sleep(max(0, due - time.perf_counter()))
                served.append(executor.submit(serve, due))
        return {"latency": statistics.fmean(future.result() for future in served)}

    return load


async def async_connect(engine):
    async with engine.connect():
        pass


async def async_task(engine, hold=0):
    async with engine.connect() as connection:
        (await connection.exec_driver_sql("SELECT 1")).scalar()
        if hold:
            await asyncio.sleep(hold)


def async_waves(operation):
    """Start `operation(engine)` once for each caller, await them all, and repeat."""

    async def load(engine, callers, seconds):
        if callers == 1:
            wave = functools.partial(operation, engine)  # A task of its own would cost as much.
        else:

            def wave():
                return asyncio.gather(*(operation(engine) for _ in range(callers)))

        started, cpu_before = time.perf_counter(), time.process_time()
        for count in itertools.count(callers, callers):
            await wave()
            if (elapsed := time.perf_counter() - started) >= seconds:
                return {"rate": count / elapsed, "cpu": (time.process_time() - cpu_before) / count}

    return lambda *arguments: on_loop(load(*arguments))


def thread_callers(task):
    """Each caller repeats `task(engine)`, which checks out for itself."""

    def load(engine, callers, seconds):
        def repeat_task(_):
            for count in itertools.count(1):
                task(engine)
                if time.perf_counter() - started >= seconds:
                    return count

        with ThreadPoolExecutor(callers) as executor:
            started = time.perf_counter()
            done = sum(executor.map(repeat_task, range(callers)))
            return {"rate": done / (time.perf_counter() - started)}

    return load


def async_callers(task):
    async def load(engine, callers, seconds):
        async def repeat_task():
            for count in itertools.count(1):
                await task(engine)
                if time.perf_counter() - started >= seconds:
                    return count

        started = time.perf_counter()
        done = sum(await asyncio.gather(*(repeat_task() for _ in range(callers))))
        return {"rate": done / (time.perf_counter() - started)}

    return lambda *arguments: on_loop(load(*arguments))
