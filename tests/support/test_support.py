"""Other tests prove nothing unless the relay and the servers do what they say."""

import asyncio
import select
import socket
import subprocess
import sys
import time

import pytest
from sqlalchemy import NullPool, create_engine, exc
from sqlalchemy.ext.asyncio import create_async_engine

from tests.support.relay import Relay
from tests.support.waiting import aeventually, eventually

POSTGRES_DRIVERS = ["psycopg", "psycopg2", "asyncpg", "pg8000"]


class Wire:
    """A relay whose clients and server are plain sockets in the test's hands."""

    def __init__(self):
        self.sockets = []
        self.listener = self.listen()
        self.relay = Relay(*self.listener.getsockname())

    def keep(self, sock):
        sock.settimeout(20)
        self.sockets.append(sock)
        return sock

    def listen(self):
        return self.keep(socket.create_server(("127.0.0.1", 0)))

    def dial(self):
        return self.keep(socket.create_connection((self.relay.host, self.relay.port)))

    def flow(self, listener=None):
        return self.dial(), self.keep((listener or self.listener).accept()[0])


@pytest.fixture
def wire():
    wire = Wire()
    with wire.relay:
        yield wire
    for sock in wire.sockets:
        sock.close()


def exchange(client, server):
    client.sendall(b"?")
    assert server.recv(9) == b"?"
    server.sendall(b"!")
    assert client.recv(9) == b"!"


def quiet(*sockets):
    return not select.select(sockets, [], [], 0.05)[0]


def query(target, statement, driver="psycopg", tls=False):
    url = target.url(driver, tls=tls)
    options = {"poolclass": NullPool, "connect_args": target.connect_args(driver, tls)}

    async def query_async():
        async with create_async_engine(url, **options).begin() as connection:
            return (await connection.exec_driver_sql(statement)).one()

    if url.get_dialect().is_async:
        return asyncio.run(query_async())
    with create_engine(url, **options).begin() as connection:
        return connection.exec_driver_sql(statement).one()


def test_relay_counts_flows_and_round_trips(wire):
    first, second = wire.flow(), wire.flow()
    for flow in (first, second, first):
        exchange(*flow)
    first[0].close()
    assert first[1].recv(9) == b""
    relay = wire.relay
    assert (relay.accepted(), relay.open_flows(), relay.peak_flows()) == (2, 1, 2)
    assert relay.round_trips() == 3


def test_relay_delays_connects_and_round_trips(wire):
    wire.relay.delay_connects(0.05)
    wire.relay.delay(0.05)
    start = time.monotonic()
    flow = wire.flow()
    connected = time.monotonic()
    exchange(*flow)
    assert connected - start >= 0.05
    assert time.monotonic() - connected >= 0.05


def test_silenced_flow_holds_data_and_close_until_healed(wire):
    client, server = wire.flow()
    wire.relay.silence_open()
    server.sendall(b"!")
    client.sendall(b"?")
    exchange(*wire.flow())
    assert quiet(client, server)
    client.close()
    eventually(lambda: wire.relay.open_flows() == 1)
    assert quiet(server)
    wire.relay.heal()
    assert (server.recv(9), server.recv(9)) == (b"?", b"")


def test_silence_all_leaves_new_flows_unanswered(wire):
    wire.relay.silence_all()
    client = wire.dial()
    eventually(lambda: wire.relay.accepted() == 1)
    wire.relay.silence_open()
    exchange(*wire.flow())
    assert quiet(client, wire.listener)


def test_relay_refuses_new_flows_until_healed(wire):
    flow = wire.flow()
    wire.relay.refuse()
    with pytest.raises(ConnectionRefusedError):
        wire.dial()
    exchange(*flow)
    wire.relay.heal()
    exchange(*wire.flow())


def test_cut_resets_both_ends(wire):
    flow = wire.flow()
    exchange(*flow)
    wire.relay.cut()
    assert wire.relay.open_flows() == 0
    for end in flow:
        with pytest.raises(ConnectionResetError):
            end.recv(9)


def test_retarget_moves_new_flows_only(wire):
    old, other = wire.flow(), wire.listen()
    wire.relay.retarget(*other.getsockname())
    exchange(*wire.flow(other))
    exchange(*old)


def test_relay_dies_with_its_parent(wire, pytestconfig):
    script = f"""
import os
from tests.support.relay import Relay
relay = Relay(*{wire.listener.getsockname()})
os._exit(0)
"""
    # The relay inherits stderr, so reading that to its end waits for the relay to exit.
    parent = subprocess.run(
        [sys.executable, "-c", script], cwd=pytestconfig.rootpath, capture_output=True, timeout=20
    )
    assert (parent.returncode, parent.stderr) == (0, b"")


@pytest.mark.parametrize("driver", POSTGRES_DRIVERS)
def test_postgres_uses_tls_only_when_asked(db, driver):
    statement = "SELECT ssl FROM pg_stat_ssl WHERE pid = pg_backend_pid()"
    for tls in (False, True):
        assert query(db, statement, driver, tls) == (tls,)


@pytest.mark.parametrize("driver", ["pymysql", "mysqldb", "aiomysql"])
def test_mariadb_uses_tls_only_when_asked(mariadb, driver):
    if driver == "mysqldb":
        pytest.importorskip("MySQLdb")
    with mariadb.database() as db:
        for tls in (False, True):
            _, cipher = query(db, "SHOW STATUS LIKE 'Ssl_cipher'", driver, tls)
            assert bool(cipher) == tls


@pytest.mark.parametrize("kind", ["postgres", "mariadb"])
def test_database_checks_limits_counts_and_kills_its_sessions(request, kind):
    with request.getfixturevalue(kind).database(connection_limit=2) as db:
        with pytest.raises(exc.OperationalError, match="password"):
            create_engine(db.url(password="wrong")).connect()
        engine = create_engine(db.url(), poolclass=NullPool)
        with db.watch_backends() as watch:
            held = [engine.connect(), engine.connect()]
            with pytest.raises(exc.OperationalError, match="connections"):
                engine.connect()
        assert watch.peak == len(db.kill_backends()) == 2
        assert db.backends() == set()
        for connection in held:
            with pytest.raises(exc.OperationalError):
                connection.exec_driver_sql("SELECT 1")


def test_restart_keeps_address_settings_data_and_tls(own_postgres):
    server = own_postgres(max_connections=10)
    db = server.database()
    db.sql("CREATE TABLE kept AS SELECT 7 AS n")
    statement = "SELECT n, current_setting('max_connections') FROM kept"
    with create_engine(db.url(), poolclass=NullPool).connect() as held:
        server.stop()
        held.invalidate()
    with pytest.raises(exc.OperationalError):
        query(db, statement)
    server.start()
    assert query(db, statement, tls=True) == (7, "10")


def test_pgbouncer_shares_a_backend_and_restarts(db, pgbouncer):
    bouncer = pgbouncer(db, pool_mode="transaction", default_pool_size=1)
    pids = {
        query(bouncer, "SELECT pg_backend_pid()", driver, tls)[0]
        for driver in POSTGRES_DRIVERS
        for tls in (False, True)
    }
    assert len(pids) == 1
    assert pids == bouncer.backends()
    bouncer.restart()
    assert query(bouncer, "SELECT 1") == (1,)
    assert db.name in {pool["database"] for pool in bouncer.admin("SHOW POOLS")}


def test_waiting_names_the_condition_that_never_held():
    with pytest.raises(AssertionError, match=r"still 0 .* 6 % 3"):
        eventually(lambda: 6 % 3, timeout=0)
    with pytest.raises(AssertionError, match=r"still 0 .*sleep"):
        asyncio.run(aeventually(lambda: asyncio.sleep(0, result=0), timeout=0))
