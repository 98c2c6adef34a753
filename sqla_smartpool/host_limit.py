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
from typing import Any

from sqlalchemy.exc import ArgumentError

from .broker import Broker
from .concurrency import Daemon, Registry, clock
from .errors import HostLimitError
from .forking import this_process
from .host_file import RECHECK, HostFile, OpenFiles, Seat, lock_path
from .options import NEVER, Options
from .planner import Hunger
from .slots import CLOSING
from .sockets import wait_readable
from .waiting import timeout_error

# A connection unused for less than this is between two statements of a busy process.
_IDLE = 0.01
# A busy process keeps a slot for this long, or less if a round of the queue would take too long.
_TURN, _SHORTEST_TURN, _ROUND = 0.3, 0.02, 5.0
_POLL, _SLOWEST_POLL = 0.01, 0.4
_HEARTBEAT_SLACK = 0.25
_PIDS_SHOWN = 12


def prepare(
    options: Options, params: Mapping[str, Any], address: Callable[[Any], str | None]
) -> Callable[[Broker], Member]:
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

    def join(broker: Broker) -> Member:
        path = lock_path(options.pool_host_dir, name)
        return Member(broker, this_process().services.setdefault(path, Agent(path, name)))

    return join


class Member:
    """One pool, as its group's agent sees it."""

    def __init__(self, broker: Broker, agent: Agent) -> None:
        self.broker, self.ledger, self.planner = broker, broker.ledger, broker.planner
        self.limit = broker.ledger.options.pool_host_limit or 0
        self._agent = agent
        self._reported = (Hunger.NONE, 0)
        agent.members.add(self)

    def report(self, *, again: bool = False) -> None:
        state = (self.planner.hunger, len(self.ledger.slots))
        if state != self._reported or (again and state != (Hunger.NONE, 0)):
            self._reported = state
            if not self._agent.wake():
                self._reported = (Hunger.NONE, -1)
                self._agent.step_without_thread(self)

    def describe(self) -> str:
        return self._agent.describe()

    def waiting_since(self) -> float:
        first = self.broker.decide(lambda: next(iter(self.ledger.waiters), None))
        return first.since if first else NEVER

    def grant(self) -> None:
        """Let it open one connection. If it no longer wants to, the next step frees the lock."""
        self.broker.decide(self.planner.plan_with_permit, clock())
        self.broker.settle()

    def give_way(self, turn: float) -> None:
        """Close a connection that is idle, or else the next one back whose turn is over."""

        def choose(now: float) -> bool:
            ledger = self.ledger
            ledger.turn = NEVER
            if turn == NEVER or ledger.count(CLOSING):
                return False
            if ledger.idle and now - ledger.idle[0].used_at >= min(_IDLE, turn):
                ledger.discard(ledger.idle[0], "host limit", now)
                return True
            ledger.turn = turn
            return False

        if self.broker.decide(choose, clock()):
            self.broker.settle()

    def refuse(self, error: Callable[[], BaseException]) -> None:
        def fail_waiters() -> None:
            for waiter in list(self.ledger.waiters):
                self.ledger.fail(waiter, error())

        self.broker.decide(fail_waiters)

    def timeout_error(self) -> BaseException:
        return timeout_error(self.broker)


class Agent(Daemon):
    name = "smartpool-host-limit"

    def __init__(self, path: Path, group: str) -> None:
        super().__init__()
        self.members: Registry[Member] = Registry()
        self._path, self._group = path, group
        self._files = OpenFiles.here()
        self._waiting_since = 0.0
        self._limit = 0
        self._holders: list[Seat] = []
        self._warned_of: set[int] = set()

    def describe(self) -> str:
        pids = [f"{seat.pid} ({seat.held})" for seat in self._holders]
        shown = ", ".join(pids[:_PIDS_SHOWN]) + (", ..." if len(pids) > _PIDS_SHOWN else "")
        return f"pool_host_limit={self._limit} of group {self._group!r} is held by pids: {shown}."

    def ring(self) -> None:
        if file := self._files.get(self._path):
            file.ring(file.seat)

    def sleep(self, seconds: float) -> None:
        bell = self._files[self._path].bell if self._path in self._files else None
        if bell is None:
            time.sleep(seconds)
        elif wait_readable(bell, seconds):
            with contextlib.suppress(BlockingIOError):
                os.read(bell, 4096)

    def step_without_thread(self, member: Member) -> None:
        """At interpreter shutdown no thread can start, so a waiter takes the steps itself."""
        if self._running.acquire(False):
            try:
                while (seconds := self.step()) == 0:
                    pass
            finally:
                self._running.release()
            member.broker.decide(member.planner.set_alarm, clock() + seconds)

    def step(self) -> float:
        members = list(self.members)
        for member in members:
            member.broker.settle()
        held = sum(len(member.ledger.slots) for member in members)
        hungry = [member for member in members if member.planner.hunger]
        if not held and not hungry:
            self._leave()
            return NEVER
        hungry.sort(key=Member.waiting_since)
        wanted = [member for member in hungry if member.planner.hunger is Hunger.CALLER]
        try:
            with self._files.mutex:
                file = self._seated_file()
                took, turn, others_wait, seconds = self._visit(
                    file, members, held, bool(hungry), bool(wanted)
                )
        except OSError as error:
            message = f"pool_host_limit can't use {self._path.parent} (see pool_host_dir): {error}"
            for member in wanted:
                member.refuse(lambda: HostLimitError(message))
            return RECHECK

        if took:
            hungry[0].grant()
            return 0
        for member in members:
            sibling_waits = wanted and wanted[0] is not member
            member.give_way(turn if others_wait or sibling_waits else NEVER)
            impatient = member in wanted and not member.ledger.options.pool_timeout
            if impatient and time.time() >= file.usable_at and seconds:
                member.refuse(member.timeout_error)
        return min(seconds, _POLL) if held and (others_wait or wanted) else seconds

    def _seated_file(self) -> HostFile:
        file = self._files.get(self._path)
        if file is None or file.was_deleted():
            if file:
                self._files.pop(self._path).close()
            file = HostFile(self._path, create=True)
            try:
                file.sit_down()
            except OSError:
                file.close()
                raise
            self._files[self._path] = file
        return file

    def _visit(
        self, file: HostFile, members: list[Member], held: int, hungry: bool, wanted: bool
    ) -> tuple[bool, float, bool, float]:
        """Match our locks to our slots, and take one more if it is our turn.

        Returns whether it took one, the length of a turn, whether others wait, and how long
        to sleep.
        """
        now = time.time()
        others = [seat for seat in file.seats() if seat.number != file.seat]
        own_limit, largest = self._agree_on_limit(file, members, others)
        freed = len(file.slots) > held
        while len(file.slots) > held:
            file.release_slot()
        while len(file.slots) < held and file.take_slot(largest, largest):
            pass  # The file was deleted, and these are the slots that we had in it.

        queue = file.queue(others, now)
        joins_queue = wanted and not self._waiting_since
        self._waiting_since = (self._waiting_since or now) if wanted else 0.0
        ahead = sum(seat.waiting_since < (self._waiting_since or NEVER) for seat in queue)
        may_take = hungry and not ahead and now >= file.usable_at and len(file.slots) >= held
        took = may_take and file.take_slot(self._limit, largest)
        if took:
            self._waiting_since = 0.0

        seconds = RECHECK
        if self._waiting_since:
            seconds = min(_POLL * (1 + ahead), _SLOWEST_POLL)
        awake_until = now + seconds + _HEARTBEAT_SLACK
        file.publish(own_limit, bool(queue), self._waiting_since, awake_until)
        if queue and (freed or took):
            file.ring(queue[0].number)
        if self._waiting_since:
            self._holders = [seat for seat in file.seats() if seat.held and file.is_alive(seat)]
            for seat in () if ahead else self._holders:
                if not seat.alert and seat.number != file.seat:
                    file.ring(seat.number)

        over_limit = len(file.slots) < held
        turn = max(_SHORTEST_TURN, min(_TURN, _ROUND * self._limit / (len(queue) + 1)))
        # A slot freed just before our place in the queue was published rang nobody.
        seconds = 0 if joins_queue else seconds
        return took, 0 if over_limit else turn, bool(queue) or over_limit, seconds

    def _agree_on_limit(
        self, file: HostFile, members: list[Member], others: list[Seat]
    ) -> tuple[int, int]:
        """The smallest limit of any live process binds all. Returns our own, and the largest."""
        own = min(member.limit for member in members)
        limits = {member.limit for member in members}
        limits |= {seat.limit for seat in others if seat.limit != own and file.is_alive(seat)}
        self._limit = min(limits)
        if len(limits) > 1 and limits != self._warned_of:
            self._warned_of = limits
            members[0].broker.pool.logger.warning(
                "Group %r has pool_host_limit values %s; the smallest applies",
                self._group,
                sorted(limits),
            )
        return own, max(limits)

    def _leave(self) -> None:
        self._waiting_since = 0.0
        with self._files.mutex:
            if file := self._files.pop(self._path, None):
                queue = []
                with contextlib.suppress(OSError):
                    queue = [s for s in file.queue(file.seats(), time.time()) if s[0] != file.seat]
                file.close()
                if queue:
                    file.ring(queue[0].number)
