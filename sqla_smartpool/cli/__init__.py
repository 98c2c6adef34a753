"""The ``smartpool`` command."""

from __future__ import annotations

import re
import sys
from argparse import ArgumentParser, RawDescriptionHelpFormatter
from collections.abc import Sequence
from typing import NoReturn

from sqlalchemy.exc import ArgumentError

from sqla_smartpool.cli.outcome import EXIT_CODES, CommandError, Exit, one_line


def main(argv: Sequence[str] | None = None) -> int:
    try:
        args = _parser().parse_args(argv)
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


def _parser() -> ArgumentParser:
    # Imported here, so that a missing extra is reported like any other error.
    from sqla_smartpool.cli import bench, doctor, slots

    parser = _Parser(prog="smartpool", description="Measure, size and watch a SmartPool.")
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    for name, command in {"bench": bench, "doctor": doctor, "slots": slots}.items():
        subparser = commands.add_parser(
            name,
            help=command.SUMMARY,
            usage=f"smartpool {name} {command.USAGE}",
            description=command.DESCRIPTION,
            epilog=EXIT_CODES,
            formatter_class=RawDescriptionHelpFormatter,
            allow_abbrev=False,
        )
        subparser.add_argument("--json", action="store_true", help="print JSON instead of text")
        command.add_arguments(subparser)
        subparser.set_defaults(run=command.run)
    return parser
