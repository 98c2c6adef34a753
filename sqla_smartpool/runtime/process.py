"""What changes when the process forks or exits."""

from __future__ import annotations

import _thread
import atexit
import contextlib
import os
import re
import sys
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from sqla_smartpool.runtime import loops
from sqla_smartpool.runtime.registry import Client, Registry
from sqla_smartpool.runtime.threads import clock, launches

_FORK_PATIENCE = 1.0
_EXIT_PATIENCE = 0.2


class Process:
    """State that no child may share. Each process has its own, from `this_process`."""

    def __init__(self) -> None:
        self.pid = os.getpid()
        # Over every ledger: with one each, the collector could take two in either order. Native
        # even under gevent, as nothing waits while holding it. Re-entrant only so that it can
        # tell when this thread is inside already.
        self.lock: Any = _thread.RLock()
        self.deferred: deque[Callable[[], Any]] = deque()  # What such a thread has put off.
        self.pools: Registry[Client] = Registry()
        self.services: dict[object, Any] = {}  # The timer and the host groups.
        self.in_drivers: dict[int, float] = {}  # Our worker threads, and since when.
        self.ending: deque[tuple[int, float]] = deque(maxlen=64)  # Their native ids, and when.
        self.takeover_locks: dict[int, Any] = {}  # In a child: its lock for replacing this object.
        self.exiting = False  # Once set, no work starts that a caller hasn't asked for.


_process = Process()
_gate: Any = _thread.RLock()  # Held across a fork, to keep workers out of drivers.
_inherited: list[object] = []


def this_process() -> Process:
    """uWSGI runs no fork hooks, so every use checks the pid as well."""
    parent, pid = _process, os.getpid()
    if parent.pid != pid:
        with parent.takeover_locks.setdefault(
            pid, _thread.RLock()
        ):  # Threads may all notice at once.
            if _process is parent:
                _become_child(parent)
    return _process


def _become_child(parent: Process) -> None:
    global _process
    _gate._at_fork_reinit()
    _inherited.extend([parent, *parent.pools, *loops.known_loops.values()])
    for runtime in loops.known_loops.values():
        runtime.pools.clear()
    loops.known_loops.clear()
    _process = Process()
    for pool in parent.pools:
        pool.after_fork()


def program_name() -> str:
    """As an operator would know it: the script, or the package run with `-m`."""
    path = Path(sys.argv[0] if getattr(sys, "argv", None) else "")
    name = path.parent.name if path.name == "__main__.py" else path.name
    return re.sub(r"[^ -~]", "?", name)[:63] if name.strip("-cm") else "python"


def keep_forever(inherited: object) -> None:
    """Finalizing an inherited connection, even as the interpreter exits, would end the parent's."""
    import ctypes

    ctypes.pythonapi.Py_IncRef(ctypes.py_object(inherited))


@contextlib.contextmanager
def in_driver() -> Iterator[None]:
    """A fork waits for this block: a lock that OpenSSL holds would stay held in the child."""
    in_drivers, me = this_process().in_drivers, threading.get_ident()
    with _gate:
        in_drivers[me] = clock()
    try:
        yield
    finally:
        in_drivers.pop(me, None)


def worker_ends() -> None:
    """A thread takes one more of OpenSSL's locks as it exits, after Python has let go of it."""
    with _gate:
        this_process().ending.append((threading.get_native_id(), clock()))


def _wait_for_workers(patience: float) -> None:
    """One that has been busy for longer than `patience` is waiting on the network."""
    process, give_up = this_process(), clock() + patience

    def any_is_busy(now: float) -> bool:
        return any(
            now < since + patience and worker != threading.get_ident()
            for worker, since in process.in_drivers.copy().items()
        ) or any(
            now < since + patience and _is_still_ending(worker, now - since)
            for worker, since in process.ending.copy()
        )

    while (now := clock()) < give_up and any_is_busy(now):
        time.sleep(0.0005)


def _is_still_ending(native_id: int, seconds: float) -> bool:
    if native_id == threading.get_native_id():  # Under gevent, it was never a thread.
        return False
    return (
        os.path.exists(f"/proc/self/task/{native_id}")
        if sys.platform == "linux"
        else seconds < 0.01
    )


def _at_exit() -> None:
    process = this_process()
    process.exiting = True
    loops.evict_ended_loops()
    for runtime in [*loops.known_loops.values(), *_inherited]:
        if isinstance(runtime, loops.EventLoop):
            runtime.unhook()
    launches.finish()
    _wait_for_workers(_EXIT_PATIENCE)


atexit.register(_at_exit)
if hasattr(os, "register_at_fork"):  # "before" hooks run last to first.
    os.register_at_fork(before=lambda: _wait_for_workers(_FORK_PATIENCE))
    os.register_at_fork(
        before=_gate.acquire, after_in_parent=_gate.release, after_in_child=this_process
    )
