"""Fork again and again while warm-up, recycling and other threads are busy."""

import collections
import sys
import threading

from tests.faults.harness import Child, ask, fill, in_thread
from tests.faults.programs import make_engine, report
from tests.support.waiting import eventually

CAP = 2
CHILDREN_AT_ONCE = 3


def keep_busy(token):
    queries = 0
    while not done.wait(0.005):
        with engine.connect() as connection:
            assert ask(connection, f"SELECT {token}") == token
        queries += 1
    return queries


def fork_repeatedly(times):
    running = collections.deque()
    for _ in range(times):
        running.append(Child(fill, engine, CAP))
        if len(running) == CHILDREN_AT_ONCE:
            yield running.popleft().result()
    for child in running:
        yield child.result()


engine = make_engine(pool_size=CAP, max_overflow=0, pool_min_idle=1, pool_recycle=0.2)
fill(engine, CAP)  # A child would deadlock on a module that another thread was still importing.
done = threading.Event()
threads = [in_thread(keep_busy, token) for token in range(3)]
full = sum(len(backends) == CAP for backends in fork_repeatedly(int(sys.argv[1])))
done.set()
queries = [thread.result() for thread in threads]

connects = engine.pool.stats().connects
eventually(lambda: engine.pool.stats().connects > connects + CAP)  # With no checkout to prompt it.
report({"children with the full cap": full, "every thread worked": all(queries)})
