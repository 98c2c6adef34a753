"""The recipes whose hosts run inside the test process."""

import pytest
from fastapi.testclient import TestClient

from sqla_smartpool import SmartPool
from tests.frameworks.recipes import recipe
from tests.support.waiting import eventually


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
        pool = names["db"].engine.pool
    assert isinstance(pool, SmartPool)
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
