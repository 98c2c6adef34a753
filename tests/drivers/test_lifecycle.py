"""Resizing, disposing of and closing a pool that is in use."""

import pytest

from sqla_smartpool import PoolClosedError
from tests.drivers.rig import on_every_driver

pytestmark = on_every_driver


def test_resize_serves_a_waiter_and_then_sheds_the_surplus(rig):
    engine = rig.engine(pool_size=1, max_overflow=0)

    with engine.connect() as connection:
        waiter = rig.spawn(rig.use, engine)
        rig.eventually(lambda: engine.pool.stats().waiting)
        engine.pool.resize(pool_size=2)
        assert rig.join(waiter) != rig.backend(connection)

        engine.pool.resize(pool_size=1)
        rig.eventually(lambda: engine.pool.stats().closes == {"resized": 1})

    assert engine.pool.checkedin() == 1


def test_dispose_spares_a_held_connection_until_it_comes_back(rig):
    engine = rig.engine()
    old_pool, old = engine.pool, rig.fill(engine, 2)

    with engine.connect() as held:
        engine.dispose()
        assert old_pool.checkedin() == 0
        assert rig.backend(held) in old

    rig.eventually(lambda: old_pool.stats().closes == {"disposed": 2})
    assert rig.use(engine) not in old


def test_close_fails_waiters_and_waits_for_holders(rig):
    engine = rig.engine(pool_size=1, max_overflow=0)

    with engine.connect() as held:
        waiter = rig.spawn(engine.connect)
        rig.eventually(lambda: engine.pool.stats().waiting)
        closing = rig.spawn(engine.pool.close)
        with pytest.raises(PoolClosedError):
            rig.join(waiter)
        rig.backend(held)
        assert not closing.done()

    assert rig.join(closing) is True
    with pytest.raises(PoolClosedError):
        engine.connect()
