"""Imports run one way, and only the ledger changes the ledger."""

import ast
import dataclasses
from pathlib import Path

import pytest

import sqla_smartpool
from sqla_smartpool.core.slot import Job, Slot, Waiter

PACKAGE = Path(sqla_smartpool.__path__[0])
LAYERS = [
    "errors",
    "options",
    "stats",
    "core",
    "runtime",
    "sqla",
    "drivers",
    "manager",
    "hostlimit",
]
LAYERS += ["pool", "plugin", "__init__", "metrics", "cli", "__main__"]
FILES = sorted(PACKAGE.rglob("*.py"))
each_file = pytest.mark.parametrize("path", FILES, ids=lambda path: str(path.relative_to(PACKAGE)))


def layer_of(path):
    return path.relative_to(PACKAGE).parts[0].removesuffix(".py")


def imports(node):
    """The modules imported at run time. Those under `if TYPE_CHECKING` only name types."""
    if isinstance(node, ast.ImportFrom):
        yield from (f"{node.module}.{alias.name}" for alias in node.names)
    elif isinstance(node, ast.Import):
        yield from (alias.name for alias in node.names)
    elif not (isinstance(node, ast.If) and ast.unparse(node.test) == "TYPE_CHECKING"):
        for child in ast.iter_child_nodes(node):
            yield from imports(child)


@each_file
def test_a_layer_imports_only_from_those_before_it(path):
    layer = layer_of(path)
    for name in imports(ast.parse(path.read_text())):
        top, _, rest = name.partition(".")
        target = rest.partition(".")[0]
        if top == "sqla_smartpool":
            assert LAYERS.index(target if target in LAYERS else "__init__") <= LAYERS.index(
                layer
            ), name
            assert (layer, target) != ("runtime", "core"), name
        elif layer == "core":
            assert top not in {"sqlalchemy", "threading", "asyncio", "time", "os", "socket"}, name


def test_only_the_ledger_writes_to_slots_jobs_waiters_and_itself():
    fields = {field.name for kind in (Slot, Job, Waiter) for field in dataclasses.fields(kind)}
    changers = {"append", "remove", "pop", "clear", "add", "discard", "move_to_end"}
    writes = []
    for path in FILES:
        if layer_of(path) in ("cli", "metrics") or path.name == "ledger.py":
            continue
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Attribute | ast.Subscript) and not isinstance(
                node.ctx, ast.Load
            ):
                owner = ast.unparse(node.value)
                is_field = getattr(node, "attr", "") in fields and owner.endswith(
                    ("slot", "job", "waiter")
                )
                if is_field or "ledger" in owner:
                    writes.append(ast.unparse(node))
            elif isinstance(node, ast.Attribute) and node.attr in changers:
                writes += [ast.unparse(node)] if "ledger." in ast.unparse(node.value) else []

    assert set(writes) == {"waiter.deadline"}
