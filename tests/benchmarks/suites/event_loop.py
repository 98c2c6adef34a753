"""asyncio on psycopg and asyncpg. Here "QueuePool" is AsyncAdaptedQueuePool."""

import asyncio
from dataclasses import replace
from functools import partial

from sqlalchemy import exc

from tests.benchmarks import loads
from tests.benchmarks.race import ABOUT_EQUAL, Ratio, Row
from tests.benchmarks.rivals import FLOOR, SAME, SMART, UNCHECKED, contender, contenders

TIMEOUT = 0.25
_FEW, _PEER = "SmartPool, 100 tasks", "QueuePool, no check, 10,000 tasks"


def rows(lab):
    for driver in "psycopg", "asyncpg":
        one = lab.postgres(driver, is_async=True)
        peers = one.checking_peers
        yield Row(
            f"{driver}: `async with engine.connect()`",
            "One task enters and leaves the block in a loop, on one open connection.",
            contenders(
                [SMART, *peers, UNCHECKED, FLOOR], one, loads.async_waves(loads.async_connect)
            ),
            [Ratio("rate", peers, 2), Ratio("rate", [UNCHECKED], 0.95), Ratio("rate", [FLOOR])],
            rounds=30,
            seconds=0.1,
        )
        short_tasks = loads.async_waves(partial(loads.async_task, hold=0.002))
        yield Row(
            f"{driver}: waves of 32 tasks of 2 ms, pool 5+10",
            "32 tasks each run `SELECT 1` and hold the connection for 2 ms; when all have"
            " finished, the next wave starts.",
            contenders([SMART, *peers], replace(one, callers=32), short_tasks),
            [Ratio("rate", [SAME], 3), Ratio("rate", peers[1:])],
            rounds=4,
            seconds=0.5,
        )
        ten = replace(one, size=10, overflow=0)
        yield _many_against_few(
            f"{driver}: 10,000 tasks on 10 connections",
            "Each holds its connection for one pass of the loop.",
            ten,
            loads.async_waves(partial(_hold, seconds=0)),
        )
        yield _many_against_few(
            f"{driver}: 10,000 tasks, most timing out",
            f"`pool_timeout` is {TIMEOUT} s, and a task that is served holds on for longer.",
            replace(ten, timeout=TIMEOUT),
            _mostly_timeouts,
        )


def _many_against_few(title, method, setup, load):
    def crowd(name, tasks):
        return contender(name, replace(setup, callers=tasks), load, warm_up=False)

    return Row(
        title,
        f"10,000 or 100 tasks start at once on a pool of 10+0. {method} The figure is the"
        " process's CPU time for each task, which includes asyncio's and the collector's.",
        {SMART: crowd(SMART, 10_000), _FEW: crowd(SMART, 100), _PEER: crowd(UNCHECKED, 10_000)},
        [Ratio("cpu", [_FEW], ABOUT_EQUAL), Ratio("cpu", [_PEER])],
        rounds=6,
        seconds=0.4,
    )


async def _hold(engine, seconds):
    async with engine.connect():
        await asyncio.sleep(seconds)


def _mostly_timeouts(engine, callers, seconds):
    served = []

    async def try_to_hold(engine):
        try:
            await _hold(engine, TIMEOUT * 1.2)
            served.append(True)
        except exc.TimeoutError:
            served.append(False)

    figures = loads.async_waves(try_to_hold)(engine, callers, seconds)
    if sum(served) > len(served) / 2:
        raise RuntimeError("most tasks were meant to time out, but were served")
    return figures
