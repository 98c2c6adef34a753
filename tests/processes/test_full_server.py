"""With no settings, a server that has no room means a wait and not an error."""

import pytest
from sqlalchemy import text

from tests.support.waiting import eventually

TASK = "SELECT pg_sleep(0.1)"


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


def test_processes_that_stay_idle_leave_room_for_the_rest(ten_slots, peers):
    with ten_slots.database() as db:
        crowd = [peers(db.url(), pool_timeout=20) for _ in range(16)]
        for peer in crowd:
            peer.begin("run")

        assert len({peer.result() for peer in crowd}) == len(crowd)
