"""A Prefect server records 20 flows that run at once, as it comes and under `smartpool run`."""

import contextlib
import re

import httpx
import pytest

from tests.frameworks.recipes import recipe
from tests.support.process import HOST, free_port

pytestmark = pytest.mark.timeout(900)

FLOWS, TASKS_EACH, LIMIT = 20, 3, 12
PROGRAM = f"""
import threading
from concurrent.futures import ThreadPoolExecutor

from prefect import flow, task

everyone = threading.Barrier({FLOWS}, timeout=300)


@task
def double(number):
    return 2 * number


@flow
def meet(number):
    everyone.wait()
    results = [double(number) for _ in range({TASKS_EACH})]
    everyone.wait()
    return results


with ThreadPoolExecutor({FLOWS}) as threads:
    list(threads.map(meet, range({FLOWS})))
"""


@pytest.fixture
def run_flows(shell, db, logins, record_property):
    def run_flows(script):
        """Returns the most backends that the server had at once, less those that only listen."""
        port = free_port()
        api = f"http://{HOST}:{port}/api"
        shell.write("flows.py", PROGRAM)
        shell.env |= {
            "DATABASE_URL": db.url("asyncpg").set(query={}).render_as_string(hide_password=False),
            "DO_NOT_TRACK": "1",
            "PORT": str(port),
            "PREFECT_API_URL": api,
            "PREFECT_CLOUD_ENABLE_ORCHESTRATION_TELEMETRY": "false",
            "PREFECT_HOME": str(shell.directory),
            "PREFECT_SERVER_ANALYTICS_ENABLED": "false",
            "PREFECT_SERVER_UI_ENABLED": "false",
        }

        def api_answers():
            with contextlib.suppress(httpx.TransportError):
                return httpx.get(f"{api}/health", trust_env=False).is_success

        def completed(table):
            return len(db.sql(f"SELECT 1 FROM {table} WHERE state_type = 'COMPLETED'"))

        with db.watch_backends() as watch:
            shell.start(shell.export(script))
            shell.wait_until(api_answers, 300)
            shell.run("python flows.py")
            shell.wait_until(lambda: completed("task_run") == FLOWS * TASKS_EACH, 120)
        listeners = db.sql(
            "SELECT pid FROM pg_stat_activity WHERE usename = %s AND query LIKE 'LISTEN %%'",
            [db.user],
        )
        record_property("peak backends", watch.peak)
        record_property("of which listening", len(listeners))
        record_property("connections opened", logins())
        assert completed("flow_run") == FLOWS
        assert listeners
        return watch.peak - len(listeners)

    return run_flows


def test_host_limit_caps_the_server(shell, run_flows):
    assert run_flows(recipe("Prefect", "sh")) <= LIMIT
    assert shell.stop()
    assert shell.pool_warnings() == []


def test_stock_pool_goes_past_that_cap(run_flows):
    assert run_flows(re.sub(r"smartpool run .* -- ", "", recipe("Prefect", "sh"))) > LIMIT
