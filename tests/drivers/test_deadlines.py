"""A silent network holds no caller past its deadline, and a slow statement is left alone."""

import pytest

from sqla_smartpool import PoolTimeoutError
from tests.drivers.rig import (
    on_each_server,
    on_network_drivers,
    rigs_for,
    side_by_side,
    with_and_without_tls,
)
from tests.support.relay import Relay


@on_network_drivers
def test_a_silent_connect_ends_by_the_pool_timeout(rig, relay):
    engine = rig.engine(relay=relay, pool_timeout=0.05, pool_ping_timeout=600)
    relay.silence_all()

    with pytest.raises(PoolTimeoutError) as timeout:
        engine.connect()

    assert timeout.value.phase == "connect"
    relay.heal()
    rig.use_patiently(engine)
    rig.eventually(lambda: not engine.pool.stats().opening)


@on_network_drivers
def test_a_silent_ping_ends_by_the_pool_timeout(rig, relay):
    engine = rig.engine(relay=relay, pool_timeout=0.1, pool_ping_after=0, pool_ping_timeout=600)
    rig.use_patiently(engine)
    relay.silence_all()

    with pytest.raises(PoolTimeoutError) as timeout:
        engine.connect()

    assert timeout.value.phase == "ping"
    relay.heal()


@on_each_server
@with_and_without_tls
def test_a_connect_that_never_ends_gives_up_its_slot_and_socket(request, kind, tls):
    def body(rig):
        with Relay(rig.db.host, rig.db.port) as relay:
            limits = {"pool_timeout": 0.5, "pool_ping_timeout": 0.25}
            engine = rig.engine(relay=relay, tls=tls, pool_size=1, max_overflow=0, **limits)
            relay.silence_all()
            with pytest.raises(PoolTimeoutError):
                engine.connect()
            rig.eventually(relay.accepted)
            relay.silence_open()

            rig.use_patiently(engine)
            rig.eventually(lambda: relay.open_flows() == 1)

    with rigs_for(kind, request.getfixturevalue(kind)) as rigs:
        side_by_side(rigs, body)


@on_each_server
@with_and_without_tls
def test_the_connect_timeout_that_the_pool_adds_cuts_no_statement(request, kind, tls):
    sleep = {"postgres": "pg_sleep", "mariadb": "sleep"}[kind]

    def body(rig):
        # So the pool gives the driver one second to connect.
        engine = rig.engine(tls=tls, pool_timeout=1, pool_ping_timeout=0.5, pool_pre_ping=False)
        backend = rig.use_patiently(engine)
        with engine.connect() as connection:
            connection.exec_driver_sql(f"SELECT {sleep}(1.2)")
            assert rig.backend(connection) == backend

    with rigs_for(kind, request.getfixturevalue(kind)) as rigs:
        side_by_side(rigs, body)
