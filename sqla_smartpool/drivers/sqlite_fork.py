"""Keeps a forked child from losing what it commits to an SQLite file.

SQLite notes once per process which locks it holds on a file. A child inherits the notes but not
the locks, so its own connections believe that they are protected. In WAL mode, the last real
holder then deletes the log that the child is still writing to. The notes go only when every
inherited connection to the file is closed. Where one has to stay open, the child may only read.
"""

from __future__ import annotations

import contextlib
import os
import threading
from collections.abc import Iterator
from typing import Any

from sqla_smartpool.errors import InheritedConnectionError
from sqla_smartpool.runtime.process import this_process
from sqla_smartpool.runtime.sockets import file_identity

Files = dict[str, tuple[int, int] | None]  # A connection's files: the identity of each, by path.

# The files of each inherited connection, and the connection itself if it is safe to touch.
_inherited: list[tuple[Files, Any]] = []
# The descriptors that inherited connections still have, by file.
_left_open: dict[tuple[int, int] | None, list[int]] = {}


def files_of(connection: Any) -> Files:
    paths = [row[2] for row in _pragma(connection, "database_list")]
    return {path: file_identity(path) for path in paths if path}


def inherit(files: Files, connection: Any) -> None:
    """Called during a fork, when another thread may have been inside SQLite. So it only notes."""
    if files:
        _inherited.append((files, connection))


def close_inherited() -> None:
    """Close the inherited connections that the parent can't miss, and note what the rest hold."""
    with this_process().services.setdefault(__name__, threading.Lock()):
        identities = {identity for files, _ in _inherited for identity in files.values()}
        while _inherited:
            _close(*_inherited.pop())
        _left_open.update({identity: _descriptors(identity) for identity in identities})
        for identity, descriptors in list(_left_open.items()):
            if not any(file_identity(fd) == identity for fd in descriptors):
                del _left_open[identity]


def forbid_unsafe_writes(files: Files, connection: Any) -> bool:
    """Make a new connection read-only if its commits could be lost. True if it did."""
    unsafe = bool(_left_open.keys() & files.values()) and _uses_wal(connection)
    if unsafe:
        _pragma(connection, "query_only = ON")
    return unsafe


def explain_refused_write() -> InheritedConnectionError:
    return InheritedConnectionError(
        "This process was forked while its parent was using this SQLite database, so in WAL mode "
        "a write from here could be lost. End the parent's transactions and close its results "
        "before the fork, or start the child with the 'spawn' method."
    )


def _close(files: Files, connection: Any) -> None:
    # Closing in a transaction would roll it back, and delete the journal that the parent needs.
    if connection is None or connection.in_transaction:
        return
    with contextlib.suppress(connection.Error, OSError), contextlib.ExitStack() as stack:
        if _uses_wal(connection):
            for path, identity in files.items():
                for fd in _descriptors(identity):
                    stack.enter_context(_read_only(fd, path))
        connection.close()


@contextlib.contextmanager
def _read_only(fd: int, path: str) -> Iterator[None]:
    """A close that can get the write lock deletes the log, which may be a newer one by now."""
    identity, original, read_only = file_identity(fd), os.dup(fd), os.open(path, os.O_RDONLY)
    try:
        os.dup2(read_only, fd, inheritable=False)
        yield
    finally:
        if file_identity(fd) == identity:  # It belongs to a connection that stays open.
            os.dup2(original, fd, inheritable=False)
        os.close(original)
        os.close(read_only)


def _descriptors(identity: tuple[int, int] | None) -> list[int]:
    return [
        fd for fd in map(int, os.listdir("/dev/fd")) if identity and file_identity(fd) == identity
    ]


def _uses_wal(connection: Any) -> bool:
    names = [row[1].replace('"', '""') for row in _pragma(connection, "database_list") if row[2]]
    return any(_pragma(connection, f'"{name}".journal_mode') == [("wal",)] for name in names)


def _pragma(connection: Any, pragma: str) -> list[Any]:
    with contextlib.closing(connection.cursor()) as cursor:
        with contextlib.suppress(AttributeError):  # The async adapter's cursor has none.
            cursor.row_factory = None
        cursor.execute(f"PRAGMA {pragma}")
        return [
            tuple(os.fsdecode(value) if isinstance(value, bytes) else value for value in row)
            for row in cursor.fetchall()
        ]
