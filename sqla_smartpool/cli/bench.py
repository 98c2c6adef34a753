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
from sqlalchemy import URL, Pool, QueuePool, create_engine

from sqla_smartpool import SmartPool
from sqla_smartpool.cli import database, terminal
from sqla_smartpool.cli.arguments import add_json_flag, add_pool_flags, between, read_target
from sqla_smartpool.cli.outcome import EXIT_CODES, CommandError, Exit, one_line
from sqla_smartpool.cli.workloads import UNFINISHED, Result, short_task, waves
from sqla_smartpool.options import Options

USAGE = "[URL] [options]"
DESCRIPTION = """\
Run waves of short tasks through QueuePool and SmartPool, in turns, with the
same arguments and with pre-ping on. A task runs SELECT 1 and holds its
connection for a moment. No data is changed."""
EPILOG = EXIT_CODES

_SIZES = ("pool_size", "max_overflow")
# Each pool goes first once, so that a drift in the server's speed favours neither.
_ROUNDS: list[list[type[Pool]]] = [[QueuePool, SmartPool], [SmartPool, QueuePool]]
_SPARE_SECONDS = 5.0  # for a slow server, on top of the time that is measured
_CLOSE_SECONDS = 0.5


def add_arguments(parser: ArgumentParser) -> None:
    add_json_flag(parser)
    add = parser.add_argument
    add("url", nargs="?", metavar="URL", help="the database (default: a temporary SQLite file)")
    add("--threads", type=between(1, 1000), default=32, metavar="N", help="tasks in a wave (32)")
    add("--hold-ms", type=between(0.0, 1000), default=2, metavar="MS", help="a task's length (2)")
    add("--seconds", type=between(0.0, 3600), default=3, metavar="S", help="time for each pool (3)")
    add_pool_flags(parser, _SIZES)


def run(args: Namespace) -> Exit:
    deadline = time.monotonic() + 2 * args.seconds + _SPARE_SECONDS
    with _url_or_temporary(args.url) as text:
        url, given = read_target(text, args)
        url = _for_threads(url)
        sizes = Options(**{name: given[name] for name in _SIZES if name in given})
        arguments = {name: getattr(sizes, name) for name in _SIZES} | {"pool_pre_ping": True}
        database.visit(url, lambda engine: engine.connect().close(), _SPARE_SECONDS)
        results = _race(url, arguments, args, deadline)
    report = {
        "database": "a temporary SQLite file" if args.url is None else database.label(url),
        "threads": args.threads,
        "hold_ms": args.hold_ms,
        "arguments": arguments,
        "pools": {pool.__name__: _figures(result) for pool, result in results.items()},
    }
    if args.json:
        terminal.print_json(report)
    else:
        _show(report, temporary=args.url is None)
    return Exit.PROBLEM if any(result.errors for result in results.values()) else Exit.OK


@contextmanager
def _url_or_temporary(text: str | None) -> Iterator[str]:
    if text is not None:
        yield text
        return
    with TemporaryDirectory(prefix="smartpool-", ignore_cleanup_errors=True) as directory:
        path = Path(directory, "bench.db")
        path.touch()
        yield str(URL.create("sqlite", database=str(path)))


def _for_threads(url: URL) -> URL:
    backend = url.get_backend_name()
    if backend == "sqlite" and "uri" not in url.query and not Path(url.database or "").is_file():
        raise CommandError("the SQLite URL names no existing file. Give no URL for a temporary one")
    if not url.get_dialect().is_async:
        return url
    if backend == "postgresql":
        return database.with_psycopg(url)
    raise CommandError(f"bench runs on threads, and {url.get_driver_name()} is an asyncio driver")


def _race(
    url: URL, arguments: dict[str, Any], args: Namespace, deadline: float
) -> dict[type[Pool], Result]:
    # Failures are counted and summed up, and would otherwise also be logged one by one.
    logging.getLogger("sqlalchemy.pool").addHandler(logging.NullHandler())
    turns: dict[type[Pool], list[Result]] = {pool: [] for pool in _ROUNDS[0]}
    seconds = args.seconds / len(_ROUNDS)
    task = short_task(args.hold_ms / 1000)
    stderr = terminal.console(stderr=True)
    with Progress(console=stderr, transient=True, disable=not stderr.is_terminal) as progress:
        bar = progress.add_task("", total=len(_ROUNDS) * len(turns))
        for rivals in _ROUNDS:
            started = time.monotonic()
            grace = (deadline - started) / len(rivals) - seconds
            for pool in rivals:
                progress.update(bar, description=pool.__name__)
                # A new engine for each turn, so that neither holds slots while the other runs.
                engine = create_engine(url, poolclass=pool, **arguments)
                turn = waves(engine, task, threads=args.threads, seconds=seconds, grace=grace)
                turns[pool].append(turn)
                database.attempt(engine.dispose, _CLOSE_SECONDS)
                progress.advance(bar)
            if deadline - time.monotonic() < time.monotonic() - started:
                break  # no time for another round like this one
    return {pool: Result.total(results) for pool, results in turns.items()}


def _figures(result: Result) -> dict[str, Any]:
    waits = {"p50": result.p50_wait, "p99": result.p99_wait, "worst": result.worst_wait}
    return {
        "tasks": result.tasks,
        "tasks_per_second": round(result.tasks_per_second, 1),
        "wait_ms": {name: wait and round(wait * 1000, 3) for name, wait in waits.items()},
        "connections_opened": result.connections_opened,
        "errors": result.errors,
        "commonest_errors": dict(result.failures.most_common(3)),
    }


def _show(report: dict[str, Any], *, temporary: bool) -> None:
    out = terminal.console()
    pools = report["pools"]
    out.print(f"Database:   {report['database']}", soft_wrap=True)
    out.print(f"Load:       waves of {report['threads']} tasks of {report['hold_ms']:g} ms")
    out.print("Both pools:", ", ".join(f"{k}={v}" for k, v in report["arguments"].items()))

    table = terminal.table("", "tasks/s", "p50 wait", "p99 wait", "worst wait", "opened", "errors")
    for name, pool in pools.items():
        waits = ("-" if wait is None else f"{wait:,.1f} ms" for wait in pool["wait_ms"].values())
        counts = (f"{pool['connections_opened']:,}", f"{pool['errors']:,}")
        table.add_row(name, f"{pool['tasks_per_second']:,.0f}", *waits, *counts)
    out.print(table)

    for name, pool in pools.items():
        for message, count in pool["commonest_errors"].items():
            out.print(f"{name}, {count:,} tasks: {one_line(message)}", style="red")
    if any(UNFINISHED in pool["commonest_errors"] for pool in pools.values()):
        out.print("If the server is only slow, give it longer with --seconds.")
    if not any(pool["errors"] for pool in pools.values()):
        ratio = pools["SmartPool"]["tasks_per_second"] / pools["QueuePool"]["tasks_per_second"]
        out.print(f"SmartPool ran at {ratio:.2f}x the rate of QueuePool.", style="bold")
    if temporary:
        out.print("SQLite connects and pings almost for free. For your own server, add its URL:")
        out.print("  postgresql://user:password@host/database")
