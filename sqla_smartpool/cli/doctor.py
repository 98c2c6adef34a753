"""``smartpool doctor``: will these pools fit on that server?"""

from __future__ import annotations

from argparse import ArgumentParser, Namespace
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any
from urllib.parse import urlencode

from rich.table import Column, Table
from sqlalchemy import URL

from sqla_smartpool.cli import database, pgbouncer, sizing, terminal
from sqla_smartpool.cli.arguments import (
    POOL_FLAGS,
    add_json_flag,
    add_pool_flags,
    between,
    is_plugin_url,
    read_target,
)
from sqla_smartpool.cli.outcome import EXIT_CODES, CommandError, Exit, one_line
from sqla_smartpool.cli.server import Server, examine, read_login
from sqla_smartpool.options import NEVER, Options

USAGE = "URL [--processes N] [options]"
DESCRIPTION = """\
Read a Postgres server's limits, set them against the most that your processes
can open, and print settings that fit. The server is only read.

example:
  smartpool doctor postgresql://app@db.example.com/app --processes 16"""
EPILOG = EXIT_CODES

_CLIENTS_PER_UNCAPPED_PROCESS = 100


@dataclass
class Report:
    database: str
    server: Server
    processes: int
    cap: int | None
    host_limit: int | None
    worst_case: int | None
    free: int
    arguments: dict[str, Any]
    problems: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    pgbouncer: pgbouncer.Setup | None = None
    url_parameters: str | None = None  # The arguments again, if they were asked for in a URL.


def add_arguments(parser: ArgumentParser) -> None:
    add_json_flag(parser)
    count = between(1, 1_000_000)
    add = parser.add_argument
    add("url", metavar="URL", help="the database; it may carry pool options")
    add("--processes", type=count, default=1, metavar="N", help="how many have a pool (1)")
    add("--db-cores", type=count, metavar="N", help="the server's cores, to size by rule of thumb")
    add("--db-disks", type=between(0, 1000), default=1, metavar="N", help="and its disks (1)")
    add("--timeout", type=between(0.1, 3600), default=10, metavar="S", help="when to give up (10)")

    add = parser.add_argument_group("PgBouncer").add_argument
    add("--pgbouncer", type=Path, metavar="DIR", help="write pgbouncer.ini and userlist.txt here")
    add(
        "--pgbouncer-port",
        type=between(1, 65535),
        default=6432,
        metavar="N",
        help="its port (6432)",
    )
    add(
        "--pgbouncer-mode",
        type=lambda text: text.strip().lower(),
        choices=["transaction", "session"],
        default="transaction",
        help="its pool_mode (transaction)",
    )
    add_pool_flags(parser, POOL_FLAGS)


def run(args: Namespace) -> Exit:
    url, given = read_target(args.url, args)
    options = Options(**given)
    if url.get_backend_name() != "postgresql":
        raise CommandError(f"doctor reads only Postgres, not {url.get_backend_name()}")
    server = database.visit(database.with_psycopg(url), examine, args.timeout)
    if args.pgbouncer and server.behind_pooler:
        raise CommandError("that URL leads to a pooler. --pgbouncer needs the server's own")

    report = Report(
        database=database.label(url),
        server=server,
        processes=args.processes,
        cap=_as_typed(options.cap),
        host_limit=options.pool_host_limit,
        worst_case=_as_typed(sizing.worst_case(options, args.processes)),
        free=server.free,
        arguments={"pool_size": options.pool_size, "max_overflow": options.max_overflow} | given,
    )
    budget = _choose_budget(report, args)
    if reason := _why_no_pipeline(url, options):
        report.notes.append(f"Pipelining is off, so no round trips are saved: {reason}.")
    if args.pgbouncer:
        clients = report.worst_case or args.processes * _CLIENTS_PER_UNCAPPED_PROCESS
        report.pgbouncer = pgbouncer.write(
            args.pgbouncer,
            database.visit(database.with_psycopg(url), read_login, args.timeout),
            url,
            args.pgbouncer_port,
            pool_mode=args.pgbouncer_mode,
            default_pool_size=min(budget, clients),
            max_client_conn=clients + max(10, clients // 10),
        )
    elif server.behind_pooler:
        report.notes.append(
            "The pooler decides how many connections reach the server, and its settings can't "
            "be read from here. Its max_client_conn must cover the worst case, and its pool "
            f"size should be at most {budget}, plus any that it has open now."
        )
    else:
        _check_capacity(report, options, budget, always_resize=args.db_cores is not None)
        _check_idle_timeout(report, options)
    report.arguments = {name: _as_typed(value) for name, value in report.arguments.items()}
    if is_plugin_url(args.url):
        report.url_parameters = urlencode({"plugin": "smartpool"} | report.arguments, safe="/")

    if args.json:
        terminal.print_json(asdict(report))
    else:
        _show(report)
    return Exit.PROBLEM if report.problems else Exit.OK


def _choose_budget(report: Report, args: Namespace) -> int:
    if args.db_cores is None:
        return sizing.budget(report.free, None)
    rule_of_thumb = args.db_cores * 2 + args.db_disks
    report.notes.append(
        f"Cores x 2 + disks gives {rule_of_thumb} connections in all. That is a rule of thumb: "
        "start there, then measure under your own load."
    )
    return sizing.budget(report.free, rule_of_thumb)


def _why_no_pipeline(url: URL, options: Options) -> str | None:
    from sqla_smartpool.drivers import pipeline  # Needs psycopg, which `examine` has just used.

    if not options.pool_pipeline:
        return "pool_pipeline is False"
    if url.get_driver_name() not in ("psycopg", "psycopg_async"):
        return f"it needs psycopg 3, and the URL's driver is {url.get_driver_name()}"
    return pipeline.why_unavailable()


def _check_capacity(report: Report, options: Options, budget: int, *, always_resize: bool) -> None:
    fits = report.worst_case is not None and report.worst_case <= report.free
    if not fits:
        report.problems.append(
            f"The pools can open {report.worst_case or 'any number of'} connections, and the "
            f"server has room for {report.free}. The settings below stay within {budget}."
        )
    if always_resize or not fits:
        report.arguments |= sizing.share_out(options, report.processes, budget)
    if report.arguments.get("pool_host_limit"):
        report.notes.append(
            "pool_host_limit caps one host. With several, divide it among them, or use --pgbouncer."
        )


def _check_idle_timeout(report: Report, options: Options) -> None:
    timeout = report.server.idle_session_timeout
    if timeout is not None and timeout <= sizing.longest_quiet(options):
        changes = sizing.stay_under(options, timeout)
        report.arguments |= changes
        report.problems.append(
            f"The server ends a session that is idle for {timeout:g} s, and the pool keeps one "
            f"for longer. With the {', '.join(changes)} below, the pool acts first."
        )


def _as_typed(value: Any) -> Any:
    """A value as one would write it in a call: None for no limit, and 30 for 30.0."""
    if value == NEVER:
        return None
    return int(value) if isinstance(value, float) and value.is_integer() else value


def _show(report: Report) -> None:
    out = terminal.console()
    out.print(_facts(report))
    for problem in report.problems:
        out.print(f"\nProblem: {problem}", style="red")
    for note in report.notes:
        out.print(f"\n{note}")
    if not (report.problems or report.pgbouncer or report.server.behind_pooler):
        out.print("\nThe worst case fits.", style="green")

    # What is meant for pasting is never wrapped.
    if setup := report.pgbouncer:
        settings = ", ".join(f"{name} = {value}" for name, value in setup.settings.items())
        out.print(f"\nWrote pgbouncer.ini, with {settings}. To start it:")
        out.print(f"  {setup.command}", soft_wrap=True)
        out.print("Then connect here, with the password that is in userlist.txt:")
        out.print(f"  {setup.url}", soft_wrap=True)
    if report.url_parameters:
        out.print("\nUse these in the URL, in place of the pool's parameters that it has now:")
        out.print(f"  {report.url_parameters}", soft_wrap=True)
        return
    arguments = "".join(f"    {name}={value!r},\n" for name, value in report.arguments.items())
    call = f"engine = create_engine(\n    url,\n    poolclass=SmartPool,\n{arguments})"
    out.print(f"\n{call}", soft_wrap=True)


def _facts(report: Report) -> Table:
    def usage(limit: int | None, in_use: int) -> str:
        return f"{'none' if limit is None else limit} ({in_use} in use)"

    server = report.server
    idle_timeout = server.idle_session_timeout
    demand = f"{report.processes} x a cap of {report.cap}" if report.cap else "the pool has no cap"
    if report.host_limit:
        demand += f", with a host limit of {report.host_limit}"
    rows = {
        "Database": report.database,
        "Postgres": one_line(server.version),
        "Pooler in between": "yes" if server.behind_pooler else "no",
        "Connect time": f"{server.connect_ms:.1f} ms",
        "Round trip": f"{server.round_trip_ms:.2f} ms",
        "idle_session_timeout": f"{idle_timeout:g} s" if idle_timeout else "none",
        "max_connections": usage(server.max_connections, server.in_use),
        "Reserved slots": str(server.reserved),
        "Role's limit": usage(server.role_limit, server.role_in_use),
        "Database's limit": usage(server.database_limit, server.database_in_use),
        "Free now": str(report.free),
        "Worst case": f"{report.worst_case or 'no limit'} ({demand})",
    }
    table = Table.grid(Column(style="bold"), Column(overflow="fold"), padding=(0, 2))
    for row in rows.items():
        table.add_row(*row)
    return table
