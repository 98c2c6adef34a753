"""The cap, and the order in which callers are served."""

import pytest

from sqla_smartpool import PoolTimeoutError
from tests.drivers.rig import on_every_driver, on_network_drivers


@on_network_drivers
def test_a_crowd_never_passes_the_cap(rig, relay):
    engine = rig.engine(relay=relay, pool_size=2, max_overflow=1)

    def work():
        for _ in range(3):
            with engine.connect() as connection:
                rig.backend(connection)
                rig.sleep(0.002)

    for worker in [rig.spawn(work) for _ in range(12)]:
        rig.join(worker)

    assert len(rig.fill(engine, 3)) == 3
    assert relay.peak_flows() == 3


@on_every_driver
def test_first_come_first_served(rig):
    engine = rig.engine(pool_size=1, max_overflow=0)
    served, waiters = [], []

    def take_turn(name):
        with engine.connect():
            served.append(name)

    with engine.connect():
        for name in range(5):
            waiters.append(rig.spawn(take_turn, name))
            rig.eventually(lambda: engine.pool.stats().waiting == len(waiters))
    take_turn("the one who returned it")
    for waiter in waiters:
        rig.join(waiter)

    assert served == [0, 1, 2, 3, 4, "the one who returned it"]


@on_every_driver
def test_a_timeout_in_the_queue_loses_nothing(rig):
    engine = rig.engine(pool_size=1, max_overflow=0, pool_timeout=0.05, pool_pre_ping=False)
    backend = rig.use_patiently(engine)

    with engine.connect(), pytest.raises(PoolTimeoutError) as timeout:
        engine.connect()

    assert timeout.value.phase == "queue"
    assert rig.use(engine) == backend


@on_every_driver
def test_a_full_queue_refuses_the_next_caller(rig):
    engine = rig.engine(pool_size=1, max_overflow=0, pool_max_waiting=1, pool_timeout=None)

    with engine.connect() as connection:
        backend = rig.backend(connection)
        waiter = rig.spawn(rig.use, engine)
        rig.eventually(lambda: engine.pool.stats().waiting)
        with pytest.raises(PoolTimeoutError):
            engine.connect()

    assert rig.join(waiter) == backend
