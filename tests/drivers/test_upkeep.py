"""What the pool does between checkouts."""

from tests.drivers.rig import (
    on_each_server,
    on_every_driver,
    on_network_drivers,
    rigs_for,
    side_by_side,
)


@on_every_driver
def test_warm_opens_the_spares(rig):
    engine = rig.engine(pool_min_idle=2)
    assert engine.pool.stats().connects == 0

    engine.pool.warm()

    assert engine.pool.checkedin() == engine.pool.stats().connects == 2


@on_each_server
def test_spares_start_with_the_first_checkout_and_outlive_a_kill(request, kind):
    def body(rig):
        engine = rig.engine(pool_size=2, pool_min_idle=2)
        rig.use(engine)
        rig.eventually(lambda: engine.pool.checkedin() == 2)

        killed = rig.db.kill_backends()

        rig.eventually(lambda: engine.pool.stats().connects == 4)
        assert rig.fill(engine, 2) == rig.db.backends() - killed

    with rigs_for(kind, request.getfixturevalue(kind)) as rigs:
        side_by_side(rigs, body)


@on_network_drivers
def test_an_old_spare_is_recycled_with_no_caller(rig):
    engine = rig.engine(pool_min_idle=1, pool_recycle=0.1)
    first = rig.use(engine)

    rig.eventually(lambda: engine.pool.stats().closes.get("recycled"))
    rig.eventually(lambda: (backends := rig.db.backends()) and first not in backends)


@on_network_drivers
def test_an_unused_pool_shrinks_to_its_minimum(rig):
    times = {"pool_overflow_linger": 0.01, "pool_idle_timeout": 0.1}
    engine = rig.engine(pool_size=2, max_overflow=1, pool_min_idle=1, **times)
    rig.fill(engine, 3)

    rig.eventually(lambda: engine.pool.stats().closes == {"overflow": 1, "idle": 1})
    rig.expect_backends(1)


@on_network_drivers
def test_keepalive_pings_an_idle_connection(rig, relay):
    engine = rig.engine(relay=relay, pool_keepalive=0.01)
    rig.use(engine)
    before = relay.round_trips()

    rig.eventually(lambda: relay.round_trips() >= before + 3)

    assert relay.accepted() == relay.open_flows() == 1


@on_every_driver
def test_without_background_work_callers_do_it_all(rig):
    engine = rig.engine(pool_background=False, pool_recycle=0.02)
    callers = rig.note_callers(engine, "connect", "close")
    first = rig.use(engine)
    rig.sleep(0.03)

    assert rig.use(engine) != first
    assert len(callers) >= 3
    assert set(callers) == {rig.caller()}
