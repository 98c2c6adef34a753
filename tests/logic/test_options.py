import inspect

import pytest
from sqlalchemy import create_engine, engine_from_config, exc, text

from sqla_smartpool import SmartPool
from sqla_smartpool.options import DECLARED, ENGINE_NAMES, NEVER

URL = "postgresql+psycopg://user:secret@127.0.0.1/never_connected"


def options_of(engine):
    return engine.pool._current_manager().ledger.options


def test_create_engine_can_find_every_option():
    names = {*inspect.signature(SmartPool).parameters, *ENGINE_NAMES}
    assert {ENGINE_NAMES.get(name, name) for name in names} - {"creator", "kw"} == set(DECLARED)


@pytest.mark.parametrize(
    ("name", "typed", "meant"),
    [
        ("pool_size", " 7 ", 7),
        ("pool_size", 7.0, 7),
        ("max_overflow", "-1", -1),
        ("max_overflow", -5, -1),
        ("pool_timeout", "0.5", 0.5),
        ("pool_timeout", None, NEVER),
        ("pool_timeout", " none ", NEVER),
        ("pool_recycle", -1, NEVER),
        ("pool_pre_ping", " False", False),
        ("pool_use_lifo", "NO", False),
        ("pool_background", 0, False),
        ("pool_reset_on_return", "Commit ", "commit"),
        ("pool_reset_on_return", "None", None),
        ("pool_reset_on_return", True, "rollback"),
        ("pool_max_waiting", "3", 3),
        ("pool_keepalive", "1e1", 10),
    ],
)
def test_values_as_people_type_them(name, typed, meant):
    engine = create_engine(URL, poolclass=SmartPool, **{name: typed})
    assert getattr(options_of(engine), name) == meant
    engine.dispose()
    assert getattr(options_of(engine), name) == meant


@pytest.mark.parametrize(
    ("name", "value"),
    [
        *((name, object()) for name in DECLARED if name != "pool_logging_name"),
        ("pool_size", -1),
        ("pool_size", 2.5),
        ("pool_size", True),
        ("pool_size", 10**400),
        ("max_overflow", -0.5),
        ("pool_timeout", "30s"),
        ("pool_timeout", float("nan")),
        ("pool_timeout", -1),
        ("pool_recycle", "1,800"),
        ("pool_pre_ping", "maybe"),
        ("pool_ping_timeout", 0),
        ("pool_min_idle", 6),
        ("pool_host_limit", 0),
        ("pool_host_group", " "),
    ],
)
def test_a_bad_value_names_the_option_and_what_it_accepts(name, value):
    with pytest.raises(exc.ArgumentError, match=f"^{name} accepts "):
        create_engine(URL, poolclass=SmartPool, **{name: value})


@pytest.mark.parametrize(
    "options",
    [
        {"pool_keepalive": 5, "pool_background": False},
        {"pool_host_limit": 5, "pool_background": False},
        {"pool_min_idle": 1, "pool_recycle": 0},
    ],
)
def test_a_bad_combination_names_both(options):
    with pytest.raises(exc.ArgumentError, match=".*".join(options)):
        create_engine(URL, poolclass=SmartPool, **options)


def test_engine_from_config():
    config = {"sqlalchemy.url": URL, "sqlalchemy.pool_pre_ping": "false"}
    assert options_of(engine_from_config(config, poolclass=SmartPool)).pool_pre_ping is False


def test_standalone_takes_either_spelling_and_no_typo():
    assert SmartPool(object, timeout=3).timeout() == SmartPool(object, pool_timeout=3).timeout()
    with pytest.raises(exc.ArgumentError, match="no option 'pool_min_idel'"):
        SmartPool(object, pool_min_idel=1)


def test_an_in_process_database_is_left_alone_by_default():
    engine = create_engine("sqlite://", poolclass=SmartPool, pool_ping_after=0)
    with engine.begin() as connection:
        connection.execute(text("create table kept as select 1"))
    with engine.connect() as connection:
        assert connection.scalar(text("select * from kept")) == 1
    options = options_of(engine)
    assert {options.pool_recycle, options.pool_idle_timeout, options.pool_overflow_linger} == {
        NEVER
    }
    assert engine.pool.stats().pings_sent == 0
