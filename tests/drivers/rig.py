"""Lets one synchronous test body drive a threaded engine or an async one.

An async driver's body runs in SQLAlchemy's greenlet bridge, on `async_engine.sync_engine`.
"""

import asyncio
import contextlib
import functools
import secrets
import threading
import time
from concurrent.futures import Future, ThreadPoolExecutor
from contextvars import copy_context
from importlib.util import find_spec

import pytest
import uvloop
from sqlalchemy import URL, create_engine, event
from sqlalchemy.ext.asyncio import AsyncEngine, create_async_engine
from sqlalchemy.util import await_only, greenlet_spawn

from sqla_smartpool import PoolTimeoutError, SmartPool
from tests.support.waiting import aeventually, eventually

PATIENCE = 30


class Rig:
    """A driver, a database for it, and the engines that a test has made on them."""

    def __init__(self, name, driver, db):
        self.name, self.driver, self.db = name, driver, db
        self.engines = []

    def __repr__(self):
        return f"<{self.name}>"

    def engine(self, *, url=None, relay=None, tls=False, login=None, connect_args=None, **options):
        """`poolclass=None` gives the stock pool, as a control."""
        url = url or self.db.url(self.driver, tls=tls, port=relay and relay.port, **login or {})
        connect_args = self.db.connect_args(self.driver, tls) | (connect_args or {})
        engine = self._create(url, connect_args=connect_args, **{"poolclass": SmartPool} | options)
        self.engines.append(engine)
        return engine

    def run(self, body):
        def body_then_dispose():
            try:
                return body()
            except BaseException:
                print(f"Failed on {self.name}")
                raise
            finally:
                for engine in self.engines:
                    engine.dispose()

        return self.drive(body_then_dispose)

    def backend(self, connection):
        """What the server calls this connection. It takes a round trip."""
        if connection.dialect.name == "sqlite":
            connection.exec_driver_sql("SELECT 1")
            return connection.info.setdefault("backend", secrets.token_hex())
        function = "pg_backend_pid" if connection.dialect.name == "postgresql" else "connection_id"
        return connection.exec_driver_sql(f"SELECT {function}()").scalar()

    def use(self, engine):
        with engine.connect() as connection:
            return self.backend(connection)

    def fill(self, engine, count):
        """Hold this many connections at once, return them, and give their backends."""
        with contextlib.ExitStack() as held:
            return {self.backend(held.enter_context(engine.connect())) for _ in range(count)}

    def use_patiently(self, engine):
        """For a `pool_timeout` so short that a busy machine may not connect within it."""

        def attempt():
            with contextlib.suppress(PoolTimeoutError):
                return self.use(engine)

        return self.eventually(attempt)

    def note_callers(self, engine, *events):
        """A list that gains the thread or task in which each of these events fires."""
        callers = []
        for name in events:
            event.listen(engine, name, lambda *_: callers.append(self.caller()))
        return callers

    def expect_backends(self, count):
        self.eventually(lambda: len(self.db.backends()) == count)


class ThreadRig(Rig):
    _create = staticmethod(create_engine)
    sleep = staticmethod(time.sleep)
    eventually = staticmethod(eventually)
    caller = staticmethod(threading.current_thread)

    def drive(self, body):
        return body()

    def spawn(self, work, *args):
        future = Future()

        def run():
            try:
                future.set_result(work(*args))
            except BaseException as error:
                future.set_exception(error)

        threading.Thread(target=copy_context().run, args=(run,), daemon=True).start()
        return future

    def join(self, future):
        return future.result(PATIENCE)

    def blocking(self, work):
        return work()


class AsyncioRig(Rig):
    run_loop = staticmethod(asyncio.run)
    caller = staticmethod(asyncio.current_task)

    @staticmethod
    def _create(url, **options):
        return create_async_engine(url, **options).sync_engine

    def async_engine(self, **options):
        return AsyncEngine(self.engine(**options))

    def drive(self, body):
        return self.run_loop(greenlet_spawn(body))

    def sleep(self, seconds):
        await_only(asyncio.sleep(seconds))

    def eventually(self, predicate):
        __tracebackhide__ = True
        in_bridge = functools.wraps(predicate)(lambda: greenlet_spawn(predicate))
        return await_only(aeventually(in_bridge))

    def spawn(self, work, *args):
        return asyncio.create_task(greenlet_spawn(work, *args))

    def join(self, task):
        return await_only(asyncio.wait_for(task, PATIENCE))

    def blocking(self, work):
        """Run something slow, such as a server's restart, while the loop goes on."""
        return await_only(asyncio.to_thread(work))


class UvloopRig(AsyncioRig):
    run_loop = staticmethod(uvloop.run)


class SQLiteFile:
    """As much of a server's database as makes sense for a file."""

    def __init__(self, path):
        self.path = path

    def url(self, driver, *, tls=False, port=None, database=None):
        return URL.create(f"sqlite+{driver}", database=database or str(self.path))

    def connect_args(self, driver, tls=False):
        return {"check_same_thread": False}


# By the name in a test's id: the server, SQLAlchemy's name for the driver, and how it runs.
RIGS = {
    "psycopg": ("postgres", "psycopg", ThreadRig),
    "psycopg2": ("postgres", "psycopg2", ThreadRig),
    "pg8000": ("postgres", "pg8000", ThreadRig),
    "psycopg_async": ("postgres", "psycopg", AsyncioRig),
    "asyncpg": ("postgres", "asyncpg", AsyncioRig),
    "asyncpg_uvloop": ("postgres", "asyncpg", UvloopRig),
    "pymysql": ("mariadb", "pymysql", ThreadRig),
    "mysqlclient": ("mariadb", "mysqldb", ThreadRig),
    "aiomysql": ("mariadb", "aiomysql", AsyncioRig),
    "sqlite": (None, "pysqlite", ThreadRig),
    "aiosqlite": (None, "aiosqlite", AsyncioRig),
}


def served_by(*servers):
    return [name for name, (server, _, _) in RIGS.items() if server in servers]


def make_rig(name, db):
    _, driver, kind = RIGS[name]
    return kind(name, driver, db)


@contextlib.contextmanager
def rigs_for(kind, server):
    """A rig, with a database of its own, for each installed driver of this kind of server."""
    names = [name for name in served_by(kind) if name != "mysqlclient" or find_spec("MySQLdb")]
    with contextlib.ExitStack() as databases:
        yield [make_rig(name, databases.enter_context(server.database())) for name in names]


def side_by_side(rigs, body):
    """Run `body(rig)` on all at once, for cases that spend their time waiting."""
    with ThreadPoolExecutor(len(rigs)) as threads:
        for run in [threads.submit(rig.run, functools.partial(body, rig)) for rig in rigs]:
            run.result()


def on(names):
    return pytest.mark.parametrize("rig", names, indirect=True)


on_every_driver = on(list(RIGS))
on_network_drivers = on(served_by("postgres", "mariadb"))
on_postgres_drivers = on(served_by("postgres"))
on_in_process_drivers = on(served_by(None))
with_and_without_tls = pytest.mark.parametrize("tls", [False, True], ids=["plain", "tls"])
on_each_server = pytest.mark.parametrize("kind", ["postgres", "mariadb"])
