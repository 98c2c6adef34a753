"""The ``smartpool`` command."""

from __future__ import annotations

import re
import sys
from argparse import ArgumentParser, RawDescriptionHelpFormatter
from collections.abc import Sequence
from importlib import import_module
from typing import NoReturn

from sqlalchemy.exc import ArgumentError

from sqla_smartpool import __version__
from sqla_smartpool.cli.outcome import CommandError, Exit, one_line

# Each is a module of this package.
_COMMANDS = {
    "run": "run an unchanged Python program on SmartPool",
    "bench": "run a burst of short tasks through QueuePool and SmartPool",
    "doctor": "check pool settings against a Postgres server, and suggest better ones",
    "slots": "show the limit, holders and waiters of each pool_host_limit group",
}


def main(argv: Sequence[str] | None = None) -> int:
    argv = sys.argv[1:] if argv is None else argv
    try:
        args = _parser(argv).parse_args(argv)
        return int(args.run(args))
    except CommandError as error:
        return _fail(str(error), error.code)
    except ArgumentError as error:
        return _fail(str(error), Exit.BAD_INPUT)
    except ModuleNotFoundError as error:
        cure = "pip install 'sqla-smartpool[cli]'"
        return _fail(f"{error}. To install what the commands need: {cure}", Exit.BAD_INPUT)
    except KeyboardInterrupt:
        return Exit.INTERRUPTED


def _fail(message: str, code: Exit) -> int:
    print(f"smartpool: {one_line(message)}", file=sys.stderr)
    return code


class _Parser(ArgumentParser):
    def error(self, message: str) -> NoReturn:
        # argparse repeats the arguments that it can't place, and one may hold a password.
        message = re.sub(r"(?s)[^\s']*(://|password=).*", "<URL>", message)
        raise CommandError(f"{message}. See {self.prog} --help")


def _parser(argv: Sequence[str]) -> ArgumentParser:
    parser = _Parser(prog="smartpool", description="Run, measure, size and watch a SmartPool.")
    parser.add_argument("--version", action="version", version=f"smartpool {__version__}")
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    for name, summary in _COMMANDS.items():
        subparser = commands.add_parser(
            name, help=summary, formatter_class=RawDescriptionHelpFormatter, allow_abbrev=False
        )
        if name in argv[:1]:
            # Only this command is imported, so that run works without the others' extra.
            command = import_module(f"{__name__}.{name}")
            subparser.usage = f"smartpool {name} {command.USAGE}"
            subparser.description, subparser.epilog = command.DESCRIPTION, command.EPILOG
            command.add_arguments(subparser)
            subparser.set_defaults(run=command.run)
    return parser
