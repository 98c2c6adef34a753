"""One axis at a time, from a base case."""

import itertools
import json
import os
import statistics
import subprocess
import sys
import time
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from tempfile import TemporaryDirectory

from sqlalchemy import literal_column, select
from sqlalchemy.ext.asyncio import AsyncSession
from sqlalchemy.orm import DeclarativeBase, Mapped, Session, mapped_column

from sqla_smartpool.cli.workloads import closed_loop, short_task
from tests.benchmarks import lifetime, loads
from tests.benchmarks.race import Ratio, Row, afresh
from tests.benchmarks.rivals import FAIR_FLOOR, FLOOR, SAME, SMART, contender, open_engine

LAYER = "layer: "  # These rows are also run on the other SQLAlchemy.
TARGET = 0.95

_ONE = select(literal_column("1"))
_whole_tasks = loads.repeat(loads.whole_task)


class Base(DeclarativeBase):
    pass


class Job(Base):
    __tablename__ = "job"
    id: Mapped[int] = mapped_column(primary_key=True)
    state: Mapped[str]


def rows(lab):
    base = lab.postgres()
    yield from _layers(base)
    yield from _drivers(lab)
    for callers, rounds, seconds in (8, 30, 0.2), (64, 12, 0.5), (512, 12, 0.7):
        yield _row(
            f"callers: {callers}",
            f"The base case on {callers} threads, with no pause.",
            replace(base, callers=callers),
            loads.busy_threads,
            rounds=rounds,
            seconds=seconds,
        )
    yield from _networks(lab)
    yield from _ages(base)
    yield from _untuned(lab, base)
    yield _lifetime(base)


def _row(title, method, setup, load, *, metric="rate", floor=TARGET, enter=contender, **timing):
    """SmartPool beside its best checking peer and the floor."""
    peers = setup.checking_peers
    fair = [FAIR_FLOOR] if setup.callers > setup.cap else []
    contenders = {name: enter(name, setup, load) for name in [SMART, *peers, FLOOR, *fair]}
    checks = [Ratio(metric, peers, TARGET), Ratio(metric, [FLOOR], floor)]
    checks += [Ratio(metric, [name]) for name in fair]
    return Row(title, method, contenders, checks, **{"rounds": 20, "seconds": 0.1} | timing)


def _layers(base):
    yield _row(
        f"{LAYER}Core (the base case)",
        "One thread repeats `engine.connect()`, `SELECT 1` and close, on psycopg with a pool of"
        " 5+10, on loopback without TLS.",
        base,
        _whole_tasks,
    )
    yield _row(
        f"{LAYER}raw pool",
        "`engine.pool.connect().close()`, with no statement.",
        base,
        loads.repeat(loads.checkout),
        floor=None,
    )
    yield _row(
        f"{LAYER}ORM Session",
        "The base case, with a new `Session` for each task.",
        base,
        loads.repeat(_session_task),
    )
    yield _row(
        f"{LAYER}AsyncSession",
        "The base case on asyncio, with a new `AsyncSession` for each task.",
        replace(base, is_async=True),
        loads.async_waves(_async_session_task),
    )


def _drivers(lab):
    async_tasks = loads.async_waves(loads.async_task)
    for driver, where, setup, load in [
        ("psycopg2", "psycopg2", lab.postgres("psycopg2"), _whole_tasks),
        ("asyncpg", "asyncio and asyncpg", lab.postgres("asyncpg", is_async=True), async_tasks),
        ("PyMySQL", "PyMySQL and MariaDB", lab.mariadb(), _whole_tasks),
        (
            "SQLite",
            "an SQLite file, where SmartPool too pings each time",
            lab.sqlite(),
            _whole_tasks,
        ),
    ]:
        yield _row(f"driver: {driver}", f"The base case on {where}.", setup, load)


def _networks(lab):
    relay = lab.relay()
    relay.delay(0.001)
    yield _row(
        "network: 1 ms round trip",
        "The base case through a relay that holds each answer back for 1 ms.",
        lab.postgres(via=relay),
        _whole_tasks,
    )
    yield _row("network: TLS", "The base case with TLS.", lab.postgres(tls=True), _whole_tasks)


def _ages(base):
    yield _row(
        "age: after a quiet second",
        "One task on each of 10 engines that have been unused for a second, 20 ms apart; the"
        " median of their times. SmartPool pings here, and the floor doesn't.",
        base,
        loads.whole_task,
        metric="latency",
        floor=None,
        enter=_after_quiet,
        rounds=10,
        seconds=0,
    )
    yield _row(
        "age: across recycling",
        "The base case on 4 threads and a new pool, whose connections live for 0.25 s. The floor"
        " never reconnects.",
        replace(base, callers=4, recycle=0.25),
        loads.busy_threads,
        floor=None,
        enter=lambda *arguments: afresh(contender(*arguments)),
        rounds=5,
        seconds=0.8,
    )


def _untuned(lab, base):
    lab.db.sql("CREATE TABLE job (id serial PRIMARY KEY, state text)")
    yield _row(
        "load: ORM insert and update",
        "8 threads each add a row in a `Session`, commit, read it back, change it and commit.",
        replace(base, callers=8),
        loads.threads(closed_loop, _insert_and_update),
        seconds=0.2,
    )
    yield _row(
        "load: mixed task lengths",
        "32 threads repeat `SELECT 1`; of 50 tasks, one then holds on for 30 ms and five for 5 ms.",
        replace(base, callers=32),
        _mixed_lengths,
        rounds=5,
        seconds=0.5,
    )
    yield _row(
        "load: random arrivals",
        "Tasks of 2 ms arrive at random, 1,000 a second, for up to 32 threads. The figure is the"
        " mean time from arrival to finish.",
        replace(base, callers=32),
        loads.random_arrivals(short_task(0.002), per_second=1000),
        metric="latency",
        rounds=5,
        seconds=0.5,
    )


def _lifetime(base):
    url = base.url.render_as_string(hide_password=False)
    stages = ["import", "create_engine", "first_checkout", "fork", "exit"]
    return Row(
        "a program's life",
        "A new interpreter imports SQLAlchemy, psycopg and the pool, creates an engine, checks out"
        " once, forks a child that exits at once, and ends without `dispose()`. QueuePool comes"
        " with SQLAlchemy, so it is the floor too.",
        {
            SMART: partial(_lives, "sqla_smartpool", "SmartPool", url),
            SAME: partial(_lives, "sqlalchemy", "QueuePool", url),
        },
        [Ratio(stage, [SAME], TARGET) for stage in stages],
        rounds=30,
        seconds=0,
    )


@contextmanager
def _lives(*pool):
    def turn(seconds):
        command = [sys.executable, "-m", lifetime.__name__]
        output = subprocess.check_output(command, input=json.dumps(pool), text=True, env=env)
        marks = (json.loads(output) | {"exit": time.monotonic()}).items()
        return {stage: end - start for (_, start), (stage, end) in itertools.pairwise(marks)}

    # Everyone imports from bytecode, however they were installed.
    with TemporaryDirectory() as cache:
        env = os.environ | {"PYTHONPYCACHEPREFIX": cache, "PYTHONDONTWRITEBYTECODE": ""}
        turn(0)
        yield turn


def _after_quiet(name, setup, operation):
    @contextmanager
    def enter():
        with ExitStack() as stack:
            last_used = {stack.enter_context(open_engine(name, setup)): 0 for _ in range(10)}

            def time_one(engine):
                time.sleep(max(0.02, last_used[engine] + 1 - time.monotonic()))
                seconds = loads.time_of(operation, engine)
                last_used[engine] = time.monotonic()
                return seconds

            def turn(seconds):
                return {"latency": statistics.median(map(time_one, list(last_used)))}

            turn(0)
            yield turn

    return enter


def _session_task(engine):
    with Session(engine) as session:
        session.scalar(_ONE)


async def _async_session_task(engine):
    async with AsyncSession(engine) as session:
        await session.scalar(_ONE)


def _insert_and_update(connection):
    with Session(connection) as session:
        session.add(job := Job(state="queued"))
        session.commit()
        session.refresh(job)
        job.state = "done"
        session.commit()


def _mixed_lengths(engine, callers, seconds):
    holds = [0.03 if n == 0 else 0.005 if n % 10 == 5 else 0 for n in range(50)]
    tasks = itertools.cycle([short_task(hold) for hold in holds])
    load = loads.threads(closed_loop, lambda connection: next(tasks)(connection))
    return load(engine, callers, seconds)
