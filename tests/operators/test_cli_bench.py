import json
import subprocess
import sys

import pytest
from sqlalchemy import QueuePool

from sqla_smartpool import SmartPool
from sqla_smartpool.cli import bench
from tests.operators.test_cli_main import pasted, run, run_json
from tests.support.waiting import eventually

BRIEFLY = ("--seconds", "0", "--threads", "8")


@pytest.fixture(autouse=True)
def patience(monkeypatch):
    monkeypatch.setattr(bench, "_SPARE_SECONDS", 60)


def test_with_no_url_it_says_that_it_uses_sqlite(capsys):
    code, out, _ = run(capsys, "bench", *BRIEFLY)
    assert code == 0
    for text in ("temporary SQLite file", "QueuePool", "SmartPool", "tasks/s", "worst wait"):
        assert text in out


@pytest.mark.parametrize("driver", ["psycopg", "psycopg2", "asyncpg"])
def test_on_postgres(capsys, db, driver):
    url = pasted(db.url(driver))
    code, report = run_json(capsys, "bench", url, *BRIEFLY, "--pool-size=1", "--max-overflow=0")
    assert code == 0
    assert list(report["pools"]) == ["QueuePool", "SmartPool"]
    for pool in report["pools"].values():
        assert (pool["tasks"], pool["connections_opened"], pool["errors"]) == (16, 2, 0)
        assert 0 < pool["wait_ms"]["p50"] <= pool["wait_ms"]["p99"] <= pool["wait_ms"]["worst"]
    assert db.password not in json.dumps(report)
    eventually(lambda: not db.backends())


def test_the_rivals_take_turns_with_the_same_arguments(capsys, monkeypatch):
    turns, create_engine = [], bench.create_engine

    def spy(url, poolclass, **arguments):
        turns.append((poolclass, arguments))
        return create_engine(url, poolclass=poolclass, **arguments)

    monkeypatch.setattr(bench, "create_engine", spy)
    run(capsys, "bench", *BRIEFLY, "--pool-size", "3")
    same = {"pool_size": 3, "max_overflow": 10, "pool_pre_ping": True}
    assert turns == [(pool, same) for pool in (QueuePool, SmartPool, SmartPool, QueuePool)]


def test_a_mistyped_sqlite_path_creates_no_file(capsys, tmp_path):
    code, _, err = run(capsys, "bench", f"sqlite:///{tmp_path}/typo.db")
    assert code == 2
    assert "no existing file" in err
    assert not list(tmp_path.iterdir())


def test_a_server_that_never_answers(capsys, monkeypatch, db, relay):
    monkeypatch.setattr(bench, "_SPARE_SECONDS", 0.2)
    relay.silence_all()
    code, _, err = run(capsys, "bench", pasted(db.url(port=relay.port)))
    assert code == 3
    assert "no answer" in err


def test_it_ends_and_reports_when_the_server_goes_silent_midway(db, relay):
    command = [sys.executable, "-m", "sqla_smartpool", "bench", pasted(db.url(port=relay.port))]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        try:
            eventually(lambda: relay.accepted() > 1)
            relay.silence_all()
            out, err = process.communicate(timeout=60)
        finally:
            process.kill()
    assert (process.returncode, err) == (1, b"")
    assert b"still running when time ran out" in out
    assert b"the rate of" not in out
