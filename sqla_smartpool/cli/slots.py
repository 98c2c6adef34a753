"""``smartpool slots``: who holds this host's connections, and who is waiting."""

from __future__ import annotations

from argparse import ArgumentParser, Namespace
from typing import Any

from sqla_smartpool import options
from sqla_smartpool.cli import processes, terminal
from sqla_smartpool.cli.arguments import add_json_flag
from sqla_smartpool.cli.outcome import EXIT_CODES, CommandError, Exit, one_line
from sqla_smartpool.errors import HostLimitError
from sqla_smartpool.hostlimit.lockfile import Group, survey

USAGE = "[options]"
DESCRIPTION = """\
Show each group of processes that shares a pool_host_limit: its limit, which
processes hold slots, and which are waiting, longest first. Run it as the same
user as those processes: the default directory is private."""
EPILOG = EXIT_CODES


def add_arguments(parser: ArgumentParser) -> None:
    add_json_flag(parser)
    parser.add_argument("--pool-host-dir", metavar="DIR", help="the pools' own, if they set one")


def run(args: Namespace) -> Exit:
    directory = options.parse({"pool_host_dir": args.pool_host_dir})["pool_host_dir"]
    try:
        groups = survey(directory)
    except HostLimitError as error:
        raise CommandError(str(error), Exit.UNAVAILABLE) from None
    found = [(group, processes.commands(group, directory)) for group in groups]
    if args.json:
        terminal.print_json({"groups": [_as_json(*each) for each in found]})
    elif not groups:
        print(f"No pool_host_limit groups in {one_line(directory or 'the default directory')}.")
    else:
        for group, commands in found:
            _show(group, commands)
    return Exit.OK


def _as_json(group: Group, commands: dict[int, str]) -> dict[str, Any]:
    return {
        "name": group.name,
        "limit": group.limit,
        "holders": [
            {"pid": pid, "command": commands.get(pid), "slots": slots}
            for pid, slots in group.holders.items()
        ],
        "waiters": [
            {"pid": pid, "command": commands.get(pid), "seconds": round(s, 3)}
            for pid, s in group.waiters.items()
        ],
    }


def _show(group: Group, commands: dict[int, str]) -> None:
    out = terminal.console()
    held, waiting = sum(group.holders.values()), len(group.waiters)
    summary = f"{held} of {group.limit} slots held, {waiting} waiting" if group.limit else "unused"
    out.print(f"{one_line(group.name)}: {summary}", style="bold")
    table = terminal.table("pid", "slots held", "waiting for")
    table.add_column("command", overflow="fold")
    for pid in [*sorted(group.holders.keys() - group.waiters.keys()), *group.waiters]:
        waited = f"{group.waiters[pid]:.1f} s" if pid in group.waiters else ""
        table.add_row(
            str(pid), str(group.holders.get(pid, 0)), waited, one_line(commands.get(pid, "?"))
        )
    if table.rows:
        out.print(table)
