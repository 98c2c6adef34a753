"""A child never uses, resets or closes what it inherited, with fork hooks or without."""

import gc
import multiprocessing
import os
import threading

import pytest
from sqlalchemy import create_engine, event, exc

from sqla_smartpool import InheritedConnectionError, SmartPool
from tests.drivers.rig import on_network_drivers, with_and_without_tls
from tests.faults.harness import FORKS, PATIENCE, Child, ask, backend, fill, in_thread
from tests.support.waiting import eventually

pytestmark = pytest.mark.filterwarnings("ignore:.*is multi-threaded, use of fork")
each_fork = pytest.mark.parametrize("fork", FORKS)
REFUSED_ACTS = {"leaves the block", "executes", "uses a session"}


def assert_transaction_untouched(trials):
    assert trials.keys() > REFUSED_ACTS
    untouched = {"committed": False, "rolled back": False, "connections kept": True}
    assert trials == {
        act: untouched | {"child": "refused" if act in REFUSED_ACTS else "fine"} for act in trials
    }


@each_fork
def test_each_process_gets_its_own_replies_and_backends(slow_link, fork):
    seen = slow_link.run("forked_tokens", fork)

    assert [process["own replies"] for process in seen["processes"]] == [500] * 5
    backends = [backend for process in seen["processes"] for backend in process["backends"]]
    assert len(backends) == len(set(backends))
    assert seen["parent kept its connections"]


@each_fork
def test_no_child_ends_its_parents_transaction(link, fork):
    assert_transaction_untouched(link.run("forked_transaction", fork))


@each_fork
def test_no_child_ends_its_parents_sqlite_transaction(run_program, tmp_path, fork):
    url = f"sqlite:///{tmp_path / 'notes.db'}"
    engine = create_engine(url, poolclass=SmartPool)
    with engine.begin() as connection:
        connection.exec_driver_sql("CREATE TABLE notes (id integer PRIMARY KEY)")
    engine.dispose()

    assert_transaction_untouched(run_program(url, {}, "forked_transaction", fork))


def test_a_thousand_forks_of_a_busy_parent(link):
    """A quarter of them on each link."""
    seen = link.run("fork_storm", "250")

    assert seen == {"children with the full cap": 250, "every thread worked": True}


@pytest.mark.parametrize("name", ["first_connect", "connect"])
def test_fork_during_the_first_connects_listeners(link, name):
    engine = link.engine(pool_size=2, max_overflow=0)
    parent, entered, forked = os.getpid(), threading.Event(), threading.Event()

    @event.listens_for(engine, name, insert=True)
    def stall(connection, record):
        if os.getpid() == parent:
            entered.set()
            forked.wait(PATIENCE)

    def in_child():
        return fill(engine, 2), engine.dialect.server_version_info

    parents = in_thread(fill, engine, 2)
    assert entered.wait(PATIENCE)
    child = Child(in_child)
    forked.set()

    backends, version = child.result()
    assert len(backends | parents.result(PATIENCE)) == 4
    assert version == engine.dialect.server_version_info


def test_child_of_an_exhausted_pool_has_the_full_cap(link):
    engine = link.engine(pool_size=2, max_overflow=0)
    with engine.connect() as first, engine.connect() as second:
        waiter = in_thread(fill, engine, 1)
        eventually(lambda: engine.pool.stats().waiting)
        childs = Child(fill, engine, 2).result()
        parents = {backend(first), backend(second)}

    assert len(childs | parents) == 4
    assert waiter.result(PATIENCE) <= parents


def test_grandchild_leaves_both_ancestors_alone(link):
    engine = link.engine(pool_size=1, max_overflow=0)

    def descend(generations):
        with engine.connect() as connection:
            own = backend(connection)
            below = Child(descend, generations - 1).result() if generations else []
            assert backend(connection) == own
        return [own, *below]

    assert len(set(descend(2))) == 3


def test_cursor_from_before_the_fork_cannot_reach_the_server(link):
    engine = link.engine()
    with engine.connect() as connection:
        connection.exec_driver_sql("INSERT INTO notes DEFAULT VALUES")
        cursor = connection.connection.cursor()

        def commit():
            with pytest.raises(engine.dialect.dbapi.Error):
                cursor.execute("COMMIT")

        Child(commit).result()

        assert ask(connection, "SELECT count(*) FROM notes") == 1
        assert link.db.sql("SELECT count(*) FROM notes") == [(0,)]


def test_multiprocessing_worker(link):
    engine = link.engine(pool_size=2, max_overflow=0)
    parents = fill(engine, 2)

    def work():
        assert fill(engine, 2).isdisjoint(parents)
        engine.dispose()

    worker = multiprocessing.get_context("fork").Process(target=work, daemon=True)
    worker.start()
    worker.join(PATIENCE)

    assert worker.exitcode == 0
    assert fill(engine, 2) == parents


def test_inherited_connection_closed_in_the_child_stays_out_of_its_pool(link):
    engine = link.engine(pool_size=2, max_overflow=0)

    def close_inherited():
        own = fill(engine, 2)
        inherited.close()
        assert engine.pool.stats().idle == 2
        return fill(engine, 2) == own

    with engine.connect() as inherited:
        assert Child(close_inherited).result()


@on_network_drivers
@with_and_without_tls
def test_on_every_driver_a_child_leaves_its_parents_connections_alone(rig, tls):
    rig.db.sql("DROP TABLE IF EXISTS jobs")
    rig.db.sql("CREATE TABLE jobs (id int)")
    engine = rig.engine(tls=tls, pool_size=2, max_overflow=0, pool_pre_ping=False)
    parents = rig.fill(engine, 2)

    def child():
        own = rig.fill(engine, 2)
        with pytest.raises((InheritedConnectionError, exc.StatementError), match="before a fork"):
            rig.backend(held)
        held.close()
        engine.dispose()
        gc.collect(1)
        return list(own)

    with engine.connect() as held:
        held.exec_driver_sql("INSERT INTO jobs VALUES (1)")
        assert len(set(Child(rig.drive, child).result()) - parents) == 2
        assert rig.db.sql("SELECT id FROM jobs") == []
        held.commit()

    assert rig.db.sql("SELECT id FROM jobs") == [(1,)]
    assert rig.fill(engine, 2) == parents
