"""Many processes: the host limit and PgBouncer."""

import signal
import threading
import time
from functools import partial

from tests.benchmarks import loads, workers
from tests.benchmarks.race import FORK, Limit, Ratio, Row, afresh
from tests.benchmarks.rivals import HOST_LIMITED, SMART, contender, contenders
from tests.benchmarks.workers import BOUNCED, BOUNCED_UNCHECKED, DIRECT, SMART_BOUNCED

_SIDES = (
    "SmartPool has `pool_host_limit=8`; PgBouncer has 8 server connections, in transaction mode."
)
_BESIDE_PGBOUNCER = [Ratio("rate", [BOUNCED]), Ratio("worst_wait", [BOUNCED]), Limit("errors", 0)]


def rows(lab):
    yield Row(
        "32 busy workers, host limit 8",
        f"32 forked workers repeat `SELECT 1` with no pause. {_SIDES}",
        workers.contenders(lab, [HOST_LIMITED, BOUNCED, BOUNCED_UNCHECKED], 32, workers.forked()),
        [
            Ratio("rate", [BOUNCED], 1),
            Ratio("rate", [BOUNCED_UNCHECKED]),
            Ratio("worst_wait", [BOUNCED]),
            Limit("worst_wait", 2),
            Limit("errors", 0),
        ],
        rounds=3,
        seconds=3,
    )
    yield Row(
        "320 busy workers, host limit 8",
        f"320 forked workers repeat `SELECT 1` with no pause. {_SIDES}",
        workers.contenders(lab, [HOST_LIMITED, BOUNCED], 320, workers.forked()),
        _BESIDE_PGBOUNCER,
        rounds=2,
        seconds=6,
    )
    yield Row(
        "32 workers that pause 20 ms, host limit 8",
        f"32 forked workers run `SELECT 1`, return the connection and sleep for 20 ms. {_SIDES}",
        workers.contenders(lab, [HOST_LIMITED, BOUNCED], 32, workers.forked(pause=0.02)),
        _BESIDE_PGBOUNCER,
        rounds=3,
        seconds=2,
    )
    process_per_task = workers.forked(workers.in_new_process)
    yield Row(
        "a process per task, host limit 8",
        "16 workers each fork one child after another, which connects, runs `SELECT 1` and exits."
        f" A wait is a child's whole life. {_SIDES} QueuePool direct has no cap.",
        workers.contenders(lab, [HOST_LIMITED, BOUNCED, DIRECT], 16, process_per_task),
        [Ratio("rate", [DIRECT]), *_BESIDE_PGBOUNCER],
        rounds=3,
        seconds=2.5,
    )
    one_slot = lab.postgres(opened=0, host_limit=1)
    for holder, method, killed in [
        ("an idle", "has returned its connection. The time is that of our checkout", False),
        ("a killed", "gets SIGKILL while we wait. The time is from then until we are served", True),
    ]:
        load = partial(_takeover, killed=killed)
        yield Row(
            f"takeover from {holder} holder",
            f"On a host limit of 1, the process with the slot {method}, connect included.",
            {SMART: afresh(contender(HOST_LIMITED, one_slot, load, warm_up=False))},
            [Limit("time", 0.5)],
            rounds=8,
            seconds=0,
        )
    yield Row(
        "uncontended checkout, host limit 8",
        "`engine.pool.connect().close()` in a loop in one process, with the limit and without.",
        contenders([HOST_LIMITED, SMART], lab.postgres(), loads.repeat(loads.checkout)),
        [Ratio("rate", [SMART], 1 / 1.1)],
        rounds=20,
        seconds=0.08,
    )
    yield Row(
        "32 busy workers, both through PgBouncer",
        "32 forked workers repeat `SELECT 1` through 8 server connections, in transaction mode."
        " QueuePool has `prepare_threshold=None`, which it needs there; SmartPool has no setting.",
        workers.contenders(lab, [SMART_BOUNCED, BOUNCED, BOUNCED_UNCHECKED], 32, workers.forked()),
        [Ratio("rate", [BOUNCED], 1.2), Ratio("rate", [BOUNCED_UNCHECKED]), Limit("errors", 0)],
        rounds=3,
        seconds=1.5,
    )
    yield Row(
        "32 workers that pause 20 ms, both through PgBouncer",
        "The same, but each worker sleeps for 20 ms after it has returned its connection.",
        workers.contenders(
            lab, [SMART_BOUNCED, BOUNCED, BOUNCED_UNCHECKED], 32, workers.forked(pause=0.02)
        ),
        [Ratio("rate", [BOUNCED]), Ratio("rate", [BOUNCED_UNCHECKED]), Limit("errors", 0)],
        rounds=3,
        seconds=1.5,
    )


def _takeover(engine, callers, seconds, killed):
    holding = FORK.Event()
    starts = []

    def hold():
        connection = engine.connect()
        if not killed:
            connection.close()
        holding.set()
        signal.pause()

    def kill():
        starts.append(time.perf_counter())
        holder.kill()

    holder = FORK.Process(target=hold)
    holder.start()
    try:
        holding.wait()
        time.sleep(0.1)  # So that the holder's own threads have gone to sleep.
        if killed:
            threading.Timer(0.2, kill).start()
        else:
            starts.append(time.perf_counter())
        with engine.connect():
            return {"time": time.perf_counter() - starts[0]}
    finally:
        holder.kill()
        holder.join()
