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
from sqla_smartpool.hostlimit.lockfile import (
    ALERT,
    CAUTIOUS,
    NESTED,
    STUCK,
    HostFile,
    OpenFiles,
    ProcessEntry,
    lock_path,
)
from sqla_smartpool.hostlimit.member import Member
from sqla_smartpool.manager.deadlock import standstill
from sqla_smartpool.manager.manager import PoolManager
from sqla_smartpool.options import NEVER, PATIENCE, Options
from sqla_smartpool.runtime.process import this_process
from sqla_smartpool.runtime.registry import Registry
from sqla_smartpool.runtime.sockets import wait_readable
from sqla_smartpool.runtime.threads import Daemon, clock

# A busy process keeps a slot for this long, or less if a round of the queue would take too long.
_TURN, _SHORTEST_TURN, _ROUND = 0.3, 0.02, 5.0
_POLL, _SLOWEST_POLL = 0.01, 0.4
_HEARTBEAT_SLACK = 0.25
# A process that holds slots looks this often for its file having been deleted, and locks them
# again. So the slots of a new file can't be taken for free at once.
_RECHECK = 0.25
_NEW_FILE_PAUSE = _RECHECK + 0.1
_STUCK_FOR = 0.5  # How long a report of a standstill holds. Its waiter repeats it sooner.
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


class Visit(NamedTuple):
    """What came of one look at the lock file."""

    took_slot: bool
    wanting: Member | None  # The pool that is next to be served.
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
        self._limit = 0
        self._stuck_until, self._stuck_callers = -NEVER, 0
        self._must_fail_one = False
        self._cautious_until = -NEVER  # After a deadlock, the last slot is left to holders.
        self._last_holdings: set[tuple[int, int]] | None = None
        self._holders: list[ProcessEntry] = []
        self._trouble = ""  # Why the last visit failed.
        self._warned_of: set[int] = set()

    def describe(self) -> str:
        pids = [f"{entry.pid} ({entry.held})" for entry in self._holders]
        shown = ", ".join(pids[:_PIDS_SHOWN]) + (", ..." if len(pids) > _PIDS_SHOWN else "")
        subject = f"pool_host_limit={self._limit} of group {self._group!r}"
        return self._trouble or f"{subject} is held by pids: {shown or 'none just now'}."

    def report_standstill(self, callers: int) -> bool:
        """This process can free no slot. True if none can, and this one must fail a caller."""
        must_fail, self._must_fail_one = self._must_fail_one, False
        self._stuck_until, self._stuck_callers = (
            -NEVER if must_fail else clock() + _STUCK_FOR,
            callers,
        )
        return must_fail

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
        nested = bool(members[0].manager.locked(standstill, [member.ledger for member in members]))
        try:
            with self._files.mutex:
                visit = self._visit(self._joined_file(), members, nested)
        except OSError as error:
            self._fail(members, error)
            return _RECHECK
        self._trouble = ""

        first = visit.wanting
        if first and visit.took_slot:
            first.grant()
            return 0
        for member in members:
            sibling_waits = first and member is not first and first.need.demand is Demand.CALLER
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

    def _visit(self, file: HostFile, members: list[Member], nested: bool) -> Visit:
        """Match our locks to our slots, take one more if it is our turn, and tell the others."""
        now, others = file.now(), file.others()
        own_limit = self._agree_on_limit(file, members, others)
        # A pool that has all of its own, smaller limit waits only for its own connections.
        may_grow = (m for m in members if m.need.held < m.limit or m.limit == self._limit)
        wanting = next((member for member in may_grow if member.need.demand), None)
        demand = wanting.need.demand if wanting else Demand.NONE
        held = sum(member.need.held for member in members)
        freed = len(file.slots) > held
        over_limit = not self._match_locks(file, held)

        queue = file.queue(others, now)
        flags = self._look_for_deadlock(file, queue, nested)
        is_cautious = self._is_cautious(others, queue, bool(queue) or demand is Demand.CALLER)
        flags |= CAUTIOUS * (clock() < self._cautious_until)
        place = not nested, self._waiting_since or NEVER
        ahead = sum(entry.place < place for entry in queue)
        # The pause is never so long that the very first checkout of a group would time out.
        pause = min(_NEW_FILE_PAUSE, (members[0].ledger.options.pool_timeout or NEVER) / 2)
        paused = 0 <= now - file.born < pause
        may_take = bool(demand) and not (ahead or paused or over_limit)
        took = may_take and self._take_slot(file, others, keep_free=is_cautious and not nested)
        waits = demand is Demand.CALLER and not took
        joins_queue = waits and not self._waiting_since
        self._waiting_since = (self._waiting_since or now) if waits else 0.0

        next_in = min(_POLL * (1 + ahead), _SLOWEST_POLL) if waits else _RECHECK
        flags = (flags if waits else 0) | ALERT * bool(queue)
        file.publish(own_limit, flags, self._waiting_since, now + next_in + _HEARTBEAT_SLACK)
        if queue and (freed or took):
            file.wake(queue[0].number)
        if members[0].need.demand and not took:
            self._find_holders(file, alert=waits and not ahead and not paused)

        if joins_queue:  # A slot freed just before our place was published woke nobody.
            next_in = 0
        elif held and (queue or waits or over_limit):
            next_in = _POLL
        turn = max(_SHORTEST_TURN, min(_TURN, _ROUND * self._limit / (len(queue) + 1)))
        must_give_way = bool(queue) or over_limit
        return Visit(took, wanting, paused, must_give_way, 0 if over_limit else turn, next_in)

    def _take_slot(self, file: HostFile, others: list[ProcessEntry], keep_free: bool) -> bool:
        """`keep_free` leaves the last slot to processes that hold one and need another."""
        if not file.take_slot(self._limit, keep_free and self._limit > 1):
            return False
        # Slots that were taken under a larger limit lie past ours, and count too.
        holders = (entry for entry in others if entry.held and file.is_alive(entry))
        if len(file.slots) + sum(entry.held for entry in holders) > self._limit:
            file.release_slot()
            return False
        return True

    def _look_for_deadlock(self, file: HostFile, queue: list[ProcessEntry], nested: bool) -> int:
        """Returns our flags. Of the processes in a deadlock, the highest entry gives up."""
        is_stuck = nested and clock() < self._stuck_until
        stuck = [entry for entry in queue if entry.flags & STUCK and file.is_alive(entry)]
        all_stuck = sum(entry.held for entry in stuck) + len(file.slots) * is_stuck >= self._limit
        deadlocked = all_stuck and len(stuck) + self._stuck_callers * is_stuck > 1
        is_last = all(entry.number < (file.number or 0) for entry in stuck)
        self._must_fail_one = deadlocked and is_stuck and is_last
        if deadlocked:
            self._cautious_until = clock() + PATIENCE
        return NESTED * nested | STUCK * is_stuck

    def _is_cautious(
        self, others: list[ProcessEntry], queue: list[ProcessEntry], anyone_waits: bool
    ) -> bool:
        """It lasts while slots change hands. If none do, it may be all that holds the queue up."""
        holdings = {(entry.number, entry.held) for entry in others if entry.held}
        before, self._last_holdings = self._last_holdings, holdings
        warned = clock() < self._cautious_until or any(entry.flags & CAUTIOUS for entry in queue)
        if not anyone_waits:
            self._cautious_until = -NEVER
        elif warned and before not in (None, holdings):
            self._cautious_until = clock() + PATIENCE
        return warned and anyone_waits

    def _match_locks(self, file: HostFile, held: int) -> bool:
        """We lack locks only after the file was deleted. False if others have taken them."""
        while len(file.slots) > held:
            file.release_slot()
        while len(file.slots) < held:
            if not file.take_slot(self._limit):
                return False
        return True

    def _find_holders(self, file: HostFile, *, alert: bool) -> None:
        self._holders = [entry for entry in file.entries() if entry.held and file.is_alive(entry)]
        for entry in self._holders:
            if alert and not entry.flags and entry.number != file.number:
                file.wake(entry.number)

    def _agree_on_limit(
        self, file: HostFile, members: list[Member], others: list[ProcessEntry]
    ) -> int:
        """The group's cap is the largest limit of any pool that holds or wants a slot."""
        limits = {member.limit for member in members}
        own = max(limits)
        limits |= {entry.limit for entry in others if entry.limit != own and file.is_alive(entry)}
        self._limit = max(limits)
        if len(limits) > 1 and limits != self._warned_of:
            self._warned_of = limits
            members[0].manager.logger.warning(
                "Group %r has pool_host_limit values %s. The largest caps the group, and each pool "
                "also keeps to its own",
                self._group,
                sorted(limits),
            )
        return own

    def _leave(self) -> None:
        self._waiting_since, self._cautious_until, self._last_holdings = 0.0, -NEVER, None
        with self._files.mutex:
            if file := self._files.pop(self._path, None):
                queue = []
                with contextlib.suppress(OSError):
                    queue = file.queue(file.others(), file.now())
                file.close()
                if queue:
                    file.wake(queue[0].number)
