"""The lock file that a host group shares. The kernel frees a dead process's locks.

A process in the group has an entry: a locked record in the file, saying what it holds and since
when it has waited, and a named pipe that others write to, to wake it. A slot is one locked byte
past the records. These are POSIX record locks, which a forked child doesn't inherit. They belong
to the process and end when it closes any descriptor of the file, so a process opens it only once.
"""

from __future__ import annotations

import contextlib
import os
import stat
import struct
import threading
import time
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple
from urllib.parse import quote, unquote

from sqla_smartpool.errors import HostLimitError
from sqla_smartpool.runtime.process import this_process

_RECORD = struct.Struct("<IIIIdd")
_BIRTH = struct.Struct("<d")  # In place of record 0: the latest that an older file was deleted.
_SLOTS_AT = 1 << 30
_LONGEST_HEARTBEAT = 2.0
_SUFFIX = ".lock"

# An entry's flags. Version 0.1 knows only the first, and takes any flag for it.
ALERT = 1  # It already knows that somebody waits.
NESTED = 2  # Each of its slots is held by a caller that waits for another. It is served first.
STUCK = 4  # That has lasted, and nothing else in the process could return one.
CAUTIOUS = 8  # It has seen a deadlock. This lasts while the queue keeps moving.


class ProcessEntry(NamedTuple):
    number: int
    pid: int
    limit: int
    held: int
    flags: int
    waiting_since: float  # 0 if it doesn't wait.
    awake_until: float  # Past this, it has been stopped, and the queue passes it by.

    @property
    def place(self) -> tuple[bool, float]:
        return not self.flags & NESTED, self.waiting_since


class OpenFiles(dict[Path, "HostFile"]):
    """The lock files that this process has an entry in."""

    def __init__(self) -> None:
        self.mutex = threading.Lock()  # Held for every use of a HostFile.

    @staticmethod
    def here() -> OpenFiles:
        files: OpenFiles = this_process().services.setdefault(OpenFiles, OpenFiles())
        return files


def default_directory() -> Path:
    # Not the temporary directory: processes with different TMPDIRs would split the cap.
    return Path("/tmp").resolve() / f"sqla-smartpool-{os.getuid()}"


def lock_path(directory: str | None, group: str) -> Path:
    folder = Path(directory).resolve() if directory else default_directory()
    return folder / f"{quote(group, safe=':,')}{_SUFFIX}"


def _check_private(directory: Path) -> None:
    if directory == default_directory():
        status = directory.lstat()
        ours = stat.S_ISDIR(status.st_mode) and status.st_uid == os.getuid()
        if not ours or status.st_mode & 0o077:
            raise PermissionError(f"{directory} is not a directory private to this user")


def _open(path: Path, flags: int) -> int:
    return os.open(path, flags | os.O_NOFOLLOW | os.O_NONBLOCK, 0o666)


class HostFile:
    def __init__(self, path: Path, *, create: bool) -> None:
        self.path = path
        self.number: int | None = None
        self.slots: list[int] = []
        self.wake_pipe: int | None = None
        self.born = 0.0
        self._fd = _open(path, os.O_RDWR | os.O_CREAT if create else os.O_RDONLY)

    @classmethod
    def join(cls, path: Path) -> HostFile:
        """Make the file and its directory if need be, and take an entry."""
        directory = path.parent
        mode = 0o700 if directory == default_directory() else 0o777
        directory.mkdir(mode, parents=True, exist_ok=True)
        _check_private(directory)
        last_change = directory.stat().st_mtime
        file = cls(path, create=True)
        try:
            if os.fstat(file._fd).st_size < _BIRTH.size:
                os.pwrite(file._fd, _BIRTH.pack(min(last_change, file.now())), 0)
            (file.born,) = _BIRTH.unpack(os.pread(file._fd, _BIRTH.size, 0))
            file._share(file._fd)
            file._add_entry()
        except BaseException:
            file.close()
            raise
        return file

    def _lock(self, command: int, offset: int) -> bool:
        os.lseek(self._fd, offset, os.SEEK_SET)
        try:
            os.lockf(self._fd, command, 1)
        except (BlockingIOError, PermissionError):
            return False
        return True

    def now(self) -> float:
        """The time of day by the kernel. Python's own may be frozen or faked in one process."""
        os.utime(self._fd)
        return os.fstat(self._fd).st_mtime

    def was_deleted(self) -> bool:
        try:
            return not os.path.samestat(os.fstat(self._fd), self.path.stat())
        except OSError:
            return True

    def close(self) -> None:
        with contextlib.suppress(OSError):
            if self.number is not None and not self.was_deleted():
                os.pwrite(self._fd, bytes(_RECORD.size), self.number * _RECORD.size)
                self._pipe_path(self.number).unlink()
        os.close(self._fd)
        if self.wake_pipe is not None:
            os.close(self.wake_pipe)

    # Entries

    def entries(self) -> list[ProcessEntry]:
        """Every written record. Those of killed processes remain: ask `is_alive`."""
        size = os.fstat(self._fd).st_size // _RECORD.size * _RECORD.size
        records = enumerate(_RECORD.iter_unpack(os.pread(self._fd, size, 0)))
        return [ProcessEntry(number, *record) for number, record in records if number and record[0]]

    def others(self) -> list[ProcessEntry]:
        return [entry for entry in self.entries() if entry.number != self.number]

    def is_alive(self, entry: ProcessEntry) -> bool:
        return entry.number == self.number or not self._lock(os.F_TEST, entry.number * _RECORD.size)

    def queue(self, entries: list[ProcessEntry], now: float) -> list[ProcessEntry]:
        """Those that wait and aren't stopped, in order. The first is known to be alive."""
        queue = sorted(
            (
                s
                for s in entries
                if s.waiting_since and 0 < s.awake_until - now < _LONGEST_HEARTBEAT
            ),
            key=lambda entry: entry.place,
        )
        while queue and not self.is_alive(queue[0]):
            del queue[0]
        return queue

    def _add_entry(self) -> None:
        taken = {entry.number for entry in self.entries() if self.is_alive(entry)}
        number = 1
        while number in taken or not self._lock(os.F_TLOCK, number * _RECORD.size):
            number += 1
        self.number = number
        with contextlib.suppress(FileExistsError):  # A killed process left it, and it will do.
            os.mkfifo(self._pipe_path(number))
        self.wake_pipe = _open(self._pipe_path(number), os.O_RDWR)
        if not stat.S_ISFIFO(os.fstat(self.wake_pipe).st_mode):
            raise FileExistsError(f"{self._pipe_path(number)} is not a named pipe")
        self._share(self.wake_pipe)

    def _share(self, fd: int) -> None:
        """Whoever may write to the directory may use its files, whatever our umask."""
        status = os.fstat(fd)
        if status.st_uid == os.geteuid() and status.st_nlink == 1:
            writers = self.path.parent.stat().st_mode & 0o222
            os.fchmod(fd, status.st_mode & 0o644 | writers | writers << 1)

    def publish(self, limit: int, flags: int, waiting_since: float, awake_until: float) -> None:
        assert self.number is not None
        held = len(self.slots)
        record = _RECORD.pack(os.getpid(), limit, held, flags, waiting_since, awake_until)
        os.pwrite(self._fd, record, self.number * _RECORD.size)

    def _pipe_path(self, number: int) -> Path:
        return self.path.with_suffix(f".{number}.bell")

    def wake(self, number: int | None) -> None:
        """Only a short cut: a process that misses it looks again soon."""
        if number is not None:
            with contextlib.suppress(OSError):
                wake_pipe = _open(self._pipe_path(number), os.O_RDWR)
                try:
                    os.write(wake_pipe, b"!")
                finally:
                    os.close(wake_pipe)

    # Slots

    def _not_ours(self, limit: int) -> Iterator[int]:
        return (_SLOTS_AT + n for n in range(limit) if _SLOTS_AT + n not in self.slots)

    def take_slot(self, limit: int, keep_free: int = 0) -> bool:
        """Lock one of the first `limit` slots, if that leaves `keep_free` of them free."""
        slot = next((at for at in self._not_ours(limit) if self._lock(os.F_TLOCK, at)), None)
        if slot is None:
            return False
        self.slots.append(slot)
        # Counted after locking, or two could both see room for one.
        free = (self._lock(os.F_TEST, at) for at in self._not_ours(limit))
        if keep_free and sum(free) < keep_free:
            self.release_slot()
            return False
        return True

    def release_slot(self) -> None:
        self.slots.sort()
        self._lock(os.F_ULOCK, self.slots.pop())


@dataclass(frozen=True)
class Group:
    name: str
    limit: int | None  # None when no process is in it.
    holders: dict[int, int]  # Slots held, by pid.
    waiters: dict[int, float]  # Seconds waited, by pid, in queue order.


def survey(directory: str | None) -> list[Group]:
    """The groups in a directory. It changes nothing."""
    folder, files = lock_path(directory, "").parent, OpenFiles.here()
    if directory is None and not folder.exists():
        return []
    try:
        _check_private(folder)
        with files.mutex:
            paths = sorted(path for path in folder.iterdir() if path.name.endswith(_SUFFIX))
            return [_survey_file(path, files.get(path)) for path in paths]
    except OSError as error:
        raise HostLimitError(f"Can't read the host groups in {folder}: {error}") from error


def _survey_file(path: Path, joined: HostFile | None) -> Group:
    file, now = joined or HostFile(path, create=False), time.time()
    try:
        entries = [entry for entry in file.entries() if file.is_alive(entry)]
        holders: Counter[int] = Counter()  # Processes in different containers can share a pid.
        waiters: dict[int, float] = {}
        for entry in entries:
            holders[entry.pid] += entry.held
        for entry in file.queue(entries, now):
            waiters.setdefault(entry.pid, now - entry.waiting_since)
        return Group(
            name=unquote(path.name.removesuffix(_SUFFIX)),
            limit=max((entry.limit for entry in entries), default=None),
            holders=dict(+holders),
            waiters=waiters,
        )
    finally:
        if not joined:
            file.close()
