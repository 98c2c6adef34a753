"""The old primary still answers pings, but refuses writes."""

import pytest
from sqlalchemy.exc import InternalError

from tests.faults.harness import ask, backend, fill, next_backend, write
from tests.support.waiting import eventually

COUNT = "SELECT count(*) FROM notes"


def demote(server, engine, size):
    server.sql("ALTER SYSTEM SET default_transaction_read_only = on")
    server.sql("SELECT pg_reload_conf()")

    def all_are_read_only():
        connections = [engine.connect() for _ in range(size)]
        answers = {ask(connection, "SHOW transaction_read_only") for connection in connections}
        for connection in connections:
            connection.close()
        return answers == {"on"}

    eventually(all_are_read_only)


def assert_write_refused(engine):
    with pytest.raises(InternalError, match="read-only transaction"):
        write(engine)


def test_one_refused_write_moves_the_pool_to_the_new_primary(link, relay, twin, postgres):
    relay.retarget(twin.host, twin.port)
    engine = link.engine(relay, pool_size=5, max_overflow=0)
    demote(twin, engine, 5)
    relay.retarget(postgres.host, postgres.port)

    with engine.connect() as reader:
        assert_write_refused(engine)
        write(engine)
        assert ask(reader, COUNT) == 0  # It is not taken from its holder.

    assert link.db.sql(COUNT) == [(1,)]
    assert fill(engine, 5) <= link.db.backends()


def test_readers_of_a_replica_keep_their_connections(link, twin):
    engine = link.engine(twin, pool_size=3, max_overflow=0)
    demote(twin, engine, 3)
    backends = fill(engine, 3)

    assert {next_backend(engine) for _ in range(50)} <= backends
    assert not engine.pool.stats().closes


def test_writing_to_a_replica_again_and_again_causes_no_reconnect_storm(link, twin):
    engine = link.engine(twin, pool_size=1, max_overflow=0)
    demote(twin, engine, 1)

    for _ in range(50):
        assert_write_refused(engine)

    assert engine.pool.stats().connects <= 4


def test_write_in_a_transaction_made_read_only_on_purpose_retires_nothing(link):
    engine = link.engine(pool_size=1, max_overflow=0)
    with engine.connect() as connection:
        before = backend(connection)

    assert_write_refused(engine.execution_options(postgresql_readonly=True))

    assert next_backend(engine) == before
