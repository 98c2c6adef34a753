"""Async engines on a rig's database, and the small things that these tests do with them."""

import contextlib

from tests.drivers.rig import on

NETWORK_DRIVERS = ["psycopg_async", "asyncpg", "aiomysql"]
on_network_drivers = on(NETWORK_DRIVERS)
on_every_driver = on([*NETWORK_DRIVERS, "aiosqlite"])


@contextlib.asynccontextmanager
async def disposing(engine):
    try:
        yield engine
    finally:
        await engine.dispose()


async def use(rig, engine):
    async with engine.connect() as connection:
        return await connection.run_sync(rig.backend)


async def fill(rig, engine, count):
    """Hold this many connections at once, return them, and give their backends."""
    async with contextlib.AsyncExitStack() as stack:
        held = [await stack.enter_async_context(engine.connect()) for _ in range(count)]
        return {await connection.run_sync(rig.backend) for connection in held}


def is_quiet(pool):
    stats = pool.stats()
    return not (stats.in_use or stats.waiting or stats.opening or stats.closing)
