import contextlib
import os
from concurrent.futures import ThreadPoolExecutor

import pytest
from sqlalchemy import create_engine

from sqla_smartpool import SmartPool
from sqla_smartpool.hostlimit.lockfile import survey
from tests.processes.peer import Peer
from tests.support.postgres import Postgres
from tests.support.waiting import eventually


@pytest.fixture(scope="package")
def ten_slots():
    with Postgres(max_connections=10, superuser_reserved_connections=0) as server:
        yield server


@pytest.fixture
def peers():
    """`peers(url, **options)` starts a process, which is killed after the test."""
    with contextlib.ExitStack() as stack:

        def start(url, start="forkserver", **options):
            return stack.enter_context(contextlib.closing(Peer(url, options, start)))

        yield start


@pytest.fixture
def engines():
    """`engines(url, **options)` makes an engine in this process, closed after the test."""
    made = []

    def create(url, **options):
        made.append(create_engine(url, poolclass=SmartPool, **options))
        return made[-1]

    yield create
    for engine in made:
        engine.pool.close(timeout=1)


@pytest.fixture
def threads():
    executor = ThreadPoolExecutor(32)
    yield executor
    executor.shutdown(wait=False)


class Host:
    """Makes engines and processes that share a host limit, and shows who has its slots."""

    def __init__(self, db, directory, peers, engines):
        self.db, self.directory = db, directory
        self._peers, self._engines = peers, engines

    def options(self, limit, **options):
        return {"pool_host_limit": limit, "pool_host_dir": str(self.directory)} | options

    def peer(self, limit, driver="psycopg", **options):
        return self._peers(self.db.url(driver), **self.options(limit, **options))

    def engine(self, limit, driver="psycopg", **options):
        return self._engines(self.db.url(driver), **self.options(limit, **options))

    def holders(self):
        return {pid: n for group in survey(str(self.directory)) for pid, n in group.holders.items()}

    def waiters(self):
        return [pid for group in survey(str(self.directory)) for pid in group.waiters]

    def queue_up(self, peer, *call):
        peer.begin(*call)
        eventually(lambda: peer.pid in self.waiters())
        return peer


@pytest.fixture
def host(db, tmp_path, peers, engines):
    directory = tmp_path / "locks"
    directory.mkdir()
    os.utime(directory, (0, 0))  # A group pauses before its first slot in a fresh directory.
    return Host(db, directory, peers, engines)
