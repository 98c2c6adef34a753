"""A web app under uvicorn: a crowd on ten connections, hang-ups, and a restart of Postgres."""

import asyncio
import collections
import contextlib
import logging
import resource
import socket
from typing import Annotated

import pytest
import uvicorn
from fastapi import Depends, FastAPI, Request, Response
from sqlalchemy import exc, text
from sqlalchemy.ext.asyncio import AsyncSession, create_async_engine

from sqla_smartpool import SmartPool
from tests.event_loops.engines import disposing, is_quiet
from tests.support.process import HOST
from tests.support.relay import Relay
from tests.support.waiting import aeventually

REQUESTS, CAP = 500, 10
IMPATIENT = range(0, REQUESTS, 10)
OK, UNAVAILABLE, HUNG_UP = 200, 503, 499


class Shop:
    """Takes one order per request. Transactions stop at a gate, so the test sets the pace."""

    def __init__(self, engine):
        self.gate = asyncio.Semaphore(0)
        self.reached_gate = 0
        self.outcomes = {}
        self.app = FastAPI()

        async def open_session():
            async with AsyncSession(engine) as session:
                yield session

        @self.app.post("/orders/{number}")
        async def order(
            number: int, request: Request, session: Annotated[AsyncSession, Depends(open_session)]
        ):
            # Starlette lets a handler run on after a hang-up. Cancelling it is the harder case.
            await request.body()
            work = asyncio.create_task(self.record(session, number))
            hang_up = asyncio.create_task(request.receive())
            await asyncio.wait([work, hang_up], return_when=asyncio.FIRST_COMPLETED)
            hang_up.cancel()
            work.cancel()
            await asyncio.wait([work])
            self.outcomes[number] = HUNG_UP if work.cancelled() else work.result()
            return Response(status_code=self.outcomes[number])

    async def record(self, session, number):
        await session.connection()  # A failed checkout is not excused: it becomes a 500.
        try:
            await session.execute(text("INSERT INTO orders VALUES (:number)"), {"number": number})
            self.reached_gate += 1
            await self.gate.acquire()
            await session.commit()
        except exc.DBAPIError:
            return UNAVAILABLE
        return OK

    def let_through(self, count):
        for _ in range(count):
            self.gate.release()


@contextlib.asynccontextmanager
async def serving(app):
    server = uvicorn.Server(uvicorn.Config(app, log_config=None, timeout_graceful_shutdown=1))
    with socket.create_server((HOST, 0), backlog=REQUESTS) as listener:
        running = asyncio.create_task(server.serve([listener]))
        try:
            await aeventually(lambda: server.started)
            yield listener.getsockname()[1]
        finally:
            server.should_exit = True
            await running


async def post(port, number):
    """By hand, because httpx's own pool takes seconds of CPU at this concurrency."""
    reader, writer = await asyncio.open_connection(HOST, port)
    with contextlib.closing(writer):
        writer.write(f"POST /orders/{number} HTTP/1.1\r\nHost: {HOST}\r\n\r\n".encode())
        return int((await reader.readline()).split()[1])


@pytest.fixture
def descriptors():
    """Both ends of every request are in this process."""
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(limits[0], 3 * REQUESTS), limits[1]))
    yield
    resource.setrlimit(resource.RLIMIT_NOFILE, limits)


@pytest.mark.usefixtures("descriptors")
@pytest.mark.parametrize("driver", ["psycopg", "asyncpg"])
def test_only_transactions_in_flight_fail(own_postgres, driver, caplog):
    server = own_postgres()
    db = server.database()
    db.sql("CREATE TABLE orders (number int)")

    async def trial(engine):
        shop, stats = Shop(engine), engine.pool.stats
        async with disposing(engine), serving(shop.app) as port:
            clients = {n: asyncio.create_task(post(port, n)) for n in range(REQUESTS)}
            # A hang-up in mid-statement sends a cancel request, which the relay would count.
            await aeventually(lambda: (shop.reached_gate, stats().waiting) == (CAP, REQUESTS - CAP))
            for number in IMPATIENT:
                clients.pop(number).cancel()
            await aeventually(lambda: len(shop.outcomes) == len(IMPATIENT))

            shop.let_through(REQUESTS // 2)
            await aeventually(lambda: len(shop.outcomes) == len(IMPATIENT) + REQUESTS // 2)
            await asyncio.to_thread(server.stop)
            shop.let_through(REQUESTS)
            await aeventually(lambda: stats().connect_failures)
            await asyncio.to_thread(server.start)

            statuses = dict(zip(clients, await asyncio.gather(*clients.values()), strict=True))
            await aeventually(lambda: is_quiet(engine.pool))
            await aeventually(lambda: len(db.backends()) == stats().idle)
            async with contextlib.AsyncExitStack() as held:
                for _ in range(CAP):
                    await held.enter_async_context(engine.connect())
            return statuses, stats()

    with Relay(db.host, db.port) as relay:
        limits = {"pool_size": CAP, "max_overflow": 0, "pool_connect_retry": 30}
        url = db.url(driver, port=relay.port)
        statuses, stats = asyncio.run(
            trial(create_async_engine(url, poolclass=SmartPool, **limits))
        )
        peak = relay.peak_flows()

    counts = collections.Counter(statuses.values())
    print(f"{driver}: statuses {dict(counts)}, peak connections {peak}, {stats}")
    assert counts.keys() == {OK, UNAVAILABLE}
    assert counts[UNAVAILABLE] <= CAP
    assert peak == CAP
    rows = db.sql("SELECT number FROM orders ORDER BY number")
    assert rows == [(number,) for number, status in statuses.items() if status == OK]
    assert [record for record in caplog.records if record.levelno >= logging.ERROR] == []
