"""Programs that never dispose of their engines. Arguments: a function's name, then URLs."""

import asyncio
import functools
import os
import sys
import threading
import warnings

import aiosqlite
import sqlalchemy
import uvloop
from packaging.version import Version
from sqlalchemy import text
from sqlalchemy.ext.asyncio import create_async_engine

from sqla_smartpool import SmartPool


async def use(engines):
    """Leaves idle connections, spares that are still opening, and timers."""
    for engine in engines:
        async with engine.connect() as connection:
            assert await connection.scalar(text("SELECT 1")) == 1


def asyncio_run(engines):
    warnings.simplefilter("default", ResourceWarning)
    # Connections to an in-process database outlive their loop, on purpose.
    warnings.filterwarnings("ignore", category=ResourceWarning, module="aiosqlite")
    asyncio.run(use(engines))


def uvloop_run(engines):
    uvloop.run(use(engines))


def closed_loop(engines):
    loop = asyncio.new_event_loop()
    loop.run_until_complete(use(engines))
    loop.close()


def unclosed_loop(engines):
    asyncio.new_event_loop().run_until_complete(use(engines))


def forked(engines):
    """The child uses the engines, and exits normally while the parent's loop is paused."""
    warnings.filterwarnings("ignore", ".*fork", DeprecationWarning)
    loop = asyncio.new_event_loop()
    for engine in engines:
        loop.run_until_complete(engine.pool.awarm())
    if (pid := os.fork()) == 0:
        asyncio.run(use(engines))
        sys.exit()
    assert os.waitpid(pid, 0)[1] == 0
    loop.run_until_complete(asyncio.wait_for(use(engines), 20))
    assert not any(engine.pool.stats().closes for engine in engines)


def make_aiosqlites_threads_daemons():
    """SQLAlchemy before 2.0.46 fails to, on aiosqlite 0.22, so QueuePool too hangs at exit."""
    aiosqlite.core.Thread = functools.partial(threading.Thread, daemon=True)


if __name__ == "__main__":
    program, *urls = sys.argv[1:]
    if Version(sqlalchemy.__version__) < Version("2.0.46"):
        make_aiosqlites_threads_daemons()
    options = {"poolclass": SmartPool, "pool_min_idle": 3, "pool_ping_after": 0}
    engines = [create_async_engine(url, **options) for url in urls]
    globals()[program](engines)
    print("done")
