"""Idle connections leave a server that is nearly full, and stay on one that has room."""

import pytest

from tests.drivers.rig import make_rig, on, on_postgres_drivers


@pytest.fixture(autouse=True)
def ask_soon(monkeypatch):
    for module in ("options", "core.upkeep"):
        monkeypatch.setattr(f"sqla_smartpool.{module}.SURVEY_AFTER", 0.02)


@on_postgres_drivers
@pytest.mark.parametrize("limited", ["ROLE", "DATABASE"])
def test_it_leaves_when_there_is_no_room_but_a_spare_stays(rig, limited):
    with rig.db.server.database() as rig.db:
        rig.db.sql(f"ALTER {limited} {rig.db.name} CONNECTION LIMIT 2")
        engine = rig.engine(pool_size=2, max_overflow=0, pool_min_idle=1)
        rig.fill(engine, 2)

        rig.eventually(lambda: engine.pool.stats().closes == {"server full": 1})
        rig.expect_backends(1)


@on(["psycopg", "asyncpg", "pymysql", "aiomysql"])
def test_on_a_server_with_room_it_asks_once_and_stays(rig, relay):
    engine = rig.engine(relay=relay)
    backend = rig.use(engine)
    rig.eventually(lambda: engine.pool.stats().pings_sent)
    asked = relay.round_trips()
    rig.sleep(0.1)

    assert relay.round_trips() == asked and engine.pool._manager.health.can_survey
    assert rig.use(engine) == backend


def test_it_leaves_a_full_mariadb(own_mariadb):
    rig = make_rig("pymysql", own_mariadb(max_connections=10).database())
    engine = rig.engine(pool_size=10)
    rig.fill(engine, 9)

    rig.eventually(lambda: engine.pool.stats().closes.get("server full"))
    engine.dispose()


@on(["psycopg", "asyncpg"])
def test_a_server_that_cannot_be_asked_costs_no_connection(rig):
    with rig.db.server.database() as rig.db:
        rig.db.sql("REVOKE SELECT ON pg_stat_database FROM PUBLIC")
        engine = rig.engine()
        backend = rig.use(engine)
        rig.eventually(lambda: engine.pool.stats().pings_sent)

        assert rig.use(engine) == backend


@on(["psycopg", "asyncpg"])
def test_pools_in_one_process_give_way_and_a_refused_one_keeps_nothing_idle(rig, monkeypatch):
    monkeypatch.setattr("sqla_smartpool.core.upkeep.SURVEY_AFTER", 600)
    with rig.db.server.database(connection_limit=1) as rig.db:
        first, second = rig.engine(), rig.engine(pool_timeout=10)
        rig.use(first), rig.use(second)

        rig.expect_backends(0)
        rig.eventually(lambda: second.pool.stats().closes == {"server full": 1})
        assert first.pool.stats().closes == {"server full": 1}
