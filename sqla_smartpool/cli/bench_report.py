"""What ``smartpool bench`` prints."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from sqla_smartpool.cli import terminal
from sqla_smartpool.cli.outcome import one_line
from sqla_smartpool.cli.workloads import UNFINISHED, Result

AT_THE_CAP = "QueuePool at cap"


def figures(turns: list[Result]) -> dict[str, Any]:
    result = Result.total(turns)
    waits = {"p50": result.p50_wait, "p99": result.p99_wait, "worst": result.worst_wait}
    return {
        "tasks": result.tasks,
        "tasks_per_second": round(result.tasks_per_second, 1),
        "tasks_per_second_by_turn": [round(turn.tasks_per_second, 1) for turn in turns],
        "wait_ms": {name: wait and round(wait * 1000, 3) for name, wait in waits.items()},
        "connections_opened": result.connections_opened,
        "errors": result.errors,
        "commonest_errors": dict(result.failures.most_common(3)),
    }


def show(report: dict[str, Any]) -> None:
    out = terminal.console()
    pools = report["pools"]
    out.print(f"Database:   {report['database']}", soft_wrap=True)
    out.print(f"Round trip: {report['round_trip_ms']:.2f} ms")
    out.print(f"Load:       waves of {report['threads']} tasks of {report['hold_ms']:g} ms")
    out.print("Arguments: ", _as_call(report["arguments"]))
    if AT_THE_CAP in pools:
        out.print("At cap:    ", _as_call(report["arguments_at_cap"]))

    table = terminal.table("", "tasks/s", "p50 ms", "p99 ms", "worst ms", "opened", "errors")
    for name, pool in pools.items():
        waits = ("-" if wait is None else f"{wait:,.1f}" for wait in pool["wait_ms"].values())
        counts = (f"{pool['connections_opened']:,}", f"{pool['errors']:,}")
        table.add_row(name, f"{pool['tasks_per_second']:,.0f}", *waits, *counts)
    out.print(table)

    for name, pool in pools.items():
        for message, count in pool["commonest_errors"].items():
            out.print(f"{name}, {count:,} tasks: {one_line(message)}", style="red")
    if any(UNFINISHED in pool["commonest_errors"] for pool in pools.values()):
        out.print("If the server is only slow, give it longer with --seconds.")
    if not any(pool["errors"] for pool in pools.values()):
        for line in verdict(pools):
            out.print(line, style="bold", soft_wrap=True)
        out.print("The times are waits for a connection. QueuePool pings at every checkout here.")
        out.print("Without pre-ping it saves a round trip, but can hand out dead connections.")
        if AT_THE_CAP in pools:
            out.print("At the cap it keeps every connection open for good, even with no load.")


def verdict(pools: dict[str, Any]) -> Iterator[str]:
    """One sentence for each rival, which names a loss as plainly as a win."""
    ours = pools["SmartPool"]
    for name, theirs in pools.items():
        if theirs is not ours:
            rate = ours["tasks_per_second"] / theirs["tasks_per_second"]
            a, b = ours["tasks_per_second_by_turn"], theirs["tasks_per_second_by_turn"]
            noise = " (within the noise)" if min(a) <= max(b) and min(b) <= max(a) else ""
            worst = ours["wait_ms"]["worst"] / theirs["wait_ms"]["worst"]
            yield f"Against {name}: {rate:.2f}x the rate{noise}; worst wait {worst:.2f}x as long."


def _as_call(arguments: dict[str, Any]) -> str:
    return ", ".join(f"{name}={value}" for name, value in arguments.items())
