"""Airflow 3 runs 20 tasks at once, as it comes and with only its database URL changed."""

import contextlib
import secrets

import httpx
import pytest

from tests.frameworks.recipes import recipe
from tests.support.process import HOST, free_port

pytestmark = pytest.mark.timeout(1200)

TASKS, LIMIT = 20, 20
DAG = f"""
import time
from pathlib import Path

from airflow.sdk import dag, task

HOME = Path(__file__).parents[1]


@dag(max_active_tasks={TASKS}, is_paused_upon_creation=False)
def fan_out():
    @task
    def meet(number):
        (HOME / f"{{number}}.running").touch()
        while not (HOME / "finish").exists():
            time.sleep(0.5)
        return number

    for number in range({TASKS}):
        meet(number)


fan_out()
"""


def run_dag(shell, db, set_url):
    """Returns the most backends that the server had at once."""
    port = free_port()
    address = f"http://{HOST}:{port}"
    shell.write("dags/fan_out.py", DAG)
    shell.env |= {
        "AIRFLOW_HOME": str(shell.directory),
        "AIRFLOW__API__BASE_URL": address,
        "AIRFLOW__API_AUTH__JWT_SECRET": secrets.token_hex(32),
        "AIRFLOW__CORE__EXECUTION_API_SERVER_URL": f"{address}/execution/",
        "AIRFLOW__CORE__EXECUTOR": "LocalExecutor",
        "AIRFLOW__CORE__LOAD_EXAMPLES": "False",
        "AIRFLOW__USAGE_DATA_COLLECTION__ENABLED": "False",
        "SCARF_ANALYTICS": "false",
    }
    shell.export(set_url)

    def api_answers():
        with contextlib.suppress(httpx.TransportError):
            return httpx.get(f"{address}/api/v2/version", trust_env=False).is_success

    def all_running():
        assert not db.sql("SELECT task_id FROM task_instance WHERE state = 'failed'")
        return len(list(shell.directory.glob("*.running"))) == TASKS

    with db.watch_backends() as watch:
        shell.run("airflow db migrate")
        shell.start(f"airflow api-server --host {HOST} --port {port}")
        shell.start("airflow scheduler --skip-serve-logs")
        shell.start("airflow triggerer --skip-serve-logs")
        shell.start("airflow dag-processor")
        shell.wait_until(api_answers, 300)
        shell.wait_until(lambda: db.sql("SELECT 1 FROM serialized_dag"), 300)
        shell.run("airflow dags trigger fan_out")
        shell.wait_until(all_running, 300)
        assert "fan_out" in shell.run("airflow dags list")
        shell.write("finish", "")
        shell.wait_until(lambda: db.sql("SELECT 1 FROM dag_run WHERE end_date IS NOT NULL"), 300)
        assert "fan_out" in shell.run("airflow dags list")

    assert db.sql("SELECT state, try_number FROM task_instance") == [("success", 1)] * TASKS
    return watch.peak


def test_host_limit_caps_all_components(shell, db, logins, record_property):
    peak = run_dag(shell, db, recipe("Airflow", "sh"))
    record_property("peak backends", peak)
    record_property("connections opened", logins())
    assert peak <= LIMIT
    assert shell.stop()
    # The burst wants more than the limit, so a process may report its reconnects.
    assert [line for line in shell.pool_warnings() if "process reconnect" not in line] == []


def test_stock_pool_goes_past_that_cap(shell, db, logins, record_property):
    peak = run_dag(shell, db, 'export AIRFLOW__DATABASE__SQL_ALCHEMY_CONN="$DATABASE_URL"')
    record_property("peak backends", peak)
    record_property("connections opened", logins())
    assert peak > LIMIT
