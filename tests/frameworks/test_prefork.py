"""Hosts that fork 12 workers from a parent that has used the engine."""

import contextlib
import socket
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest

from tests.frameworks.recipes import recipe
from tests.support.process import HOST, free_port

TASKS, LIMIT = 120, 4
POOL_ARGUMENTS = f", poolclass=SmartPool, pool_host_limit={LIMIT}"
CELERY_SETUP = """
os.makedirs("queue", exist_ok=True)
app.conf.broker_url = "filesystem://"
app.conf.broker_transport_options = {"data_folder_in": "queue", "data_folder_out": "queue"}
app.conf.worker_prefetch_multiplier = 0
engine.connect().close()
"""

both_pools = pytest.mark.parametrize("pool", ["SmartPool", "QueuePool"])


def with_pool(pool, source):
    assert POOL_ARGUMENTS in source
    if pool == "SmartPool":
        return source
    # Without the dispose(), QueuePool's workers would all talk over their parent's socket.
    return source.replace(POOL_ARGUMENTS, "") + "engine.dispose()\n"


@pytest.fixture
def check(shell, visits, record_property):
    def check(pool, peak, parents_backends):
        record_property("peak backends", peak)
        assert len(visits()) == TASKS
        assert shell.stop()
        assert "Traceback" not in shell.log()
        if pool == "SmartPool":
            assert peak <= LIMIT
            assert len(parents_backends) == 1
            assert not parents_backends & set(visits())
        else:
            assert peak > LIMIT

    return check


@both_pools
def test_celery(shell, db, visits, check, pool):
    shell.write("tasks.py", with_pool(pool, recipe("Celery", "python") + CELERY_SETUP))
    shell.start(recipe("Celery", "sh").strip() + " --loglevel info")
    shell.wait_until(lambda: " ready." in shell.log())
    parents_backends = db.backends()
    with db.watch_backends() as watch:
        shell.run(f"python -c 'import tasks; [tasks.visit.delay() for _ in range({TASKS})]'")
        shell.wait_until(lambda: shell.log().count("succeeded in") == TASKS)
    check(pool, watch.peak, parents_backends)


@both_pools
@pytest.mark.parametrize("server", ["gunicorn", "uWSGI"])
def test_web_server(shell, db, check, server, pool):
    port = free_port()
    shell.env["PORT"] = str(port)
    shell.write("web.py", with_pool(pool, recipe("gunicorn", "python")))
    shell.start(recipe(server, "sh"))

    def listens():
        with contextlib.suppress(ConnectionError), socket.create_connection((HOST, port)):
            return True

    shell.wait_until(listens)
    with httpx.Client(base_url=f"http://{HOST}:{port}", timeout=60, trust_env=False) as client:
        client.headers["Connection"] = "close"
        assert client.get("/").status_code == 404
        parents_backends = db.backends()
        with db.watch_backends() as watch, ThreadPoolExecutor(24) as clients:
            answers = list(clients.map(client.post, ["/visits"] * TASKS))
    ids = [answer.raise_for_status().json()["id"] for answer in answers]
    assert sorted(ids) == list(range(1, TASKS + 1))
    check(pool, watch.peak, parents_backends)
