"""When a ping is sent, and what one dead connection means for the rest."""

import pytest

from sqla_smartpool import SmartPool
from tests.fake_server.fake import fail, hang
from tests.fake_server.test_checkout import fill
from tests.support.waiting import eventually


@pytest.mark.parametrize(
    ("options", "pings"),
    [
        ({"pool_ping_after": 60}, 0),
        ({"pool_ping_after": 60, "pre_ping": True}, 0),
        ({"pool_ping_after": 0}, 4),
        ({"pool_ping_after": 0, "pre_ping": False}, 0),
    ],
)
def test_pings_sent(server, options, pings):
    pool = server.pool(**options)
    for _ in range(5):
        pool.connect().close()
    assert server.calls["ping"] == pool.stats().pings_sent == pings


def test_a_readable_socket_is_pinged_and_kept(server):
    pool = server.pool(pool_ping_after=60)
    [connection] = fill(pool, 1)
    connection.peer.send(b"a notification")
    assert pool.connect().dbapi_connection is connection
    assert server.calls["ping"] == 1


def test_one_killed_connection_has_the_others_checked_and_kept(server):
    pool = server.pool(pool_ping_after=60)
    *others, killed = fill(pool, 4)
    killed.kill()
    held = pool.connect()
    assert held.dbapi_connection is not killed
    eventually(lambda: server.calls["ping"] == 4)
    assert set(others) <= server.open
    assert eventually(lambda: pool.stats().closes) == {"dead": 1}


def test_ten_silent_connections_cost_one_ping(server):
    pool = server.pool(pool_size=10, max_overflow=0, pool_ping_after=0, pool_ping_timeout=0.05)
    silent = fill(pool, 10)
    server.on_next("ping", hang, times=10)
    assert pool.connect().dbapi_connection not in silent
    assert server.calls["ping"] == 1
    eventually(lambda: not server.open & set(silent))


def test_killed_spares_are_replaced_with_no_checkout(server, monkeypatch):
    monkeypatch.setattr("sqla_smartpool.core.upkeep.SPARE_WATCH", 0.01)
    pool = server.pool(pool_min_idle=2, pool_ping_timeout=0.5)
    pool.warm()
    killed = set(server.open)
    for connection in killed:
        connection.kill()
    eventually(lambda: len(server.open - killed) == 2 and not server.open & killed)


def test_keepalive_finds_a_dead_idle_connection(server):
    pool = server.pool(pool_keepalive=0.01)
    fill(pool, 1)
    eventually(lambda: server.calls["ping"] >= 3)
    server.on_next("ping", fail)
    eventually(lambda: not server.open)


class Thing:
    healthy = True

    def close(self):
        self.closed = True


def raising_check(thing):
    if not thing.healthy:
        raise LookupError


@pytest.mark.parametrize("check", [lambda thing: thing.healthy, raising_check])
@pytest.mark.parametrize("always", [{"pool_pre_ping": True}, {"pool_ping_after": 0}])
def test_standalone_pool_of_any_object(check, always):
    pool = SmartPool(Thing, reset_on_return=None, pool_ping=check, **always)
    [thing] = fill(pool, 1)
    assert fill(pool, 1) == [thing]
    thing.healthy = False
    assert fill(pool, 1) != [thing]
    assert thing.closed


def test_standalone_pool_without_a_check_never_pings():
    pool = SmartPool(Thing, reset_on_return=None, pool_ping_after=0)
    assert fill(pool, 1) == fill(pool, 1)
