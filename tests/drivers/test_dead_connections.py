"""What a check costs, and that callers never see the connection that fails one."""

from tests.drivers.rig import on_network_drivers, with_and_without_tls

pytestmark = [on_network_drivers, with_and_without_tls]


def test_a_hot_checkout_takes_no_round_trip(rig, relay, tls):
    engine = rig.engine(relay=relay, tls=tls, pool_pre_ping=True, pool_ping_after=60)
    with engine.begin() as connection:  # A rollback's reply could still be on its way.
        rig.backend(connection)

    for _ in range(5):
        before = relay.round_trips()
        with engine.connect():
            assert relay.round_trips() == before


def test_a_checkout_after_quiet_takes_one(rig, relay, tls):
    engine = rig.engine(relay=relay, tls=tls, pool_ping_after=0.01)
    backend = rig.use(engine)
    rig.sleep(0.02)

    before = relay.round_trips()
    with engine.connect() as connection:
        assert relay.round_trips() == before + 1
        assert rig.backend(connection) == backend


def test_the_socket_poll_finds_killed_connections(rig, tls):
    engine = rig.engine(tls=tls, pool_size=2, max_overflow=0, pool_ping_after=60)
    rig.fill(engine, 2)

    killed = rig.db.kill_backends()

    assert len(rig.fill(engine, 2) - killed) == 2


def test_silent_connections_are_replaced_after_one_ping(rig, relay, tls):
    engine = rig.engine(
        relay=relay, tls=tls, pool_size=2, max_overflow=0, pool_ping_after=0, pool_ping_timeout=0.1
    )
    silenced = rig.fill(engine, 2)
    relay.silence_open()
    pings = engine.pool.stats().pings_sent

    assert rig.use(engine) not in silenced
    assert engine.pool.stats().pings_sent == pings + 1
    rig.eventually(lambda: sum(engine.pool.stats().closes.values()) >= 2)
    # One or two: a connect that outlasts the ping timeout gets a second beside it.
    rig.eventually(lambda: relay.open_flows() == engine.pool.checkedin())
    relay.heal()
