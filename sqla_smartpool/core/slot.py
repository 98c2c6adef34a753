"""What the ledger keeps: slots, and the checkouts, waiters and jobs that have or want one.

Who may write what:

- Every field of a `Slot`, a `Job` or a `Waiter` is written only by a method of `Ledger`, under the
  process's one pool lock. The exception is `Waiter.deadline`, which is its caller's.
- A `Ticket` is written by the checkout that it stands for, with no lock.
- Anyone may read a single field with no lock, as a hint. A decision needs the lock.
"""

from __future__ import annotations

import enum
import weakref
from collections.abc import Callable
from contextvars import Context
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from sqla_smartpool.options import NEVER

if TYPE_CHECKING:  # The core carries these for the layers above, and never calls them.
    from sqla_smartpool.runtime.loops import Runtime
    from sqla_smartpool.sqla.record import Record


class State(enum.Enum):
    OPENING = enum.auto()
    IDLE = enum.auto()
    RESERVED = enum.auto()  # A checkout has it but hasn't touched it, so it can go back as it is.
    HELD = enum.auto()
    CHECKING = enum.auto()
    CLOSING = enum.auto()
    GONE = enum.auto()


class Health(enum.Enum):
    FRESH = enum.auto()  # It has only just been opened or pinged, so there is nothing to check.
    GOOD = enum.auto()
    SUSPECT = enum.auto()  # Another connection died, so it needs a ping however recent its use.
    LOST = enum.auto()  # The peer doesn't answer, so it closes without a goodbye.


OPENING, IDLE, RESERVED, HELD, CHECKING, CLOSING, GONE = State
FRESH, GOOD, SUSPECT, LOST = Health


class Reason(enum.Enum):
    """Why a connection closes, in the words of the log and of `stats().closes`."""

    IDLE = "idle"
    OVERFLOW = "overflow"
    RECYCLED = "recycled"
    DEAD = "dead"
    SUSPECT = "suspect"
    DISCONNECT = "disconnect"
    READ_ONLY = "read-only"
    TIMED_OUT = "timed out"
    ABANDONED = "abandoned"
    RESET_FAILED = "reset failed"
    INTERRUPTED = "interrupted"
    INVALIDATED = "invalidated"
    DETACHED = "detached"
    CLOSED = "closed"
    DROPPED = "dropped"
    LOOP_ENDED = "loop ended"
    OTHER_LOOP = "other loop"
    SERVER_FULL = "server full"
    HOST_LIMIT = "host limit"
    LISTENERS_CHANGED = "listeners changed"
    RESIZED = "resized"
    DISPOSED = "disposed"
    POOL_CLOSED = "pool closed"


class Ticket(weakref.ref[Any]):
    """One checkout. It refers weakly to the caller's lease, and so reports one that is dropped."""

    __slots__ = ("caller", "echo", "leak_reported", "returning", "site", "taken_at")
    # Its lease sets these, since a constructor would slow every checkout.
    caller: object  # The thread or task, once it has been lent a connection.
    taken_at: float
    site: tuple[str, int, str] | None  # Where it was made: file, line and function.
    echo: bool  # Whether it is being logged.
    returning: bool  # Its return has begun, so a second `close()` does nothing.
    leak_reported: bool


@dataclass(slots=True, eq=False)
class Deadline:
    """When to give up on the I/O in progress. It is replaced, never changed."""

    at: float
    if_queued: float = -NEVER  # A later time, for a ping that a busy pooler may have queued.


@dataclass(slots=True, eq=False, repr=False)
class Slot:
    """One place under the cap, from the decision to connect until the connection is closed."""

    runtime: Runtime  # The event loop that the connection belongs to, or the one of all threads.
    opened_at: float
    state: State = OPENING
    holder: Ticket | Job | None = None  # None while it is idle.
    record: Record | None = None  # The connection, from when its connect begins.
    health: Health = GOOD
    used_at: float = -NEVER  # Its last return.
    alive_at: float = -NEVER  # The last sign that it works: a connect, a ping or a statement.
    renew_at: float = NEVER  # When to start opening its replacement.
    expires_at: float = NEVER  # From then on it is closed rather than lent.
    reason: Reason = Reason.RECYCLED  # Why it expires.
    deadline: Deadline | None = None
    surveyed: bool = False  # Since its last use, it has asked how full the server is.
    pinned: bool = False  # It holds a session advisory lock, which closing it would free.

    def is_spent(self, now: float) -> bool:
        """Age alone never stops the first use, or a tiny `pool_recycle` would serve nobody."""
        first_use = self.health is FRESH and self.reason is Reason.RECYCLED
        return self.expires_at <= now and not first_use


@dataclass(slots=True, eq=False, repr=False)
class Job:
    """A connect, a background check or a close. It is void once it is not its slot's holder."""

    slot: Slot
    kind: State  # OPENING, CHECKING or CLOSING.
    started_at: float
    expected_by: float = -NEVER  # Until then, waiters count on it to yield a connection.
    sent: bool = False  # It has been given to a worker.
    claimed: bool = False  # Someone has begun it. Whoever else was offered it does nothing.
    worker: object = None  # The thread or task that claimed it.
    surveys: bool = False  # A check that also asks how full the server is.
    cut: bool = False  # It missed its deadline, and its socket has been shut down.
    forced: bool = False  # A close that its blocked event loop can't run, so another thread must.
    waiter: Waiter | None = None  # Whom a connect is for.
    by_caller: bool = False  # That waiter runs it, in its own thread or task.
    arguments: object = None  # For the driver, once the caller has run the `do_connect` listeners.
    replaces: Slot | None = None  # The ageing slot that a connect is for.


@dataclass(slots=True, eq=False, repr=False)
class Waiter:
    """A checkout that found no connection ready. It is woken with a slot, a job or an error."""

    ticket: Ticket
    runtime: Runtime
    wake: Callable[[], None]
    context: Context
    since: float
    deadline: float
    connects_itself: bool = False  # A connect begins with the user's code, so it is no worker's.
    caller: object = None  # The thread or task.
    connects: int = 0  # How many connects have been started for it.
    alarm: float = NEVER  # When it should wake, to run the planner for the whole queue.
    slot: Slot | None = None
    job: Job | None = None
    error: BaseException | None = None
