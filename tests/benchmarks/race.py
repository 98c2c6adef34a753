"""What a row of a table is, and how its contenders take turns.

A contender is a function that returns a context manager. That yields `turn(seconds)`, which runs
the load once and returns its figures by name. `report.METRICS` lists the names.
"""

import gc
import multiprocessing
import os
import signal
import traceback
from contextlib import ExitStack, nullcontext, suppress
from dataclasses import asdict, dataclass, field

FORK = multiprocessing.get_context("fork")

# The target where the promise is "about as fast" or "doesn't grow".
ABOUT_EQUAL = 0.9

_QUICK_ROUNDS, _QUICK_SHARE = 2, 0.25
_ROW_TIME_LIMIT = 240


@dataclass(frozen=True)
class Ratio:
    """How many times better the first contender is than the best of `peers`."""

    metric: str
    peers: list
    at_least: float | None = None


@dataclass(frozen=True)
class Limit:
    """The first contender's own figure, in its worst round."""

    metric: str
    at_most: float | None = None


@dataclass(frozen=True)
class Row:
    title: str
    method: str
    contenders: dict
    checks: list = field(default_factory=list)
    rounds: int = 12
    seconds: float = 0.15
    chart: dict | None = None


def afresh(contender):
    """The same contender, set up anew for every turn and absent during the others' turns."""

    def turn(seconds):
        with contender() as only_turn:
            return only_turn(seconds)

    return lambda: nullcontext(turn)


def run(row, *, quick):
    """Measure a row in a process of its own, so that it is bounded in time and leaves no trace.

    Returns all that tables and charts need, ready for JSON.
    """
    rounds, seconds = row.rounds, row.seconds
    if quick:
        rounds, seconds = 1 if rounds <= 3 else _QUICK_ROUNDS, seconds * _QUICK_SHARE
    receiver, sender = FORK.Pipe(duplex=False)
    process = FORK.Process(target=_report_to, args=[sender, row.contenders, rounds, seconds])
    process.start()
    sender.close()
    outcome = {"failure": f"no result within {_ROW_TIME_LIMIT} s"}
    try:
        if receiver.poll(_ROW_TIME_LIMIT):
            outcome = receiver.recv()
    except EOFError:
        outcome = {"failure": "its process died"}
    finally:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.join()
    return {
        "title": row.title,
        "method": row.method,
        "contenders": list(row.contenders),
        "rounds": rounds,
        "seconds": seconds,
        "checks": [asdict(check) for check in row.checks],
        "chart": row.chart,
    } | outcome


def _report_to(sender, contenders, rounds, seconds):
    os.setpgrp()  # So that its workers end with it.
    gc.freeze()
    try:
        sender.send({"samples": _take_turns(contenders, rounds, seconds)})
    except Exception as error:
        traceback.print_exc()
        sender.send({"failure": type(error).__name__})


def _take_turns(contenders, rounds, seconds):
    names = list(contenders)
    samples = {name: [] for name in names}
    with ExitStack() as stack:
        turns = {name: stack.enter_context(contenders[name]()) for name in names}
        for number in range(rounds):
            first = number % len(names)
            for name in names[first:] + names[:first]:
                gc.collect()  # Nobody pays for another's garbage.
                samples[name].append(turns[name](seconds))
    return samples
