"""Hosts that fork 12 workers from a parent that has used the engine."""

import contextlib
import socket
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest

from tests.frameworks.recipes import recipe
from tests.support.process import HOST, free_port

TASKS, WORKERS, CLIENTS = 400, 12, 8
AS_WRITTEN, TOO_LOW = 16, 4
CELERY_SETUP = """
os.makedirs("queue", exist_ok=True)
app.conf.broker_url = "filesystem://"
app.conf.broker_transport_options = {"data_folder_in": "queue", "data_folder_out": "queue"}
app.conf.worker_prefetch_multiplier = 0
engine.connect().close()
"""

both_limits = pytest.mark.parametrize("limit", [AS_WRITTEN, TOO_LOW])


def with_limit(limit, source):
    assert f"pool_host_limit={AS_WRITTEN})" in source
    return source.replace(f"pool_host_limit={AS_WRITTEN})", f"pool_host_limit={limit})")


@pytest.fixture
def check(shell, visits, logins, record_property):
    def check(limit, peak, parents_backends):
        record_property("peak backends", peak)
        record_property("connections opened", logins())
        assert len(visits()) == TASKS
        assert shell.stop()
        assert "Traceback" not in shell.log()
        assert peak <= limit
        assert len(parents_backends) == 1
        assert not parents_backends & set(visits())
        if limit == AS_WRITTEN:
            assert logins() <= WORKERS + 2  # The parent's, and that of Celery's sender.
            assert shell.pool_warnings() == []
        else:
            assert len(set(visits())) > WORKERS

    return check


@both_limits
def test_celery(shell, db, visits, check, limit):
    shell.write("tasks.py", with_limit(limit, recipe("Celery", "python") + CELERY_SETUP))
    shell.start(recipe("Celery", "sh").strip() + " --loglevel info")
    shell.wait_until(lambda: " ready." in shell.log())
    parents_backends = db.backends()
    with db.watch_backends() as watch:
        shell.run(f"python -c 'import tasks; [tasks.visit.delay() for _ in range({TASKS})]'")
        shell.wait_until(lambda: shell.log().count("succeeded in") == TASKS)
    check(limit, watch.peak, parents_backends)


@both_limits
@pytest.mark.parametrize("server", ["gunicorn", "uWSGI"])
def test_web_server(shell, db, check, server, limit):
    port = free_port()
    shell.env["PORT"] = str(port)
    shell.write("web.py", with_limit(limit, recipe("gunicorn", "python")))
    shell.start(recipe(server, "sh"))

    def listens():
        with contextlib.suppress(ConnectionError), socket.create_connection((HOST, port)):
            return True

    shell.wait_until(listens)
    with httpx.Client(base_url=f"http://{HOST}:{port}", timeout=60, trust_env=False) as client:
        client.headers["Connection"] = "close"
        assert client.get("/").status_code == 404
        parents_backends = db.backends()
        with db.watch_backends() as watch, ThreadPoolExecutor(CLIENTS) as clients:
            answers = list(clients.map(client.post, ["/visits"] * TASKS))
    ids = [answer.raise_for_status().json()["id"] for answer in answers]
    assert sorted(ids) == list(range(1, TASKS + 1))
    check(limit, watch.peak, parents_backends)
    assert bool(shell.pool_warnings()) == (limit == TOO_LOW)
