"""Says who holds the connections, and why a checkout failed."""

from __future__ import annotations

import heapq
import sys
import threading
from operator import attrgetter
from types import FrameType
from typing import Any

from sqla_smartpool.core.ledger import Ledger
from sqla_smartpool.core.slot import OPENING, Ticket
from sqla_smartpool.errors import PoolTimeoutError
from sqla_smartpool.options import NEVER, Options
from sqla_smartpool.runtime.threads import clock

_HOLDERS_SHOWN = 3
_LIBRARIES = frozenset(
    [
        "sqla_smartpool",
        "sqlalchemy",
        "sqlmodel",
        "flask_sqlalchemy",
        "contextlib",
        "asyncio",
        "opentelemetry",
    ]
)
_is_library: dict[str, bool] = {}  # By module name.

_ADVICE = {
    "queue": "Return connections sooner (look at the holders), or raise pool_size, "
    "max_overflow or pool_timeout.",
    "connect": "Check the server and the network, or keep connections ready with pool_min_idle.",
    "ping": "The server or the network has stopped answering, or a pooler in between is "
    "saturated. A pool_ping_timeout below pool_timeout leaves time to reconnect.",
    "host limit": "Raise pool_host_limit, or see `smartpool slots` for who holds it.",
}


def call_site(is_async: bool) -> tuple[str, int, str] | None:
    """The innermost frame that is the user's."""
    frame: FrameType | None = sys._getframe(1)
    if is_async:  # The awaiting coroutines are on the stack of the greenlet that called this one.
        parent = sys.modules["greenlet"].getcurrent().parent
        return _first_users_frame(frame) or _first_users_frame(parent and parent.gr_frame)
    return _first_users_frame(frame)


def _first_users_frame(frame: FrameType | None) -> tuple[str, int, str] | None:
    while frame is not None:
        module = frame.f_globals.get("__name__", "")
        try:
            skip = _is_library[module]
        except KeyError:
            skip = _is_library[module] = str(module).partition(".")[0] in _LIBRARIES
        if not skip:
            return frame.f_code.co_filename, frame.f_lineno, frame.f_code.co_name
        frame = frame.f_back
    return None


def one_line(text: object, longest: int = 200) -> str:
    if isinstance(text, BaseException):
        text = f"{type(text).__name__}: {text}"
    line = " ".join(str(text).split())
    if not line.isprintable():
        line = "".join(c if c.isprintable() else "?" for c in line)
    return line if len(line) <= longest else f"{line[: longest // 2]}...{line[-longest // 2 :]}"


def _name(caller: Any) -> str:
    if isinstance(caller, int):
        # threading.enumerate() takes a lock, which the collector may hold while it wants ours.
        thread = threading._active.get(caller)  # type: ignore[attr-defined]
        return f"thread {one_line(thread.name if thread else caller, 60)}"
    task = caller and caller()
    return f"task {one_line(task.get_name(), 60)}" if task else "a finished task"


def _holder(ticket: Ticket) -> str:
    held = f"{_name(ticket.caller)} for {clock() - ticket.taken_at:.1f} s"
    return f"{held}, taken at {_place(ticket.site)}" if ticket.site else held


def _place(site: tuple[str, int, str]) -> str:
    file, line, function = site
    return f"{one_line(file, 120)}:{line} in {one_line(function, 60)}"


def leak(ticket: Ticket, options: Options) -> str:
    limit = options.pool_leak_threshold
    return f"A connection is held past pool_leak_threshold ({limit:g} s) by {_holder(ticket)}"


def deadlock(ledger: Ledger, held: Ticket, wanted: Ticket, detail: str) -> PoolTimeoutError:
    lines = [
        "Deadlock: every connection is held by a caller that is waiting for another. This "
        f"checkout fails so that the others can go on: {status(ledger)}.",
        detail,
        f"  Its first is held by {_holder(held)}",
        f"  It asked for another at {_place(wanted.site)}" if wanted.site else "",
        "Use the first connection for both, or return it before taking the next.",
    ]
    return PoolTimeoutError("\n".join(filter(None, lines)), "deadlock")


def status(ledger: Ledger) -> str:
    cap = "none" if ledger.cap == NEVER else int(ledger.cap)
    return (
        f"{ledger.in_use} in use, {len(ledger.idle)} idle, {ledger.count(OPENING)} opening, "
        f"{len(ledger.waiters)} waiting, cap {cap}"
    )


def timeout(
    ledger: Ledger, phase: str, caller: Any, last_error: BaseException | None, detail: str = ""
) -> PoolTimeoutError:
    """Called under the ledger's lock."""
    options = ledger.options
    if phase == "queue full":
        phase = "queue"
        limit = f"pool_max_waiting={options.pool_max_waiting:g}"
        opening = f"No room to queue ({limit if options.pool_timeout else 'pool_timeout=0'})"
    else:
        opening = f"Timed out after {options.pool_timeout:g} s in the {phase} phase"
    lines = [f"{opening}: {status(ledger)}.", detail]

    held = ledger.holders()
    shown = heapq.nsmallest(_HOLDERS_SHOWN, held, key=attrgetter("taken_at"))
    if not any(ticket.site for ticket in shown):  # Add the oldest that can be placed.
        shown += heapq.nsmallest(1, (t for t in held if t.site), key=attrgetter("taken_at"))
    lines += [f"  Held by {_holder(ticket)}" for ticket in shown]
    if not all(ticket.site for ticket in shown):
        lines.append("To see where every connection was taken, set pool_leak_threshold.")
    if own := sum(ticket.caller == caller for ticket in held):
        lines.append(f"This caller already holds {own} itself, so it may be waiting for itself.")
    if last_error:
        lines.append(f"Last connect error: {one_line(last_error)}")
    lines.append(_ADVICE[phase])
    return PoolTimeoutError("\n".join(filter(None, lines)), phase)
