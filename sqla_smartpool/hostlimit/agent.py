"""One cap for all of a host's processes.

Each process has one thread per group, alive while it holds or wants a slot. It alone touches the
lock file: it keeps one lock for each slot in its pools' ledgers, queues for more, and makes its
pools give way when somebody else waits.
"""

from __future__ import annotations

import contextlib
import hashlib
import os
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from sqlalchemy.exc import ArgumentError

from sqla_smartpool.core.planner import Demand
from sqla_smartpool.errors import HostLimitError
from sqla_smartpool.hostlimit.lockfile import HostFile, OpenFiles, ProcessEntry, lock_path
from sqla_smartpool.manager.manager import PoolManager
from sqla_smartpool.options import NEVER, Options
from sqla_smartpool.runtime.process import this_process
from sqla_smartpool.runtime.registry import Registry
from sqla_smartpool.runtime.sockets import wait_readable
from sqla_smartpool.runtime.threads import Daemon, clock

# A connection unused for less than this is between two statements of a busy process.
_IDLE = 0.01
# A busy process keeps a slot for this long, or less if a round of the queue would take too long.
_TURN, _SHORTEST_TURN, _ROUND = 0.3, 0.02, 5.0
_POLL, _SLOWEST_POLL = 0.01, 0.4
_HEARTBEAT_SLACK = 0.25
# A process that holds slots looks this often for its file having been deleted, and locks them
# again. So the slots of a new file can't be taken for free at once.
_RECHECK = 0.25
_NEW_FILE_PAUSE = _RECHECK + 0.1
# pool_timeout=0 waits this long, or idle connections elsewhere would shut it out for good.
_IDLE_HANDOVER = 0.1
_PIDS_SHOWN = 12


def prepare(
    options: Options, params: Mapping[str, Any], address: Callable[[Any], str | None]
) -> Callable[[PoolManager], Member]:
    """Check the options now. The function returned joins the group, on first use."""
    if not hasattr(os, "lockf") or not hasattr(os, "mkfifo"):
        raise ArgumentError("pool_host_limit needs POSIX file locks, which this platform lacks")
    name = options.pool_host_group or (params and address(params))
    if not name:
        raise ArgumentError(
            "pool_host_limit needs a pool_host_group here: the server's address isn't known"
        )
    if len(name.encode()) > 80:
        name = f"{name[:16]}-{hashlib.sha256(name.encode()).hexdigest()[:12]}"

    def join(manager: PoolManager) -> Member:
        path = lock_path(options.pool_host_dir, name)
        return Member(manager, this_process().services.setdefault(path, Agent(path, name)))

    return join


class Need(NamedTuple):
    demand: Demand
    held: int


_NO_NEED = Need(Demand.NONE, 0)


class Member:
    """One pool, as its group's agent sees it."""

    def __init__(self, manager: PoolManager, agent: Agent) -> None:
        self.manager, self.ledger, self.planner = manager, manager.ledger, manager.planner
        self.limit = manager.ledger.options.pool_host_limit or 0
        self.need = _NO_NEED  # These two are as of the agent's last `look`.
        self.waiting_since = NEVER
        self.is_full = False  # Whether the group had no slot for this pool at the last visit.
        self._agent = agent
        self._known: Need | None = _NO_NEED  # What the agent has seen, or been woken to see.
        agent.members.add(self)

    def report(self, *, again: bool = False) -> None:
        need = (self.planner.demand, len(self.ledger.slots))
        if need != self._known or (again and need != _NO_NEED):
            self._known = Need(*need)
            if not self._agent.wake():
                seconds = self._agent.step_without_thread()
                self._known = None
                self.manager.locked(self.ledger.set_alarm, clock() + seconds)

    def describe(self) -> str:
        return self._agent.describe()

    def look(self) -> bool:
        """Bring `need` up to date. False if the pool neither holds nor wants a slot."""

        def under_lock() -> None:  # The planner clears its demand for a moment as it plans.
            self.need = self._known = Need(self.planner.demand, len(self.ledger.slots))
            first = next(iter(self.ledger.waiters), None)
            self.waiting_since = first.since if first else NEVER

        self.manager.reconcile()
        self.manager.read(under_lock)
        return self.need != _NO_NEED

    def pause_for_new_file(self) -> float:
        """Never so long that the very first checkout of a group would time out."""
        return min(_NEW_FILE_PAUSE, (self.ledger.options.pool_timeout or NEVER) / 2)

    def grant(self) -> None:
        """Let it open one connection. If it no longer wants to, the next step frees the lock."""
        self.is_full = False
        self.manager.locked(self.planner.plan_with_permit, clock())
        self.manager.reconcile()

    def give_way(self, turn: float) -> None:
        """Close a connection that is idle, or else the next one back whose turn is over."""
        if self.manager.locked(self.ledger.yield_to_host, min(_IDLE, turn), turn, clock()):
            self.manager.reconcile()

    def refuse(self, error: Callable[[], BaseException], *, after: float = 0) -> None:
        """Fail callers who have waited `after` seconds, and have no connection on its way."""

        def fail_waiters(now: float) -> None:
            ledger = self.ledger
            for waiter in list(ledger.waiters)[len(ledger.coming()) :]:
                if now - waiter.since >= after:
                    ledger.fail(waiter, error())

        self.manager.locked(fail_waiters, clock())

    def note_full(self) -> None:
        """Whoever can't wait for a slot needn't: `warm`, and callers with pool_timeout=0."""
        self.is_full = self.need.demand is not Demand.NONE
        self.manager.locked(self.ledger.wake_watchers)
        if not self.ledger.options.pool_timeout and self.need.demand is Demand.CALLER:
            self.refuse(lambda: self.manager.timeout_error(None), after=_IDLE_HANDOVER)


class Visit(NamedTuple):
    """What came of one look at the lock file."""

    took_slot: bool
    paused: bool  # The file is too new to take a slot from.
    must_give_way: bool  # To another process.
    turn: float  # How long a busy connection lasts while somebody waits.
    next_in: float


class Agent(Daemon):
    name = "smartpool-host-limit"

    def __init__(self, path: Path, group: str) -> None:
        super().__init__()
        self.members: Registry[Member] = Registry()
        self._path, self._group = path, group
        self._files = OpenFiles.here()
        self._waiting_since = 0.0  # Our place in the host's queue. 0 if we have none.
        self._limit = self._largest_limit = 0
        self._holders: list[ProcessEntry] = []
        self._trouble = ""  # Why the last visit failed.
        self._warned_of: set[int] = set()

    def describe(self) -> str:
        pids = [f"{entry.pid} ({entry.held})" for entry in self._holders]
        shown = ", ".join(pids[:_PIDS_SHOWN]) + (", ..." if len(pids) > _PIDS_SHOWN else "")
        subject = f"pool_host_limit={self._limit} of group {self._group!r}"
        return self._trouble or f"{subject} is held by pids: {shown or 'none just now'}."

    def cut_sleep(self) -> None:
        if file := self._files.get(self._path):
            file.wake(file.number)

    def sleep(self, seconds: float) -> None:
        wake_pipe = self._files[self._path].wake_pipe if self._path in self._files else None
        if wake_pipe is None:
            time.sleep(seconds)
        elif wait_readable(wake_pipe, seconds):
            with contextlib.suppress(BlockingIOError):
                os.read(wake_pipe, 4096)

    def step_without_thread(self) -> float:
        """At interpreter shutdown no thread can start, so a waiter takes the steps itself."""
        if not self._running.acquire(False):
            return _POLL
        try:
            while (seconds := self.step()) == 0:
                pass
            return seconds
        finally:
            self._running.release()

    def step(self) -> float:
        members = [member for member in self.members if member.look()]
        if not members:
            self._leave()
            return NEVER
        # The first is next to be served: the longest waiter, or else a pool that lacks spares.
        members.sort(key=lambda member: (-member.need.demand, member.waiting_since))
        first = members[0]
        try:
            with self._files.mutex:
                visit = self._visit(self._joined_file(), members)
        except OSError as error:
            self._fail(members, error)
            return _RECHECK
        self._trouble = ""

        if visit.took_slot:
            first.grant()
            return 0
        for member in members:
            sibling_waits = member is not first and first.need.demand is Demand.CALLER
            member.give_way(visit.turn if visit.must_give_way or sibling_waits else NEVER)
            if not visit.paused:
                member.note_full()
        return visit.next_in

    def _fail(self, members: list[Member], error: OSError) -> None:
        directory = self._path.parent
        self._trouble = f"pool_host_limit can't use {directory} (see pool_host_dir): {error}"
        for member in members:
            if member.need.demand is Demand.CALLER:
                member.refuse(lambda: HostLimitError(self._trouble))

    def _joined_file(self) -> HostFile:
        if self._path in self._files and self._files[self._path].was_deleted():
            self._files.pop(self._path).close()
        if self._path not in self._files:
            self._files[self._path] = HostFile.join(self._path)
        return self._files[self._path]

    def _visit(self, file: HostFile, members: list[Member]) -> Visit:
        """Match our locks to our slots, take one more if it is our turn, and tell the others."""
        now, others, demand = file.now(), file.others(), members[0].need.demand
        own_limit = self._agree_on_limit(file, members, others)
        held = sum(member.need.held for member in members)
        freed = len(file.slots) > held
        over_limit = not self._match_locks(file, held)

        queue = file.queue(others, now)
        ahead = sum(entry.waiting_since < (self._waiting_since or NEVER) for entry in queue)
        paused = 0 <= now - file.born < members[0].pause_for_new_file()
        may_take = bool(demand) and not (ahead or paused or over_limit)
        took = may_take and file.take_slot(self._limit, self._largest_limit)
        waits = demand is Demand.CALLER and not took
        joins_queue = waits and not self._waiting_since
        self._waiting_since = (self._waiting_since or now) if waits else 0.0

        next_in = min(_POLL * (1 + ahead), _SLOWEST_POLL) if waits else _RECHECK
        file.publish(own_limit, bool(queue), self._waiting_since, now + next_in + _HEARTBEAT_SLACK)
        if queue and (freed or took):
            file.wake(queue[0].number)
        if demand and not took:
            self._find_holders(file, alert=waits and not ahead and not paused)

        if joins_queue:  # A slot freed just before our place was published woke nobody.
            next_in = 0
        elif held and (queue or waits or over_limit):
            next_in = _POLL
        turn = max(_SHORTEST_TURN, min(_TURN, _ROUND * self._limit / (len(queue) + 1)))
        return Visit(took, paused, bool(queue) or over_limit, 0 if over_limit else turn, next_in)

    def _match_locks(self, file: HostFile, held: int) -> bool:
        """We lack locks only after the file was deleted. False if others have taken them."""
        while len(file.slots) > held:
            file.release_slot()
        while len(file.slots) < held:
            if not file.take_slot(self._largest_limit, self._largest_limit):
                return False
        return True

    def _find_holders(self, file: HostFile, *, alert: bool) -> None:
        self._holders = [entry for entry in file.entries() if entry.held and file.is_alive(entry)]
        for entry in self._holders:
            if alert and not entry.alert and entry.number != file.number:
                file.wake(entry.number)

    def _agree_on_limit(
        self, file: HostFile, members: list[Member], others: list[ProcessEntry]
    ) -> int:
        """The smallest limit of any pool that holds or wants a slot binds all. Returns our own."""
        limits = {member.limit for member in members}
        own = min(limits)
        limits |= {entry.limit for entry in others if entry.limit != own and file.is_alive(entry)}
        self._limit, self._largest_limit = min(limits), max(limits)
        if len(limits) > 1 and limits != self._warned_of:
            self._warned_of = limits
            members[0].manager.logger.warning(
                "Group %r has pool_host_limit values %s; the smallest applies",
                self._group,
                sorted(limits),
            )
        return own

    def _leave(self) -> None:
        self._waiting_since = 0.0
        with self._files.mutex:
            if file := self._files.pop(self._path, None):
                queue = []
                with contextlib.suppress(OSError):
                    queue = file.queue(file.others(), file.now())
                file.close()
                if queue:
                    file.wake(queue[0].number)
