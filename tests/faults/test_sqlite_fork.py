"""A row that a forked child has committed to an SQLite file stays, whatever its parent does."""

import asyncio
import contextlib
import multiprocessing
import sqlite3

import pytest
from sqlalchemy import create_engine
from sqlalchemy.exc import OperationalError
from sqlalchemy.ext.asyncio import create_async_engine
from sqlalchemy.util import greenlet_spawn

from sqla_smartpool import InheritedConnectionError, SmartPool
from tests.faults.harness import PATIENCE, Child, ask, in_thread

pytestmark = pytest.mark.filterwarnings("ignore:.*is multi-threaded, use of fork")
FORK = multiprocessing.get_context("fork")


@pytest.fixture
def path(tmp_path):
    return tmp_path / "notes.db"


def make_engine(path, mode, create=create_engine, driver="pysqlite"):
    with contextlib.closing(sqlite3.connect(path)) as setup:
        setup.executescript(
            f"PRAGMA journal_mode = {mode}; CREATE TABLE notes (author);"
            "INSERT INTO notes VALUES ('old'), ('old'), ('old')"
        )
    return create(f"sqlite+{driver}:///{path}", poolclass=SmartPool, connect_args={"timeout": 0})


def rows_by(author, path):
    with contextlib.closing(sqlite3.connect(path)) as fresh:
        assert fresh.execute("PRAGMA integrity_check").fetchall() == [("ok",)]
        return fresh.execute("SELECT count(*) FROM notes WHERE author = ?", [author]).fetchone()[0]


def commit(engine, author, count):
    """How many of `count` commits were reported to have succeeded."""
    committed = 0
    for _ in range(count):
        with contextlib.suppress(InheritedConnectionError, OperationalError):
            with engine.begin() as connection:
                connection.exec_driver_sql("INSERT INTO notes VALUES (?)", (author,))
            committed += 1
    return committed


def commit_around(engine, meanwhile, *, child_disposes=False, run=lambda work: work()):
    """A child commits ten rows, its parent does `meanwhile`, and the child commits ten more."""
    halfway, go_on = FORK.Event(), FORK.Event()

    def work():
        if child_disposes:
            engine.dispose()
        committed = commit(engine, "child", 10)
        halfway.set()
        assert go_on.wait(PATIENCE)
        return committed + commit(engine, "child", 10)

    child = Child(run, work)
    assert halfway.wait(PATIENCE)
    meanwhile()
    go_on.set()
    return child.result()


@pytest.mark.parametrize("child_disposes", [False, True])
@pytest.mark.parametrize("mode", ["wal", "delete"])
@pytest.mark.parametrize("parent", ["idle", "holding", "reading", "writing", "on another thread"])
def test_no_committed_row_is_lost(path, mode, parent, child_disposes):
    engine = make_engine(path, mode)
    held = in_thread(engine.connect).result() if parent == "on another thread" else engine.connect()
    result = held.exec_driver_sql("SELECT * FROM notes")
    if parent != "reading":
        result.close()
    if parent == "writing":
        held.exec_driver_sql("INSERT INTO notes VALUES ('parent')")
    if parent == "idle":
        held.close()

    def finish():
        result.close()
        if parent == "writing":
            held.commit()
        held.close()
        engine.dispose()

    committed = commit_around(engine, finish, child_disposes=child_disposes)

    assert rows_by("child", path) == committed
    assert rows_by("parent", path) == (parent == "writing")
    if parent in ("idle", "holding"):
        assert committed == 20


def test_nor_with_aiosqlite(path):
    def run(work):
        return asyncio.run(greenlet_spawn(work))

    engine = make_engine(path, "wal", create_async_engine, "aiosqlite").sync_engine
    run(lambda: commit(engine, "parent", 1))

    assert commit_around(engine, lambda: run(engine.dispose), run=run) == 20
    assert rows_by("child", path) == 20


def test_a_child_that_cannot_write_safely_can_read_and_is_told_why(path):
    engine = make_engine(path, "wal")

    def work():
        with engine.connect() as connection:
            with pytest.raises(InheritedConnectionError, match="before the fork"):
                connection.exec_driver_sql("DELETE FROM notes")
            return ask(connection, "SELECT count(*) FROM notes")

    with engine.connect() as held, held.exec_driver_sql("SELECT * FROM notes"):
        assert Child(work).result() == 3


def test_a_late_child_leaves_the_log_of_its_sibling_alone(path):
    engine = make_engine(path, "wal")
    commit(engine, "parent", 1)
    go_on = FORK.Event()
    late = Child(lambda: go_on.wait(PATIENCE) and commit(engine, "late", 1))
    engine.dispose()
    assert Child(commit, engine, "sibling", 5).result() == 5  # It exits with its log unmerged.
    go_on.set()

    assert late.result() == 1
    assert (rows_by("sibling", path), rows_by("late", path)) == (5, 1)
