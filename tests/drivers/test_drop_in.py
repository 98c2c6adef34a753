"""Each script runs on QueuePool and on SmartPool, which must look the same from outside."""

import gc

import psycopg
import psycopg2.extensions
import pytest
from sqlalchemy import create_engine, event, exc, text
from sqlalchemy.orm import DeclarativeBase, Mapped, Session, mapped_column
from sqlalchemy.pool import QueuePool

from sqla_smartpool import SmartPool
from tests.drivers.rig import make_rig, on

EVENTS = "connect first_connect checkout checkin reset invalidate soft_invalidate close detach"


@pytest.fixture(params=["psycopg", "psycopg2", "sqlite"])
def url(request, tmp_path):
    if request.param == "sqlite":
        return f"sqlite:///{tmp_path}/test.db"
    return request.getfixturevalue("db").url(request.param)


def accessors(engine):
    pool = engine.pool
    return pool.size(), pool.checkedin(), pool.checkedout(), pool.overflow(), pool.timeout()


def overflow(engine, see):
    held = []
    for _ in range(3):
        held.append(engine.connect())
        see(accessors(engine))
    for connection in held:
        connection.close()
        see(accessors(engine))


def invalidate(engine, see):
    with engine.connect() as connection:
        connection.connection.info["a"] = connection.connection.record_info["a"] = 1
        connection.invalidate()
        assert connection.scalar(text("select 1")) == 1
        see(connection.connection.info.get("a"))


def soft_invalidate(engine, see):
    lease = engine.raw_connection()
    first = lease.dbapi_connection
    lease.invalidate(soft=True)
    lease.cursor().execute("select 1")
    lease.close()
    with engine.connect() as connection:
        see(connection.connection.dbapi_connection is first)


def detach(engine, see):
    with engine.connect() as connection:
        connection.info["a"] = 1
        connection.detach()
        see((connection.connection.is_detached, connection.info["a"], engine.pool.checkedout()))
        see(connection.scalar(text("select 1")))


def rejected_by_a_listener(engine, see):
    rejections = [exc.DisconnectionError()] * 3

    @event.listens_for(engine, "checkout")
    def reject(*args):
        if rejections:
            raise rejections.pop()

    with pytest.raises(exc.InvalidRequestError):
        engine.connect()
    engine.connect().close()


def dropped(engine, see):
    engine.raw_connection()
    gc.collect()
    see(accessors(engine))


def closed_twice(engine, see):
    lease = engine.raw_connection()
    lease.close()
    other = engine.raw_connection()
    lease.close()
    see((lease.is_valid, accessors(engine)))
    other.close()


def dispose(engine, see):
    engine.connect().close()
    engine.dispose()
    see(accessors(engine))
    engine.connect().close()


def isolation_level_is_restored(engine, see):
    with engine.connect().execution_options(isolation_level="AUTOCOMMIT") as connection:
        connection.execute(text("select 1"))
    with engine.connect() as connection:
        see(connection.get_isolation_level())


def uncommitted_work_is_rolled_back(engine, see):
    with engine.begin() as connection:
        connection.execute(text("create table if not exists work (n int)"))
    lease = engine.raw_connection()
    lease.cursor().execute("insert into work values (1)")
    lease.close()
    with engine.connect() as connection:
        assert connection.scalar(text("select count(*) from work")) == 0


def orm(engine, see):
    class Base(DeclarativeBase):
        pass

    class Row(Base):
        __tablename__ = "row"
        id: Mapped[int] = mapped_column(primary_key=True)

    Base.metadata.create_all(engine)
    with Session(engine) as session, session.begin():
        session.add(Row(id=1))
    with Session(engine) as session:
        see(session.get(Row, 1).id)
    Base.metadata.drop_all(engine)


def transcript(url, script, poolclass, **options):
    engine = create_engine(url, poolclass=poolclass, pool_size=2, max_overflow=1, **options)
    seen = []
    for name in [*EVENTS.split(), "close_detached"]:
        event.listen(engine, name, lambda *args, name=name: seen.append(name))
    script(engine, seen.append)
    engine.dispose()
    return seen


@pytest.mark.parametrize(
    "script",
    [
        overflow,
        invalidate,
        soft_invalidate,
        detach,
        dropped,
        closed_twice,
        dispose,
        isolation_level_is_restored,
        uncommitted_work_is_rolled_back,
        orm,
    ],
)
def test_same_events_and_answers(url, script):
    stock = transcript(url, script, QueuePool)
    assert transcript(url, script, SmartPool, pool_overflow_linger=0) == stock


def test_a_checkout_listener_can_reject_a_connection(url):
    ours, stock = (transcript(url, rejected_by_a_listener, pool) for pool in (SmartPool, QueuePool))
    assert ours.count("checkout") == ours.count("checkin") == stock.count("checkout")


def test_record_info_outlives_a_reconnect(url):
    engine = create_engine(url, poolclass=SmartPool, pool_size=1, max_overflow=0)
    with engine.connect() as connection:
        connection.connection.record_info["kept"] = True
        connection.invalidate()
        assert connection.connection.record_info == {"kept": True}
    engine.dispose()


def test_reset_by_commit(url):
    engine = create_engine(url, poolclass=SmartPool, pool_reset_on_return="commit")
    lease = engine.raw_connection()
    lease.cursor().execute("create table work (n int)")
    lease.cursor().execute("insert into work values (1)")
    lease.close()
    engine.dispose()
    with engine.connect() as connection:
        assert connection.scalar(text("select count(*) from work")) == 1
    engine.dispose()


def test_spares_get_the_engines_isolation_level_and_late_listeners(db):
    engine = create_engine(
        db.url(), poolclass=SmartPool, pool_min_idle=2, isolation_level="SERIALIZABLE"
    )
    engine.pool.warm()
    event.listen(engine, "connect", lambda connection, record: record.info.update(late=True))
    with engine.connect() as connection:
        assert connection.scalar(text("show transaction_isolation")) == "serializable"
        assert connection.info["late"]
    engine.dispose()


def test_a_pool_instance_and_pool_events(db):
    seen = []
    pool = SmartPool(
        lambda: psycopg.connect(db.url().set(drivername="postgresql").render_as_string(False)),
        events=[(lambda *args: seen.append("checkout"), "checkout")],
    )
    repr(pool)
    engine = create_engine("postgresql+psycopg://", pool=pool)
    engine.connect().close()
    db.kill_backends()
    with engine.connect() as connection:
        assert connection.scalar(text("select 1")) == 1
    assert seen == ["checkout", "checkout"]
    engine.dispose()


def test_a_connection_held_across_dispose_closes_on_return(db):
    engine = create_engine(db.url(), poolclass=SmartPool)
    with engine.connect() as connection:
        raw = connection.connection.dbapi_connection
        engine.dispose()
        assert connection.scalar(text("select 1")) == 1
    assert raw.closed


def test_a_prepared_two_phase_transaction_is_not_lent_on(own_postgres):
    with own_postgres(max_prepared_transactions=1).database() as db:
        engine = create_engine(db.url(), poolclass=SmartPool)
        lease = engine.raw_connection()
        lease.tpc_begin("left")
        lease.tpc_prepare()
        lease.close()
        with engine.begin() as connection:
            connection.execute(text("select 1"))
        db.sql("rollback prepared 'left'")
        engine.dispose()


@pytest.mark.parametrize("driver", ["psycopg", "psycopg2", "pg8000"])
def test_a_factory_may_leave_a_transaction_open(db, driver):
    engine = create_engine(db.url(driver), poolclass=SmartPool)

    @event.listens_for(engine, "do_connect")
    def connect(dialect, record, args, params):
        connection = dialect.connect(*args, **params)
        connection.cursor().execute("select 1")
        return connection

    with engine.connect() as connection:
        assert connection.scalar(text("select 2")) == 2
    engine.dispose()


@pytest.mark.parametrize("driver", ["psycopg", "psycopg2"])
def test_a_server_that_goes_away_under_a_listener_is_ridden_out(db, driver):
    engine, kills = create_engine(db.url(driver), poolclass=SmartPool), [True, False]

    @event.listens_for(engine, "connect")
    def set_up(connection, record):
        if kills and kills.pop():
            connection.cursor().execute("select pg_terminate_backend(pg_backend_pid())")

    with engine.connect(), engine.connect():
        assert engine.pool.stats().connect_failures == 1
    engine.dispose()


@pytest.mark.parametrize("driver", ["psycopg", "psycopg2"])
def test_a_connection_class_of_the_users_hears_of_every_rollback(db, driver):
    class Mine(psycopg.Connection if driver == "psycopg" else psycopg2.extensions.connection):
        def rollback(self):
            calls.append("rollback")
            super().rollback()

    dsn = db.url().set(drivername="postgresql").render_as_string(False)
    connect = Mine.connect if driver == "psycopg" else Mine
    for poolclass in (QueuePool, SmartPool):
        calls = []
        engine = create_engine(db.url(driver), poolclass=poolclass, creator=lambda: connect(dsn))
        engine.connect().close()
        calls.clear()
        engine.connect().close()
        assert calls == ["rollback"]
        engine.dispose()


@on(["asyncpg", "psycopg_async"])
def test_an_async_invalidation_is_over_when_it_returns(rig):
    engine = rig.engine()
    with engine.connect() as other:
        for _ in range(20):
            with engine.connect() as connection:
                assert connection.scalar(text("SELECT pg_try_advisory_lock(1)"))
                connection.invalidate()
                assert not engine.pool.stats().closing
                assert other.scalar(text("SELECT pg_try_advisory_xact_lock(1)"))
                other.rollback()


@on(["psycopg", "psycopg2", "pg8000", "psycopg_async", "asyncpg", "pymysql"])
def test_handle_error_hears_of_a_failed_ping(rig):
    engine, heard = rig.engine(pool_ping_after=0), []
    event.listen(engine, "handle_error", lambda context: heard.append(context.is_pre_ping))
    rig.use(engine)
    rig.db.kill_backends()
    rig.use(engine)

    assert heard == [True]


@pytest.mark.parametrize("poolclass", [None, SmartPool])
def test_an_async_engine_used_from_sync_code_says_so(db, poolclass):
    with pytest.raises(exc.MissingGreenlet):
        make_rig("asyncpg", db).engine(poolclass=poolclass).connect()


@on(["psycopg", "psycopg2", "pg8000", "asyncpg"])
def test_the_server_is_told_the_programs_name_unless_the_user_gives_one(rig, monkeypatch):
    def name(**connect_args):
        with rig.engine(connect_args=connect_args).connect() as connection:
            return connection.scalar(text("SHOW application_name"))

    monkeypatch.setattr("sys.argv", ["/srv/caf\u00e9/__main__.py", "--password=secret"])
    mine = {"application_name": "mine"}

    assert name() == "caf?"
    assert name(**{"server_settings": mine} if rig.driver == "asyncpg" else mine) == "mine"
    if rig.driver.startswith("psycopg"):
        assert name(options="-c application_name=mine") == "mine"
        monkeypatch.setenv("PGAPPNAME", "mine")
        assert name() == "mine"
