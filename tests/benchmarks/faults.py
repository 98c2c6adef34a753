"""What a caller sees for each fault, on SmartPool and on QueuePool with pre-ping, as a table."""

import argparse
import contextlib
import functools
import gc
import logging
import platform
import signal
import threading
import time
import warnings
from concurrent.futures import wait
from types import SimpleNamespace

import sqlalchemy
from sqlalchemy import QueuePool, create_engine, event, exc

from sqla_smartpool import SmartPool
from tests.benchmarks.race import FORK
from tests.faults.harness import (
    Child,
    TimeLimit,
    ask,
    fill,
    in_thread,
    next_backend,
    write,
)
from tests.support.postgres import Postgres
from tests.support.relay import Relay

POOLS = {
    "SmartPool": {"poolclass": SmartPool},
    "QueuePool with pre-ping": {"poolclass": QueuePool, "pool_pre_ping": True},
}
SIZE = 10
ARGUMENTS = {"pool_size": SIZE, "max_overflow": 0, "pool_timeout": 12}
GIVE_UP = 40  # Past SmartPool's default pool_network_timeout.
QUIET = 0.6  # Past SmartPool's default pool_ping_after.
FAULTS = {}


def fault(label):
    return lambda measure: FAULTS.setdefault(label, measure)


def outcome(call, *args):
    started = time.perf_counter()
    future = in_thread(call, *args)
    if not wait([future], GIVE_UP).done:
        return f"still blocked after {GIVE_UP} s"
    error, took = future.exception(), since(started)
    return f"`{type(error).__name__}` after {took}" if error else f"succeeds in {took}"


def since(started):
    seconds = time.perf_counter() - started
    return f"{seconds:.1f} s" if seconds >= 1 else f"{seconds * 1000:.0f} ms"


def fails(call, *args):
    return in_thread(call, *args).exception(GIVE_UP) is not None


def crowd(call, count):
    started = time.perf_counter()
    callers = [in_thread(call) for _ in range(count)]
    return tally([caller.exception(GIVE_UP) is not None for caller in callers], started)


def tally(failures, started):
    return f"{sum(failures)} of {len(failures)} fail; all end in {since(started)}"


@fault("Every idle connection is killed")
def killed(lab):
    fill(lab.engine, SIZE)
    lab.db.kill_backends()
    return outcome(next_backend, lab.engine)


@fault("Checkout while Postgres is down for 2 s")
def restart(lab):
    fill(lab.engine, SIZE)
    lab.server.stop()
    starter = threading.Timer(2, lab.server.start)
    starter.start()
    seen = outcome(next_backend, lab.engine)
    starter.join()
    return seen


@fault("Postgres stays down: one checkout, then the next")
def long_outage(lab):
    fill(lab.engine, SIZE)
    lab.relay.refuse()
    lab.relay.cut()
    return f"{outcome(next_backend, lab.engine)}, then {outcome(next_backend, lab.engine)}"


@fault("The server is full for 2 s")
def full(lab):
    limit = f"ALTER ROLE {lab.db.user} CONNECTION LIMIT %s"
    lab.db.sql(limit, [0])
    lifter = threading.Timer(2, lab.db.sql, [limit, [-1]])
    lifter.start()
    seen = outcome(next_backend, lab.engine)
    lifter.join()
    return seen


@fault("Wrong password")
def wrong_password(lab):
    lab.db.sql(f"ALTER ROLE {lab.db.user} PASSWORD NULL")
    return outcome(next_backend, lab.engine)


@fault("Ten idle connections go silent")
def silent_idle(lab):
    fill(lab.engine, SIZE)
    lab.relay.silence_open()
    time.sleep(QUIET)
    return outcome(next_backend, lab.engine)


@fault("The server vanishes while a statement runs")
def vanished(lab):
    connection = lab.engine.connect()
    threading.Timer(0.5, lab.relay.drop_packets).start()
    return outcome(ask, connection, "SELECT pg_sleep(2)")


@fault("The server vanishes just before a commit")
def vanished_before_commit(lab):
    connection = lab.engine.connect()
    connection.exec_driver_sql("INSERT INTO notes DEFAULT VALUES")
    time.sleep(0.3)  # Or the relay, which lacks our last acknowledgement, would go on sending.
    lab.relay.drop_packets()
    return outcome(connection.commit)


@fault("New connections are silent too")
def silent_network(lab):
    fill(lab.engine, SIZE)
    lab.relay.silence_all()
    time.sleep(QUIET)
    return outcome(next_backend, lab.engine)


@fault("A write is rolled back on a silent network")
def silent_rollback(lab):
    connection = lab.engine.connect()
    connection.exec_driver_sql("INSERT INTO notes DEFAULT VALUES")
    lab.relay.silence_open()
    return outcome(connection.rollback)


@fault("Switchover, then 20 writes")
def switchover(lab):
    # The server turns read-only. The role's own setting reaches only new sessions, which so
    # stand for those on the new primary.
    fill(lab.engine, SIZE)
    lab.db.sql(f"ALTER ROLE {lab.db.user} SET default_transaction_read_only = off")
    try:
        _configure(lab.server, "SET default_transaction_read_only = on")
        return f"{sum(fails(write, lab.engine) for _ in range(20))} refused"
    finally:
        _configure(lab.server, "RESET default_transaction_read_only")


def _configure(server, change):
    server.sql(f"ALTER SYSTEM {change}")
    server.sql("SELECT pg_reload_conf()")
    time.sleep(0.3)  # For every backend to read it.


@fault("Ten callers each hold a connection and need a second")
def nested(lab):
    all_hold_one = threading.Barrier(SIZE)

    def take_two():
        with lab.engine.connect():
            all_hold_one.wait()
            next_backend(lab.engine)

    return crowd(take_two, SIZE)


@fault("Forty processes each run one query and live on, on 20 slots")
def idle_processes(lab):
    lab.db.sql(f"ALTER ROLE {lab.db.user} CONNECTION LIMIT 20")
    all_have_tried = FORK.Barrier(40)

    def query_and_live_on():
        failed = fails(next_backend, lab.engine)
        all_have_tried.wait()
        return failed

    started = time.perf_counter()
    children = [Child(query_and_live_on) for _ in range(40)]
    return tally([child.result(GIVE_UP) for child in children], started)


@fault("The password is changed while two connections are open; ten callers")
def rotated_password(lab):
    fill(lab.engine, 2)
    lab.db.sql(f"ALTER ROLE {lab.db.user} PASSWORD 'changed'")

    def request():
        with lab.engine.connect() as connection:
            ask(connection, "SELECT pg_sleep(0.1)")

    return crowd(request, SIZE)


@fault("A holder commits `SET search_path`; then 20 checkouts")
def leaked_setting(lab):
    def sees_it():
        with lab.engine.connect() as connection:
            return ask(connection, "SHOW search_path") == "tenant"

    fill(lab.engine, 5)
    with lab.engine.begin() as connection:
        connection.exec_driver_sql("SET search_path = tenant")
    return f"{sum(sees_it() for _ in range(20))} see it"


@fault("A forked child checks out")
def child_checks_out(lab):
    parents = fill(lab.engine, 1)
    shared = Child(next_backend, lab.engine).result() in parents
    return "shares the parent's connection" if shared else "gets its own connection"


@fault("A forked child calls `dispose()`")
def child_disposes(lab):
    fill(lab.engine, SIZE)
    before = lab.db.backends()
    Child(lab.engine.dispose).result()
    time.sleep(0.5)  # For the server to notice.
    return f"the parent loses {len(before - lab.db.backends())} of {len(before)} connections"


@fault("A forked child leaves its parent's `begin()` block")
def child_leaves_block(lab):
    block = lab.engine.begin()
    block.__enter__().exec_driver_sql("INSERT INTO notes DEFAULT VALUES")

    def leave():
        with contextlib.suppress(exc.SQLAlchemyError):
            block.__exit__(None, None, None)

    Child(leave).result()
    [(committed,)] = lab.db.sql("SELECT count(*) FROM notes")
    block.__exit__(None, None, None)
    return f"the parent's transaction is {'committed' if committed else 'untouched'}"


@fault("A signal handler raises during the rollback on return")
def interrupted_reset(lab):
    def time_is_up(number, frame):
        raise TimeLimit

    connection = lab.engine.raw_connection()
    connection.cursor().execute("INSERT INTO notes DEFAULT VALUES")
    lab.relay.delay(1)
    signal.signal(signal.SIGALRM, time_is_up)
    signal.setitimer(signal.ITIMER_REAL, 0.2)
    try:
        connection.close()
    except TimeLimit:
        return "the exception comes out"
    return "the exception is swallowed"


@fault("A `checkin` listener raises")
def listener_raises(lab):
    def refuse(*args):
        raise LookupError

    event.listen(lab.engine, "checkin", refuse, once=True)
    with contextlib.suppress(LookupError):
        next_backend(lab.engine)
    gc.collect()
    return f"{lab.engine.pool.checkedout()} of {SIZE} slots lost"


def measure(server, driver, scenario, pool):
    with server.database() as db, Relay(server.host, server.port) as relay:
        db.sql("CREATE TABLE notes (id serial)")
        engine = create_engine(
            db.url(driver, port=relay.port),
            connect_args=db.connect_args(driver),
            **ARGUMENTS | pool,
        )
        seen = scenario(SimpleNamespace(server=server, db=db, relay=relay, engine=engine))
        relay.cut()  # Frees a caller who is still blocked.
        engine.dispose()
        return seen


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--driver", choices=["psycopg", "psycopg2"], default="psycopg")
    parser.add_argument("--only", default="", metavar="TEXT", help="only faults that contain this")
    args = parser.parse_args()
    driver = args.driver
    logging.disable()
    warnings.filterwarnings("ignore", ".*is multi-threaded, use of fork")

    def print_row(*cells):
        print("|", " | ".join(cells), "|", flush=True)

    with Postgres() as server:
        [(version,)] = server.sql("SHOW server_version")
        print(
            f"Python {platform.python_version()}, SQLAlchemy {sqlalchemy.__version__}, {driver}, "
            f"Postgres {version.split()[0]}.\n"
        )
        print_row("fault", *POOLS)
        print_row(*["---"] * (1 + len(POOLS)))
        for label, scenario in FAULTS.items():
            if args.only.strip().lower() in label.lower():
                run = functools.partial(measure, server, driver, scenario)
                print_row(label, *map(run, POOLS.values()))


if __name__ == "__main__":
    main()
