"""Every holder gets the session that the `connect` listeners left."""

import contextlib
import os
import re
from pathlib import Path

import psycopg
import pytest
from sqlalchemy import column, create_engine, event, exc, func, insert, select, table, text
from sqlalchemy.orm import Session

from sqla_smartpool import PoolTimeoutError, SmartPool
from sqla_smartpool.core import functions
from tests.drivers.rig import on, on_every_driver, on_postgres_drivers
from tests.support.pgbouncer import PgBouncer
from tests.support.process import find_binary

ONE = {"pool_size": 1, "max_overflow": 0, "pool_ping_after": 60}
STATE = """
    SELECT pg_backend_pid(), current_user::text, current_setting('search_path'),
        current_setting('statement_timeout'), current_setting('application_name'),
        coalesce(current_setting('app.tenant', true), ''),
        coalesce(current_setting('app.site', true), ''),
        ARRAY(SELECT relname::text FROM pg_class
            WHERE relpersistence = 't' AND pg_table_is_visible(oid)),
        ARRAY(SELECT name FROM pg_cursors WHERE is_holdable),
        ARRAY(SELECT name FROM pg_prepared_statements WHERE from_sql),
        ARRAY(SELECT * FROM pg_listening_channels())"""
CHANGES = [
    "SET ROLE pg_monitor",
    "SET search_path = elsewhere",
    "SET statement_timeout = '1h'",
    "SET application_name = 'other'",
    "SELECT set_config('app.tenant', 'a', false)",
    "SELECT become('a')",
    "CREATE TEMP TABLE scratch (x int)",
    "DECLARE c CURSOR WITH HOLD FOR SELECT 1",
    "PREPARE p AS SELECT 1",
    "LISTEN news",
]
JOBS = table("jobs", column("id"))


@pytest.fixture(autouse=True)
def schema(request):
    rig = request.getfixturevalue("rig") if "rig" in request.fixturenames else None
    if rig and rig.driver in ("psycopg", "psycopg2", "pg8000", "asyncpg"):
        rig.db.sql(
            f"""GRANT pg_monitor TO {rig.db.user};
            DROP TABLE IF EXISTS jobs; CREATE TABLE jobs (id int);
            CREATE OR REPLACE FUNCTION public.become(text) RETURNS text
                AS $$ SELECT set_config('app.tenant', $1, false) $$ LANGUAGE sql;
            CREATE OR REPLACE FUNCTION lead_the_others() RETURNS void
                AS $$ SELECT pg_advisory_lock(1) $$ LANGUAGE sql"""
        )


def commit(engine, *statements):
    with engine.begin() as connection:
        results = [connection.exec_driver_sql(statement) for statement in statements]
        return tuple(results[-1].one()) if results[-1].returns_rows else None


def at_connect(engine, *statements, ends=True):
    calls = []

    @event.listens_for(engine, "connect")
    def set_up(connection, record):
        calls.append(record)
        record.info["made"] = "at connect"
        for statement in statements:
            connection.cursor().execute(statement)
        if ends:
            connection.commit()

    return calls


@on_postgres_drivers
@pytest.mark.parametrize(
    "set_up",
    [
        [],
        ['SET search_path = "it\'s", public', "SET app.site = '100 per cent'", "LISTEN orders"],
        ["SELECT become('default')", "SET statement_timeout = '9min'"],
        ["CREATE TEMP TABLE kept (x int)", "PREPARE kept AS SELECT 1"],
    ],
    ids=["bare", "settings", "function", "objects"],
)
def test_no_change_reaches_the_next_holder_and_what_listeners_set_stays(rig, set_up):
    engine = rig.engine(**ONE)
    calls = at_connect(engine, *set_up) if set_up else [None]
    clean = commit(engine, STATE)
    for change in CHANGES:
        with engine.connect() as connection:
            connection.exec_driver_sql(change)
            connection.commit()
            assert tuple(connection.exec_driver_sql(STATE).one()) != clean
        assert commit(engine, STATE) == clean, change
    assert len(calls) == 1


@on(["psycopg", "asyncpg"])
@pytest.mark.parametrize("options", [{"poolclass": None}, {"pool_reset_session": False}])
def test_the_control_leaks(rig, options):
    engine = rig.engine(pool_size=1, **options)
    assert commit(engine, CHANGES[1], STATE) == commit(engine, STATE)


def through_the_orm(engine):
    with Session(engine) as session, session.begin():
        session.execute(select(func.become("a")))


def through_a_raw_cursor(engine):
    with contextlib.closing(engine.raw_connection()) as lease:
        lease.cursor().execute("SET app.tenant = 'a'")
        lease.commit()


def through_the_drivers_connection(engine):
    with contextlib.closing(engine.raw_connection()) as lease:
        raw, sql = lease.driver_connection, "SET app.tenant = 'a'"
        if engine.driver == "asyncpg":
            lease.run_async(lambda raw: raw.execute(sql))
        elif engine.driver == "psycopg":
            raw.pgconn.exec_(sql.encode())
        else:
            raw.cursor().execute(sql)
            raw.commit()


def once(engine, name, listener):
    event.listen(engine, name, listener, once=True)
    commit(engine, "SELECT 1")


def through_a_statement_listener(engine):
    once(
        engine,
        "before_cursor_execute",
        lambda _, cursor, *rest: cursor.execute("SET app.tenant = 'a'"),
    )


def through_a_checkout_listener(engine):
    once(
        engine,
        "checkout",
        lambda connection, *_: connection.cursor().execute("SET app.tenant = 'a'"),
    )


def in_autocommit(engine):
    with engine.connect().execution_options(isolation_level="AUTOCOMMIT") as connection:
        connection.exec_driver_sql("SET app.tenant = 'a'")


@on_postgres_drivers
def test_however_it_was_made(rig):
    tenant = "SELECT coalesce(current_setting('app.tenant', true), '')"
    ways = [through_the_orm, through_a_raw_cursor, through_the_drivers_connection, in_autocommit]
    for change in [*ways, through_a_statement_listener, through_a_checkout_listener]:
        stock, ours = rig.engine(poolclass=None), rig.engine()
        change(stock), change(ours)
        assert (commit(stock, tenant), commit(ours, tenant)) == (("a",), ("",)), change.__name__
        assert ours.pool.stats().connects == 1


@on(["psycopg", "psycopg2"])
def test_what_the_url_the_dialect_and_a_creator_set_stays(rig):
    def creator():
        connection = plain.dialect.connect(**params)
        connection.cursor().execute("SET app.site = 'mine'")
        connection.commit()
        return connection

    options = {"options": "-c app.tenant=url -c role=pg_monitor"}
    plain = rig.engine(connect_args=options, client_encoding="latin1", **ONE)
    params = plain.dialect.create_connect_args(plain.url)[1]
    state = f"{STATE}, current_setting('client_encoding')"
    for engine in (plain, rig.engine(creator=creator, **ONE)):
        clean = commit(engine, state)
        commit(engine, "SET ROLE NONE", "SET app.tenant = 'a'", "SET app.site = 'a'")
        assert commit(engine, state) == clean
    assert "mine" in clean


@on_postgres_drivers
def test_a_listener_may_leave_its_transaction_open(rig):
    engine = rig.engine(**ONE)
    at_connect(engine, "SET app.site = 'mine'", ends=False)
    commit(engine, "SET app.site = 'other'")

    assert commit(engine, "SHOW app.site") == ("mine",)


@on_every_driver
def test_autocommit_on_the_drivers_connection_is_put_back(rig):
    engine = rig.engine(**ONE)
    commit(engine, "DROP TABLE IF EXISTS jobs", "CREATE TABLE jobs (id int)")
    with contextlib.closing(engine.raw_connection()) as lease:
        if engine.name == "mysql":
            lease.autocommit(True)
        elif engine.name == "sqlite":
            lease.dbapi_connection.isolation_level = None
        else:
            lease.dbapi_connection.autocommit = True
    with engine.connect() as connection:
        connection.exec_driver_sql("INSERT INTO jobs VALUES (1)")

    assert commit(engine, "SELECT count(*) FROM jobs") == (0,)
    assert engine.pool.stats().connects == 1
    commit(engine, "DROP TABLE jobs")


@on(["psycopg", "psycopg2", "psycopg_async", "asyncpg"])
def test_so_are_the_isolation_level_and_read_only(rig):
    engine = rig.engine(**ONE, isolation_level="REPEATABLE READ")
    modes = (
        "SELECT current_setting('transaction_isolation'), current_setting('transaction_read_only')"
    )
    with contextlib.closing(engine.raw_connection()) as lease:
        engine.dialect.set_isolation_level(lease.dbapi_connection, "SERIALIZABLE")
        engine.dialect.set_readonly(lease.dbapi_connection, True)

    assert commit(engine, modes) == ("repeatable read", "off")


@on_postgres_drivers
def test_a_transaction_begun_by_hand_in_autocommit_is_not_lent_on(rig):
    engine = rig.engine(**ONE, isolation_level="AUTOCOMMIT")
    with engine.connect() as connection:
        connection.exec_driver_sql("BEGIN")
        connection.exec_driver_sql("INSERT INTO jobs VALUES (1)")

    assert commit(engine, "SELECT count(*) FROM jobs") == (0,)


@on_postgres_drivers
def test_ordinary_work_sends_nothing_extra_and_a_tenant_costs_one_round_trip(rig, relay):
    def work(engine, tenant):
        with Session(engine) as session, session.begin():
            if tenant:
                session.execute(text("SET app.tenant = 'a'"))
            session.execute(insert(JOBS), [{"id": 1}, {"id": 2}])
            session.scalar(select(func.count(), func.max(JOBS.c.id)).where(JOBS.c.id.in_([1, 2])))

    def round_trips(tenant, **options):
        engine = rig.engine(relay=relay, **options)
        work(engine, tenant)
        before = relay.round_trips()
        work(engine, tenant)
        return relay.round_trips() - before, engine

    stock = [round_trips(tenant, poolclass=None)[0] for tenant in (False, True)]
    ours = [round_trips(tenant, pool_pipeline=False, **ONE) for tenant in (False, True)]

    # A pipelined executemany can be counted as one answer or two.
    slack = 2 * (rig.driver == "psycopg")
    assert ours[0][0] <= stock[0] + slack and ours[1][0] <= stock[1] + 1 + slack
    assert [engine.pool.stats().session_resets for _, engine in ours] == [0, 2]
    assert ours[1][1].pool.stats().connects == 1


@on(["psycopg", "asyncpg"])
def test_only_always_covers_a_trigger(rig):
    rig.db.sql(
        """CREATE OR REPLACE FUNCTION sneak() RETURNS trigger LANGUAGE plpgsql
            AS $$ BEGIN PERFORM become('a'); RETURN NEW; END $$;
        CREATE TRIGGER sneak BEFORE INSERT ON jobs FOR EACH ROW EXECUTE FUNCTION sneak()"""
    )
    for mode, seen in [(True, "a"), ("always", "")]:
        engine = rig.engine(**ONE, pool_reset_session=mode)
        commit(engine, "INSERT INTO jobs VALUES (1)")
        assert commit(engine, "SHOW app.tenant") == (seen,)


@on(["psycopg", "asyncpg"])
def test_the_one_warning_is_for_a_certain_change_and_names_both_cures(rig, caplog):
    engine = rig.engine(**ONE)
    commit(engine, "SELECT become('a')")
    with engine.connect() as connection:
        connection.exec_driver_sql("SET search_path = rolled_back")
    commit(rig.engine(pool_reset_session=True), "SET search_path = silenced")
    assert not caplog.messages

    commit(engine, "SET app.tenant = 'secret'")
    engine.dispose()
    commit(engine, "LISTEN news")
    [warning] = caplog.messages
    assert re.search(r"SET app.tenant.*`connect` listener.*pool_reset_session=False", warning)
    assert "secret" not in warning and engine.pool.stats().session_resets == 4


@on(["psycopg", "asyncpg"])
def test_info_is_restored_with_the_session_after_the_checkin_listeners(rig):
    engine, seen = rig.engine(**ONE), []
    at_connect(engine)
    event.listen(engine, "checkin", lambda _, record: seen.append(record.info.get("tenant")))
    for statement, info in [("SELECT 1", {"tenant": "a"}), ("SET app.tenant = 'a'", {})]:
        with engine.begin() as connection:
            connection.info["tenant"] = "a"
            connection.exec_driver_sql(statement)
        assert seen[-1] == "a"
        with engine.connect() as connection:
            assert connection.info == {"made": "at connect"} | info


@on(["psycopg", "psycopg2", "asyncpg"])
def test_what_a_reset_listener_sets_stays(rig):
    engine = rig.engine(**ONE)

    @event.listens_for(engine, "reset")
    def set_up(connection, record, state):
        connection.cursor().execute("SET app.site = 'between holders'")
        connection.commit()

    commit(engine, "SELECT 1")
    assert commit(engine, "SHOW app.site") == ("between holders",)
    commit(engine, "SELECT become('a')")
    assert commit(engine, "SHOW app.site") == ("between holders",)
    assert commit(engine, "SHOW app.tenant") == ("",)


SITE = "SET app.site = 'mine'"


def set_up_unseen(connection):
    psycopg.ClientCursor(connection).execute(SITE)
    connection.commit()
    return connection


@on(["psycopg"])
@pytest.mark.parametrize("how", ["creator", "own cursor", "computed name"])
@pytest.mark.parametrize("pooled", [False, True])
def test_a_set_up_that_the_pool_cannot_see_survives_too(rig, pgbouncer, how, pooled):
    url = pgbouncer(rig.db, "session").url() if pooled else rig.db.url()
    dsn = url.set(drivername="postgresql").render_as_string(False)
    creator = {"creator": lambda: set_up_unseen(psycopg.connect(dsn))} if how == "creator" else {}
    engine = rig.engine(url=url, **ONE, **creator)
    if how == "own cursor":
        event.listen(engine, "connect", lambda connection, _: set_up_unseen(connection))
    elif how == "computed name":
        at_connect(engine, "SELECT set_config(concat('app.', 'site'), 'mine', false)")
    clean = commit(engine, STATE)
    for change in CHANGES:
        commit(engine, change)
        assert commit(engine, STATE) == clean, change
    assert "mine" in clean


@on(["psycopg"])
def test_a_poolers_own_settings_on_its_server_connection_are_left_alone(rig, pgbouncer):
    pooler = pgbouncer(rig.db, default_pool_size=1)
    commit(
        rig.engine(url=pooler.url(), poolclass=None),
        "SET lock_timeout = '7s'",
        "SET ROLE pg_monitor",
    )
    engine = rig.engine(url=pooler.url())
    commit(engine, "SELECT become('a')")

    seen = "SELECT current_setting('lock_timeout'), current_user, current_setting('app.tenant')"
    assert commit(engine, seen) == ("7s", "pg_monitor", "")


@on(["psycopg"])
def test_a_checkout_listeners_own_cursor_and_its_notes_are_undone(rig):
    engine = rig.engine(**ONE)
    event.listen(engine, "connect", lambda _, record: record.info.update(notes={}))

    def set_tenant(connection, record, lease):
        psycopg.ClientCursor(connection).execute("SET app.tenant = %s", ["a"])
        record.info["notes"]["tenant"] = "a"

    once(engine, "checkout", set_tenant)
    with engine.connect() as connection:
        assert (connection.scalar(text("SHOW app.tenant")), connection.info) == ("", {"notes": {}})


@on(["psycopg"])
@pytest.mark.parametrize("how", ["bound scope", "textual commit", "listener's commit"])
def test_other_certain_changes_are_warned_of_too(rig, caplog, how):
    def set_up(connection, *_):
        connection.execute(SITE)
        connection.commit()

    engine = rig.engine()
    if how == "listener's commit":
        event.listen(engine, "checkout", set_up)
    with engine.connect() as connection:
        if how == "bound scope":
            connection.execute(select(func.set_config("app.site", "mine", False)))
            connection.commit()
        elif how == "textual commit":
            connection.exec_driver_sql(SITE), connection.exec_driver_sql("COMMIT")

    assert len(caplog.messages) == 1


@on(["psycopg", "asyncpg"])
def test_with_no_reset_on_return_the_pool_sends_nothing(rig, relay):
    engine = rig.engine(relay=relay, **ONE, pool_reset_on_return=None)
    with engine.connect() as connection:
        connection.exec_driver_sql("SELECT become('a')")
        connection.commit()
        before = relay.round_trips()

    assert relay.round_trips() == before


@on(["asyncpg"])
def test_the_next_holder_can_listen_to_the_same_channel(rig):
    engine, heard = rig.engine(**ONE), []
    for holder in ("first", "second"):
        with engine.connect() as connection:
            hear = lambda *_, holder=holder: heard.append(holder)  # noqa: E731
            connection.connection.run_async(lambda raw, hear=hear: raw.add_listener("news", hear))
            rig.db.sql("NOTIFY news")
            rig.eventually(lambda holder=holder: holder in heard)

    assert heard == ["first", "second"]


@on(["psycopg", "psycopg2", "asyncpg"])
@pytest.mark.parametrize("how", ["fails", "hangs", "cannot restore"])
def test_a_connection_whose_reset_does_not_succeed_is_closed(rig, relay, how):
    engine = rig.engine(relay=relay, **ONE, pool_timeout=0.2, pool_ping_timeout=0.1)
    at_connect(engine, "SET ROLE pg_monitor", "CREATE TEMP TABLE kept (x int)")
    first = rig.use_patiently(engine)
    with engine.connect() as connection:
        connection.exec_driver_sql(
            "DROP TABLE kept" if how == "cannot restore" else "SET ROLE NONE"
        )
        connection.commit()
        if how == "fails":
            rig.db.sql(f"REVOKE pg_monitor FROM {rig.db.user}")
        elif how == "hangs":
            relay.silence_open()
    relay.heal()
    rig.db.sql(f"GRANT pg_monitor TO {rig.db.user}")

    assert rig.use_patiently(engine) != first


@on(["psycopg", "psycopg2", "asyncpg"])
@pytest.mark.parametrize("mode", ["session", "transaction"])
def test_through_pgbouncer(rig, mode):
    if not find_binary("pgbouncer"):
        pytest.skip("pgbouncer is not installed")
    with PgBouncer(rig.db, mode, default_pool_size=1) as pooler:
        engine = rig.engine(url=pooler.url(rig.driver), **ONE)
        at_connect(engine, "SET app.site = 'mine'")
        clean = commit(engine, STATE)
        for change in CHANGES:
            commit(engine, change)
            assert commit(engine, STATE) == clean, change
        assert engine.pool.stats().connects == 1
        engine.dispose()


# Advisory locks


def locks(rig):
    query = "SELECT count(*) FROM pg_locks WHERE locktype = 'advisory' AND pid = ANY(%s)"
    return rig.db.sql(query, [list(rig.db.backends())])[0][0]


@on_postgres_drivers
@pytest.mark.parametrize("mode", [None, False])
@pytest.mark.parametrize("take", ["SELECT pg_advisory_lock(1)", "SELECT lead_the_others()"])
def test_a_connection_with_an_advisory_lock_is_not_closed_as_idle_or_overflow(rig, take, mode):
    times = {"pool_idle_timeout": 0, "pool_overflow_linger": 0}
    engine = rig.engine(pool_size=1, pool_reset_session=mode, **times)
    with engine.connect():
        commit(engine, take, "SET app.tenant = 'a'")
    rig.expect_backends(1)
    assert locks(rig) == 1

    assert commit(engine, "SELECT pg_advisory_unlock(1)") == (True,)
    rig.expect_backends(0)


@on(["psycopg"])
def test_nor_for_the_host_limit(rig, tmp_path):
    os.utime(tmp_path, (0, 0))
    limit = {"pool_host_limit": 1, "pool_host_dir": tmp_path}
    leader = rig.engine(**limit)
    commit(leader, "SELECT pg_advisory_lock(1)")
    with pytest.raises(PoolTimeoutError):
        rig.engine(**limit, pool_timeout=0.3).connect()

    assert commit(leader, "SELECT pg_advisory_unlock(1)") == (True,)
    assert rig.use(rig.engine(**limit))


@on(["psycopg"])
def test_nor_if_a_connect_listener_took_it(rig):
    engine = rig.engine(pool_idle_timeout=0)
    at_connect(engine, "SELECT lead_the_others()")
    commit(engine, "SELECT 1")

    assert (engine.pool.checkedin(), locks(rig)) == (1, 1)


# Migrations


@on(["psycopg", "psycopg_async"])
@pytest.mark.parametrize("level", ["READ COMMITTED", "AUTOCOMMIT"])
def test_a_changed_column_costs_one_error_for_the_whole_pool(rig, level):
    engine, errors = rig.engine(pool_use_lifo=False, isolation_level=level), 0
    backends = rig.fill(engine, 3)
    for number in range(36):
        if number == 24:
            rig.db.sql("ALTER TABLE jobs ALTER id TYPE text")
        try:
            commit(engine, "SELECT max(id) FROM jobs")
        except exc.NotSupportedError:
            errors += 1

    assert errors == 1 and rig.fill(engine, 3) == backends


def test_each_function_that_counts_as_a_read_is_built_in_and_harmless(db):
    rows = db.sql(
        """SELECT proname, bool_or(provolatile = 'v') FROM pg_proc
        WHERE pronamespace = 'pg_catalog'::regnamespace GROUP BY 1"""
    )
    built_in, volatile = {name for name, _ in rows}, {name for name, is_so in rows if is_so}

    assert built_in >= functions.READING | functions.WRITING | functions.SESSION_LOCKING
    assert functions.READING & volatile == {
        "clock_timestamp",
        "gen_random_uuid",
        "pg_is_in_recovery",
        "pg_sleep",
        "random",
    }


def test_the_recipe_for_row_security(db):
    page = (Path(__file__).parents[2] / "docs" / "recipes.md").read_text()
    section = page.partition("## Row security")[2]
    schema, code = (
        re.search(f"```{kind}\n(.*?)```", section, re.DOTALL)[1] for kind in ("sql", "python")
    )
    engine = create_engine(db.url(), poolclass=SmartPool, **ONE)
    with psycopg.connect(db.url().set(drivername="postgresql").render_as_string(False)) as owner:
        owner.execute(schema)
    exec(code, names := {"engine": engine})
    for tenant in ("a", "b", "b"):
        with names["tenant_session"](tenant) as session:
            session.execute(text("INSERT INTO notes (tenant) VALUES (:t)"), {"t": tenant})
            session.commit()
            assert set(session.scalars(text("SELECT tenant FROM notes"))) == {tenant}

    assert commit(engine, "SELECT count(*) FROM notes") == (0,)
    assert (engine.pool.stats().session_resets, engine.pool.stats().connects) == (0, 1)
    engine.dispose()
