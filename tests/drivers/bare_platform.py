"""A program that pools without the system calls that Windows or macOS lacks.

Arguments: the `sys.platform` to claim, and a Postgres URL for psycopg.
"""

import asyncio
import os
import select
import sys
import time

# Like the standard library, the drivers must load for the real platform.
import asyncpg  # noqa: F401
from sqlalchemy import create_engine, make_url, text
from sqlalchemy.ext.asyncio import create_async_engine

MISSING = {
    os: ["fork", "register_at_fork", "lockf", "mkfifo"],
    select: ["poll"],
    time: ["CLOCK_BOOTTIME", "clock_gettime"],
}
BACKEND = text("SELECT pg_backend_pid()")


def strip_platform(name):
    for module, attributes in MISSING.items():
        for attribute in attributes:
            vars(module).pop(attribute, None)
    sys.modules["fcntl"] = sys.modules["termios"] = None
    sys.platform = name


def backend(engine):
    with engine.connect() as connection:
        return connection.scalar(BACKEND)


def pool_with_threads(engine, killer):
    first = backend(engine)
    assert backend(engine) == first
    assert engine.pool.stats().pings_sent == 0
    with killer.connect() as connection:
        connection.execute(text("SELECT pg_terminate_backend(:pid, 20000)"), {"pid": first})
    assert backend(engine) != first
    engine.dispose()


async def pool_with_asyncio(engine):
    async def use():
        async with engine.connect() as connection:
            return await connection.scalar(BACKEND)

    assert len(set(await asyncio.gather(use(), use(), use()))) == 1
    await engine.dispose()


def main(platform, url):
    url = make_url(url)
    killer, loop = create_engine(url), asyncio.new_event_loop()
    strip_platform(platform)
    from sqla_smartpool import SmartPool

    options = {"poolclass": SmartPool, "pool_size": 1, "max_overflow": 0, "pool_ping_after": 60}
    pool_with_threads(create_engine(url, **options), killer)
    url = url.set(drivername="postgresql+asyncpg", query={"ssl": "disable"})
    loop.run_until_complete(pool_with_asyncio(create_async_engine(url, **options)))
    print("pooled")


if __name__ == "__main__":
    main(*sys.argv[1:])
