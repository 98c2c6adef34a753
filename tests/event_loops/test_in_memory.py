"""An aiosqlite database that lives only as long as its one connection."""

import asyncio

from sqlalchemy.ext.asyncio import create_async_engine

from sqla_smartpool import SmartPool


def test_its_data_outlives_contention_a_cancelled_waiter_and_the_loop():
    engine = create_async_engine(
        "sqlite+aiosqlite://", poolclass=SmartPool, pool_size=1, max_overflow=0
    )

    async def execute(statement):
        async with engine.begin() as connection:
            result = await connection.exec_driver_sql(statement)
            return result.returns_rows and result.scalar()

    async def write():
        await execute("CREATE TABLE jobs (id int)")
        async with engine.connect():
            writers = [asyncio.create_task(execute("INSERT INTO jobs VALUES (1)")) for _ in "12345"]
            await asyncio.sleep(0)
            writers.pop(0).cancel()
        await asyncio.gather(*writers)

    try:
        asyncio.run(write())
        assert asyncio.run(execute("SELECT count(*) FROM jobs")) == 4
    finally:
        asyncio.run(engine.dispose())
