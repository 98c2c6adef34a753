"""The server restarts, or ends the pool's sessions."""

import itertools
import threading

from sqlalchemy.exc import DBAPIError

from tests.faults.harness import PATIENCE, assert_full_capacity, fill, in_thread, next_backend
from tests.support.waiting import eventually

THREADS = 6


def test_restart_under_load_fails_only_transactions_in_flight(link, twin):
    engine = link.engine(twin, pool_size=4, max_overflow=0, pool_connect_retry=PATIENCE)
    tokens, done = itertools.count(), threading.Event()
    committed, failed = [], []

    def work():
        while not done.is_set():
            token = next(tokens)
            with engine.connect() as connection:  # An error here fails the test.
                try:
                    connection.exec_driver_sql(f"INSERT INTO notes (token) VALUES ({token})")
                    connection.commit()
                    committed.append(token)
                except DBAPIError:
                    failed.append(token)

    workers = [in_thread(work) for _ in range(THREADS)]
    try:
        eventually(lambda: len(committed) > 20)
        twin.stop()
        eventually(lambda: engine.pool.stats().waiting == THREADS)
        before = len(committed)
        twin.start()
        eventually(lambda: len(committed) > before + 20)
    finally:
        done.set()
    for worker in workers:
        worker.result(PATIENCE)

    stored = [int(token) for (token,) in twin.sql("SELECT token FROM notes", database=link.db.name)]
    assert len(failed) <= 4  # One for each connection.
    assert sorted(token for token in stored if token not in failed) == sorted(committed)
    assert_full_capacity(engine)


def test_first_checkout_after_a_restart_succeeds(slow_link, twin):
    engine = slow_link.engine(twin, pool_size=10, max_overflow=0)
    fill(engine, 10)

    twin.restart()

    assert next_backend(engine)  # In a container, it may have the pid of an old one.
    assert engine.pool.stats().connects > 10
    assert engine.pool.stats().connect_failures == 0
    assert_full_capacity(engine)


def test_killed_connections_are_noticed_however_recently_they_were_used(link):
    engine = link.engine(pool_size=4, max_overflow=0, pool_ping_after=3600)
    fill(engine, 4)

    killed = link.db.kill_backends()

    assert fill(engine, 4).isdisjoint(killed)


def test_spares_come_back_after_an_outage_with_no_checkout(link, relay):
    engine = link.engine(relay, pool_min_idle=2, pool_keepalive=0.05)
    engine.pool.warm()
    lost = link.db.backends()

    relay.refuse()
    relay.cut()
    eventually(lambda: engine.pool.stats().connect_failures)
    relay.heal()

    eventually(lambda: len(link.db.backends() - lost) == engine.pool.stats().idle == 2)
