"""A demoted primary answers pings but refuses writes."""

import contextlib

import pytest
from sqlalchemy import exc

from tests.drivers.rig import on_network_drivers

pytestmark = on_network_drivers


@contextlib.contextmanager
def demoted(rig, engine):
    """The sessions that are open turn read-only. Later ones stand for the new primary."""
    if engine.name == "postgresql":
        with engine.begin() as first, engine.begin() as second:
            for connection in (first, second):
                connection.exec_driver_sql("SET default_transaction_read_only = on")
        yield
        return
    rig.db.sql("SET GLOBAL read_only = ON")
    try:
        yield
    finally:
        rig.db.sql("SET GLOBAL read_only = OFF")


def test_a_refused_write_retires_the_generation(rig):
    rig.db.sql("CREATE TABLE IF NOT EXISTS jobs (id int)")
    engine = rig.engine(pool_size=2, max_overflow=0)
    old = rig.fill(engine, 2)

    def write():
        with engine.begin() as connection:
            connection.exec_driver_sql("INSERT INTO jobs VALUES (1)")

    with demoted(rig, engine):
        assert rig.fill(engine, 2) == old, "readers see no change"
        with pytest.raises(exc.DBAPIError, match=r"read.only"):
            write()

    write()
    assert not rig.fill(engine, 2) & old
