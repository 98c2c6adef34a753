"""Which failed connects are waited out, and which are raised at once."""

import contextlib
import os
import socket
import tempfile
import threading
from pathlib import Path

import psycopg
import pytest
from sqlalchemy import event, exc

from sqla_smartpool import PoolClosedError
from tests.drivers.rig import (
    make_rig,
    on,
    on_each_server,
    on_network_drivers,
    rigs_for,
    served_by,
    side_by_side,
)
from tests.support.postgres import Postgres
from tests.support.process import find_binary, free_port
from tests.support.waiting import eventually

COUNT_BACKENDS = "SELECT count(*) FROM pg_stat_activity WHERE backend_type = 'client backend'"
SMALL = {"pool_size": 2, "max_overflow": 0}
LANGUAGES = [
    "de_DE",
    "es_ES",
    "fr_FR",
    "it_IT",
    "ja_JP",
    "ko_KR",
    "ru_RU",
    "sv_SE",
    "uk_UA",
    "zh_CN",
]


def failures(engine):
    return engine.pool.stats().connect_failures


def assert_one_try_each(engine, error=Exception, match=None):
    for _ in range(3):
        before = engine.pool.stats()
        with pytest.raises(error, match=match):
            engine.connect()
        after = engine.pool.stats()
        assert after.timeouts == before.timeouts
        assert after.connect_failures - before.connect_failures == 1
        assert after.in_use == after.opening == after.waiting == 0


def waiting_caller(rig, engine):
    """A checkout that has seen several connects fail, and is still waiting."""
    before, caller = failures(engine), rig.spawn(rig.use, engine)
    rig.eventually(lambda: failures(engine) >= before + 3 or caller.done())
    assert not caller.done(), caller.result()
    return caller


def used_engine(rig, **options):
    """An empty pool whose engine remembers that it has connected."""
    engine = rig.engine(**SMALL | options)
    rig.use(engine)
    engine.dispose()
    return engine


@on_network_drivers
@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        ({"password": "wrong"}, "authentication failed|Access denied"),
        ({"database": "nowhere"}, "nowhere"),
    ],
    ids=["password", "database"],
)
@pytest.mark.parametrize("has_connected", [False, True])
def test_a_refused_login_is_tried_once(rig, mistake, message, has_connected):
    engine = used_engine(rig) if has_connected else rig.engine()
    _, wrong = engine.dialect.create_connect_args(rig.db.url(rig.driver, **mistake))
    event.listen(engine, "do_connect", lambda dialect, record, args, params: params.update(wrong))

    assert_one_try_each(engine, match=message)


@on_network_drivers
def test_a_changed_password_is_not_taken_for_an_outage(rig):
    with rig.db.server.database() as rig.db:
        engine = rig.engine()
        with engine.connect():
            verb = "PASSWORD" if engine.name == "postgresql" else "IDENTIFIED BY"
            rig.db.sql(f"ALTER USER {rig.db.user} {verb} 'changed'")
            with pytest.raises(Exception, match=r"authentication failed|Access denied"):
                engine.connect()

        assert failures(engine) == 1


@on(["psycopg", "asyncpg", "pymysql"])
@pytest.mark.parametrize("error", [LookupError, ConnectionRefusedError, FileNotFoundError])
@pytest.mark.parametrize("name", ["do_connect", "connect"])
def test_a_listeners_error_fails_at_once_and_leaves_no_backend(rig, name, error):
    def refuse(*args):
        raise error("no token")

    engine = used_engine(rig)
    event.listen(engine, name, refuse)
    assert_one_try_each(engine, error, "no token")
    rig.expect_backends(0)

    event.remove(engine, name, refuse)
    assert len(rig.fill(engine, 2)) == 2


@on_network_drivers
def test_a_listeners_bad_statement_is_not_taken_for_an_outage(rig):
    engine = used_engine(rig)
    event.listen(engine, "connect", lambda connection, _: connection.cursor().execute("SELEC"))

    assert_one_try_each(engine, exc.DBAPIError, "syntax")


@on_network_drivers
def test_a_server_that_never_answered_is_not_waited_for(rig, relay):
    engine = rig.engine(relay=relay)
    relay.refuse()
    assert_one_try_each(engine, (exc.DBAPIError, ConnectionRefusedError))

    relay.heal()
    assert rig.use(engine)


@on_network_drivers
def test_a_server_that_has_answered_before_is_waited_for(rig, relay):
    engine = used_engine(rig, relay=relay)
    relay.refuse()
    caller = waiting_caller(rig, engine)
    relay.heal()

    assert rig.join(caller) in rig.db.backends()


@on(["psycopg", "psycopg2", "asyncpg"])
@pytest.mark.parametrize("has_connected", [False, True])
def test_an_unrecognised_failure_counts_as_a_refused_connection(rig, relay, has_connected):
    engine = used_engine(rig, relay=relay) if has_connected else rig.engine(relay=relay)
    relay.retarget(relay.host, free_port())  # The relay accepts, finds nobody, and resets the flow.
    if has_connected:
        caller = waiting_caller(rig, engine)
        relay.retarget(rig.db.host, rig.db.port)
        assert rig.join(caller) in rig.db.backends()
    else:
        assert_one_try_each(engine)


@on(["psycopg", "asyncpg"])
@pytest.mark.parametrize("retry", [0, 0.1])
def test_a_long_outage_fails_fast_and_recovers_by_itself(rig, relay, retry):
    engine = used_engine(rig, relay=relay, pool_connect_retry=retry)
    relay.refuse()
    refused = exc.DBAPIError, ConnectionRefusedError

    with pytest.raises(refused):
        engine.connect()
    assert (failures(engine) > 1) == (retry > 0)
    assert_one_try_each(engine, refused)

    relay.heal()
    assert len(rig.fill(engine, 2)) == 2


@on(["psycopg", "asyncpg"])
def test_fifty_waiters_cause_one_prober(rig, relay):
    engine = used_engine(rig, relay=relay, pool_size=20, pool_connect_retry=30)
    relay.refuse()
    callers = [waiting_caller(rig, engine), *(rig.spawn(rig.use, engine) for _ in range(49))]
    rig.eventually(lambda: engine.pool.stats().waiting == 50)
    tries = failures(engine)
    rig.eventually(lambda: failures(engine) > tries)

    assert engine.pool.stats().peak_opening == 1 and failures(engine) < 25
    relay.heal()
    assert all(rig.join(caller) for caller in callers)


@on_network_drivers
def test_a_full_server_is_waited_for_even_past_the_retry_period(rig):
    with rig.db.server.database(connection_limit=1) as rig.db:
        with rig.engine().connect() as rival:
            caller = waiting_caller(rig, rig.engine(pool_connect_retry=0.001))
            rival.invalidate()

        assert rig.join(caller) in rig.db.backends()


@on(["psycopg", "asyncpg"])
def test_a_full_server_gives_its_own_error_at_the_timeout(rig):
    with rig.db.server.database(connection_limit=0) as rig.db:
        engine = rig.engine(pool_timeout=0.7)
        with pytest.raises(Exception, match="too many connections") as raised:
            engine.connect()

        assert not isinstance(raised.value, exc.TimeoutError)
        assert engine.pool.stats().timeouts == 1
        assert failures(engine) <= 8  # Backoff from 25 ms, doubling, with up to half taken off.
        # Postgres can't drop a database while a login is stuck halfway, on a loop that has paused.
        rig.eventually(lambda: not engine.pool.stats().opening)


@on(["psycopg", "asyncpg"])
def test_a_caller_refused_by_a_full_server_takes_a_returned_connection(rig):
    with rig.db.server.database(connection_limit=1) as rig.db:
        engine = rig.engine()
        with engine.connect() as held:
            caller, returned = waiting_caller(rig, engine), rig.backend(held)

        assert rig.join(caller) == returned


@on(["pymysql", "aiomysql"])
def test_an_hourly_quota_is_not_taken_for_a_full_server(rig):
    with rig.db.server.database() as rig.db:
        rig.db.sql(f"ALTER USER {rig.db.user} WITH MAX_CONNECTIONS_PER_HOUR 1")
        assert_one_try_each(used_engine(rig), match="max_connections_per_hour")


def test_a_server_that_takes_no_logins_just_now_is_waited_for(own_postgres):
    """Starting up has the same error code as a smart shutdown, which lasts as long as we like."""

    def refuses_logins():
        try:
            server.sql("SELECT 1")
        except psycopg.OperationalError as error:
            return "shutting down" in str(error)

    def body(rig):
        caller = waiting_caller(rig, engine := rig.engine())
        engine.pool.close()
        with pytest.raises(PoolClosedError):
            rig.join(caller)

    server = own_postgres()
    rigs = [make_rig(name, server.database()) for name in served_by("postgres")]
    with server._connect(None):
        server.sql("COPY (SELECT LIMIT 0) TO PROGRAM 'kill -TERM $(head -1 postmaster.pid)'")
        eventually(refuses_logins)
        side_by_side(rigs, body)


@pytest.fixture(scope="module")
def translated():
    """A server for which every language's locale exists: each is C.utf8 by another name."""
    plain = Path("/usr/lib/locale/C.utf8")
    if not plain.is_dir() or not find_binary("initdb"):
        pytest.skip("needs glibc's C.utf8 locale and a local Postgres")
    with tempfile.TemporaryDirectory() as locales, pytest.MonkeyPatch.context() as patch:
        os.chmod(locales, 0o755)
        for language in LANGUAGES:
            Path(locales, f"{language}.utf8").symlink_to(plain)
        patch.setenv("LOCPATH", locales)
        patch.delenv("LANGUAGE", raising=False)
        patch.setattr("tests.support.postgres.docker_answers", lambda: False)
        with Postgres(max_connections=4, superuser_reserved_connections=1, ssl="off") as server:
            patch.undo()
            yield server


@pytest.mark.parametrize("language", LANGUAGES)
def test_refusals_in_another_language(translated, language):
    def is_translated():
        with pytest.raises(psycopg.DataError) as caught:
            admin.execute("SELECT 1 / 0")
        return "division by zero" not in str(caught.value)

    def wait_for_others_to_go(but):
        """A refused or closed backend keeps its place for a moment."""
        eventually(lambda: admin.execute(COUNT_BACKENDS).fetchone() == (but,))

    def assert_retried():
        caller = waiting_caller(rig, engine := rig.engine())
        engine.pool.close()
        assert isinstance(caller.exception(), PoolClosedError)

    def superuser_connection():
        with contextlib.suppress(psycopg.OperationalError):
            return translated._connect(None)

    with translated.database() as db, translated._connect(None) as admin:
        rig = make_rig("psycopg", db)
        admin.execute(f"ALTER SYSTEM SET lc_messages = '{language}.utf8'")
        admin.execute("SELECT pg_reload_conf()")
        if admin.execute("SELECT 1 FROM pg_config WHERE setting ~ 'enable-nls'").rowcount == 0:
            pytest.skip("this Postgres has no translations")
        eventually(is_translated)

        engine = used_engine(rig)
        for change, undo in [("NOLOGIN", "LOGIN"), ("PASSWORD 'new'", f"PASSWORD '{db.password}'")]:
            admin.execute(f"ALTER ROLE {db.name} {change}")
            wait_for_others_to_go(but=1)
            tries = failures(engine)
            with pytest.raises(exc.OperationalError):
                engine.connect()
            assert failures(engine) == tries + 1
            admin.execute(f"ALTER ROLE {db.name} {undo}")
        for limited in ("ROLE", "DATABASE"):
            admin.execute(f"ALTER {limited} {db.name} CONNECTION LIMIT 0")
            assert_retried()
            admin.execute(f"ALTER {limited} {db.name} CONNECTION LIMIT -1")
        with contextlib.ExitStack() as held:
            held.enter_context(eventually(superuser_connection))
            for _ in ("only the reserved slot is left", "no slot is left"):
                held.enter_context(eventually(superuser_connection))
                assert_retried()
        wait_for_others_to_go(but=1)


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


@on(["psycopg", "asyncpg", "pymysql"])
def test_while_a_password_is_being_changed_callers_share_the_connections_that_work(rig):
    def work():
        for _ in range(10):
            with engine.connect():
                rig.sleep(0.002)

    with rig.db.server.database() as rig.db:
        engine = rig.engine()
        rig.fill(engine, 2)
        verb = "PASSWORD" if engine.name == "postgresql" else "IDENTIFIED BY"
        rig.db.sql(f"ALTER USER {rig.db.user} {verb} 'changed'")
        for caller in [rig.spawn(work) for _ in range(12)]:
            rig.join(caller)

        assert engine.pool.stats().checkouts == 122
        assert 0 < failures(engine) <= 12  # Those begun together, and a few more.


@on(["psycopg", "asyncpg"])
def test_nobody_fails_for_a_refusal_from_before_they_came(rig, monkeypatch):
    monkeypatch.setattr("sqla_smartpool.core.backoff._LOGIN_DELAYS", [600])
    monkeypatch.setattr("sqla_smartpool.core.planner.PATIENCE", 0.05)
    with rig.db.server.database() as rig.db:
        engine = rig.engine()
        with engine.connect():
            rig.db.sql(f"ALTER USER {rig.db.user} PASSWORD 'changed'")
            caller = rig.spawn(lambda: rig.use(engine))
            rig.eventually(lambda: failures(engine))
        rig.join(caller)
        rig.db.sql(f"ALTER USER {rig.db.user} PASSWORD '{rig.db.password}'")

        with engine.connect() as held:  # It doesn't come back in time to serve the next caller.
            assert rig.join(rig.spawn(lambda: rig.use(engine))) != rig.backend(held)


@on(["psycopg", "asyncpg", "pg8000", "pymysql", "aiomysql"])
@pytest.mark.parametrize("temporary", [True, False])
def test_only_a_temporary_failure_of_name_resolution_is_ridden_out(rig, monkeypatch, temporary):
    def resolve(host, *args, **kwargs):
        if host == "database.invalid" and errors:
            raise errors.pop()
        return real(rig.db.host if host == "database.invalid" else host, *args, **kwargs)

    code = socket.EAI_AGAIN if temporary else socket.EAI_NONAME
    errors, real = (
        [socket.gaierror(code, "in the system's words") for _ in range(2)],
        socket.getaddrinfo,
    )
    monkeypatch.setattr(socket, "getaddrinfo", resolve)
    engine = rig.engine(url=rig.db.url(rig.driver).set(host="database.invalid"))

    with contextlib.nullcontext() if temporary else pytest.raises((exc.DBAPIError, OSError)):
        rig.use(engine)
    assert failures(engine) == (2 if temporary else 1)
