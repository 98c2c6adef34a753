"""An orchestrator's burst on real Postgres: a DAG of short tasks, in waves."""

import random
from concurrent.futures import ThreadPoolExecutor

import pytest
from sqlalchemy import create_engine, text

from sqla_smartpool import SmartPool

WAVES, WIDTH, WORKERS, CAP = 12, 40, 32, 8

CLAIM = text("""
    update task set state = 'running', claims = claims + 1
    where id = (
        select id from task
        where state = 'new'
          and not exists (
              select from task parent where parent.id = any(task.needs) and parent.state <> 'done'
          )
        limit 1 for update skip locked
    )
    returning id
""")


def make_dag(engine):
    choose = random.Random(1)
    rows = [
        {"id": id, "needs": choose.sample(range(start - WIDTH, start), 3) if start else []}
        for start in range(0, WAVES * WIDTH, WIDTH)
        for id in range(start, start + WIDTH)
    ]
    with engine.begin() as connection:
        connection.exec_driver_sql(
            "create table task (id int primary key, needs int[], state text default 'new',"
            " claims int default 0, updates int default 0, finishes int default 0)"
        )
        connection.execute(text("insert into task values (:id, cast(:needs as int[]))"), rows)


def run_one_task(engine):
    with engine.begin() as connection:
        id = connection.scalar(CLAIM)
    if id is None:
        return False
    for change in ("updates = updates + 1", "state = 'done', finishes = finishes + 1"):
        with engine.begin() as connection:
            connection.execute(text(f"update task set {change} where id = :id"), {"id": id})
    return True


@pytest.mark.parametrize("driver", ["psycopg", "psycopg2"])
@pytest.mark.parametrize(
    "options",
    [{}, {"pool_recycle": 0.1, "pool_overflow_linger": 0, "pool_min_idle": 2}],
    ids=["defaults", "churning"],
)
def test_each_task_is_done_once_and_the_cap_holds(db, driver, options):
    engine = create_engine(
        db.url(driver), poolclass=SmartPool, pool_size=3, max_overflow=CAP - 3, **options
    )
    make_dag(engine)
    with db.watch_backends() as backends, ThreadPoolExecutor(WORKERS) as workers:
        while any(list(workers.map(run_one_task, [engine] * WIDTH))):
            pass
    assert engine.pool.close()

    outcomes = db.sql(
        "select state, claims, updates, finishes, count(*) from task group by 1,2,3,4"
    )
    assert [tuple(row) for row in outcomes] == [("done", 1, 1, 1, WAVES * WIDTH)]
    assert 3 < backends.peak <= CAP
