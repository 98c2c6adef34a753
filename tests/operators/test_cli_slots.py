import os
import subprocess
import sys

from sqlalchemy import create_engine

from sqla_smartpool import SmartPool
from tests.operators.test_cli_main import pasted, run, run_json
from tests.support.waiting import eventually

GROUP = "[red]jobs\x1b[2J"
WAITER = "import sqlalchemy, sys; sqlalchemy.create_engine(sys.argv[1]).connect()"


def test_it_shows_holders_and_waiters(capsys, db, tmp_path):
    shared = {"pool_host_limit": "2", "pool_host_group": GROUP, "pool_host_dir": str(tmp_path)}
    engine = create_engine(db.url(), poolclass=SmartPool, **shared)
    url = pasted(db.url().update_query_dict({"plugin": "smartpool", **shared}))

    def group():
        (only,) = run_json(capsys, "slots", "--pool-host-dir", tmp_path)[1]["groups"]
        return only

    with (
        engine.connect(),
        engine.connect(),
        subprocess.Popen([sys.executable, "-c", WAITER, url]) as waiter,
    ):
        try:
            (waiting,) = eventually(lambda: group()["waiters"])
            seen = group()
            code, out, _ = run(capsys, "slots", "--pool-host-dir", tmp_path)
        finally:
            waiter.kill()
    engine.dispose()

    assert waiting["pid"] == waiter.pid
    assert (seen["name"], seen["limit"]) == (GROUP, 2)
    assert seen["holders"] == [{"pid": os.getpid(), "slots": 2}]
    assert code == 0
    assert "[red]jobs\\x1b[2J: 2 of 2 slots held, 1 waiting" in out
    assert str(waiter.pid) in out


def test_an_empty_directory(capsys, tmp_path):
    assert run_json(capsys, "slots", "--pool-host-dir", tmp_path) == (0, {"groups": []})
    assert "No pool_host_limit groups" in run(capsys, "slots", "--pool-host-dir", tmp_path)[1]


def test_a_missing_directory(capsys, tmp_path):
    code, out, err = run(capsys, "slots", "--pool-host-dir", tmp_path / "typo")
    assert (code, out, err.count("\n")) == (3, "", 1)
    assert "typo" in err
