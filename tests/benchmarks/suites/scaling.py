"""Five set-ups under more and more worker processes."""

from tests.benchmarks import workers
from tests.benchmarks.lab import MAX_CONNECTIONS, SERVER_CONNECTIONS
from tests.benchmarks.race import Row
from tests.benchmarks.rivals import HOST_LIMITED, NULL

SETUPS = [HOST_LIMITED, workers.SMART_BOUNCED, workers.BOUNCED, workers.DIRECT, NULL]
METHOD = (
    "Forked workers repeat `SELECT 1` with no pause, and go on after an error. Postgres has"
    f" `max_connections={MAX_CONNECTIONS}`; the host limit and PgBouncer (transaction mode) each"
    f" use {SERVER_CONNECTIONS} of them. QueuePool has pre-ping."
)


def rows(lab):
    for count in 8, 32, 64, 128, 256:
        yield Row(
            f"{count} workers",
            METHOD,
            workers.contenders(lab, SETUPS, count, workers.forked()),
            rounds=2,
            seconds=1.5,
            chart={"workers": count},
        )
