"""The recipes whose hosts run inside the test process."""

import asyncio
import contextlib
import threading

import anyio.to_thread
import httpx
import pytest
from fastapi.testclient import TestClient
from sqlalchemy import event

from sqla_smartpool import SmartPool
from tests.frameworks.recipes import recipe
from tests.support.waiting import aeventually, eventually


@pytest.fixture
def load(monkeypatch):
    def load(heading, url):
        monkeypatch.setenv("DATABASE_URL", url.render_as_string(hide_password=False))
        names = {"__name__": __name__}
        exec(recipe(heading, "python"), names)
        return names

    return load


def test_flask_sqlalchemy(db, load):
    names = load("Flask-SQLAlchemy", db.url())
    with names["app"].app_context():
        pool = SmartPool.of(names["db"].engine)
    assert not db.backends()
    assert names["app"].test_client().get("/user").json == {"user": db.user}
    eventually(lambda: pool.stats().idle >= 2)
    assert pool.stats().in_use == 0
    pool.close()


def test_fastapi(db, load):
    with TestClient(load("FastAPI", db.url("asyncpg"))["app"]) as client:
        assert len(db.backends()) == 2
        assert client.get("/user").json() == {"user": db.user}
    eventually(lambda: not db.backends())


def test_fastapi_does_not_start_with_a_wrong_password(db, load):
    app = load("FastAPI", db.url("asyncpg", password="wrong"))["app"]
    with pytest.raises(Exception, match="password authentication failed"), TestClient(app):
        pass


BURST, CAP = 100, 15


@contextlib.asynccontextmanager
async def burst(names):
    """Sends the requests, and lets no statement run until all that can be let in have been."""
    pool, go = SmartPool.of(names["engine"]), threading.Event()
    threads = anyio.to_thread.current_default_thread_limiter()
    event.listen(names["engine"], "before_cursor_execute", lambda *_: go.wait())
    transport = httpx.ASGITransport(names["app"], raise_app_exceptions=False)

    def in_the_route():
        return CAP + pool.stats().waiting + threads.statistics().tasks_waiting

    async with httpx.AsyncClient(transport=transport, base_url="http://app") as client:
        requests = [asyncio.create_task(client.get("/user")) for _ in range(BURST)]
        try:
            await aeventually(lambda: pool.stats().in_use == CAP)
            await aeventually(lambda: names["turns"].locked() or in_the_route() == BURST)
            go.set()
            yield requests
        finally:
            go.set()
            pool.close(timeout=0)  # Fails whoever still waits.
            await asyncio.wait(requests)


def test_fastapi_sync_routes_serve_a_whole_burst(db, load):
    names = load("FastAPI with sync routes", db.url())

    async def main():
        async with burst(names) as requests:
            return await asyncio.wait_for(asyncio.gather(*requests), 20)

    assert [answer.json() for answer in asyncio.run(main())] == [{"name": db.user}] * BURST


def test_fastapi_sync_routes_stand_still_without_turns(db, load):
    names = load("FastAPI with sync routes", db.url())
    names["app"].dependency_overrides[names["take_turn"]] = lambda: None
    pool = SmartPool.of(names["engine"])

    async def main():
        threads = anyio.to_thread.current_default_thread_limiter()
        async with burst(names) as requests:
            await aeventually(lambda: pool.stats().waiting == threads.total_tokens)
            assert not any(request.done() for request in requests)

    asyncio.run(main())
