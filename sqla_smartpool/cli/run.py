"""``smartpool run``: become a program, whose engines then get SmartPool."""

from __future__ import annotations

import json
import os
import signal
from argparse import REMAINDER, ArgumentParser, Namespace
from pathlib import Path
from typing import NoReturn

from sqla_smartpool.cli.arguments import POOL_FLAGS, add_pool_flags, read_flags
from sqla_smartpool.cli.outcome import CommandError, Exit
from sqla_smartpool.cli.processes import program_name
from sqla_smartpool.options import parse
from sqla_smartpool.plugin import check_options

USAGE = "[pool options] -- COMMAND [ARGUMENT ...]"
DESCRIPTION = """\
Run a program so that every SQLAlchemy engine made by it, or by a Python that
it starts, uses SmartPool. Its code and its database URL stay as they are.

example:
  smartpool run --pool-host-limit 12 -- prefect server start"""
EPILOG = """\
exit codes:
  the program's own, once it has started
  2    bad input
  126  the program can't be run
  127  the program wasn't found"""

_STARTUP = str(Path(__file__).with_name("startup"))


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("command", nargs=REMAINDER, metavar="COMMAND", help="what to run")
    add_pool_flags(parser, POOL_FLAGS)


def run(args: Namespace) -> NoReturn:
    command = args.command[1:] if args.command[:1] == ["--"] else args.command
    if not command or not command[0]:
        raise CommandError(f"name a program: smartpool run {USAGE}")
    if os.name != "posix":
        raise CommandError("run needs a POSIX system. Add ?plugin=smartpool to the URL instead")
    for_startup = {"SMARTPOOL_RUN_FLAGS": _encode(args), "PYTHONPATH": _python_path()}

    # Python ignores these two signals for its own sake, and the program would inherit that.
    handlers = {n: signal.signal(n, signal.SIG_DFL) for n in (signal.SIGPIPE, signal.SIGXFSZ)}
    try:
        # The program takes over this process, so signals and the exit status need no relaying.
        os.execvpe(command[0], command, os.environ | for_startup)
    except OSError as error:
        for number, handler in handlers.items():
            signal.signal(number, handler)
        code = Exit.NOT_FOUND if isinstance(error, FileNotFoundError) else Exit.NOT_RUNNABLE
        raise CommandError(
            f"can't run {program_name(command[0])}: {error.strerror}", code
        ) from None


def _encode(args: Namespace) -> str:
    flags = read_flags(args)
    check_options(flags)
    if directory := parse(flags).get("pool_host_dir"):
        # Made absolute now, or a child in another directory would get a limit of its own.
        flags["pool_host_dir"] = directory
    return json.dumps(flags)


def _python_path() -> str:
    theirs = os.environ.get("PYTHONPATH")
    entries = theirs.split(os.pathsep) if theirs else []
    return os.pathsep.join([_STARTUP, *(entry for entry in entries if entry != _STARTUP)])
