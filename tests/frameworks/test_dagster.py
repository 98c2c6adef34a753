"""Dagster runs 8 ops at once, each in its own process, as it comes and with its URL changed."""

import re

import pytest

from tests.frameworks.recipes import recipe

pytestmark = pytest.mark.timeout(900)

OPS, MESSAGES_EACH = 8, 20
JOB = f"""
import time
from pathlib import Path

from dagster import OpExecutionContext, job, multiprocess_executor, op

HOME = Path(__file__).parent


@op
def meet(context: OpExecutionContext):
    (HOME / f"{{context.op.name}}.running").touch()
    while len(list(HOME.glob("*.running"))) < {OPS}:
        time.sleep(0.1)
    for number in range({MESSAGES_EACH}):
        context.log.info(f"Message {{number}}")


@job(executor_def=multiprocess_executor.configured({{"max_concurrent": {OPS}}}))
def fan_out():
    for _ in range({OPS}):
        meet()
"""


@pytest.fixture
def run_job(shell, db, logins, record_property):
    def run_job(set_url):
        """Returns the most backends that the server had at once."""
        shell.write("dagster.yaml", recipe("Dagster", "yaml") + "telemetry:\n  enabled: false\n")
        shell.write("fan_out.py", JOB)
        shell.env |= {"DAGSTER_DISABLE_TELEMETRY": "1", "DAGSTER_HOME": str(shell.directory)}
        shell.export(set_url)
        with db.watch_backends() as watch:
            shell.run("dagster job execute --python-file fan_out.py")
        record_property("peak backends", watch.peak)
        record_property("connections opened", logins())
        assert db.sql("SELECT status FROM runs") == [("SUCCESS",)]
        messages = db.sql("""SELECT 1 FROM event_logs WHERE event ~ '"user_message": "Message '""")
        assert len(messages) == OPS * MESSAGES_EACH
        assert shell.pool_warnings() == []
        return watch.peak

    return run_job


def test_a_pool_size_makes_it_reuse_connections(run_job, logins):
    assert run_job(recipe("Dagster", "sh")) <= 32
    assert logins() < OPS * MESSAGES_EACH / 2


def test_a_host_limit_alone_caps_it_and_keeps_nothing(run_job, logins):
    assert run_job(re.sub(r"pool_size=[^\"]*", "pool_host_limit=4", recipe("Dagster", "sh"))) <= 4
    assert logins() > OPS * MESSAGES_EACH


def test_stock_connects_for_every_event(run_job, logins):
    run_job('export DAGSTER_POSTGRES_URL="$DATABASE_URL"')
    assert logins() > OPS * MESSAGES_EACH
