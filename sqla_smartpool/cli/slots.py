"""``smartpool slots``: who holds this host's connections, and who is waiting."""

from __future__ import annotations

from argparse import ArgumentParser, Namespace
from typing import Any

from sqla_smartpool import options
from sqla_smartpool.cli import terminal
from sqla_smartpool.cli.outcome import CommandError, Exit, one_line
from sqla_smartpool.errors import HostLimitError
from sqla_smartpool.hostlimit.lockfile import Group, survey

SUMMARY = "show the limit, holders and waiters of each pool_host_limit group"
USAGE = "[options]"
DESCRIPTION = """\
Show each group of processes that shares a pool_host_limit: its limit, which
processes hold slots, and which are waiting, longest first. Run it as the same
user as those processes: the default directory is private."""


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("--pool-host-dir", metavar="DIR", help="the pools' own, if they set one")


def run(args: Namespace) -> Exit:
    directory = options.parse({"pool_host_dir": args.pool_host_dir})["pool_host_dir"]
    try:
        groups = survey(directory)
    except HostLimitError as error:
        raise CommandError(str(error), Exit.UNAVAILABLE) from None
    if args.json:
        terminal.print_json({"groups": [_as_json(group) for group in groups]})
    elif not groups:
        print(f"No pool_host_limit groups in {one_line(directory or 'the default directory')}.")
    else:
        for group in groups:
            _show(group)
    return Exit.OK


def _as_json(group: Group) -> dict[str, Any]:
    return {
        "name": group.name,
        "limit": group.limit,
        "holders": [{"pid": pid, "slots": slots} for pid, slots in group.holders.items()],
        "waiters": [{"pid": pid, "seconds": round(s, 3)} for pid, s in group.waiters.items()],
    }


def _show(group: Group) -> None:
    out = terminal.console()
    held, waiting = sum(group.holders.values()), len(group.waiters)
    summary = f"{held} of {group.limit} slots held, {waiting} waiting" if group.limit else "unused"
    out.print(f"{one_line(group.name)}: {summary}", style="bold")
    table = terminal.table("pid", "slots held", "waiting for")
    for pid in [*sorted(group.holders.keys() - group.waiters.keys()), *group.waiters]:
        waited = f"{group.waiters[pid]:.1f} s" if pid in group.waiters else ""
        table.add_row(str(pid), str(group.holders.get(pid, 0)), waited)
    if table.rows:
        out.print(table)
