"""Nothing that the pool only wants to know may fail a connect."""

import pytest

from tests.drivers.rig import on, on_postgres_drivers


@on_postgres_drivers
def test_a_server_with_no_pg_backend_pid(rig):
    with rig.db.server.database() as rig.db:
        rig.db.sql("REVOKE EXECUTE ON FUNCTION pg_backend_pid() FROM PUBLIC")
        engine = rig.engine()
        with engine.connect() as first, engine.connect() as second:
            assert [c.exec_driver_sql("SELECT 1").scalar() for c in (first, second)] == [1, 1]

        assert engine.pool.stats().connect_failures == 0


@on(["pg8000"])
def test_a_server_that_sends_no_backend_key(rig):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("pg8000.core.CoreConnection.handle_BACKEND_KEY_DATA", lambda *_: None)
        assert rig.use(rig.engine()) in rig.db.backends()
