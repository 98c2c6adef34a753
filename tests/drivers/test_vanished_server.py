"""Real packet loss ends a statement. A server that is only slow, to answer or to read, doesn't."""

import socket
import time

import pytest
from sqlalchemy import exc, text

from tests.drivers.rig import on, on_each_server, rigs_for, side_by_side
from tests.support.relay import Relay

TIMEOUT = 2
LARGE = text("SELECT length(:text)"), {"text": "x" * 8_000_000}


@on_each_server
def test_a_statement_ends_only_if_the_peer_has_gone(request, kind):
    sleep = {"postgres": "pg_sleep", "mariadb": "sleep"}[kind]

    def vanishes(rig, relay, connection, statement, delay):
        def drop_soon():
            rig.sleep(delay)
            relay.drop_packets()

        dropping = rig.spawn(drop_soon) if delay else relay.drop_packets()
        with pytest.raises((exc.DBAPIError, OSError)) as raised:
            connection.execute(*statement)
        assert getattr(raised.value, "connection_invalidated", None), repr(raised.value)
        if delay:
            rig.join(dropping)

    def while_sending(rig, relay, connection):
        vanishes(rig, relay, connection, [text("SELECT 1")], 0)

    def while_awaiting_a_reply(rig, relay, connection):
        vanishes(rig, relay, connection, [text(f"SELECT {sleep}(5)")], 0.3)

    def slow_to_answer(rig, relay, connection):
        connection.exec_driver_sql(f"SELECT {sleep}({2 * TIMEOUT})")

    def slow_to_read(rig, relay, connection):
        relay.stop_reading()
        healing = rig.spawn(lambda: (rig.sleep(2.5 * TIMEOUT), relay.heal()))
        assert connection.scalar(*LARGE) == len(LARGE[1]["text"])
        rig.join(healing)

    def body(rig):
        def run(case):
            with Relay(rig.db.host, rig.db.port) as relay:
                engine = rig.engine(relay=relay, pool_network_timeout=TIMEOUT)
                with engine.connect() as connection:
                    rig.backend(connection)
                    case(rig, relay, connection)
                assert rig.use(engine)
                engine.dispose()

        cases = [while_sending, while_awaiting_a_reply, slow_to_answer, slow_to_read]
        for running in [rig.spawn(run, case) for case in cases]:
            rig.join(running)

    with rigs_for(kind, request.getfixturevalue(kind)) as rigs:
        side_by_side(rigs, body)


@on(["psycopg", "psycopg2"])
@pytest.mark.parametrize(
    "given", [{}, {"keepalives": 0}, {"keepalives_idle": 600}, {"tcp_user_timeout": 90_000}, None]
)
def test_the_users_own_tcp_settings_win(rig, given):
    def timers(**options):
        with rig.engine(connect_args=given, **options).connect() as connection:
            fd = connection.connection.fileno()
            with socket.fromfd(fd, socket.AF_INET, socket.SOCK_STREAM) as tcp:
                names = socket.TCP_KEEPIDLE, socket.TCP_KEEPINTVL, socket.TCP_KEEPCNT
                return [tcp.getsockopt(socket.IPPROTO_TCP, name) for name in names]

    ours = timers(pool_network_timeout=None) if given is None else timers()

    assert ours == ([10, 5, 4] if given == {} else timers(poolclass=None))


@on(["mysqlclient", "psycopg2"])
def test_a_default_socket_timeout_does_not_unblock_the_drivers_socket(rig):
    socket.setdefaulttimeout(5)
    try:
        with rig.engine(pool_network_timeout=TIMEOUT).connect() as connection:
            sleep = "pg_sleep" if rig.driver == "psycopg2" else "sleep"
            started = time.monotonic()
            connection.exec_driver_sql(f"SELECT {sleep}(0.5)")
            assert time.monotonic() - started >= 0.5
    finally:
        socket.setdefaulttimeout(None)
