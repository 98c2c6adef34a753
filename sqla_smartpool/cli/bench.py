"""``smartpool bench``: the same burst through QueuePool and SmartPool."""

from __future__ import annotations

import logging
import time
from argparse import ArgumentParser, Namespace
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from rich.progress import Progress
from sqlalchemy import URL, Engine, QueuePool, create_engine

from sqla_smartpool import SmartPool
from sqla_smartpool.cli import bench_report, database, terminal
from sqla_smartpool.cli.arguments import (
    add_json_flag,
    add_pool_flags,
    between,
    read_flags,
    read_target,
)
from sqla_smartpool.cli.outcome import EXIT_CODES, CommandError, Exit
from sqla_smartpool.cli.signals import HeldSignals
from sqla_smartpool.cli.throwaway import postgres
from sqla_smartpool.cli.throwaway.install import install_postgres
from sqla_smartpool.cli.workloads import Result, short_task, waves
from sqla_smartpool.options import Options, parse

USAGE = "[URL] [options]"
DESCRIPTION = """\
Run waves of short tasks, in turns, through SmartPool, through QueuePool with
the same arguments, and through QueuePool with its pool_size raised to the cap.
Pre-ping is on. A task runs SELECT 1 and holds its connection for a moment. No
data is changed. With no URL, it starts a temporary Postgres."""
EPILOG = EXIT_CODES

_SIZES = ("pool_size", "max_overflow")
_SPARE_SECONDS = 5.0  # for a slow server, on top of the time that is measured
_CLOSE_SECONDS = 0.5
_SQLITE = "a temporary SQLite file"

# The arguments for create_engine, by the name that the report uses.
Rivals = dict[str, dict[str, Any]]


def add_arguments(parser: ArgumentParser) -> None:
    add_json_flag(parser)
    add = parser.add_argument
    add("url", nargs="?", metavar="URL", help="the database (default: a temporary Postgres)")
    add("--install-postgres", action="store_true", help="if missing, from the system's packages")
    add("--threads", type=between(1, 1000), default=32, metavar="N", help="tasks in a wave (32)")
    add("--hold-ms", type=between(0.0, 1000), default=2, metavar="MS", help="a task's length (2)")
    add("--seconds", type=between(0.0, 3600), default=3, metavar="S", help="time for each pool (3)")
    add_pool_flags(parser, _SIZES)


def run(args: Namespace) -> Exit:
    parse(read_flags(args))  # A bad flag is reported before anything is installed or started.
    if args.install_postgres and args.url is not None:
        raise CommandError("--install-postgres is for a temporary server, so leave out the URL")
    if args.install_postgres and not postgres.is_installed():
        install_postgres()
    with HeldSignals() as signals, _database(args) as (text, label), signals.allowed():
        report = _measure(text, label, args)

    if args.json:
        terminal.print_json(report)
    else:
        bench_report.show(report)
        if label == _SQLITE:
            print("Postgres isn't installed, and SQLite connects and pings almost for free.")
            print("For a real comparison, add --install-postgres, or the URL of your server.")
    return Exit.PROBLEM if any(pool["errors"] for pool in report["pools"].values()) else Exit.OK


@contextmanager
def _database(args: Namespace) -> Iterator[tuple[str, str | None]]:
    """The URL to use, and what to call the database if it is a temporary one."""
    if args.url is not None:
        yield args.url, None
    elif postgres.is_installed():
        # A backend outlives its client for a moment, so leave room for two for each thread.
        with postgres.running(max_connections=2 * args.threads + 50) as url:
            yield url.render_as_string(hide_password=False), "a temporary Postgres on this machine"
    else:
        with TemporaryDirectory(prefix="smartpool-", ignore_cleanup_errors=True) as directory:
            path = Path(directory, "bench.db")
            path.touch()
            yield str(URL.create("sqlite", database=str(path))), _SQLITE


def _measure(text: str, label: str | None, args: Namespace) -> dict[str, Any]:
    url, given = read_target(text, args)
    url = _for_threads(url)
    sizes = Options(**{name: given[name] for name in _SIZES if name in given})
    same = {name: getattr(sizes, name) for name in _SIZES} | {"pool_pre_ping": True}
    at_cap = _at_cap(sizes, args.threads)
    rivals: Rivals = {"QueuePool": same | {"poolclass": QueuePool}}
    if at_cap:
        rivals[bench_report.AT_THE_CAP] = rivals["QueuePool"] | at_cap
    rivals["SmartPool"] = same | {"poolclass": SmartPool}

    deadline = time.monotonic() + len(rivals) * args.seconds + _SPARE_SECONDS
    round_trip_ms = database.visit(url, _round_trip_ms, _SPARE_SECONDS)
    turns = _race(url, rivals, args, deadline)
    return {
        "database": label or database.label(url),
        "round_trip_ms": round_trip_ms,
        "threads": args.threads,
        "hold_ms": args.hold_ms,
        "arguments": same,
        "arguments_at_cap": at_cap,
        "pools": {name: bench_report.figures(results) for name, results in turns.items()},
    }


def _at_cap(sizes: Options, threads: int) -> dict[str, int] | None:
    """The sizes at which QueuePool closes nothing between waves. None if that is so already."""
    if not sizes.pool_size or not sizes.max_overflow:
        return None
    size = sizes.cap if sizes.max_overflow > 0 else max(threads, sizes.pool_size)
    return {"pool_size": int(size), "max_overflow": 0}


def _round_trip_ms(engine: Engine) -> float:
    with engine.connect() as connection:
        return database.round_trip_ms(connection)


def _for_threads(url: URL) -> URL:
    backend = url.get_backend_name()
    if backend == "sqlite" and "uri" not in url.query and not Path(url.database or "").is_file():
        raise CommandError("the SQLite URL names no existing file. Give no URL for a temporary one")
    if not url.get_dialect().is_async:
        return url
    if backend == "postgresql":
        return database.with_psycopg(url)
    raise CommandError(f"bench runs on threads, and {url.get_driver_name()} is an asyncio driver")


def _race(url: URL, rivals: Rivals, args: Namespace, deadline: float) -> dict[str, list[Result]]:
    # Failures are counted and summed up, and would otherwise also be logged one by one.
    logging.getLogger("sqlalchemy.pool").addHandler(logging.NullHandler())
    turns: dict[str, list[Result]] = {name: [] for name in rivals}
    # There and back, so that a drift in the server's speed favours no pool.
    rounds = [list(rivals), list(reversed(rivals))]
    seconds = args.seconds / len(rounds)
    task = short_task(args.hold_ms / 1000)
    stderr = terminal.console(stderr=True)
    with Progress(console=stderr, transient=True, disable=not stderr.is_terminal) as progress:
        bar = progress.add_task("", total=len(rounds) * len(rivals))
        for names in rounds:
            started = time.monotonic()
            grace = (deadline - started) / len(names) - seconds
            for name in names:
                progress.update(bar, description=name)
                # A new engine for each turn, so that none holds slots while another runs.
                engine = create_engine(url, **rivals[name])
                turn = waves(engine, task, threads=args.threads, seconds=seconds, grace=grace)
                turns[name].append(turn)
                database.attempt(engine.dispose, _CLOSE_SECONDS)
                progress.advance(bar)
            if deadline - time.monotonic() < time.monotonic() - started:
                break  # no time for another round like this one
    return turns
