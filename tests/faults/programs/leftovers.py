"""What remains of a pool that was never used, or was disposed of, closed or dropped."""

import contextlib
import gc
import threading
import warnings
import weakref

from tests.faults.harness import fill, open_descriptors
from tests.faults.programs import make_engine, report, start_relay
from tests.support.waiting import eventually

# psycopg points out a connection that was collected while open.
warnings.simplefilter("ignore", ResourceWarning)


def leftovers():
    gc.collect()
    return {
        "threads": threading.active_count() - 1,
        "descriptors": open_descriptors() - descriptors,
        "connections": relay.open_flows(),
    }


def settled():
    with contextlib.suppress(AssertionError):
        eventually(lambda: not any(leftovers().values()), timeout=10)
    return leftovers()


def used_engine():
    engine = make_engine(relay, pool_size=3, pool_min_idle=2)
    fill(engine, 4)
    assert all(leftovers().values())
    return engine


with start_relay() as relay:
    descriptors = open_descriptors()
    engine = make_engine(relay, pool_min_idle=2)
    gc.freeze()
    seen = {"unused": leftovers()}

    engine = used_engine()
    pools = [weakref.ref(engine.pool)]
    engine.dispose()
    seen["disposed"] = settled()

    engine = used_engine()
    engine.pool.close()
    seen["closed"] = settled()

    engine = used_engine()
    pools.append(weakref.ref(engine.pool))
    del engine
    seen["dropped"] = settled()

report({"leftovers": seen, "pools alive": sum(pool() is not None for pool in pools)})
