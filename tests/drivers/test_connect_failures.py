"""Which failed connects are waited out, and which are raised at once."""

import threading

import pytest
from sqlalchemy import exc

from tests.drivers.rig import on_each_server, on_network_drivers, rigs_for, side_by_side


@on_network_drivers
@pytest.mark.parametrize(
    ("login", "message"),
    [
        ({"password": "wrong"}, "authentication failed|Access denied"),
        ({"database": "nowhere"}, "nowhere"),
    ],
    ids=["password", "database"],
)
def test_a_bad_login_is_not_retried(rig, login, message):
    engine = rig.engine(login=login)

    with pytest.raises(Exception, match=message):
        engine.connect()

    assert engine.pool.stats().connect_failures == 1


@on_network_drivers
def test_a_changed_password_is_not_taken_for_an_outage(rig):
    with rig.db.server.database() as rig.db:
        engine = rig.engine()
        with engine.connect():
            verb = "PASSWORD" if engine.name == "postgresql" else "IDENTIFIED BY"
            rig.db.sql(f"ALTER USER {rig.db.user} {verb} 'changed'")
            with pytest.raises(Exception, match=r"authentication failed|Access denied"):
                engine.connect()

        assert engine.pool.stats().connect_failures == 1


@on_network_drivers
def test_a_server_that_never_answered_is_not_waited_for(rig, relay):
    engine = rig.engine(relay=relay)
    relay.refuse()

    with pytest.raises((exc.DBAPIError, ConnectionRefusedError)):
        engine.connect()

    assert engine.pool.stats().connect_failures == 1


@on_network_drivers
def test_a_full_server_is_waited_for(rig):
    with rig.db.server.database(connection_limit=1) as rig.db:
        rival, engine = rig.engine(), rig.engine()
        rig.use(rival)

        waiter = rig.spawn(rig.use, engine)
        rig.eventually(lambda: engine.pool.stats().connect_failures >= 2 or waiter.done())
        rival.dispose()

        assert rig.join(waiter) in rig.db.backends()


@on_each_server
def test_a_restart_is_ridden_out(request, kind):
    server = request.getfixturevalue(f"own_{kind}")()

    def body(rig):
        engine = rig.engine(pool_size=2, max_overflow=0, pool_timeout=60, pool_connect_retry=60)
        rig.fill(engine, 2)
        rig.blocking(stop.wait)
        waiters = [rig.spawn(rig.use, engine) for _ in range(4)]
        rig.eventually(lambda: engine.pool.stats().connect_failures >= 2)
        rig.blocking(start.wait)

        assert {rig.join(waiter) for waiter in waiters} <= rig.db.backends()

    with rigs_for(kind, server) as rigs:
        stop = threading.Barrier(len(rigs), server.stop, timeout=40)
        start = threading.Barrier(len(rigs), server.start, timeout=40)
        try:
            side_by_side(rigs, body)
        finally:
            server.start()
