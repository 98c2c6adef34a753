"""Threads and forks on one pool, under seeded random faults. Exits non-zero if a count is off."""

import argparse
import collections
import contextlib
import gc
import itertools
import logging
import os
import random
import signal
import sys
import threading
import time
import warnings
import weakref

from sqlalchemy import create_engine, event, exc, text

from sqla_smartpool import SmartPool
from tests.faults.harness import Child, TimeLimit, in_thread, open_descriptors
from tests.support.postgres import Postgres
from tests.support.relay import Relay
from tests.support.waiting import eventually

CAP = 6
THREADS = 10
OPTIONS = {
    "pool_size": 4,
    "max_overflow": CAP - 4,
    "pool_min_idle": 2,
    "pool_timeout": 3,
    "pool_ping_after": 0.05,
    "pool_ping_timeout": 0.5,
    "pool_recycle": 3,
    "pool_overflow_linger": 0.5,
    "pool_connect_retry": 1,
    "pool_network_timeout": 2,
}
WARM_UP = 0.2  # The share of the run that fills caches, before growth is measured.
# Caches go on filling slowly with rare paths. One object kept per transaction is far more.
BLOCK_ALLOWANCE = 5000
INSERT = text("INSERT INTO tokens VALUES (:writer, :number)")
ECHO = text("SELECT CAST(:number AS int), current_setting('app.tenant', true)")
SET_TENANT = text("SET app.tenant = 'leaked'")
EXPECTED_ERRORS = (exc.DBAPIError, exc.TimeoutError)
SABOTAGES = ["slot", "cap", "lost", "doubled", "memory", "thread", "descriptor"]


class Journal:
    """One writer's record of its transactions. It grows only with those that fail."""

    def __init__(self, writer):
        self.writer = writer
        self.begun = 0
        self.committed = 0
        self.checksum = 0
        self.in_doubt = []  # The commit was sent, but no answer came.

    def transact(self, connection):
        number = self.begun = self.begun + 1
        # A read leaves a reply owed, which the next statement or the next holder travels behind.
        assert tuple(connection.execute(ECHO, {"number": number}).one()) in [
            (number, ""),
            (number, None),
        ]
        connection.rollback()
        if number % 3 == 0:
            connection.execute(SET_TENANT)
        connection.execute(INSERT, {"writer": self.writer, "number": number})
        try:
            connection.commit()
        except exc.DBAPIError:
            self.in_doubt.append(number)
            raise
        self.committed += 1
        self.checksum += number
        if number % 2:
            connection.execute(ECHO, {"number": number})

    def audit(self, db):
        """How many acknowledged rows are missing, and how many rows should not be there."""
        [(rows, distinct, certain, checksum)] = db.sql(
            """SELECT count(*), count(DISTINCT number),
                count(DISTINCT number) FILTER (WHERE number <> ALL(%(doubt)s::int[])),
                sum(DISTINCT number) FILTER (WHERE number <> ALL(%(doubt)s::int[]))
            FROM tokens WHERE writer = %(writer)s""",
            {"writer": self.writer, "doubt": self.in_doubt},
        )
        swapped = certain == self.committed and (checksum or 0) != self.checksum
        lost = max(self.committed - certain, swapped)
        return lost, rows - distinct + max(certain - self.committed, 0)


class Census:
    """Counts this process's open driver connections at each connect, without asking the pool."""

    def __init__(self, engine):
        self.pid = os.getpid()
        self.overruns = 0
        self._connections = []
        self._lock = threading.Lock()
        event.listen(engine, "connect", self._count, insert=True)

    def _count(self, connection, record):
        if os.getpid() != self.pid:
            return
        with self._lock:
            everyone = [*self._connections, weakref.ref(connection)]
            self._connections = [ref for ref in everyone if (c := ref()) and not c.closed]
            self.overruns += len(self._connections) > CAP


class Soak:
    def __init__(self, server, db, relay, arguments):
        self.server, self.db, self.relay = server, db, relay
        self.random = random.Random(arguments.seed)
        self.engine = create_engine(
            db.url(arguments.driver, tls=arguments.tls, port=relay.port),
            connect_args=db.connect_args(arguments.driver, arguments.tls),
            poolclass=SmartPool,
            **OPTIONS,
        )
        self.census = Census(self.engine)
        self.journals = [Journal(writer) for writer in range(THREADS)]
        self.writers = itertools.count(THREADS)
        self.faults = collections.Counter()
        self.audited = collections.Counter()
        self.unexpected = collections.Counter()
        self.pending = None  # What the next signal raises in the main thread.
        self.raised = self.caught = 0
        self.kept = []
        signal.signal(signal.SIGUSR1, self._on_signal)

    def run(self, seconds):
        """The main thread is the one that signals reach, so the faults come from another."""
        done = threading.Event()
        workers = [in_thread(self._write, journal, done) for journal in self.journals]
        injector = in_thread(self._inject, time.monotonic() + seconds)
        while not injector.done():
            self._read_interruptibly()
        done.set()
        for thread in [injector, *workers]:
            thread.result(60)

    @contextlib.contextmanager
    def _tolerating_faults(self):
        try:
            yield
        except EXPECTED_ERRORS:
            time.sleep(0.01)
        except Exception as error:
            self.unexpected[repr(error)[:200]] += 1

    def _write(self, journal, done):
        while not done.wait(0.002):
            with self._tolerating_faults(), self.engine.connect() as connection:
                journal.transact(connection)

    def _read_interruptibly(self):
        with self._tolerating_faults():
            try:
                try:
                    self.pending = (KeyboardInterrupt, TimeLimit, TimeoutError)[self.raised % 3]
                    connection = self.engine.raw_connection()
                    self.pending, pending = None, self.pending
                    connection.cursor().execute("SELECT 1")
                    self.pending = pending
                    connection.close()
                finally:
                    self.pending = None
            except (KeyboardInterrupt, TimeLimit, TimeoutError) as error:
                if error.args != ("soak",):
                    raise
                self.caught += 1
            except self.engine.dialect.dbapi.Error:
                time.sleep(0.01)  # The connection is left for the collector to return.

    def _on_signal(self, number, frame):
        error, self.pending = self.pending, None
        if error:
            self.raised += 1
            raise error("soak")

    def _inject(self, until):
        faults = [self.kill, self.cut, self.restart, self.silence, self.refuse, self.delay]
        faults += [self.vanish, self.nest, self.fill_server, self.change_password]
        faults += [self.drop, *[self.fork, self.signal] * 3]
        while time.monotonic() < until:
            fault, length = self.random.choice(faults), self.random.uniform(0.05, 1.2)
            fault(length)
            self.relay.heal()
            self.faults[fault.__name__] += 1
            time.sleep(length / 4)

    def kill(self, length):
        self.db.kill_backends()

    def cut(self, length):
        self.relay.cut()

    def restart(self, length):
        self.server.stop()
        time.sleep(length)
        self.server.start()

    def silence(self, length):
        self.random.choice([self.relay.silence_open, self.relay.silence_all])()
        time.sleep(length)

    def vanish(self, length):
        self.relay.drop_packets()
        time.sleep(3 * length)

    def nest(self, length):
        """Callers that each hold a connection and ask for another."""

        def take_two():
            with self._tolerating_faults(), self.engine.connect():
                time.sleep(length / 4)
                self.engine.connect().close()

        for caller in [in_thread(take_two) for _ in range(CAP)]:
            caller.result(60)

    def fill_server(self, length):
        self._with_role("CONNECTION LIMIT 2", "CONNECTION LIMIT -1", length)

    def change_password(self, length):
        self._with_role("PASSWORD 'changed'", f"PASSWORD '{self.db.password}'", length)

    def _with_role(self, change, undo, length):
        self.db.sql(f"ALTER ROLE {self.db.user} {change}")
        time.sleep(length)
        self.db.sql(f"ALTER ROLE {self.db.user} {undo}")

    def refuse(self, length):
        self.relay.refuse()
        self.relay.cut()
        time.sleep(length)

    def delay(self, length):
        self.relay.delay(length / 10)
        self.relay.delay_connects(length / 2)
        time.sleep(length)

    def drop(self, length):
        """Leave a transaction to the collector. The audit fails if its row is ever committed."""
        with self._tolerating_faults():
            cycle = [self.engine.connect()]
            cycle.append(cycle)
            cycle[0].execute(INSERT, {"writer": 0, "number": -1})
            del cycle
        gc.collect()

    def signal(self, length):
        for _ in range(10):
            signal.pthread_kill(threading.main_thread().ident, signal.SIGUSR1)
            time.sleep(length / 50)

    def fork(self, length):
        def write_at_full_cap():
            journal = Journal(writer)
            with contextlib.ExitStack() as held:
                for connection in [held.enter_context(self.engine.connect()) for _ in range(CAP)]:
                    journal.transact(connection)
            self.engine.dispose()
            return journal

        writer = next(self.writers)
        with self._tolerating_faults():
            self._audit(Child(write_at_full_cap).result())

    def _audit(self, journal):
        lost, doubled = journal.audit(self.db)
        self.audited.update(committed=journal.committed, lost=lost, doubled=doubled)

    def sabotage(self, kind):
        """Cause one thing that the soak looks for, to show that it would be seen."""
        first = "SELECT * FROM tokens WHERE writer = 0 ORDER BY number LIMIT 1"
        if kind == "slot":
            self.kept.append(self.engine.connect())
        elif kind == "cap":
            self.engine.pool.resize(max_overflow=THREADS)
        elif kind == "lost":
            self.db.sql(f"DELETE FROM tokens WHERE (writer, number) IN ({first})")
        elif kind == "doubled":
            self.db.sql(f"INSERT INTO tokens {first}")
        elif kind == "memory":
            event.listen(self.engine, "checkin", lambda *_: self.kept.append([object()]))
        elif kind == "thread":
            in_thread(threading.Event().wait)
        elif kind == "descriptor":
            self.kept.append(os.open(os.devnull, os.O_RDONLY))

    def at_rest(self):
        """Measure with the whole cap checked out, the one state that is the same every time."""
        gc.collect()
        with contextlib.ExitStack() as held:
            slots = 0
            with contextlib.suppress(exc.TimeoutError):
                while slots < CAP:
                    held.enter_context(self.engine.connect())
                    slots += 1
            with contextlib.suppress(AssertionError):
                eventually(lambda: not any(map(_is_worker, threading.enumerate())), timeout=10)
            gc.collect()
            return {
                "slots": slots,
                "blocks": sys.getallocatedblocks() - sum(len(j.in_doubt) for j in self.journals),
                "threads": threading.active_count(),
                "descriptors": open_descriptors(),
            }

    def counts(self, before, after):
        """Each count that can be off, with the most that it may be."""
        for journal in self.journals:
            self._audit(journal)
        growth = {name: after[name] - before[name] for name in after}
        return {
            "slots lost": (CAP - after["slots"], 0),
            "cap overruns": (self.census.overruns, 0),
            "committed rows lost": (self.audited["lost"], 0),
            "rows doubled, or stored without a commit": (self.audited["doubled"], 0),
            "interruptions swallowed": (self.raised - self.caught, 0),
            "unexpected errors": (self.unexpected.total(), 0),
            "growth in memory blocks": (growth["blocks"], BLOCK_ALLOWANCE),
            "growth in threads": (growth["threads"], 0),
            "growth in descriptors": (growth["descriptors"], 0),
        }


def _is_worker(thread):
    return thread.name == "smartpool-worker"


def parse_arguments():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=600)
    parser.add_argument("--seed", type=int, default=1, help="fixes the faults, not the timing")
    parser.add_argument("--driver", choices=["psycopg", "psycopg2"], default="psycopg")
    parser.add_argument("--tls", action="store_true")
    parser.add_argument(
        "--sabotage", choices=SABOTAGES, nargs="+", default=[], help="show that a check can fail"
    )
    arguments = parser.parse_args()
    if not arguments.seconds > 0:
        parser.error("--seconds must be more than 0")
    return arguments


def main():
    arguments = parse_arguments()
    logging.getLogger("sqlalchemy.pool").setLevel(logging.CRITICAL)
    logging.getLogger("psycopg").setLevel(logging.CRITICAL)
    warnings.filterwarnings("ignore", ".*is multi-threaded, use of fork")
    with Postgres() as server, server.database() as db, Relay(server.host, server.port) as relay:
        db.sql("CREATE TABLE tokens (writer int, number int); CREATE INDEX ON tokens (writer)")
        soak = Soak(server, db, relay, arguments)
        soak.at_rest()  # The first connect, which would not be retried.
        soak.run(arguments.seconds * WARM_UP)
        before = soak.at_rest()
        for kind in arguments.sabotage:
            soak.sabotage(kind)
        soak.run(arguments.seconds * (1 - WARM_UP))
        counts = soak.counts(before, soak.at_rest())
        soak.engine.pool.close(timeout=0)

    kinds = ", ".join(f"{count} {name}" for name, count in sorted(soak.faults.items()))
    print(f"faults injected: {soak.faults.total()} ({kinds})")
    print(f"transactions committed: {soak.audited['committed']}")
    print(f"interruptions raised: {soak.raised}")
    for name, (count, most) in counts.items():
        print(f"{name}: {count}" + (f"  FAILED (at most {most})" if count > most else ""))
    for error, count in soak.unexpected.most_common(5):
        print(f"  {count} x {error}")
    if not soak.audited["committed"]:
        return "Nothing was committed, so the run shows nothing."
    return int(any(count > most for count, most in counts.values()))


if __name__ == "__main__":
    sys.exit(main())
