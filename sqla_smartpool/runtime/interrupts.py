"""Whose an exception is: a caller's own (Ctrl-C, a time limit), or a connection's, to share."""

from __future__ import annotations

import asyncio
import copy
import inspect
import itertools
import opcode
import signal
from traceback import walk_tb
from types import FrameType

_TIMEOUTS = TimeoutError, asyncio.TimeoutError  # One class from Python 3.11 on.


def raise_if_interrupted(error: BaseException) -> None:
    """Raise the caller's exception, if `error` is one or is a driver's wrapping of one."""
    if _is_interruption(error):
        raise error
    # PyMySQL and pg8000 turn any OSError into their own, a handler's TimeoutError included, and
    # psycopg can fail as it cleans up after a cancellation.
    while (inner := error.__context__) and inner.__traceback__:
        caught_on_the_way = inner.__traceback__.tb_frame in _frames(error)
        own_timeout = isinstance(inner, asyncio.CancelledError) and isinstance(error, _TIMEOUTS)
        if own_timeout or not caught_on_the_way:
            return
        if _is_interruption(inner):
            raise inner from None
        error = inner


def _is_interruption(error: BaseException) -> bool:
    return not isinstance(error, Exception) or _from_signal_handler(error) or _from_hub(error)


def _frames(error: BaseException) -> list[FrameType]:
    return [frame for frame, _ in walk_tb(error.__traceback__)]


def _from_hub(error: BaseException) -> bool:
    """`gevent.Timeout(seconds, MyError)` throws a plain Exception into a waiting greenlet."""
    modules = [str(frame.f_globals.get("__name__")) for frame in _frames(error)]
    if not modules or not modules[-1].startswith("gevent."):
        return False
    in_socket = any(name.startswith(("gevent._socket", "gevent.ssl")) for name in modules)
    if isinstance(error, OSError):  # Those of gevent's own sockets are a connection's failures.
        return error.errno is None and not (in_socket and "timed out" in str(error))
    return True


def _from_signal_handler(error: BaseException) -> bool:
    """Celery's and Airflow's limits raise plain Exceptions, so the type can't tell.

    A handler is installed as one or, if it is wrapped, has a handler's arguments.
    """
    frames = _frames(error)
    installed = [getattr(signal.getsignal(n), "__code__", None) for n in signal.valid_signals()]
    return any(
        frame.f_code in installed or _has_handler_arguments(frame, frames[:depth])
        for depth, frame in enumerate(frames[1:], 1)
    )


def _has_handler_arguments(frame: FrameType, callers: list[FrameType]) -> bool:
    """Whether it was passed a number, and then the frame that the signal interrupted."""
    names, rest, _, values = inspect.getargvalues(frame)
    extra = values.get(rest) if rest else ()
    arguments = [*map(values.get, names), *(extra if type(extra) is tuple else ())]
    return any(
        isinstance(number, int) and type(value) is FrameType and value in callers
        for number, value in itertools.pairwise(arguments)
    )


def was_sent_from_outside(error: BaseException) -> bool:
    """Whether another thread may have thrown it into this one, as some time limits do.

    Then no `raise` statement made it. C code has none either, but it gives its own errors a
    message, while a thrown exception is only a class.
    """
    traceback = error.__traceback__
    while traceback and traceback.tb_next:
        traceback = traceback.tb_next
    if traceback is None:
        return False
    instruction = opcode.opname[traceback.tb_frame.f_code.co_code[traceback.tb_lasti]]
    made_from_its_class = not error.args or inspect.isfunction(type(error).__init__)
    return made_from_its_class and instruction not in ("RAISE_VARARGS", "RERAISE")


def duplicate(error: BaseException) -> BaseException:
    """Raising writes to an exception, so each thread gets its own."""
    try:
        return copy.copy(error)
    except Exception as failure:  # Its constructor wants other arguments.
        raise_if_interrupted(failure)
        return error
