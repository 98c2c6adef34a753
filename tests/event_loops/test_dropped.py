"""A connection that its task forgot to close. The collector can't await a rollback."""

import asyncio
import gc

import pytest
from sqlalchemy.exc import SAWarning

from tests.event_loops.engines import disposing, on_network_drivers, use
from tests.support.waiting import aeventually


@on_network_drivers
@pytest.mark.parametrize("elsewhere", [False, True], ids=["on the loop", "on another thread"])
def test_its_slot_comes_back_and_its_transaction_ends(rig, caplog, elsewhere):
    rig.db.sql("CREATE TABLE IF NOT EXISTS jobs (id int)")
    engine = rig.async_engine(pool_size=1, max_overflow=0)

    async def main():
        async with disposing(engine):
            held = [await engine.connect()]
            await held[0].exec_driver_sql("INSERT INTO jobs VALUES (1)")
            dropped = await held[0].run_sync(rig.backend)
            waiter = asyncio.create_task(use(rig, engine))
            await aeventually(lambda: engine.pool.stats().waiting)

            def drop():
                held.clear()
                gc.collect()

            await asyncio.to_thread(drop) if elsewhere else drop()

            assert await waiter != dropped
            await aeventually(lambda: dropped not in rig.db.backends())

    with pytest.warns(SAWarning, match="non-checked-in connection"):
        asyncio.run(main())
    assert rig.db.sql("SELECT id FROM jobs") == []
    assert "dropped without close()" in caplog.text
