"""Loads on forked workers, and the set-ups that are compared under them."""

import dataclasses
import gc
import os
import time

from tests.benchmarks import race, rivals
from tests.benchmarks.lab import SERVER_CONNECTIONS
from tests.benchmarks.loads import select_one, time_of, whole_task
from tests.benchmarks.race import FORK

DIRECT = "QueuePool direct"
BOUNCED = "QueuePool + PgBouncer"
BOUNCED_UNCHECKED = "QueuePool, no check + PgBouncer"
SMART_BOUNCED = "SmartPool + PgBouncer"

# Untimed, while new workers copy their pages and the queues fill.
_LEAD_IN, _LEAD_IN_PER_WORKER = 0.4, 0.004


def contenders(lab, names, workers, load):
    direct = lab.postgres(callers=workers, opened=0, host_limit=SERVER_CONNECTIONS)
    bounced = lab.postgres(via=lab.bouncer, callers=workers, opened=0)
    # What QueuePool needs in transaction mode. SmartPool has to find that out for itself.
    unprepared = dataclasses.replace(bounced, connect_args={"prepare_threshold": None})
    setups = {
        rivals.HOST_LIMITED: (rivals.HOST_LIMITED, direct),
        rivals.NULL: (rivals.NULL, direct),
        DIRECT: (rivals.SAME, direct),
        BOUNCED: (rivals.SAME, unprepared),
        BOUNCED_UNCHECKED: (rivals.UNCHECKED, unprepared),
        SMART_BOUNCED: (rivals.SMART, bounced),
    }
    return {n: race.afresh(rivals.contender(*setups[n], load, warm_up=False)) for n in names}


def in_worker(engine):
    """Run one task, and return how long it waited for its connection."""
    asked = time.perf_counter()
    with engine.connect() as connection:
        wait = time.perf_counter() - asked
        select_one(connection)
    return wait


def in_new_process(engine):
    """Run one task in a child. Its whole life counts as the wait."""

    def fork_and_wait():
        if (pid := os.fork()) == 0:
            os._exit(_attempt(in_worker, engine) is None)
        if os.waitpid(pid, 0)[1]:
            raise ChildProcessError

    return time_of(fork_and_wait)


def forked(task=in_worker, pause=0):
    """Workers repeat `task`. Rates count what ends in `seconds`, once the load has settled.

    Each worker runs one task before the common start. The worst wait counts from that start to the
    last task's end, and errors count throughout.
    """

    def load(engine, workers, seconds):
        whole_task(engine)  # As a preloading server would, so that the dialect is ready.
        engine.dispose()
        gc.freeze()
        reports, opens = FORK.SimpleQueue(), FORK.RawValue("d")
        gate, opener = os.pipe()  # Closing it wakes every worker at once.

        def work():
            os.close(opener)
            reports.put(_attempt(task, engine))
            os.read(gate, 1)
            report = _repeat(task, engine, pause, opens.value, opens.value + seconds)
            engine.dispose()
            reports.put(report)

        processes = [FORK.Process(target=work) for _ in range(workers)]
        for process in processes:
            process.start()
        first_errors = [reports.get() for _ in processes].count(None)
        opens.value = time.monotonic() + _LEAD_IN + _LEAD_IN_PER_WORKER * workers
        os.close(opener)
        os.close(gate)
        done, failed, errors, waits = zip(*(reports.get() for _ in processes), strict=True)
        for process in processes:
            process.join()
            process.close()
        return {
            "rate": sum(done) / seconds,
            "error_rate": sum(failed) / seconds,
            "errors": first_errors + sum(errors),
            "worst_wait": max(waits),
        }

    return load


def _repeat(task, engine, pause, opens, closes):
    done = failed = errors = worst_wait = 0
    while time.monotonic() < closes:
        wait = _attempt(task, engine)
        counts = opens <= time.monotonic() < closes
        if wait is None:
            errors += 1
            failed += counts
        else:
            done += counts
            worst_wait = max(worst_wait, wait)
        if pause:
            time.sleep(pause)
    return done, failed, errors, worst_wait


def _attempt(task, engine):
    try:
        return task(engine)
    except Exception:
        return None
