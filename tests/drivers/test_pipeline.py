"""Saved round trips on psycopg 3, which must change no result."""

import asyncio
import contextlib
import signal
import subprocess
import sys

import psycopg
import pytest
from sqlalchemy import event, exc, text
from sqlalchemy.util import await_only

from sqla_smartpool.drivers import pipeline
from tests.drivers.random_programs import SCHEMA, Program
from tests.drivers.rig import make_rig, on
from tests.faults.harness import Child, TimeLimit
from tests.support.pgbouncer import PgBouncer
from tests.support.postgres import Postgres
from tests.support.process import find_binary

ONE = {"pool_size": 1, "max_overflow": 0, "pool_ping_after": 60}
on_psycopg = on(["psycopg", "psycopg_async"])


def read(engine, sql="SELECT pg_backend_pid()"):
    with engine.connect() as connection:
        return connection.scalar(text(sql))


def owes_reply(engine):
    return any(slot.record.owes_reply for slot in engine.pool._manager.ledger.slots)


def keep_raw(engine):
    kept = []
    event.listen(engine, "connect", lambda _, record: kept.append(record.driver_connection))
    return kept


@pytest.fixture(scope="module")
def two_phase_db():
    with Postgres(max_prepared_transactions=5) as server:
        yield server.database()


@pytest.mark.parametrize("link", ["plain", "tls", "pgbouncer"])
@pytest.mark.parametrize("name", ["psycopg", "psycopg_async"])
def test_random_programs_see_what_they_see_on_queuepool(two_phase_db, name, link):
    def transcript(seed, **options):
        rig.db.sql(SCHEMA)
        url = pooler.url() if pooler else rig.db.url(tls=link == "tls")
        # Old PgBouncers can't carry them, and the pool would turn them off for itself alone.
        arguments = {"prepare_threshold": None} if pooler else {}
        engine = rig.engine(url=url, connect_args=arguments, pool_size=1, **options)
        program = Program(engine, seed, pooled=bool(pooler))

        @event.listens_for(engine, "connect")
        def keep(connection, record):
            record.info["raw"] = record.driver_connection
            connection.add_notice_handler(
                lambda notice: program.seen.append(notice.message_primary)
            )

        seen = program.run(150)
        engine.dispose()
        return seen, engine

    def compare():
        for seed in range(3):
            (stock, _), (ours, engine) = transcript(seed, poolclass=None), transcript(seed)
            assert ours == stock
            assert engine.pool.stats().round_trips_saved > 50

    if link == "pgbouncer" and not find_binary("pgbouncer"):
        pytest.skip("pgbouncer is not installed")
    rig = make_rig(name, two_phase_db)
    with PgBouncer(two_phase_db) if link == "pgbouncer" else contextlib.nullcontext() as pooler:
        rig.run(compare)


@on_psycopg
@pytest.mark.parametrize(("options", "saved"), [({}, 2), ({"pool_pipeline": False}, 0)])
def test_a_read_waits_for_one_round_trip(rig, relay, options, saved):
    engine = rig.engine(relay=relay, **ONE, **options)
    read(engine)
    rig.eventually(
        lambda: rig.db.sql(
            "SELECT 1 FROM pg_stat_activity WHERE usename = %s AND state = 'idle'", [rig.db.user]
        )
    )
    before = relay.round_trips()
    with engine.connect() as connection:
        connection.execute(text("SELECT :n"), {"n": 1})
        assert relay.round_trips() - before == (1 if saved else 2)
        if saved:
            relay.silence_open()  # The return would hang if it waited.

    assert engine.pool.stats().round_trips_saved == 2 * saved
    relay.heal()


@on_psycopg
@pytest.mark.parametrize(
    "sql",
    [
        "UPDATE items SET n = 1",
        "SELECT * FROM items FOR UPDATE",
        "SELECT pg_advisory_xact_lock(1)",
        "SELECT shout(1)",
        "SELECT 1 / 0",
        "LOCK items",
    ],
)
def test_the_rollback_of_anything_but_plain_reads_is_waited_for(rig, sql):
    rig.db.sql(SCHEMA)
    engine = rig.engine(**ONE)
    with engine.connect() as connection:
        connection.execute(text("SELECT 1"))
        with contextlib.suppress(exc.DataError):
            connection.execute(text(sql))
        connection.rollback()
        assert not owes_reply(engine)
        connection.execute(text("SELECT 1"))
        connection.commit()
        assert not owes_reply(engine)


@on_psycopg
@pytest.mark.parametrize("options", [{"pool_ping_after": 0}, {"pool_reset_session": "always"}])
def test_a_ping_or_a_reset_travels_behind_the_reply(rig, options):
    engine = rig.engine(**ONE | options)

    assert len({read(engine) for _ in range(5)}) == 1
    assert engine.pool.stats().round_trips_saved == 10


@on_psycopg
def test_code_that_has_kept_the_drivers_connection_sees_no_reply_owed(rig):
    engine = rig.engine(**ONE)
    kept = keep_raw(engine)
    for outside_the_bridge in (False, True):
        read(engine)
        assert owes_reply(engine)

        async def status():
            return kept[0].info.transaction_status

        if outside_the_bridge and engine.dialect.is_async:
            assert await_only(status()) == psycopg.pq.TransactionStatus.IDLE
        assert kept[0].pgconn.transaction_status == kept[0].pgconn.pipeline_status == 0
        assert type(kept[0]) in (psycopg.Connection, psycopg.AsyncConnection)


@on_psycopg
@pytest.mark.parametrize("tls", [False, True])
@pytest.mark.parametrize("answered", [False, True])
def test_a_connection_that_died_while_it_owed_a_reply_is_replaced_unseen(rig, relay, answered, tls):
    engine = rig.engine(relay=None if answered else relay, tls=tls, **ONE)
    for _ in range(5):
        with engine.connect() as connection:
            first = rig.backend(connection)
            relay.silence_open()
        assert owes_reply(engine)
        rig.db.kill_backends() if answered else relay.cut()

        assert read(engine) != first


@on(["psycopg"])
def test_a_rollback_on_a_connection_that_was_killed_fails_as_on_queuepool(rig):
    for options in ({"poolclass": None}, {}):
        with rig.engine(**options).connect() as connection:
            rig.backend(connection)
            rig.db.kill_backends()
            with pytest.raises(exc.OperationalError, match="administrator command"):
                connection.rollback()


@on(["psycopg"])
def test_no_statement_runs_if_its_begin_fails(rig):
    rig.db.sql(SCHEMA)
    engine = rig.engine(**ONE)
    kept = keep_raw(engine)
    with engine.connect() as connection:
        kept[0]._begin_statement = b"BEGIN NONSENSE"
        with pytest.raises(exc.ProgrammingError, match="NONSENSE"):
            connection.execute(text("DELETE FROM items"))

    assert rig.db.sql("SELECT count(*) FROM items") == [(5,)]


@on(["psycopg"])
@pytest.mark.parametrize("error", [KeyboardInterrupt, TimeLimit])
def test_an_interrupted_statement_leaves_no_result_for_the_next(rig, error):
    def interrupt(number, frame):
        raise error

    engine, previous = rig.engine(**ONE), signal.signal(signal.SIGUSR1, interrupt)
    sleeping = "SELECT 1 FROM pg_stat_activity WHERE wait_event = 'PgSleep' AND usename = %s"
    main = rig.caller().ident

    def send():
        rig.eventually(lambda: rig.db.sql(sleeping, [rig.db.user]))
        signal.pthread_kill(main, signal.SIGUSR1)

    read(engine)
    with contextlib.closing(engine.raw_connection()) as lease:
        sender = rig.spawn(send)
        with pytest.raises(error):
            lease.cursor().execute("SELECT %s, pg_sleep(600)", ["first"])
        with pytest.raises(psycopg.Error):
            lease.cursor().execute("SELECT %s", ["second"])
    rig.join(sender)
    signal.signal(signal.SIGUSR1, previous)

    assert read(engine, "SELECT 'third'") == "third"
    rig.eventually(lambda: not rig.db.sql(sleeping, [rig.db.user]))


@on(["psycopg_async"])
def test_a_task_cancelled_while_a_reply_is_owed_writes_nothing(rig, relay):
    rig.db.sql(SCHEMA)
    engine = rig.engine(relay=relay, **ONE)
    relay.delay(0.02)
    for turns in range(6):
        read(engine)
        task = rig.spawn(read, engine, "DELETE FROM items RETURNING id")
        for _ in range(turns):
            rig.sleep(0)
        task.cancel()
        await_only(asyncio.wait([task]))

        assert read(engine, "SELECT count(*) FROM items") == 5


@on(["psycopg"])
@pytest.mark.filterwarnings("ignore:.*is multi-threaded, use of fork")
def test_a_child_does_not_collect_its_parents_reply(rig):
    engine = rig.engine(**ONE)
    kept, backend = keep_raw(engine), read(engine)

    assert Child(lambda: (repr(kept[0]), read(engine))).result()[1] != backend
    assert owes_reply(engine) and read(engine) == backend


@on(["psycopg"])
@pytest.mark.parametrize("kind", ["client cursor", "connection class", "unknown psycopg"])
def test_where_it_is_not_sure_it_takes_the_ordinary_path(rig, kind, monkeypatch):
    class Mine(psycopg.Connection):
        pass

    engine = rig.engine(
        connect_args={"cursor_factory": psycopg.ClientCursor} if kind == "client cursor" else {}
    )
    if kind == "connection class":
        event.listen(
            engine, "do_connect", lambda dialect, record, args, params: Mine.connect(**params)
        )
    elif kind == "unknown psycopg":
        monkeypatch.setattr(psycopg, "__version__", "4.0.0")
        monkeypatch.setattr(pipeline, "why_unavailable", pipeline.why_unavailable.__wrapped__)

    assert read(engine) == read(engine)
    # With a cursor of the user's, only the rollbacks are saved.
    assert engine.pool.stats().round_trips_saved == (2 if kind == "client cursor" else 0)


def test_under_opentelemetrys_instrumentation(db):
    program = """
from opentelemetry.instrumentation.psycopg import PsycopgInstrumentor
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter
from sqlalchemy import create_engine, text
from sqla_smartpool import SmartPool

provider, spans = TracerProvider(), InMemorySpanExporter()
provider.add_span_processor(SimpleSpanProcessor(spans))
options = dict(tracer_provider=provider, enable_commenter=True, skip_dep_check=True)
PsycopgInstrumentor().instrument(**options)
engine = create_engine(input(), poolclass=SmartPool)
engine.connect().close()
spans.clear()
for n in range(3):
    with engine.connect() as connection:
        assert connection.scalar(text("SELECT :n"), {"n": n}) == n
stats = engine.pool.stats()
print(len(spans.get_finished_spans()), stats.round_trips_saved, stats.session_resets)
"""
    url = db.url().render_as_string(hide_password=False)

    assert (
        subprocess.check_output([sys.executable, "-c", program], input=url, text=True) == "3 6 0\n"
    )
