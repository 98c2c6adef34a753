"""Several hosts in one URL, and the timeouts that the pool adds to a connect."""

import pytest
from sqlalchemy import event

from tests.drivers.rig import make_rig, on, side_by_side
from tests.support.process import free_port
from tests.support.relay import Relay
from tests.support.versions import is_older

SEVERAL_HOSTS = ["psycopg", "psycopg2", "psycopg_async", "asyncpg"]


def engine_with_ports(rig, *ports, **options):
    url = rig.db.url(rig.driver)._replace(host=None, port=None)
    if rig.driver == "asyncpg" and is_older("sqlalchemy", "2.0.18"):  # Its URL takes one host.
        hosts = {"host": [rig.db.host] * len(ports), "port": list(ports)}
        return rig.engine(url=url, connect_args=hosts, **options)
    hosts = [("host", f"{rig.db.host}:{port}") for port in ports]
    return rig.engine(url=url.update_query_pairs(hosts), **options)


def test_a_silent_first_host_leaves_time_for_the_second(db):
    def body(rig):
        engine = engine_with_ports(rig, silent.port, db.port, pool_timeout=5)
        assert rig.use(engine) in db.backends()
        assert engine.pool.stats().closes == {}

    # Before 3.1.13, psycopg spends the whole of any timeout on the first host, on any pool.
    names = ["psycopg2", "asyncpg"] if is_older("psycopg", "3.1.13") else SEVERAL_HOSTS
    with Relay(db.host, db.port) as silent:
        silent.silence_all()
        side_by_side([make_rig(name, db) for name in names], body)


def test_a_first_host_that_is_only_slow_is_still_reached(db):
    def body(rig):
        engine = engine_with_ports(rig, slow.port, free_port(), pool_timeout=2)
        assert rig.use_patiently(engine) in db.backends()

    with Relay(db.host, db.port) as slow:
        slow.delay_connects(2.2)
        side_by_side([make_rig(name, db) for name in SEVERAL_HOSTS], body)


def test_a_connection_that_opens_after_the_pool_gave_up_on_it_is_kept(db):
    def body(rig):
        engine = rig.engine(
            relay=slow, pool_timeout=0.1, pool_ping_timeout=0.3, pool_size=1, max_overflow=0
        )
        assert rig.use_patiently(engine) in db.backends()

    with Relay(db.host, db.port) as slow:
        slow.delay_connects(1)
        side_by_side([make_rig(name, db) for name in [*SEVERAL_HOSTS, "pg8000"]], body)


@on(["psycopg", "psycopg2"])
@pytest.mark.parametrize(
    "where", ["nowhere", "arguments", "dsn", "environment", "service", "listener"]
)
def test_the_users_own_timeout_wins_wherever_it_is_set(rig, where, monkeypatch, tmp_path):
    (tmp_path / "services").write_text("[mine]\nconnect_timeout=77\n")
    monkeypatch.setenv("PGSERVICEFILE", str(tmp_path / "services"))
    if where == "environment":
        monkeypatch.setenv("PGCONNECT_TIMEOUT", "77")
    given = {"arguments": {"connect_timeout": 77}, "service": {"service": "mine"}}
    engine = rig.engine(connect_args=given.get(where))

    @event.listens_for(engine, "do_connect")
    def adjust(dialect, record, args, params):
        if where == "dsn":
            args[:] = ["connect_timeout=77"]
        elif where == "listener":
            params["connect_timeout"] = 77

    with engine.connect() as connection:
        raw = connection.connection.driver_connection
        used = raw.get_dsn_parameters() if rig.driver == "psycopg2" else raw.info.get_parameters()
    assert used["connect_timeout"] == ("120" if where == "nowhere" else "77")
