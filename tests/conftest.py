import contextlib
import os

import pytest
import sqlalchemy

from tests.support.mariadb import MariaDB
from tests.support.pgbouncer import PgBouncer
from tests.support.postgres import Postgres
from tests.support.process import find_binary
from tests.support.relay import Relay


@pytest.fixture(scope="session")
def postgres():
    """The server that tests share. To restart or configure one, use `own_postgres`."""
    with Postgres() as server:
        yield server


@pytest.fixture
def db(postgres):
    with postgres.database() as database:
        yield database


@pytest.fixture
def own_postgres():
    """`own_postgres(**settings)` starts a server for this test alone."""
    with contextlib.ExitStack() as servers:
        yield lambda **settings: servers.enter_context(Postgres(**settings))


@pytest.fixture
def relay(postgres):
    """Connect through it with `db.url(port=relay.port)`."""
    with Relay(postgres.host, postgres.port) as relay:
        yield relay


@pytest.fixture
def pgbouncer():
    """`pgbouncer(db, pool_mode="transaction", **settings)` starts one for this test."""
    skip_without("pgbouncer")
    with contextlib.ExitStack() as servers:
        yield lambda *args, **settings: servers.enter_context(PgBouncer(*args, **settings))


@pytest.fixture(scope="session")
def mariadb():
    skip_without("mariadbd")
    with MariaDB() as server:
        yield server


@pytest.fixture
def own_mariadb():
    """`own_mariadb(**settings)` starts a server for this test alone."""
    skip_without("mariadbd")
    with contextlib.ExitStack() as servers:
        yield lambda **settings: servers.enter_context(MariaDB(**settings))


def skip_without(binary):
    if find_binary(binary) is None:
        pytest.skip(f"{binary} is not installed")


def pytest_report_header():
    return f"SQLAlchemy {sqlalchemy.__version__}"


def pytest_sessionfinish(session):
    if os.environ.get("SMARTPOOL_FAIL_ON_SKIP") == "1":
        reporter = session.config.pluginmanager.get_plugin("terminalreporter")
        if reporter and reporter.stats.get("skipped"):
            reporter.write_line("\nSMARTPOOL_FAIL_ON_SKIP is set, so skips fail the run", red=True)
            session.exitstatus = session.exitstatus or pytest.ExitCode.TESTS_FAILED
