"""Each suite is a function that takes the lab and yields its rows."""

from tests.benchmarks.suites import event_loop, headline, processes, scaling, tasks, wide

SUITES = {
    "tasks": tasks.rows,
    "headline": headline.rows,
    "asyncio": event_loop.rows,
    "processes": processes.rows,
    "scaling": scaling.rows,
    "wide": wide.rows,
}
