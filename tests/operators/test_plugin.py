"""`?plugin=smartpool` sets the pool up from the URL alone."""

import asyncio
import dataclasses

import pytest
from sqlalchemy import create_engine, engine_from_config, exc, make_url, text
from sqlalchemy.ext.asyncio import async_engine_from_config, create_async_engine
from sqlalchemy.pool import NullPool, QueuePool

from sqla_smartpool import SmartPool
from sqla_smartpool.hostlimit.lockfile import survey
from sqla_smartpool.options import DECLARED
from sqla_smartpool.plugin import split_url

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


@pytest.mark.parametrize("poolclass", [NullPool, QueuePool])
def test_steps_aside_for_another_pool_class(db, poolclass):
    engine = create_engine(with_plugin(db.url(), pool_host_limit="1"), poolclass=poolclass)
    assert type(engine.pool) is poolclass
    engine.connect().close()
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
def test_bad_parameters(query, complaint):
    with pytest.raises(exc.ArgumentError, match=complaint) as caught:
        create_engine(f"{UNUSED}?plugin=smartpool&{query}")
    assert "secret" not in str(caught.value)


@pytest.mark.parametrize("url", ["sqlite://", "sqlite+aiosqlite:///:memory:"])
def test_it_steps_aside_for_an_in_memory_database(url):
    create = create_async_engine if "aio" in url else create_engine
    assert type(create(f"{url}?plugin=smartpool&pool_size=3").pool) is type(create(url).pool)
