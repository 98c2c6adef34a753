import json
import os
import shutil
import subprocess
import sys

import pytest
from sqlalchemy import create_engine

from sqla_smartpool import SmartPool
from sqla_smartpool.cli.processes import short_command
from sqla_smartpool.hostlimit.lockfile import survey
from tests.operators.test_cli_main import pasted, run, run_json
from tests.operators.test_plugin import with_plugin
from tests.support.waiting import eventually

GROUP = "[red]jobs\x1b[2J"
WAITER = "import sqlalchemy, sys; sqlalchemy.create_engine(sys.argv[1]).connect()"
HOLDER = """
import sqlalchemy, sys
with sqlalchemy.create_engine(sys.argv[1]).connect():
    print(flush=True)
    sys.stdin.read()
"""
PYTHON = os.path.basename(sys.executable)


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
    assert [(holder["pid"], holder["slots"]) for holder in seen["holders"]] == [(os.getpid(), 2)]
    assert code == 0
    assert "[red]jobs\\x1b[2J: 2 of 2 slots held, 1 waiting" in out
    assert str(waiter.pid) in out
    assert waiting["command"] == f"{PYTHON} -c"
    assert f"{PYTHON} -c" in out
    assert db.password not in out + str(seen)


@pytest.mark.parametrize(
    ("argv", "shown"),
    [
        (["/opt/venv/bin/python3.12", "/opt/venv/bin/airflow", "s3cret"], "python3.12 airflow"),
        (["python", "-W", "ignore", "-Xdev", "-u", "job.py", "-ps3cret"], "python job.py"),
        (["python", "-um", "celery", "-b", "amqp://app:s3cret@host"], "python -m celery"),
        (["python", "-mcelery", "s3cret"], "python -m celery"),
        (["python", "-uc", "connect('s3cret')"], "python -c"),
        (["python", "-cs3cret"], "python -c"),
        (["python", "-", "s3cret"], "python"),
        (["uwsgi", "--env", "PGPASSWORD=s3cret"], "uwsgi"),
        (["worker --password a/s3cret", "", ""], "worker"),
        (["[celeryd: celery@host:MainProcess] (worker -b amqp://app:s3cret@host/)"], "celeryd"),
    ],
)
def test_a_command_is_shown_without_its_arguments(argv, shown):
    assert short_command(argv) == shown


def test_a_pid_from_another_namespace_is_not_taken_for_ours(capsys, db, tmp_path):
    isolated = ["unshare", "--map-root-user", "--pid", "--fork", "--mount-proc"]
    if not shutil.which("unshare") or subprocess.call([*isolated, "true"]):
        pytest.skip("needs pid namespaces")
    script = tmp_path / "holder.py"
    script.write_text(HOLDER)
    url = with_plugin(db.url(), pool_host_limit="1", pool_host_dir=str(tmp_path))
    slots = ["slots", "--pool-host-dir", tmp_path]
    command = [*isolated, sys.executable, script, url]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as holder:
        holder.stdout.readline()
        eventually(lambda: survey(str(tmp_path))[0].holders)
        _, from_outside = run_json(capsys, *slots)
        # There, pid 1 is the slots command itself.
        from_beside = subprocess.check_output(
            [*isolated, sys.executable, "-m", "sqla_smartpool", *slots, "--json"]
        )
    expected = {"pid": 1, "slots": 1, "command": f"{PYTHON} holder.py"}
    assert from_outside["groups"][0]["holders"] == [expected]
    assert json.loads(from_beside)["groups"][0]["holders"] == [expected | {"command": None}]


def test_an_empty_directory(capsys, tmp_path):
    assert run_json(capsys, "slots", "--pool-host-dir", tmp_path) == (0, {"groups": []})
    assert "No pool_host_limit groups" in run(capsys, "slots", "--pool-host-dir", tmp_path)[1]


def test_a_missing_directory(capsys, tmp_path):
    code, out, err = run(capsys, "slots", "--pool-host-dir", tmp_path / "typo")
    assert (code, out, err.count("\n")) == (3, "", 1)
    assert "typo" in err
