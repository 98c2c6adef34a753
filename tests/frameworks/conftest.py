import contextlib
import os
import re
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from sqla_smartpool.hostlimit.lockfile import lock_path
from tests.support.postgres import Postgres
from tests.support.waiting import eventually

# Some hosts print a record's logger, and others only its message.
POOL_WARNING = re.compile(
    r"sqlalchemy\.pool|sqla_smartpool|pool_host_limit=\d+ has made|pool_reset_session"
)


class Shell:
    """Runs a host's commands in one directory, with `DATABASE_URL` set."""

    def __init__(self, directory, url):
        self.directory = directory
        self.env = os.environ | {
            "DATABASE_URL": url.render_as_string(hide_password=False),
            "HOME": str(directory),
            "PATH": os.pathsep.join([str(Path(sys.executable).parent), *os.get_exec_path()]),
        }
        self._started = []

    def write(self, name, text):
        path = self.directory / name
        path.parent.mkdir(exist_ok=True)
        path.write_text(text)

    def run(self, command):
        done = subprocess.run(
            command, shell=True, cwd=self.directory, env=self.env, capture_output=True, text=True
        )
        with (self.directory / "log").open("a") as log:
            log.write(done.stdout + done.stderr)
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    def start(self, command):
        with (self.directory / "log").open("a") as log:
            process = subprocess.Popen(
                f"exec {command}",
                shell=True,
                cwd=self.directory,
                env=self.env,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )
        self._started.append(process)

    def wait_until(self, condition, timeout=90):
        def holds():
            assert all(process.poll() is None for process in self._started), self.log()[-5000:]
            return condition()

        return eventually(holds, timeout)

    def log(self):
        return (self.directory / "log").read_text(errors="replace")

    def pool_warnings(self):
        """From the commands' output, and from the log files that they wrote."""
        logs = [self.directory / "log", *self.directory.rglob("*.log")]
        lines = (line for log in logs for line in log.read_text(errors="replace").splitlines())
        return [line for line in lines if POOL_WARNING.search(line)]

    def export(self, script):
        """Keep what a script's `export` lines set, for later commands. Returns its other lines."""
        others = []
        for line in script.splitlines():
            if exported := re.match(r"export (\w+)=", line):
                self.env[exported[1]] = self.run(f"{line}\nprintenv {exported[1]}").strip()
            else:
                others.append(line)
        return "\n".join(others)

    def stop(self):
        """True if every command ended when asked to."""
        started, self._started = self._started, []
        for process in started:
            process.terminate()
        ended = True
        for process in started:
            try:
                process.wait(60)
            except subprocess.TimeoutExpired:
                ended = False
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()
        return ended


@pytest.fixture(scope="session")
def postgres():
    with Postgres(log_connections="on") as server:
        yield server


@pytest.fixture
def logins(db):
    """`logins()` is how many connections the test's user has opened so far."""
    return lambda: db.server.log().count(f"connection authorized: user={db.user} ")


@pytest.fixture
def shell(db, tmp_path):
    shell = Shell(tmp_path, db.url("psycopg2").set(query={}))
    yield shell
    shell.stop()
    lock = lock_path(None, f"localhost:{db.port}")  # The recipes use the default directory.
    for path in lock.parent.glob(f"{lock.stem}.*"):
        path.unlink()


@pytest.fixture
def visits(db):
    """The recipes' table, where an insert takes 10 ms."""
    db.sql(
        "CREATE TABLE visits"
        " (id serial, backend int DEFAULT pg_backend_pid(), pause text DEFAULT pg_sleep(0.01))"
    )
    return lambda: [backend for (backend,) in db.sql("SELECT backend FROM visits")]


def pytest_terminal_summary(terminalreporter):
    reports = terminalreporter.getreports("passed") + terminalreporter.getreports("failed")
    for report in reports:
        for name, value in report.user_properties:
            terminalreporter.write_line(f"{report.head_line}: {name} = {value}")
