import json
import os
import signal
import subprocess
import sys
import tempfile
from collections import Counter
from pathlib import Path

import pytest
from sqlalchemy import QueuePool

from sqla_smartpool import SmartPool
from sqla_smartpool.cli import bench, bench_report
from sqla_smartpool.cli.signals import HeldSignals
from sqla_smartpool.cli.throwaway import postgres as throwaway
from sqla_smartpool.cli.workloads import Result
from tests.conftest import skip_without
from tests.operators.test_cli_main import pasted, run, run_json
from tests.support.waiting import eventually

BRIEFLY = ("--seconds", "0", "--threads", "8")


@pytest.fixture(autouse=True)
def patience(monkeypatch):
    monkeypatch.setattr(bench, "_SPARE_SECONDS", 60)


@pytest.fixture
def scratch():
    """A temporary directory that the server can reach even when it runs as another user."""
    with tempfile.TemporaryDirectory() as directory:
        os.chmod(directory, 0o755)
        yield Path(directory)


def test_with_no_url_it_starts_its_own_postgres(capsys, monkeypatch, scratch):
    skip_without("initdb")
    monkeypatch.setattr(tempfile, "tempdir", str(scratch))
    monkeypatch.setenv("PGSSLMODE", "require")
    code, out, _ = run(capsys, "bench", *BRIEFLY, "--install-postgres")
    assert code == 0
    for text in ("temporary Postgres", "Round trip", "Against QueuePool at cap", "tasks/s"):
        assert text in out
    assert not list(scratch.iterdir())


def test_with_no_postgres_it_says_that_it_uses_sqlite(capsys, monkeypatch):
    monkeypatch.setattr(throwaway, "find_binary", lambda name: None)
    code, out, _ = run(capsys, "bench", *BRIEFLY)
    assert code == 0
    for text in ("temporary SQLite file", "Postgres isn't installed", "--install-postgres"):
        assert text in out


def test_a_postgres_that_cannot_start(capsys, monkeypatch, scratch):
    for name in ("initdb", "postgres"):
        (scratch / name).write_text("#!/bin/sh\necho no room; exit 1")
        (scratch / name).chmod(0o755)
    monkeypatch.setenv("PATH", str(scratch))
    monkeypatch.setattr(tempfile, "tempdir", str(scratch))
    code, _, err = run(capsys, "bench")
    assert (code, err.count("\n")) == (3, 1)
    assert "no room" in err
    assert len(list(scratch.iterdir())) == 2


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
@pytest.mark.parametrize("during", ["set-up", "the race"])
def test_a_signal_leaves_no_process_or_file(scratch, number, during):
    skip_without("initdb")

    def is_time():
        if during == "set-up":
            return list(scratch.glob("*/data"))
        return len(os.listdir(f"/proc/{process.pid}/task")) > 4

    command = [sys.executable, "-m", "sqla_smartpool", "bench", "--seconds=600", "--threads=4"]
    with subprocess.Popen(
        command,
        env=os.environ | {"TMPDIR": str(scratch)},
        stderr=subprocess.PIPE,
        start_new_session=True,
        # A shell starts a background job, as a test run may be, with Ctrl-C ignored.
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as process:
        try:
            eventually(is_time)
            # A terminal signals the whole group, and a supervisor only the process.
            (os.killpg if number == signal.SIGINT else os.kill)(process.pid, number)
            _, err = process.communicate(timeout=60)
        finally:
            process.kill()
    assert (process.returncode, err) == (128 + number, b"")
    assert not list(scratch.iterdir())
    with pytest.raises(ProcessLookupError):
        os.killpg(process.pid, 0)


def test_a_second_signal_does_not_interrupt_the_clean_up():
    steps = []
    with pytest.raises(SystemExit, match="143"), HeldSignals() as signals:
        try:
            with signals.allowed():
                signal.raise_signal(signal.SIGTERM)
                steps.append("went on")
        finally:
            signal.raise_signal(signal.SIGTERM)
            steps.append("cleaned up")
    assert steps == ["cleaned up"]


def test_the_verdict_names_losses_and_noise():
    def pool(*tasks, wait):
        return bench_report.figures([Result(1, [wait] * n, 0, Counter()) for n in tasks])

    pools = {
        "A": pool(40, 40, wait=1),
        "B": pool(10, 22, wait=4),
        "SmartPool": pool(19, 21, wait=2),
    }
    assert list(bench_report.verdict(pools)) == [
        "Against A: 0.50x the rate; worst wait 2.00x as long.",
        "Against B: 1.25x the rate (within the noise); worst wait 0.50x as long.",
    ]


@pytest.mark.parametrize("driver", ["psycopg", "psycopg2", "asyncpg"])
def test_on_postgres(capsys, db, driver):
    url = pasted(db.url(driver))
    code, report = run_json(capsys, "bench", url, *BRIEFLY, "--pool-size=1", "--max-overflow=0")
    assert code == 0
    assert list(report["pools"]) == ["QueuePool", "SmartPool"]
    for pool in report["pools"].values():
        assert (pool["tasks"], pool["connections_opened"], pool["errors"]) == (16, 2, 0)
        assert 0 < pool["wait_ms"]["p50"] <= pool["wait_ms"]["p99"] <= pool["wait_ms"]["worst"]
    assert report["round_trip_ms"] > 0
    assert db.password not in json.dumps(report)
    eventually(lambda: not db.backends())


def test_the_rivals_take_turns_with_the_same_arguments(capsys, monkeypatch, db):
    turns, create_engine = [], bench.create_engine

    def spy(url, poolclass, **arguments):
        turns.append((poolclass, arguments))
        return create_engine(url, poolclass=poolclass, **arguments)

    monkeypatch.setattr(bench, "create_engine", spy)
    run(capsys, "bench", pasted(db.url()), *BRIEFLY, "--pool-size", "3")
    same = {"pool_size": 3, "max_overflow": 10, "pool_pre_ping": True}
    at_cap = same | {"pool_size": 13, "max_overflow": 0}
    there = [(QueuePool, same), (QueuePool, at_cap), (SmartPool, same)]
    assert turns == there + there[::-1]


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
    command.append("--seconds=1")
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        try:
            eventually(lambda: relay.accepted() > 1)
            relay.silence_all()
            out, err = process.communicate(timeout=60)
        finally:
            process.kill()
    assert (process.returncode, err) == (1, b"")
    assert b"still running when time ran out" in out
    assert b"x the rate" not in out
