from gevent import monkey

monkey.patch_all()

# ruff: noqa: E402
import functools

import gevent
import psycopg2.extras

from sqla_smartpool import PoolTimeoutError
from sqla_smartpool.runtime.process import this_process
from sqla_smartpool.runtime.timer import Timer
from tests.faults.harness import (
    Child,
    TimeLimit,
    ask,
    assert_full_capacity,
    backend,
    fill,
    next_backend,
)
from tests.faults.phases import PHASES
from tests.faults.programs import make_engine, report, start_relay


def time_out(phase, error, relay):
    """A timeout lands only where the caller yields to the hub, so it can't come too early."""
    with phase(functools.partial(make_engine, relay), relay) as (engine, call, _):
        came_out = "nothing"
        try:
            with gevent.Timeout(0.02, error):
                call()
        except BaseException as raised:
            came_out = type(raised).__name__
        relay.heal()
    assert_full_capacity(engine)
    engine.pool.close()
    return came_out


def share_three_connections():
    engine = make_engine(pool_size=3, max_overflow=0)

    def task(token):
        with engine.connect() as connection:
            return ask(connection, f"SELECT {token}, pg_sleep(0.001)"), backend(connection)

    def fill_and_outlive_the_parents_timer():
        timer.cut_sleep()
        gevent.idle()
        return fill(engine, 3)

    timer = Timer.of(this_process())
    tasks = [gevent.spawn(task, token) for token in range(50)]
    tokens, backends = zip(*(task.get() for task in tasks), strict=True)
    child = Child(fill_and_outlive_the_parents_timer)
    return {
        "tokens": tokens,
        "backends": len(set(backends)),
        "child shares no backend": child.result().isdisjoint(backends),
    }


def replace_silent_connection(relay):
    engine = make_engine(relay, pool_ping_after=0, pool_ping_timeout=0.2)
    silenced = fill(engine, 1)
    relay.silence_open()
    return next_backend(engine) not in silenced


def nest_checkouts():
    engine = make_engine(pool_size=3, max_overflow=0)

    def task():
        try:
            with engine.connect():
                while engine.pool.checkedout() < 3:
                    gevent.sleep(0.001)
                gevent.idle()
                engine.connect().close()
        except PoolTimeoutError as error:
            return error.phase

    return [phase for task in [gevent.spawn(task) for _ in range(3)] if (phase := task.get())]


psycopg2.extensions.set_wait_callback(psycopg2.extras.wait_select)
with start_relay() as relay:
    timeouts = {
        name: [time_out(phase, error, relay) for error in (None, TimeLimit, TimeoutError)]
        for name, phase in PHASES.items()
    }
    replaced = replace_silent_connection(relay)
seen = {"timeouts": timeouts, "silent connection replaced": replaced, "nested": nest_checkouts()}
report(seen | share_three_connections())
