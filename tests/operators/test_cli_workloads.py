import itertools
import threading
from collections import Counter

import pytest
from sqlalchemy import QueuePool, create_engine

from sqla_smartpool.cli.workloads import UNFINISHED, Result, closed_loop, short_task, waves


@pytest.fixture
def engine(tmp_path):
    engine = create_engine(f"sqlite:///{tmp_path}/db", poolclass=QueuePool, pool_size=4)
    yield engine
    engine.dispose()


@pytest.mark.parametrize("workload", [waves, closed_loop])
def test_no_time_means_one_task_on_each_thread_all_at_once(engine, workload):
    together = threading.Barrier(4)
    result = workload(engine, lambda _: together.wait(20), threads=4, seconds=0)
    assert (result.tasks, result.errors, result.connections_opened) == (4, 0, 4)
    assert workload(engine, short_task(), threads=4, seconds=0).connections_opened == 0


def test_waves_are_whole_and_keep_their_threads(engine):
    seen = []
    result = waves(
        engine, lambda _: seen.append(threading.current_thread()), threads=4, seconds=0.2
    )
    assert result.tasks == len(seen)
    assert len(set(seen)) == 4
    assert all(len(set(seen[start : start + 4])) == 4 for start in range(0, len(seen), 4))


@pytest.mark.parametrize("workload", [waves, closed_loop])
def test_failed_tasks_are_errors_and_not_work(engine, workload):
    result = workload(engine, lambda c: c.exec_driver_sql("SELECT nope"), threads=3, seconds=0)
    assert result.failures == {"no such column: nope": 3}
    assert (result.tasks_per_second, result.worst_wait) == (0, None)


@pytest.mark.parametrize("workload", [waves, closed_loop])
def test_a_task_that_hangs_is_an_error_and_is_left_behind(engine, workload):
    release, turn = threading.Event(), itertools.count()
    try:
        result = workload(
            engine, lambda _: next(turn) or release.wait(), threads=3, seconds=0, grace=2
        )
    finally:
        release.set()
    assert (result.tasks, result.failures) == (2, {UNFINISHED: 1})


def test_totals_and_percentiles():
    first = Result(1.0, list(range(200, 100, -1)), 2, Counter(a=1))
    second = Result(3.0, list(range(1, 101)), 3, Counter(a=1, b=1))
    total = Result.total([first, second])
    assert (total.p50_wait, total.p99_wait, total.worst_wait) == (100, 198, 200)
    assert (total.tasks_per_second, total.connections_opened, total.errors) == (50, 5, 3)
