"""`?plugin=smartpool` sets the pool up from the URL alone."""

import asyncio
import contextlib
import dataclasses
from concurrent.futures import ThreadPoolExecutor

import pytest
from sqlalchemy import create_engine, engine_from_config, exc, make_url, text
from sqlalchemy.ext.asyncio import async_engine_from_config, create_async_engine
from sqlalchemy.pool import NullPool, QueuePool

from sqla_smartpool import PoolTimeoutError, SmartPool
from sqla_smartpool.hostlimit.lockfile import survey
from sqla_smartpool.options import DECLARED
from sqla_smartpool.plugin import split_url
from tests.support.waiting import eventually

UNUSED = "postgresql+psycopg://app:secret@127.0.0.1/app"  # Nothing connects to it.
TYPED = {
    "pool_size": ("7", 7),
    "max_overflow": ("-1", -1),
    "pool_timeout": ("0.25", 0.25),
    "pool_recycle": ("90.5", 90.5),
    "pool_pre_ping": ("false", False),
    "pool_use_lifo": ("No", False),
    "pool_reset_on_return": ("none", None),
    "echo_pool": ("false", False),
    "pool_logging_name": ("orders", "orders"),
    "pool_min_idle": ("2", 2),
    "pool_idle_timeout": ("1.5", 1.5),
    "pool_overflow_linger": ("0", 0),
    "pool_ping_after": ("0.1", 0.1),
    "pool_ping_timeout": ("2", 2),
    "pool_ping": ("None", None),
    "pool_keepalive": ("60", 60),
    "pool_connect_retry": ("3", 3),
    "pool_max_waiting": ("100", 100),
    "pool_leak_threshold": ("20", 20),
    "pool_background": ("true", True),
    "pool_host_limit": ("12", 12),
    "pool_host_group": ("a&b c", "a&b c"),
    "pool_reset_session": (" Always", "always"),
    "pool_network_timeout": ("12.5", 12.5),
    "pool_pipeline": ("off", False),
    "pool_host_dir": ("/run/locks", "/run/locks"),
}
AS_TYPED = {name: typed for name, (typed, _) in TYPED.items()}
AS_PARSED = {name: parsed for name, (_, parsed) in TYPED.items()}


def with_plugin(url, **parameters):
    url = make_url(url).update_query_dict({"plugin": "smartpool"} | parameters)
    return url.render_as_string(hide_password=False)


def options(engine):
    return dataclasses.asdict(engine.pool._current_manager().ledger.options)


def test_sync_engine(db, tmp_path):
    engine = create_engine(
        with_plugin(db.url(), pool_host_limit="3", pool_host_dir=str(tmp_path), pool_min_idle="2")
    )
    engine.pool.warm()
    assert len(db.backends()) == 2
    assert [group.limit for group in survey(str(tmp_path))] == [3]
    assert engine.url == db.url()
    engine.dispose()
    assert engine.pool.stats().min_idle == 2


@pytest.mark.parametrize("driver", ["asyncpg", "psycopg"])
def test_async_engine(db, driver):
    async def main():
        engine = create_async_engine(with_plugin(db.url(driver), pool_size="2", max_overflow="1"))
        async with engine.connect() as connection:
            assert await connection.scalar(text("SELECT current_user")) == db.user
        await engine.dispose()
        return engine.pool.stats()

    stats = asyncio.run(main())
    assert (stats.cap, stats.checkouts) == (3, 1)


@pytest.mark.parametrize("create", [create_engine, create_async_engine])
def test_every_option(create):
    assert TYPED.keys() == DECLARED.keys()
    assert options(create(with_plugin(UNUSED, **AS_TYPED))) == AS_PARSED


@pytest.mark.parametrize("from_config", [engine_from_config, async_engine_from_config])
def test_every_option_from_a_config_file(from_config):
    config = {f"sqlalchemy.{name}": typed for name, typed in AS_TYPED.items()}
    assert options(from_config(config | {"sqlalchemy.url": with_plugin(UNUSED)})) == AS_PARSED


def test_config_file_without_the_plugin():
    config = {"url": UNUSED, "pool_min_idle": "2", "pool_pre_ping": "false", "pool_size": "3"}
    given = options(engine_from_config(config, prefix="", poolclass=SmartPool))
    assert (given["pool_min_idle"], given["pool_pre_ping"], given["pool_size"]) == (2, False, 3)


def test_named_as_an_argument():
    assert create_engine(f"{UNUSED}?pool_size=3", plugins=["smartpool"]).pool.size() == 3


def test_the_url_overrides_the_hosts_options_and_keeps_the_rest():
    engine = create_engine(with_plugin(UNUSED, pool_size="2"), pool_size=5, max_overflow=7)
    assert engine.pool.stats().cap == 9


def test_the_hosts_listeners_stay():
    connected = []
    listener = (lambda *args: connected.append(True), "connect")
    create_engine(with_plugin("sqlite://"), pool_events=[listener]).connect().close()
    assert connected == [True]


def test_the_drivers_parameters_stay(db):
    engine = create_engine(with_plugin(db.url(), application_name="pool_size", pool_size="1"))
    with engine.connect() as connection:
        assert connection.scalar(text("SHOW application_name")) == "pool_size"
    engine.dispose()


def test_repeated_parameters_and_other_plugins_stay():
    url, ours = split_url(make_url(f"{UNUSED}?host=a&host=b&plugin=other&plugin=smartpool"))
    assert (url.query, ours) == ({"host": ("a", "b"), "plugin": "other"}, {})


def test_names_as_people_type_them():
    assert create_engine(f"{UNUSED}?plugin=smartpool&%20Pool_Size=%203").pool.size() == 3


def test_steps_aside_for_another_pool_class(db):
    engine = create_engine(with_plugin(db.url(), pool_host_limit="1"), poolclass=QueuePool)
    assert type(engine.pool) is QueuePool
    engine.connect().close()
    engine.dispose()


class TestAHostThatPassesNullPool:
    def test_has_no_cap_and_keeps_nothing(self, db):
        url = with_plugin(db.url(), pool_min_idle="2", pool_recycle="60", max_overflow="1")
        engine = create_engine(url, poolclass=NullPool, pool_recycle=1800)
        with contextlib.ExitStack() as held:
            for _ in range(16):
                held.enter_context(engine.connect())
            assert len(db.backends()) == 16
        assert engine.pool.checkedin() == 0
        eventually(lambda: not db.backends())

    def test_can_use_its_engine_from_one_loop_after_another(self, db):
        engine = create_async_engine(with_plugin(db.url("asyncpg")), poolclass=NullPool)

        async def backend():
            async with engine.connect() as connection:
                return await connection.scalar(text("SELECT pg_backend_pid()"))

        assert asyncio.run(backend()) != asyncio.run(backend())
        eventually(lambda: not db.backends())

    def test_is_held_to_the_host_limit(self, db, tmp_path):
        limit = {"pool_host_limit": "1", "pool_host_dir": str(tmp_path), "pool_timeout": "0.05"}
        engine = create_engine(with_plugin(db.url(), **limit), poolclass=NullPool)
        with create_engine(
            with_plugin(db.url(), **limit | {"pool_timeout": "30"})
        ).connect() as one:
            with pytest.raises(PoolTimeoutError, match="host"):
                engine.connect()
            one.invalidate()

    def test_waits_for_a_full_server(self, postgres):
        with postgres.database(connection_limit=1) as db, ThreadPoolExecutor() as threads:
            engine = create_engine(with_plugin(db.url()), poolclass=NullPool)
            with engine.connect():
                second = threads.submit(lambda: engine.connect().close())
                eventually(lambda: engine.pool.stats().connect_failures)
            second.result()

    def test_really_pools_when_the_operator_names_a_size(self, db):
        engine = create_engine(with_plugin(db.url(), pool_size="2"), poolclass=NullPool)
        for _ in range(3):
            engine.connect().close()
        assert (engine.pool.stats().connects, engine.pool.stats().cap) == (1, 12)
        engine.dispose()


def test_steps_aside_for_a_pool_instance():
    pool = NullPool(object)
    engine = create_engine(with_plugin(UNUSED, pool_size="1"), pool=pool)
    assert engine.pool is pool
    assert not engine.url.query


def test_configures_a_subclass():
    class Mine(SmartPool):
        pass

    engine = create_engine(with_plugin(UNUSED, pool_size="3"), poolclass=Mine)
    assert (type(engine.pool), engine.pool.size()) == (Mine, 3)


@pytest.mark.parametrize(
    ("query", "complaint"),
    [
        ("pool_size=many", "pool_size accepts a whole number"),
        ("pool_timeout=-1", "pool_timeout accepts seconds"),
        ("pool_pre_ping=maybe", "pool_pre_ping accepts true, false"),
        ("pool_host_limit=0", "pool_host_limit accepts a whole number from 1"),
        ("pool_ping=os.getpid", "pool_ping accepts a callable"),
        ("pool_hostlimit=3", "no option 'pool_hostlimit'"),
        ("pool_size=1&pool_size=2", "pool_size is in the URL more than once"),
        ("pool_size=1&POOL_SIZE=2", "pool_size is in the URL more than once"),
        ("pool_size=1&pool_min_idle=2", "pool_min_idle accepts at most pool_size"),
    ],
)
@pytest.mark.parametrize("poolclass", [None, NullPool, QueuePool])
def test_bad_parameters(query, complaint, poolclass):
    with pytest.raises(exc.ArgumentError, match=complaint) as caught:
        create_engine(f"{UNUSED}?plugin=smartpool&{query}", poolclass=poolclass)
    assert "secret" not in str(caught.value)


@pytest.mark.parametrize("url", ["sqlite://", "sqlite+aiosqlite:///:memory:"])
def test_it_steps_aside_for_an_in_memory_database(url):
    create = create_async_engine if "aio" in url else create_engine
    assert type(create(f"{url}?plugin=smartpool&pool_size=3").pool) is type(create(url).pool)


@pytest.mark.parametrize(
    "database", [":memory:?", "file::memory:?uri=true&", "file:a?mode=memory&uri=true&"]
)
def test_an_in_memory_database_keeps_nullpool(database):
    engine = create_engine(f"sqlite:///{database}plugin=smartpool", poolclass=NullPool)
    assert type(engine.pool) is NullPool


def test_a_bad_option_is_rejected_for_an_in_memory_database_too():
    with pytest.raises(exc.ArgumentError, match="no option 'pool_sise'"):
        create_engine("sqlite://?plugin=smartpool&pool_sise=3")
