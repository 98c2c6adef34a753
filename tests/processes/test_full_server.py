"""With no settings, a server that has no room means a wait and not an error."""

import contextlib
import os
import tempfile
from pathlib import Path

import psycopg
import pytest
from sqlalchemy import exc, text

from sqla_smartpool import PoolClosedError
from tests.support.postgres import Postgres
from tests.support.process import find_binary
from tests.support.waiting import eventually

TASK = "SELECT pg_sleep(0.1)"
LANGUAGES = [
    "de_DE",
    "es_ES",
    "fr_FR",
    "it_IT",
    "ja_JP",
    "ko_KR",
    "ru_RU",
    "sv_SE",
    "uk_UA",
    "zh_CN",
]


def test_sixty_processes_finish_on_ten_slots(ten_slots, peers):
    with ten_slots.database() as db:
        refusals = ten_slots.log().count("too many clients")
        assert peers(db.url()).fork_tasks(60, TASK) == 0
        assert ten_slots.log().count("too many clients") > refusals


def assert_waits(holder, waiter, refusals):
    """On a server with room for one, the second process is refused, retries and gets in."""
    holder.run("SELECT 1")
    before = refusals()
    waiter.begin("run_many", "SELECT 1", 1, 1)
    eventually(lambda: refusals() >= before + 2 or waiter.is_done())
    holder.kill()
    assert waiter.result().connect_failures >= 2


@pytest.mark.parametrize("driver", ["psycopg", "psycopg2", "asyncpg", "pg8000"])
@pytest.mark.parametrize("limited", ["role", "database"])
def test_postgres_connection_limit(db, peers, limited, driver):
    db.server.sql(f"ALTER {limited} {db.name} CONNECTION LIMIT 1")
    refusal = f'too many connections for {limited} "{db.name}"'
    waiter = peers(db.url(driver), connect_args=db.connect_args(driver))
    assert_waits(peers(db.url()), waiter, lambda: db.server.log().count(refusal))


@pytest.mark.parametrize("driver", ["pymysql", "aiomysql"])
def test_mysql_user_limit(mariadb, peers, driver):
    def refusals():
        return int(mariadb.sql("SHOW GLOBAL STATUS LIKE 'Aborted_connects'")[0][1])

    with mariadb.database(connection_limit=1) as db:
        assert_waits(peers(db.url()), peers(db.url(driver)), refusals)


def test_mysql_server_limit(own_mariadb, peers):
    server = own_mariadb(max_connections=10)
    with server.database() as db:
        assert peers(db.url()).fork_tasks(25, "SELECT sleep(0.3)") == 0
        assert int(server.sql("SHOW GLOBAL STATUS LIKE 'Aborted_connects'")[0][1]) > 0


@pytest.mark.parametrize("driver", ["psycopg", "psycopg2", "asyncpg"])
def test_pgbouncer_client_limit(db, pgbouncer, peers, driver):
    pooler = pgbouncer(db, max_client_conn=1)
    holder, waiter = peers(pooler.url()), peers(pooler.url(driver))
    assert_waits(holder, waiter, lambda: pooler.log().count("error: no more connections allowed"))


@pytest.fixture(scope="module")
def translated():
    """A server for which every language's locale exists: each is C.utf8 by another name."""
    plain = Path("/usr/lib/locale/C.utf8")
    if not plain.is_dir() or not find_binary("initdb"):
        pytest.skip("needs glibc's C.utf8 locale and a local Postgres")
    with tempfile.TemporaryDirectory() as locales, pytest.MonkeyPatch.context() as patch:
        os.chmod(locales, 0o755)
        for language in LANGUAGES:
            Path(locales, f"{language}.utf8").symlink_to(plain)
        patch.setenv("LOCPATH", locales)
        patch.delenv("LANGUAGE", raising=False)
        patch.setattr("tests.support.postgres.docker_answers", lambda: False)
        with Postgres(max_connections=3, superuser_reserved_connections=1, ssl="off") as server:
            patch.undo()
            yield server


@pytest.mark.parametrize("language", LANGUAGES)
def test_refusals_in_another_language(translated, engines, threads, language):
    def assert_retried():
        engine = engines(db.url(), pool_timeout=20)
        checkout = threads.submit(engine.connect)
        eventually(lambda: engine.pool.stats().connect_failures >= 2 or checkout.done())
        engine.pool.close()
        assert isinstance(checkout.exception(), PoolClosedError), checkout.exception()

    with translated.database() as db, contextlib.ExitStack() as held:
        admin = held.enter_context(translated._connect(None))
        admin.execute(f"ALTER SYSTEM SET lc_messages = '{language}.utf8'")
        admin.execute("SELECT pg_reload_conf()")

        def is_translated():
            with pytest.raises(psycopg.DataError) as caught:
                admin.execute("SELECT 1 / 0")
            return "division by zero" not in str(caught.value)

        if admin.execute("SELECT 1 FROM pg_config WHERE setting ~ 'enable-nls'").rowcount == 0:
            pytest.skip("this Postgres has no translations")
        eventually(is_translated)
        for limited in ("ROLE", "DATABASE"):
            admin.execute(f"ALTER {limited} {db.name} CONNECTION LIMIT 0")
            assert_retried()
            admin.execute(f"ALTER {limited} {db.name} CONNECTION LIMIT -1")
        for _ in ("only the reserved slot is left", "no slot is left"):
            held.enter_context(eventually(lambda: superuser_connection(translated)))
            assert_retried()


def superuser_connection(server):
    with contextlib.suppress(psycopg.OperationalError):  # A refused backend is still exiting.
        return server._connect(None)


def test_the_servers_own_error_comes_out_at_the_deadline(postgres, engines):
    with postgres.database(connection_limit=0) as db:
        engine = engines(db.url(), pool_timeout=1)
        with pytest.raises(exc.OperationalError, match="too many connections"):
            engine.connect()


def test_a_refused_waiter_takes_a_connection_returned_in_its_process(postgres, engines, threads):
    with postgres.database(connection_limit=1) as db:
        engine = engines(db.url())
        with engine.connect() as connection:
            backend = connection.scalar(text("SELECT pg_backend_pid()"))
            checkout = threads.submit(engine.connect)
            eventually(lambda: engine.pool.stats().connect_failures)
        with checkout.result() as connection:
            assert connection.scalar(text("SELECT pg_backend_pid()")) == backend


def test_a_refused_pool_stops_warming_spares(postgres, engines):
    with postgres.database(connection_limit=1) as db:
        engine = engines(db.url())
        engine.connect().close()
        engine.pool.resize(min_idle=3)
        eventually(lambda: (stats := engine.pool.stats()).connect_failures and not stats.opening)
        refused = engine.pool.stats().connect_failures
        for _ in range(10):
            with engine.connect() as connection:
                connection.execute(text("SELECT pg_sleep(0.02)"))
        assert engine.pool.stats().connect_failures == refused
