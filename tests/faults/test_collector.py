"""A connection dropped without close() comes back, wherever the collector finds it."""

import gc

import pytest
from sqlalchemy.orm import Session

from tests.faults.harness import PATIENCE, ask, assert_full_capacity, backend, in_thread
from tests.support.waiting import eventually

COLLECTORS = {
    "this thread": lambda pool: gc.collect(0),
    "another thread": lambda pool: in_thread(gc.collect, 0).result(PATIENCE),
    "inside the lock": lambda pool: in_thread(pool._manager.read, lambda: gc.collect(0)).result(
        PATIENCE
    ),
}


@pytest.fixture
def manual_collection():
    """All that the test makes stays in the youngest generation, which is quick to collect."""
    gc.disable()
    yield
    gc.enable()


def drop_in_a_cycle(holder, connection):
    connection.exec_driver_sql("INSERT INTO notes DEFAULT VALUES")
    cycle = [holder]
    cycle.append(cycle)
    return backend(connection)


def drop_connection(engine):
    connection = engine.connect()
    return drop_in_a_cycle(connection, connection)


def drop_session(engine):
    session = Session(engine)
    return drop_in_a_cycle(session, session.connection())


@pytest.mark.usefixtures("manual_collection")
@pytest.mark.parametrize("where", COLLECTORS)
@pytest.mark.parametrize("drop", [drop_connection, drop_session])
def test_dropped_connection_is_rolled_back_and_goes_to_the_waiter(link, drop, where):
    engine = link.engine(pool_size=1, max_overflow=0)
    dropped = drop(engine)
    waiter = in_thread(engine.connect)
    eventually(lambda: engine.pool.stats().waiting)

    COLLECTORS[where](engine.pool)

    with waiter.result(PATIENCE) as connection:
        assert backend(connection) == dropped
        assert ask(connection, "SELECT count(*) FROM notes") == 0


def test_collections_at_any_moment_lose_no_slot(link):
    engine = link.engine(pool_size=4, max_overflow=0)
    assert_full_capacity(engine)

    def drop_many():
        for _ in range(25):
            drop_connection(engine)

    def collect_until_done():
        gc.collect()
        # The call does nothing while another thread, such as the timer, is mid-collection.
        return all(thread.done() for thread in threads) and not engine.pool.checkedout()

    thresholds = gc.get_threshold()
    gc.freeze()  # A full collection now sees only new objects, so it can run all the time.
    gc.set_threshold(5, 1, 1)
    try:
        threads = [in_thread(drop_many) for _ in range(3)]
        eventually(collect_until_done)
    finally:
        gc.set_threshold(*thresholds)
        gc.unfreeze()

    for thread in threads:
        thread.result()
    assert_full_capacity(engine)
    assert link.db.sql("SELECT count(*) FROM notes") == [(0,)]
