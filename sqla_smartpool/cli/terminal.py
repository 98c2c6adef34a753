"""What the commands' output has in common."""

import json

from rich import box
from rich.console import Console
from rich.table import Column, Table


def console(*, stderr: bool = False) -> Console:
    """Markup is off, because names from servers and users pass through it."""
    return Console(stderr=stderr, markup=False, emoji=False, highlight=False)


def table(label: str, *figures: str) -> Table:
    columns = (Column(name, justify="right", overflow="fold") for name in figures)
    return Table(Column(label, overflow="fold"), *columns, box=box.SIMPLE_HEAD, pad_edge=False)


def print_json(document: object) -> None:
    print(json.dumps(document, indent=2, allow_nan=False))
