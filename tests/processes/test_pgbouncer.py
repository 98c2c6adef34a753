"""Behind a real PgBouncer, with no settings."""

import asyncio
import contextlib
import uuid

import psycopg
import pytest
from sqlalchemy import create_engine, exc, text
from sqlalchemy.ext.asyncio import create_async_engine
from sqlalchemy.pool import NullPool, QueuePool
from sqlalchemy.util import greenlet_spawn

from sqla_smartpool import SmartPool
from tests.support.waiting import aeventually

DRIVERS = ["psycopg", "psycopg_async", "psycopg2", "asyncpg"]
CLIENTS, ROUNDS = 5, 12  # psycopg prepares a statement once it has run five times.
ECHO = text("SELECT CAST(:n AS int)")


class Client:
    """Runs blocking code on an engine, sync or async, as a task."""

    def __init__(self, server, driver, **options):
        url = server.url(driver.removesuffix("_async")).set(drivername=f"postgresql+{driver}")
        options = {"poolclass": SmartPool} | options
        if url.get_dialect().is_async:
            self.engine = create_async_engine(url, **options).sync_engine
            self.run = greenlet_spawn
        else:
            self.engine, self.run = create_engine(url, **options), asyncio.to_thread

    async def __aenter__(self):
        return self

    async def __aexit__(self, *exc_info):
        await self.run(self.engine.dispose)

    def echo(self, numbers):
        for n in numbers:
            with self.engine.begin() as connection:
                assert connection.scalar(ECHO, {"n": n}) == n

    def prepared_statements(self):
        self.echo(range(ROUNDS))
        with self.engine.connect() as connection:
            return connection.scalar(text("SELECT count(*) FROM pg_prepared_statements"))


def run(server, driver, work, **options):
    async def main():
        async with Client(server, driver, **options) as client:
            return await client.run(work, client)

    return asyncio.run(main())


def interleave(client):
    """Each connection repeats one statement, and meets both server connections in turn."""
    with contextlib.ExitStack() as stack:
        connections = [stack.enter_context(client.engine.connect()) for _ in range(CLIENTS)]
        for n in range(ROUNDS):
            for connection in connections:
                assert connection.scalar(ECHO, {"n": n}) == n
                connection.commit()


def two_server_connections(pgbouncer, db, mode):
    pooler = pgbouncer(db, mode, default_pool_size=2, server_round_robin=1, query_wait_timeout=15)
    with contextlib.suppress(psycopg.Error):  # Versions from 1.21 can hide the hazard.
        pooler.admin("SET max_prepared_statements = 0")
    return pooler


@pytest.mark.parametrize("driver", DRIVERS)
@pytest.mark.parametrize("mode", ["transaction", "statement"])
def test_more_clients_than_server_connections(db, pgbouncer, mode, driver):
    pooler = two_server_connections(pgbouncer, db, mode)
    options = {"isolation_level": "AUTOCOMMIT"} if mode == "statement" else {}

    async def main():
        async with Client(pooler, driver, pool_ping_after=0, **options) as client:
            await asyncio.gather(*(client.run(client.echo, range(ROUNDS)) for _ in range(CLIENTS)))
            await client.run(interleave, client)
            return client.engine.pool.stats()

    stats = asyncio.run(main())
    assert stats.pings_sent
    assert (stats.connect_failures, stats.closes) == (0, {})


@pytest.mark.parametrize("driver", ["psycopg", "psycopg_async", "psycopg2"])
def test_hstore_still_works_in_statement_mode(db, pgbouncer, driver):
    def select(client):
        with client.engine.connect() as connection:
            return connection.scalar(text("SELECT CAST('a=>b' AS hstore)"))

    db.sql("CREATE EXTENSION hstore")
    pooler = pgbouncer(db, "statement")
    assert run(pooler, driver, select, isolation_level="AUTOCOMMIT") == {"a": "b"}


def test_queuepool_fails_there(db, pgbouncer):
    pooler = two_server_connections(pgbouncer, db, "transaction")
    with pytest.raises(exc.DBAPIError, match="prepared statement"):
        run(pooler, "psycopg", interleave, poolclass=QueuePool)


@pytest.mark.parametrize("driver", DRIVERS)
def test_session_mode_with_more_callers_than_server_connections(db, pgbouncer, driver):
    """The third connection waits inside PgBouncer, and callers don't wait for it."""
    pooler = two_server_connections(pgbouncer, db, "session")

    async def main():
        async with Client(pooler, driver, pool_timeout=10) as client:
            await asyncio.gather(*(client.run(client.echo, range(ROUNDS)) for _ in range(CLIENTS)))
            return client.engine.pool.stats()

    assert asyncio.run(main()).checkouts == CLIENTS * ROUNDS


@pytest.mark.parametrize("driver", ["psycopg", "psycopg_async", "asyncpg"])
def test_statements_are_prepared_only_where_they_are_carried(db, pgbouncer, driver):
    assert run(db, driver, Client.prepared_statements) > 0
    assert (
        run(
            two_server_connections(pgbouncer, db, "transaction"), driver, Client.prepared_statements
        )
        == 0
    )

    pooler = pgbouncer(db, default_pool_size=2, server_round_robin=1)
    settings = {row["key"]: row["value"] for row in pooler.admin("SHOW CONFIG")}
    carries = settings.get("max_prepared_statements", "0") != "0"  # By default from 1.24.
    run(pooler, driver, interleave)
    assert (run(pooler, driver, Client.prepared_statements) > 2) == carries


@pytest.mark.parametrize(
    ("driver", "option"),
    [
        ("psycopg", {"prepare_threshold": 5}),
        ("psycopg_async", {"prepare_threshold": 0}),
        ("asyncpg", {"prepared_statement_cache_size": 50}),
        ("asyncpg", {"prepared_statement_name_func": lambda: f"s{uuid.uuid4().hex}"}),
    ],
)
def test_the_users_own_driver_option_is_left_alone(db, pgbouncer, driver, option):
    pooler = pgbouncer(db, "session")
    assert run(pooler, driver, Client.prepared_statements, connect_args=option) > 0


def test_a_pooler_is_looked_for_once_and_again_after_dispose(own_postgres):
    server = own_postgres(log_statement="all", ssl="off")

    def connect_again_and_again(client):
        interleave(client)
        client.engine.dispose()
        interleave(client)

    with server.database() as db:
        run(db, "psycopg", connect_again_and_again)
    assert server.log().count("WHERE pg_backend_pid() <>") == 2


@pytest.mark.parametrize("driver", DRIVERS)
def test_a_saturated_pooler_is_not_taken_for_dead_connections(db, pgbouncer, driver):
    pooler = pgbouncer(db, default_pool_size=1)
    ping_timeout = 0.1

    def queued_past_the_ping_timeout():
        (pool,) = (row for row in pooler.admin("SHOW POOLS") if row["database"] == db.name)
        return pool["maxwait"] + pool["maxwait_us"] / 1e6 > 4 * ping_timeout

    async def main():
        options = {"pool_ping_after": 0, "pool_ping_timeout": ping_timeout}
        async with Client(pooler, driver, pool_size=1, max_overflow=0, **options) as client:
            await client.run(client.echo, [1])
            with hog.connect() as connection:
                connection.execute(text("SELECT 1"))
                checkout = asyncio.create_task(client.run(client.echo, [2]))
                await aeventually(lambda: queued_past_the_ping_timeout() or checkout.done())
            await checkout
            return client.engine.pool.stats()

    hog = create_engine(pooler.url(), poolclass=NullPool)
    stats = asyncio.run(main())
    assert stats.pings_sent
    assert (stats.connects, stats.closes) == (1, {})


def test_naming_asyncpgs_statements_does_not_bring_their_cache_back(db, pgbouncer):
    names = {"prepared_statement_name_func": lambda: f"s{uuid.uuid4().hex}"}

    def cache(client):
        with client.engine.connect() as connection:
            return connection.connection.dbapi_connection._prepared_statement_cache

    assert (
        run(
            two_server_connections(pgbouncer, db, "transaction"),
            "asyncpg",
            cache,
            connect_args=names,
        )
        is None
    )
