"""The arithmetic behind ``doctor``'s advice. No I/O."""

from __future__ import annotations

from typing import Any

from sqla_smartpool.options import NEVER, Options

_LARGEST_HOST_LIMIT = 10_000


def worst_case(options: Options, processes: int) -> float:
    """The most connections that these processes can open, if all are on one host."""
    return min(processes * options.cap, options.pool_host_limit or NEVER)


def budget(free: int, rule_of_thumb: int | None) -> int:
    """How many connections to plan for. A tenth stays free for migrations and people."""
    usable = max(1, free - free // 10)
    return usable if rule_of_thumb is None else min(usable, rule_of_thumb)


def share_out(options: Options, processes: int, connections: int) -> dict[str, Any]:
    """The changes that make these processes open at most this many connections."""
    changes: dict[str, Any] = {}
    cap = connections // processes
    # On a cap of one, a task that takes a second connection waits for itself.
    if options.pool_host_limit or (cap < 2 and processes > 1):
        cap = int(min(options.cap, connections))
        changes["pool_host_limit"] = min(connections, _LARGEST_HOST_LIMIT)
        if not options.pool_background:
            changes["pool_background"] = True
    size = int(min(options.size, cap))
    if options.pool_min_idle > size:
        changes["pool_min_idle"] = size
    return {"pool_size": size, "max_overflow": cap - size} | changes


def longest_quiet(options: Options) -> float:
    """The longest that the pool leaves a connection open and silent."""
    unused = NEVER if options.pool_min_idle else options.pool_idle_timeout
    return min(unused, options.pool_recycle, options.pool_keepalive)


def stay_under(options: Options, server_timeout: float) -> dict[str, Any]:
    """The changes that have the pool close or ping an idle connection before the server ends it."""
    seconds = max(0.001, round(server_timeout * 0.8, 3))
    if not options.pool_min_idle:
        return {"pool_idle_timeout": seconds}
    return {"pool_keepalive" if options.pool_background else "pool_recycle": seconds}
