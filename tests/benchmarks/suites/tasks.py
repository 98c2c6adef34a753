"""Whole tasks through the ORM and Core, on links with a round trip like a real network's."""

import random

from sqlalchemy import select, text, update
from sqlalchemy.ext.asyncio import AsyncSession
from sqlalchemy.orm import DeclarativeBase, Mapped, Session, mapped_column

from tests.benchmarks import loads
from tests.benchmarks.race import Ratio, Row
from tests.benchmarks.rivals import (
    NO_PIPELINE,
    PSYCOPG_POOL,
    SAME,
    SMART,
    UNCHECKED,
    contenders,
)

ROWS = 1000
CHARTED = {
    f"{work}, 1 ms, {who}"
    for work in ("ORM read", "update and commit")
    for who in ("one caller", "16 callers on 4")
}
CLAIM = text("SELECT id FROM tasks WHERE id >= :id ORDER BY id LIMIT 1 FOR UPDATE SKIP LOCKED")


class Base(DeclarativeBase):
    pass


class Task(Base):
    __tablename__ = "tasks"
    id: Mapped[int] = mapped_column(primary_key=True)
    runs: Mapped[int]


def _any_id():
    return random.randrange(1, ROWS - 20)


def _bump(task_id):
    return update(Task.__table__).where(Task.id == task_id).values(runs=Task.runs + 1)


def orm_read(engine):
    with Session(engine) as session:
        session.scalars(select(Task).where(Task.id == _any_id())).one()


def write(engine):
    with engine.begin() as connection:
        connection.execute(_bump(_any_id()))


def claim_and_finish(engine):
    with engine.begin() as connection:
        connection.execute(_bump(connection.scalar(CLAIM, {"id": _any_id()})))


async def async_read(engine):
    async with AsyncSession(engine) as session:
        (await session.scalars(select(Task).where(Task.id == _any_id()))).one()


async def async_write(engine):
    async with engine.begin() as connection:
        await connection.execute(_bump(_any_id()))


WORK = {
    "ORM read": (orm_read, async_read, "A `Session` loads one row by its key, and closes."),
    "update and commit": (write, async_write, "Core updates one row by its key, and commits."),
    "claim and finish": (
        claim_and_finish,
        None,
        "Core claims a row with `FOR UPDATE SKIP LOCKED`, updates it, and commits.",
    ),
}


def rows(lab):
    lab.db.sql(
        "CREATE TABLE IF NOT EXISTS tasks (id int PRIMARY KEY, runs int);"
        f"INSERT INTO tasks SELECT generate_series(1, {ROWS}), 0 ON CONFLICT DO NOTHING; ANALYZE"
    )
    links = {"loopback": None, "1 ms": lab.relay(0.001), "5 ms": lab.relay(0.005)}
    peers = [SAME, UNCHECKED, PSYCOPG_POOL, NO_PIPELINE]
    for is_async in (False, True):
        for work, (task, async_task, method) in WORK.items():
            for link, relay in links.items():
                for callers in (1, 16):
                    if (is_async and not async_task) or (link == "5 ms" and callers > 1):
                        continue
                    setup = lab.postgres(
                        via=relay, is_async=is_async, callers=callers, size=4, overflow=0
                    )
                    load = (
                        loads.async_callers(async_task) if is_async else loads.thread_callers(task)
                    )
                    who = "one caller" if callers == 1 else "16 callers on 4"
                    title = f"{work}, {link}, {who}" + ", asyncio" * is_async
                    yield Row(
                        title,
                        f"{method} Each caller repeats it with no pause.",
                        contenders([SMART, *peers], setup, load),
                        [Ratio("rate", [peer]) for peer in peers],
                        rounds=10,
                        seconds=0.15,
                        chart={"metric": "rate", "label": "tasks per second"}
                        if title in CHARTED
                        else None,
                    )
    for driver in ("psycopg2", "asyncpg"):
        setup = lab.postgres(driver, is_async=driver == "asyncpg")
        yield Row(
            f"ORM read, loopback, one caller, {driver}",
            "The same read on a driver that saves no round trips.",
            contenders(
                [SMART, SAME, UNCHECKED],
                setup,
                loads.async_callers(async_read)
                if setup.is_async
                else loads.thread_callers(orm_read),
            ),
            [Ratio("rate", [SAME]), Ratio("rate", [UNCHECKED])],
            rounds=20,
            seconds=0.1,
        )
