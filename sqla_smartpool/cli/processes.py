"""Say which program a process is running, without showing an argument that could be a password."""

from __future__ import annotations

import contextlib
import os
import re
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from urllib.parse import unquote

from sqla_smartpool.hostlimit.lockfile import Group

_PYTHON = re.compile(r"(?i)(python|pypy)[\d.]*[a-z]?")
# Python's options that take a value, which may follow other letters or be joined on: -um, -Wall.
_OPTION_WITH_VALUE = re.compile(r"(?s)-[a-zA-Z]*?([cmWX])(.*)")


def program_name(text: str) -> str:
    """The name of a file. Other text may be a whole command line, so only its start is safe."""
    if os.path.isfile(text):
        return os.path.basename(text)
    return os.path.basename(re.split(r"[^\w./+-]", text.lstrip("[ "))[0])


def short_command(argv: Sequence[str]) -> str:
    """The program, and for Python its script or module. Any other argument could be a password."""
    program, rest = program_name(argv[0]), iter(argv[1:])
    if not _PYTHON.fullmatch(program):
        return program
    for argument in rest:
        if argument == "-":
            break
        if option := _OPTION_WITH_VALUE.fullmatch(argument):
            value = option[2] or next(rest, "")
            if option[1] == "c":
                return f"{program} -c"
            if option[1] == "m":
                return f"{program} -m {value}"
        elif not argument.startswith("-"):
            return f"{program} {program_name(argument)}".strip()
    return program


def commands(group: Group, directory: str | None) -> dict[int, str]:
    """The commands of those of the group's processes that Linux lets us identify, by pid.

    A process records the pid that it has in its own namespace, and from here that number can be
    some other process. So this looks for the one that both has that number and locks the file.
    """
    pids = group.holders.keys() | group.waiters.keys()
    found = defaultdict(list)
    for process in Path("/proc").glob("[0-9]*"):
        with contextlib.suppress(OSError):  # It has ended, or it is another user's.
            if (pid := _own_pid(process)) in pids and _is_member(process, group, directory):
                found[pid].append(os.fsdecode((process / "cmdline").read_bytes()).split("\0"))
    return {pid: short_command(argvs[0]) for pid, argvs in found.items() if len(argvs) == 1}


def _own_pid(process: Path) -> int:
    innermost = re.search(rb"(?m)^NSpid:.*\s(\d+)$", (process / "status").read_bytes())
    return int(innermost[1] if innermost else process.name)


def _is_member(process: Path, group: Group, directory: str | None) -> bool:
    for descriptor in (process / "fd").iterdir():
        with contextlib.suppress(FileNotFoundError):  # It was closed, or is another directory's.
            file = descriptor.readlink()
            if (
                unquote(file.stem) == group.name
                and (directory is None or descriptor.samefile(Path(directory, file.name)))
                # A forked child can have its parent's descriptor, but never its locks.
                and "lock:" in (process / "fdinfo" / descriptor.name).read_text()
            ):
                return True
    return False
