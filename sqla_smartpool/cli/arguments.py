"""Arguments that several commands take: a URL, pool options, and bounded numbers."""

from __future__ import annotations

import re
from argparse import ArgumentParser, ArgumentTypeError, Namespace
from collections.abc import Callable, Iterable
from typing import Any, TypeVar

from sqlalchemy import URL, make_url
from sqlalchemy.exc import ArgumentError, NoSuchModuleError

from sqla_smartpool import options
from sqla_smartpool.cli.outcome import CommandError
from sqla_smartpool.plugin import split_url

Number = TypeVar("Number", int, float)

POOL_FLAGS = [name for name in options.DECLARED if name != "pool_ping"]  # That one is a function.

_AT_SIGN_IN_PASSWORD = re.compile(r"://[^:/]*:[^@]*@.*@")


def between(least: Number, most: Number) -> Callable[[str], Number]:
    """An argparse type. Its bounds say whether it takes whole numbers or any."""

    def number(text: str) -> Number:
        value = type(least)(text)
        if not least <= value <= most:
            raise ArgumentTypeError(f"accepts {least} to {most}, not {value}")
        return value

    return number


def add_json_flag(parser: ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print JSON instead of text")


def add_pool_flags(parser: ArgumentParser, names: Iterable[str]) -> None:
    group = parser.add_argument_group("pool options (a flag wins over the same option in the URL)")
    for name in names:
        flag = "--" + name.replace("_", "-")
        group.add_argument(flag, metavar="X", help=options.DECLARED[name]["accepts"])


def read_flags(args: Namespace) -> dict[str, str]:
    return {k: v for k, v in vars(args).items() if k in options.DECLARED and v is not None}


def read_target(text: str, args: Namespace) -> tuple[URL, dict[str, Any]]:
    """The URL without the pool's parameters, and the pool options from it and from the flags."""
    url, in_url = split_url(_parse_url(text.strip()))
    return url, options.parse(in_url | read_flags(args))


def is_plugin_url(text: str) -> bool:
    """Whether the URL names the plugin, or has options that only the plugin would read."""
    url = _parse_url(text.strip())
    return split_url(url)[0] != url


def _parse_url(text: str) -> URL:
    # No message here repeats the text: a URL that is misread has its password anywhere.
    if _AT_SIGN_IN_PASSWORD.search(text):
        raise CommandError("the URL has more than one @. Write any in the password as %40")
    try:
        url = make_url(text)
    except (ArgumentError, ValueError):
        example = "postgresql://user:password@host:5432/database"
        raise CommandError(f"can't read the URL. It should look like {example}") from None
    backend, _, driver = url.drivername.lower().partition("+")
    if backend in ("postgres", "postgresql"):
        backend, driver = "postgresql", driver or "psycopg"
    url = url.set(drivername=f"{backend}+{driver}" if driver else backend)
    try:
        url.get_dialect()
    except (NoSuchModuleError, ValueError):
        raise CommandError(f"SQLAlchemy knows no database or driver {url.drivername}") from None
    return url
