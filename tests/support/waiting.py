"""Wait for a condition instead of sleeping."""

import asyncio
import inspect
import time

POLL_INTERVAL = 0.01


def eventually(predicate, timeout=20):
    """Poll until `predicate()` is true and return its value, or fail the test."""
    __tracebackhide__ = True
    deadline = time.monotonic() + timeout
    while not (value := predicate()):
        _check_deadline(deadline, predicate, value, timeout)
        time.sleep(POLL_INTERVAL)
    return value


async def aeventually(predicate, timeout=20):
    """Like `eventually`, but lets the loop run. The predicate may return an awaitable."""
    __tracebackhide__ = True
    deadline = time.monotonic() + timeout
    while True:
        value = predicate()
        if inspect.isawaitable(value):
            value = await value
        if value:
            return value
        _check_deadline(deadline, predicate, value, timeout)
        await asyncio.sleep(POLL_INTERVAL)


def _check_deadline(deadline, predicate, value, timeout):
    __tracebackhide__ = True
    if time.monotonic() > deadline:
        try:
            condition = inspect.getsource(predicate).strip()
        except (OSError, TypeError):
            condition = repr(predicate)
        raise AssertionError(f"still {value!r} after {timeout} s: {condition}")
