"""The two things that the ledger keeps: slots, and the callers who wait for one."""

from __future__ import annotations

import enum
from collections.abc import Callable
from contextvars import Context
from dataclasses import dataclass
from typing import Any

from sqla_smartpool.options import NEVER


class State(enum.Enum):
    OPENING = enum.auto()
    IDLE = enum.auto()
    HELD = enum.auto()
    CHECKING = enum.auto()
    CLOSING = enum.auto()
    GONE = enum.auto()


OPENING, IDLE, HELD, CHECKING, CLOSING, GONE = State


@dataclass(slots=True, eq=False, repr=False)
class Slot:
    """One place under the cap, from the decision to connect until the connection is closed."""

    home: Any  # The event loop that the connection belongs to, or the one home of all threads.
    state: State = OPENING
    # The ticket of the checkout that holds the slot, or of whoever runs its job.
    holder: object = None
    record: Any = None  # The connection. The ledger never looks inside.

    born: float = 0.0
    taken_at: float = 0.0
    used_at: float = -NEVER
    heard_at: float = -NEVER  # The last sign of life: a connect, a ping or a use.
    renew_at: float = NEVER
    expires_at: float = NEVER
    reason: str = "recycled"  # Why it closes, or will when it expires.
    deadline: float = NEVER  # When the I/O in progress is cut off.
    patience: float = -NEVER  # A later deadline, for a ping that a pooler may have queued.
    excused: bool = False  # Its ping was given that later deadline.
    due: float = -NEVER  # Until when waiters can count on the job in progress.

    fresh: bool = False  # Came straight from its connect, so there is nothing to check.
    dirty: bool = False  # Its holder has touched it, so it can't go back as it is.
    returning: bool = False  # Its return has begun, so a second `close()` does nothing.
    suspect: bool = False  # A sibling died, so it needs a ping however recently it was used.
    lost: bool = False  # The peer doesn't answer, so it closes without a goodbye.
    stranded: bool = False  # Its event loop is blocked or stopped, and can't close it.

    waiter: Waiter | None = None  # Whom it is being opened for.
    replaces: Slot | None = None  # The ageing slot that it is being opened for.
    caller: Any = None  # The thread or task that holds it.
    site: tuple[str, int, str] | None = None  # Where it was taken: file, line, function.
    leak_reported: bool = False
    echo: bool = False  # Whether this checkout is being logged.

    def is_spent(self, now: float) -> bool:
        """Age alone never stops the first use, or a tiny `pool_recycle` would serve nobody."""
        return self.expires_at <= now and not (self.fresh and self.reason == "recycled")

    def retire(self, reason: str, when: float = -NEVER) -> None:
        """From `when` on, close it rather than lend it. Needs no lock."""
        if when < self.expires_at:
            self.reason = reason
            self.renew_at = NEVER
            self.expires_at = when


@dataclass(slots=True, eq=False, repr=False)
class Waiter:
    """A checkout in the queue. It ends with a slot or an error."""

    ticket: object
    home: Any
    wake: Callable[[], None]
    context: Context
    since: float
    deadline: float
    alarm: float = NEVER  # When it should wake to run the planner for everyone.
    slot: Slot | None = None  # HELD: its own. OPENING: for it to connect in its own thread.
    error: BaseException | None = None
