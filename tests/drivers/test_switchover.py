"""A demoted primary answers pings but refuses writes. So does a healthy one, when asked to."""

import contextlib

import pytest
from sqlalchemy import exc

from tests.drivers.rig import RIGS, make_rig, on, on_network_drivers
from tests.support.mariadb import MariaDB
from tests.support.postgres import Postgres
from tests.support.process import find_binary

SMALL = {"pool_size": 2, "max_overflow": 0}


@pytest.fixture(scope="module")
def own_servers():
    """These tests make a whole server read-only, so they share none with others."""
    with contextlib.ExitStack() as stack:
        servers = {}

        def get(kind):
            if kind == "mariadb" and not find_binary("mariadbd"):
                pytest.skip("mariadbd is not installed")
            if kind not in servers:
                server = Postgres() if kind == "postgres" else MariaDB(secure_file_priv="/var/tmp")
                servers[kind] = stack.enter_context(server).database()
                servers[kind].sql("CREATE TABLE jobs (id int)")
            return servers[kind]

        yield get


@pytest.fixture
def rig(request, own_servers):
    if request.param == "mysqlclient":
        pytest.importorskip("MySQLdb")
    return make_rig(request.param, own_servers(RIGS[request.param][0]))


@contextlib.contextmanager
def demoted(rig, engine):
    def set_read_only(value):
        if engine.name != "postgresql":
            rig.db.sql(f"SET GLOBAL read_only = {value}")
            return
        rig.db.sql(f"ALTER SYSTEM SET default_transaction_read_only = {value}")
        rig.db.sql("SELECT pg_reload_conf()")
        rig.eventually(lambda: read_only_in_every_connection() == {value})

    def read_only_in_every_connection():
        with contextlib.ExitStack() as held:
            connections = [held.enter_context(engine.connect()) for _ in range(engine.pool.size())]
            return {c.exec_driver_sql("SHOW transaction_read_only").scalar() for c in connections}

    set_read_only("on")
    try:
        yield
    finally:
        set_read_only("off")


def write(engine, first=None):
    with engine.begin() as connection:
        if first:
            connection.exec_driver_sql(first)
        connection.exec_driver_sql("INSERT INTO jobs VALUES (1)")


def assert_refused(engine, first=None):
    with pytest.raises(exc.DBAPIError, match=r"(?i)read.only"):
        write(engine, first)


@on_network_drivers
def test_a_refused_write_retires_the_generation_but_takes_nothing_from_a_holder(rig):
    engine = rig.engine(**SMALL)
    old = rig.fill(engine, 2)

    with demoted(rig, engine):
        assert rig.fill(engine, 2) == old, "readers see no change"
        with engine.connect() as reader:
            assert_refused(engine)
            assert rig.use(engine) not in old
            assert rig.backend(reader) in old

    write(engine)
    assert not rig.fill(engine, 2) & old


@on(["psycopg", "asyncpg", "pymysql"])
def test_writing_to_a_replica_again_and_again_causes_no_reconnect_storm(rig):
    engine = rig.engine(pool_size=1, max_overflow=0)
    with demoted(rig, engine):
        for _ in range(50):
            assert_refused(engine)

        assert engine.pool.stats().connects <= 4


@on_network_drivers
def test_a_write_in_the_callers_own_read_only_transaction_retires_nothing(rig):
    engine = rig.engine(**SMALL)
    backends = rig.fill(engine, 2)

    assert_refused(engine, "SET TRANSACTION READ ONLY")

    assert rig.fill(engine, 2) == backends


@on(["psycopg", "psycopg2"])
@pytest.mark.parametrize("how", ["execution option", "url"])
def test_nor_does_a_write_on_an_engine_that_is_read_only_on_purpose(rig, how):
    options = {"options": "-c default_transaction_read_only=on"} if how == "url" else {}
    engine = rig.engine(**SMALL, connect_args=options)
    backends = rig.fill(engine, 2)

    assert_refused(engine if options else engine.execution_options(postgresql_readonly=True))

    assert rig.fill(engine, 2) == backends


@on(["pymysql"])
def test_nor_does_another_server_option_with_the_same_error_code(rig):
    rig.db.sql(f"GRANT FILE ON *.* TO {rig.db.user}")
    engine = rig.engine(**SMALL)
    backends = rig.fill(engine, 2)

    with pytest.raises(exc.DBAPIError, match=r"1290.*secure-file-priv"), engine.connect() as c:
        c.exec_driver_sql("SELECT 1 INTO OUTFILE '/tmp/smartpool-never-written'")

    assert rig.fill(engine, 2) == backends
