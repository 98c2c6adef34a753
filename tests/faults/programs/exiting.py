"""Forks a process for each way to end, and reports how it went."""

import atexit
import gc
import sys
import threading

from tests.faults.programs import make_engine, report, start_relay

late_handlers = []
# Registered before the pool is imported, so it runs after the pool's own handler.
atexit.register(lambda: [handler() for handler in late_handlers])

# ruff: noqa: E402
import os

from tests.faults.harness import exit_code, fill, in_thread, next_backend, write
from tests.support.waiting import eventually

# Whatever waits for one of these at exit counts as hung.
OPTIONS = {"pool_timeout": 600, "pool_ping_timeout": 600, "pool_min_idle": 2}
kept = []


def unused(engine, relay):
    pass


def idle(engine, relay):
    fill(engine, 3)


def warming(engine, relay):
    fill(engine, 1)


def disposed(engine, relay):
    fill(engine, 3)
    engine.dispose()


def in_a_transaction(engine, relay):
    kept.append(connection := engine.connect())
    connection.exec_driver_sql("INSERT INTO notes DEFAULT VALUES")


def in_a_transaction_on_a_silent_network(engine, relay):
    in_a_transaction(engine, relay)
    relay.silence_all()


def connect_stuck(engine, relay):
    relay.silence_all()
    before = relay.accepted()
    in_thread(engine.connect)
    eventually(lambda: relay.accepted() > before)


def daemon_thread_queued(engine, relay):
    engine.pool.resize(pool_size=1, max_overflow=0, min_idle=0)
    kept.append(engine.connect())
    in_thread(next_backend, engine)
    eventually(lambda: engine.pool.stats().waiting)


def writes_at_exit(engine, relay):
    fill(engine, 1)
    atexit.register(write, engine)


def writes_first_at_exit(engine, relay):
    atexit.register(write, engine)


def writes_after_the_pools_handler(engine, relay):
    late_handlers.extend([lambda: write(engine), engine.dispose, lambda: write(engine)])


def writes_from_a_thread_that_outlives_main(engine, relay):
    threading.Thread(target=lambda: (threading.main_thread().join(), write(engine))).start()


ENDINGS = [
    unused,
    idle,
    warming,
    disposed,
    in_a_transaction,
    in_a_transaction_on_a_silent_network,
    connect_stuck,
    daemon_thread_queued,
    writes_at_exit,
    writes_first_at_exit,
    writes_after_the_pools_handler,
    writes_from_a_thread_that_outlives_main,
]

with start_relay() as relay:
    engine = make_engine(relay, **OPTIONS)
    gc.freeze()
    codes = {}
    for ending in ENDINGS:
        if (pid := os.fork()) == 0:  # Much quicker than a new interpreter, and it ends alike.
            ending(engine, relay)
            sys.exit()
        codes[ending.__name__] = exit_code(pid)
        relay.cut()
        relay.heal()
report(codes)
