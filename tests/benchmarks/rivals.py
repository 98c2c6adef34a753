"""The pools that are compared, each set up at its best."""

import asyncio
import functools
from contextlib import AsyncExitStack, ExitStack, contextmanager
from dataclasses import dataclass, field
from tempfile import TemporaryDirectory

import psycopg_pool
from sqlalchemy import URL, NullPool, create_engine
from sqlalchemy.ext.asyncio import create_async_engine

from sqla_smartpool import SmartPool
from sqla_smartpool.cli.workloads import count_connects
from tests.benchmarks.floors import CappedListPool, HandOffPool, ListPool

SMART = "SmartPool"
NO_PIPELINE = "SmartPool, no pipeline"
HOST_LIMITED = "SmartPool, host limit"
SAME = "QueuePool, same arguments"
TUNED = "QueuePool, pool_size = cap"
UNCHECKED = "QueuePool, no check"
PSYCOPG_POOL = "psycopg_pool"
NULL = "NullPool"
FLOOR = "floor"
FAIR_FLOOR = "fair floor"

_WARM_UP_SECONDS = 0.05


@dataclass(frozen=True)
class Setup:
    """What a row's rivals have in common. By default, each caller finds a connection open."""

    url: URL
    connect_args: dict = field(default_factory=dict)
    is_async: bool = False
    callers: int = 1
    size: int = 5
    overflow: int = 10
    opened: int | None = None
    timeout: float = 30
    recycle: float | None = None
    host_limit: int = 8

    @property
    def cap(self):
        return self.size + self.overflow

    @property
    def open_at_start(self):
        return min(self.callers, self.cap) if self.opened is None else self.opened

    @property
    def checking_peers(self):
        peers = [SAME, TUNED] if self.overflow else [SAME]
        return [*peers, PSYCOPG_POOL] if self.url.get_driver_name() == "psycopg" else peers


def contenders(names, setup, load):
    return {name: contender(name, setup, load) for name in names}


def contender(name, setup, load, *, warm_up=True):
    """One engine for all turns, each of which is `load(engine, callers, seconds)`."""

    @contextmanager
    def enter():
        with open_engine(name, setup) as engine:
            turn = functools.partial(load, engine, setup.callers)
            if warm_up:
                turn(_WARM_UP_SECONDS)
            yield turn

    return enter


@contextmanager
def open_engine(name, setup):
    with ExitStack() as stack:
        arguments = _arguments(name, setup, stack)
        if setup.is_async:
            engine = create_async_engine(setup.url, **arguments)
            stack.callback(lambda: on_loop(engine.dispose()))
            on_loop(_open_async(engine, setup.open_at_start))
        else:
            engine = create_engine(setup.url, **arguments)
            stack.callback(engine.dispose)
            count_connects(engine)
            for connection in [engine.connect() for _ in range(setup.open_at_start)]:
                connection.close()
        yield engine


def on_loop(awaitable):
    return _loop().run_until_complete(awaitable)


_loop = functools.cache(asyncio.new_event_loop)


async def _open_async(engine, count):
    async with AsyncExitStack() as stack:
        for _ in range(count):
            await stack.enter_async_context(engine.connect())


def _arguments(name, setup, stack):
    if name == PSYCOPG_POOL:
        return {"poolclass": NullPool} | _psycopg_pool_creator(setup, stack)
    plain = {"connect_args": setup.connect_args}
    # With no poolclass, an engine takes QueuePool or its asyncio twin.
    same = plain | {
        "pool_size": setup.size,
        "max_overflow": setup.overflow,
        "pool_timeout": setup.timeout,
        "pool_pre_ping": True,
    }
    if setup.recycle:
        same["pool_recycle"] = setup.recycle
    smart = same | {"poolclass": SmartPool}
    tuned = same | {"pool_size": setup.cap, "max_overflow": 0}
    if name == HOST_LIMITED:
        directory = stack.enter_context(TemporaryDirectory(ignore_cleanup_errors=True))
        return smart | {"pool_host_limit": setup.host_limit, "pool_host_dir": directory}
    if name == FLOOR and setup.callers > setup.cap:
        return plain | {"poolclass": CappedListPool, "pool_size": setup.cap}
    return {
        SMART: smart,
        NO_PIPELINE: smart | {"pool_pipeline": False},
        SAME: same,
        TUNED: tuned,
        UNCHECKED: tuned | {"pool_pre_ping": False},
        NULL: plain | {"poolclass": NullPool},
        FLOOR: plain | {"poolclass": ListPool},
        FAIR_FLOOR: plain | {"poolclass": HandOffPool, "pool_size": setup.cap},
    }[name]


def _psycopg_pool_creator(setup, stack):
    kind = psycopg_pool.AsyncConnectionPool if setup.is_async else psycopg_pool.ConnectionPool
    finish = on_loop if setup.is_async else lambda result: result
    pool = kind(
        setup.url.set(drivername="postgresql").render_as_string(hide_password=False),
        min_size=setup.open_at_start,
        max_size=setup.cap,
        timeout=setup.timeout,
        max_lifetime=setup.recycle or 3600,
        check=kind.check_connection,
        close_returns=True,
        open=False,
    )
    finish(pool.open(wait=True))
    stack.callback(lambda: finish(pool.close()))
    return {"async_creator" if setup.is_async else "creator": pool.getconn}
