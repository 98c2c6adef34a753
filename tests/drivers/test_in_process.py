"""Closing a connection to an in-process database can destroy its data."""

from tests.drivers.rig import on_in_process_drivers

pytestmark = on_in_process_drivers


def test_it_connects_in_the_caller_and_is_never_pinged(rig):
    engine = rig.engine(pool_ping_after=0)
    callers = rig.note_callers(engine, "connect")

    assert rig.use(engine) == rig.use(engine)
    assert callers == [rig.caller()]
    assert engine.pool.stats().pings_sent == 0
