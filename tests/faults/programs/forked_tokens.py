"""A parent with open connections and four children each select their own token."""

import sys

from tests.faults.harness import FORKS, Child, fill
from tests.faults.programs import make_engine, report
from tests.support.waiting import eventually


def select_own(token):
    replies = []
    for _ in range(500):
        with engine.connect() as connection:
            replies.append(connection.exec_driver_sql(f"SELECT {token}, pg_backend_pid()").one())
    return {
        "own replies": sum(reply == token for reply, _ in replies),
        "backends": list({backend for _, backend in replies}),
    }


engine = make_engine(pool_size=2, max_overflow=0)
before = fill(engine, 2)
eventually(lambda: not engine.pool.stats().opening)
children = [Child(select_own, token, fork=FORKS[sys.argv[1]]) for token in range(1, 5)]
processes = [select_own(0), *(child.result() for child in children)]
report({"processes": processes, "parent kept its connections": fill(engine, 2) == before})
