"""SQLite. Keeps a forked child from losing what it commits.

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
from typing import Any, NamedTuple

from sqla_smartpool.drivers.base import InProcess
from sqla_smartpool.errors import InheritedConnectionError
from sqla_smartpool.runtime.process import this_process
from sqla_smartpool.runtime.sockets import file_identity

Identity = tuple[int, int] | None
Files = dict[str, Identity]  # A connection's files, by path.


class Notes(NamedTuple):
    files: Files
    read_only: bool  # The pool has made it so, because its commits could be lost.


class SQLite(InProcess):
    switch_names = ("isolation_level",)

    def __init__(self) -> None:
        # The files of each inherited connection, and the connection itself if it is safe to touch.
        self._inherited: list[tuple[Files, Any]] = []
        self._left_open: dict[Identity, list[int]] = {}  # Their descriptors, by file.

    def take_notes(self, connection: Any) -> Notes:
        paths = [row[2] for row in _pragma(connection, "database_list")]
        files = {path: file_identity(path) for path in paths if path}
        unsafe = bool(self._left_open.keys() & files.values()) and _uses_wal(connection)
        if unsafe:
            _pragma(connection, "query_only = ON")
        return Notes(files, unsafe)

    def explain(self, error: BaseException, notes: Notes | None) -> BaseException | None:
        if not (notes and notes.read_only and "readonly database" in str(error)):
            return None
        return InheritedConnectionError(
            "This process was forked while its parent was using this SQLite database, so in WAL "
            "mode a write from here could be lost. Have the parent return its connections "
            "before the fork, or start the child with the 'spawn' method."
        )

    def inherit(self, connection: Any, notes: Notes | None, *, in_use: bool) -> None:
        """Another thread may have been inside SQLite at the fork, so this only takes note."""
        if notes and notes.files:
            if hasattr(connection, "driver_connection"):
                connection = connection.driver_connection._connection  # aiosqlite's own.
            self._inherited.append((notes.files, None if in_use else connection))

    def release_inherited(self) -> None:
        """Close the inherited connections that the parent can't miss, and note what is left."""
        with this_process().services.setdefault(SQLite, threading.Lock()):
            identities = {identity for files, _ in self._inherited for identity in files.values()}
            while self._inherited:
                _close(*self._inherited.pop())
            known = self._left_open | {identity: _descriptors(identity) for identity in identities}
            self._left_open = {
                identity: descriptors
                for identity, descriptors in known.items()
                if identity in map(file_identity, descriptors)
            }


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


def _descriptors(identity: Identity) -> list[int]:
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
