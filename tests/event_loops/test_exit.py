"""However its loop ends, a program exits with nothing on stderr."""

import subprocess
import sys

import pytest

from tests.drivers.rig import SQLiteFile
from tests.event_loops import undisposed

PROGRAMS = ["asyncio_run", "uvloop_run", "closed_loop", "unclosed_loop", "forked"]


def run(program, *urls):
    urls = [url.render_as_string(hide_password=False) for url in urls]
    command = [sys.executable, "-I", undisposed.__file__, program, *urls]
    ended = subprocess.run(command, capture_output=True, text=True, timeout=60)
    assert ended.stderr == ""
    assert (ended.returncode, ended.stdout) == (0, "done\n")


@pytest.mark.parametrize("program", PROGRAMS)
@pytest.mark.parametrize("driver", ["psycopg", "asyncpg"])
def test_on_postgres(shared_database, program, driver):
    run(program, shared_database("postgres").url(driver))


@pytest.mark.parametrize("program", PROGRAMS)
@pytest.mark.usefixtures("mariadb")
def test_on_mariadb(shared_database, program):
    run(program, shared_database("mariadb").url("aiomysql"))


@pytest.mark.parametrize("program", ["asyncio_run", "unclosed_loop", "forked"])
def test_on_sqlite(tmp_path, program):
    run(program, SQLiteFile(tmp_path / "test.db").url("aiosqlite"))
