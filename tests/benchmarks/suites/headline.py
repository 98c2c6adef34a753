"""Threads on psycopg: the main table, and what must not grow."""

import gc
import itertools
import os
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, nullcontext
from functools import partial
from pathlib import Path

from sqla_smartpool.cli.workloads import short_task, waves
from sqla_smartpool.core.statements import judge
from tests.benchmarks import loads
from tests.benchmarks.race import ABOUT_EQUAL, Limit, Ratio, Row, afresh
from tests.benchmarks.rivals import (
    FAIR_FLOOR,
    FLOOR,
    PSYCOPG_POOL,
    SAME,
    SMART,
    TUNED,
    UNCHECKED,
    contender,
    contenders,
)

SLOW_CONNECT = 0.15
_waves_of_short_tasks = loads.threads(waves, short_task(0.002))


def rows(lab):
    relay = lab.relay()
    yield from _against_peers(lab, relay)
    yield from _cold_starts(lab, relay)
    yield from _growth(lab)


def _against_peers(lab, relay):
    one = lab.postgres()
    peers = one.checking_peers
    everyone = [SMART, *peers, UNCHECKED, FLOOR]
    yield Row(
        "checkout and return, one thread",
        "`engine.pool.connect().close()` in a loop, on one open connection.",
        contenders(everyone, one, loads.repeat(loads.checkout)),
        [Ratio("rate", peers, 6), Ratio("rate", [UNCHECKED], 0.95), Ratio("rate", [FLOOR])],
        rounds=18,
        seconds=0.08,
    )
    yield Row(
        "the same through `engine.connect()`",
        "`engine.connect().close()` in a loop, on one open connection.",
        contenders(everyone, one, loads.repeat(loads.connect)),
        [Ratio("rate", peers), Ratio("rate", [UNCHECKED], 0.95), Ratio("rate", [FLOOR])],
        seconds=0.08,
    )
    yield Row(
        "waves of 32 tasks of 2 ms, pool 5+10",
        "32 threads each run `SELECT 1` and hold the connection for 2 ms; when all have finished,"
        " the next wave starts. Every pool has been filled to its cap once.",
        contenders([SMART, *peers, FLOOR], lab.postgres(callers=32), _waves_of_short_tasks),
        [
            Ratio("rate", [SAME], 3),
            Ratio("rate", [TUNED, PSYCOPG_POOL], 1.2),
            Ratio("rate", [FLOOR]),
        ],
        rounds=10,
        seconds=0.5,
        chart={"metric": "rate", "label": "tasks per second"},
    )
    five_open = lab.postgres(via=relay, callers=32, opened=5)
    yield Row(
        "one wave on 5 open connections, 150 ms connects",
        "A new pool of 5+10 opens 5 connections through a relay, which then delays new ones by"
        " 150 ms. The time is that of one wave of 32 tasks of 2 ms.",
        _new_pools([SMART, *peers], five_open, _slow_connects(relay, _waves_of_short_tasks)),
        [Ratio("time", [TUNED], 5), Ratio("time", [PSYCOPG_POOL], 1)],
        rounds=16,
        seconds=0,
    )
    crowd = lab.postgres(callers=64, size=8, overflow=0)
    yield Row(
        "64 threads on 8 connections",
        "Each thread repeats `SELECT 1` with no pause, on a pool of 8+0. A starved thread can wait"
        " for a whole turn, so QueuePool's worst wait depends on the turn's length.",
        contenders([SMART, *crowd.checking_peers, FLOOR, FAIR_FLOOR], crowd, loads.busy_threads),
        [
            Ratio("worst_wait", [SAME], 20),
            Ratio("worst_wait", [PSYCOPG_POOL]),
            Ratio("rate", crowd.checking_peers, 1.15),
            Ratio("rate", [FLOOR]),
            Ratio("rate", [FAIR_FLOOR]),
        ],
        rounds=6,
        seconds=1.5,
        chart={"metric": "worst_wait", "label": "worst wait"},
    )


def _cold_starts(lab, relay):
    for where, via, load in [
        ("loopback", None, _hold_until_all_are_served),
        ("150 ms connects", relay, _slow_connects(relay, _hold_until_all_are_served)),
    ]:
        yield Row(
            f"15 long tasks on a cold pool, {where}",
            "15 threads ask a new engine with a pool of 5+10 at once, and each keeps its"
            " connection until the last one is served.",
            _new_pools([SMART, SAME], lab.postgres(via=via, callers=15, opened=0), load),
            [Ratio("worst_wait", [SAME], ABOUT_EQUAL)],
            rounds=12,
            seconds=0,
        )


def _growth(lab):
    def with_connections(count):
        setup = lab.sqlite(size=count, overflow=0, opened=count)
        return contender(SMART, setup, _checkouts_beside_holders)

    def with_waiters(count, name=SMART):
        setup = lab.sqlite(callers=count + 1, size=1, overflow=0)
        return contender(name, setup, _steady_hand_offs, warm_up=False)

    yield Row(
        "1,000 connections against 10",
        "Checkout and return on one thread, on SQLite. 40% of the pool is held, the rest idle.",
        {SMART: with_connections(1000), "SmartPool, 10 connections": with_connections(10)},
        [Ratio("rate", ["SmartPool, 10 connections"], ABOUT_EQUAL)],
        seconds=0.08,
    )
    yield Row(
        "1,000 waiters against 10",
        "1,001 or 11 threads repeat `SELECT 1` on one SQLite connection, timed once all have"
        " queued. The fair floor shows what the system charges for switching between that many"
        " threads.",
        {
            SMART: with_waiters(1000),
            "SmartPool, 10 waiters": with_waiters(10),
            "fair floor, 1,000 waiters": with_waiters(1000, FAIR_FLOOR),
            "fair floor, 10 waiters": with_waiters(10, FAIR_FLOOR),
        },
        [
            Ratio("rate", ["SmartPool, 10 waiters"], ABOUT_EQUAL),
            Ratio("rate", ["fair floor, 1,000 waiters"]),
            Ratio("rate", ["fair floor, 10 waiters"]),
        ],
        rounds=8,
        seconds=0.4,
    )
    yield Row(
        "a million checkouts",
        "Growth of resident memory and of Python's allocated blocks over a million checkouts on"
        " one thread, after 10,000 to warm up.",
        {SMART: contender(SMART, lab.postgres(), _memory_growth, warm_up=False)},
        [Limit("memory", 2**20), Limit("blocks", 1000)],
        rounds=1,
        seconds=0,
    )
    yield Row(
        "a million different statements",
        "The same growth while the pool judges a million statements, no two alike.",
        {SMART: lambda: nullcontext(_memory_growth_by_statements)},
        [Limit("memory", 2**20), Limit("blocks", 1000)],
        rounds=1,
        seconds=0,
    )
    yield Row(
        "a statement of 10 MB against 1 MB",
        "Bytes judged each second, in an `INSERT` of many rows of numbers and quoted text.",
        {
            SMART: lambda: nullcontext(partial(_judging_rate, 10**7)),
            "SmartPool, 1 MB": lambda: nullcontext(partial(_judging_rate, 10**6)),
        },
        [Ratio("rate", ["SmartPool, 1 MB"], ABOUT_EQUAL)],
        rounds=4,
        seconds=0,
    )


def _new_pools(names, setup, load):
    return {name: afresh(contender(name, setup, load, warm_up=False)) for name in names}


def _slow_connects(relay, load):
    def slowed(*arguments):
        relay.delay_connects(SLOW_CONNECT)
        try:
            return load(*arguments)
        finally:
            relay.heal()
            time.sleep(SLOW_CONNECT * 1.5)  # Connects under way must not land in the next turn.

    return slowed


def _hold_until_all_are_served(engine, callers, seconds):
    served = threading.Barrier(callers, timeout=30)
    return loads.threads(waves, lambda _: served.wait())(engine, callers, seconds)


def _checkouts_beside_holders(engine, callers, seconds):
    with ExitStack() as held:
        for _ in range(engine.pool.size() * 4 // 10):
            held.enter_context(engine.connect())
        return loads.repeat(loads.checkout)(engine, callers, seconds)


def _steady_hand_offs(engine, callers, seconds):
    """Starting and ending a thousand threads is left out of the time."""
    served, times = set(), []

    def work():
        while not times or times[-1] < times[0] + seconds:
            with engine.connect() as connection:
                loads.select_one(connection)
                served.add(threading.get_ident())
                if len(served) == callers:
                    times.append(time.perf_counter())

    with ThreadPoolExecutor(callers) as executor, engine.connect():
        workers = [executor.submit(work) for _ in range(callers)]
    for worker in workers:
        worker.result()
    return {"rate": sum(moment < times[0] + seconds for moment in times) / seconds}


def _judging_rate(size, seconds):
    row = "(1, 'it''s; SET x'), "
    statement = f"INSERT INTO t VALUES {row * (size // len(row))}({time.time()}, '')"
    started = time.perf_counter()
    judge(statement)
    return {"rate": size / (time.perf_counter() - started)}


def _memory_growth_by_statements(seconds):
    numbers = itertools.count()
    return _growth_over_a_million(lambda: judge(f"SELECT a FROM t WHERE id = {next(numbers)}"))


def _memory_growth(engine, callers, seconds):
    return _growth_over_a_million(lambda: loads.checkout(engine))


def _growth_over_a_million(step):
    def usage_after(steps):
        for _ in range(steps):
            step()
        gc.collect()
        pages = int(Path("/proc/self/statm").read_text().split()[1])
        return {"memory": pages * os.sysconf("SC_PAGE_SIZE"), "blocks": sys.getallocatedblocks()}

    before, after = usage_after(10_000), usage_after(1_000_000)
    return {name: after[name] - before[name] for name in before}
