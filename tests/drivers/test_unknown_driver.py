"""A driver that the pool has never heard of."""

from unittest import mock

import pytest

from sqla_smartpool import drivers
from tests.drivers.rig import on

pytestmark = on(["psycopg2", "asyncpg", "pymysql"])


@pytest.fixture(autouse=True)
def forget_every_driver(monkeypatch):
    monkeypatch.setattr(drivers, "DRIVERS", {})


def test_it_connects_in_the_caller(rig):
    engine = rig.engine()
    callers = rig.note_callers(engine, "connect")

    rig.fill(engine, 2)

    assert callers == [rig.caller()] * 2


@pytest.mark.parametrize(
    "options", [{"pool_pre_ping": True, "pool_ping_after": 60}, {"pool_ping_after": 0}], ids=str
)
def test_real_pings_find_a_killed_connection(rig, options):
    engine = rig.engine(**options)
    assert rig.use(engine) == rig.use(engine)
    assert engine.pool.stats().pings_sent == 1

    killed = rig.db.kill_backends()

    assert rig.use(engine) not in killed


def test_its_ping_leaves_no_transaction_open(rig):
    engine = rig.engine(pool_ping_after=0)
    rig.use(engine)
    with mock.patch.object(engine.dialect, "do_rollback") as rollback, engine.connect():
        assert rollback.call_count == 1
