import json
import os
import subprocess
import sys
from dataclasses import dataclass, field
from pathlib import Path

import pytest
from sqlalchemy import create_engine

from sqla_smartpool import SmartPool
from tests.drivers.conftest import pytest_pyfunc_call, rig, shared_database  # noqa: F401
from tests.support.postgres import Postgres
from tests.support.relay import Relay

ROOT = Path(__file__).parents[2]
LINKS = ["psycopg-tls", "psycopg2-plain", "psycopg-plain", "psycopg2-tls"]
NOTES = "CREATE TABLE notes (id serial PRIMARY KEY, token text)"


@dataclass
class Link:
    """One way to reach the database: a driver, with TLS or without."""

    db: object
    driver: str
    tls: bool
    engines: list = field(default_factory=list)

    def url(self, via=None, **overrides):
        return self.db.url(self.driver, tls=self.tls, port=via and via.port, **overrides)

    def engine(self, via=None, *, url=None, **options):
        """`via` is a relay, or another server that has the same database."""
        engine = create_engine(
            url or self.url(via),
            poolclass=SmartPool,
            connect_args=self.db.connect_args(self.driver, self.tls),
            **options,
        )
        self.engines.append(engine)
        return engine

    def run(self, program, *arguments):
        url = self.url().render_as_string(hide_password=False)
        return _run_program(url, self.db.connect_args(self.driver, self.tls), program, *arguments)


def _run_program(url, connect_args, program, *arguments):
    """Run a module of `programs`, which must succeed silently, and return what it printed."""
    target = json.dumps({"url": url, "connect_args": connect_args})
    done = subprocess.run(
        [sys.executable, "-m", f"tests.faults.programs.{program}", *arguments],
        cwd=ROOT,
        env=os.environ | {"SMARTPOOL_TEST_TARGET": target},
        capture_output=True,
        text=True,
        timeout=110,
    )
    assert (done.returncode, done.stderr) == (0, ""), done.stderr
    return json.loads(done.stdout)


@pytest.fixture
def run_program():
    return _run_program


def _link(db, name):
    driver, transport = name.split("-")
    link = Link(db, driver, tls=transport == "tls")
    yield link
    for engine in link.engines:
        engine.pool.close(timeout=0)


@pytest.fixture(params=LINKS)
def link(db, request):
    yield from _link(db, request.param)


@pytest.fixture(params=LINKS[:2])
def slow_link(db, request):
    """For tests that sit out a timeout: each driver once, and TLS once."""
    yield from _link(db, request.param)


@pytest.fixture(scope="session")
def shared_db(postgres):
    with postgres.database() as database:
        database.sql(NOTES)
        yield database


@pytest.fixture
def db(shared_db):
    """Emptying a database is much quicker than making one."""
    yield shared_db
    shared_db.sql(
        "SELECT pg_terminate_backend(pid) FROM pg_stat_activity WHERE usename = %(user)s;"
        f"TRUNCATE notes; ALTER ROLE {shared_db.user} CONNECTION LIMIT -1",
        {"user": shared_db.user},
    )


@pytest.fixture(scope="session")
def shared_relay(postgres):
    with Relay(postgres.host, postgres.port) as relay:
        yield relay


@pytest.fixture
def relay(shared_relay, postgres):
    """Its counters run on from test to test."""
    yield shared_relay
    shared_relay.cut()
    shared_relay.heal()
    shared_relay.retarget(postgres.host, postgres.port)


@pytest.fixture(scope="session")
def shared_twin(shared_db):
    with Postgres() as server:
        server.sql(f"CREATE ROLE {shared_db.user} LOGIN PASSWORD %s", [shared_db.password])
        server.sql(f"CREATE DATABASE {shared_db.name} OWNER {shared_db.user}")
        server.sql(f"SET ROLE {shared_db.user}; {NOTES}", database=shared_db.name)
        yield server


@pytest.fixture
def twin(shared_twin, db):
    """A second server with the same user and database, which a test may stop or demote."""
    yield shared_twin
    shared_twin.start()
    shared_twin.sql("ALTER SYSTEM RESET default_transaction_read_only")
    shared_twin.sql("SELECT pg_reload_conf(); DELETE FROM notes", database=db.name)
