"""`smartpool run` gives a program SmartPool, and changes nothing else about it."""

import os
import signal
import subprocess
import sys
import venv
from pathlib import Path

import pytest
import sqlalchemy
import typing_extensions

from tests.operators.test_cli_main import pasted, run, run_without

SMARTPOOL_RUN = [sys.executable, "-m", "sqla_smartpool", "run"]
PRELUDE = """
import sys
from sqlalchemy import *
from sqlalchemy.pool import SingletonThreadPool
from sqlalchemy.ext.asyncio import create_async_engine
url = sys.argv[1]
"""


def under_run(*args, **popen):
    return subprocess.run([*SMARTPOOL_RUN, *args], capture_output=True, text=True, **popen)


def check(script, url, *flags, **popen):
    """Run a script whose own assertions are the test."""
    done = under_run(*flags, "--", sys.executable, "-c", PRELUDE + script, pasted(url), **popen)
    assert (done.returncode, done.stderr) == (0, "")
    return done.stdout


def with_path(*entries):
    ours = filter(None, [os.getenv("PYTHONPATH")])
    return os.environ | {"PYTHONPATH": os.pathsep.join([*map(str, entries), *ours])}


def test_every_way_to_make_an_engine(db):
    script = """
import asyncio
from sqlalchemy.engine.create import create_engine as from_its_module

engines = [
    create_engine(url),
    create_engine(url=make_url(url), poolclass=QueuePool, pool_size=9, pool_use_lifo=True),
    from_its_module(url),
    engine_from_config({"sqlalchemy.url": url, "sqlalchemy.pool_timeout": "7"}),
    create_engine(url + "&plugin=smartpool&pool_size=8"),
]
for engine in engines:
    engine.connect().close()

async def main():
    for arguments in ({}, {"poolclass": AsyncAdaptedQueuePool}):
        engines.append(engine := create_async_engine(url, **arguments))
        async with engine.connect():
            pass
        await engine.dispose()

asyncio.run(main())
for engine in engines:
    pool = engine.pool
    assert (pool.size(), pool.timeout(), pool.stats().checkouts) == (2, 20.5, 1)
    assert engine.url == make_url(url)
"""
    check(script, db.url(), "--pool-size", "2", "--pool-timeout=20.5")


def test_options_that_no_flag_names_are_kept(db):
    script = """
import os
os.environ.clear()
assert create_engine(url, pool_size=3).pool.stats().cap == 4
assert create_engine(url + "&plugin=smartpool&pool_size=8", poolclass=NullPool).pool.size() == 8
"""
    check(script, db.url(), "--max-overflow=1")


def test_what_is_left_alone(db):
    script = """
class Mine(QueuePool):
    pass

def pool_of(url, **arguments):
    return type(create_engine(url, **arguments).pool)

assert pool_of("sqlite://") is SingletonThreadPool
assert pool_of("sqlite:///:memory:", poolclass=QueuePool) is QueuePool
assert pool_of("sqlite:///file::memory:?cache=shared&uri=true", poolclass=QueuePool) is QueuePool
assert type(create_async_engine("sqlite+aiosqlite://").pool) is StaticPool
assert pool_of(url, poolclass=StaticPool) is StaticPool
assert pool_of(url, poolclass=Mine) is Mine
assert pool_of(url, pool=NullPool(object)) is NullPool
assert create_engine(url + "&pool_name=theirs").url.query["pool_name"] == "theirs"
"""
    check(script, db.url(), "--pool-size=2")


def test_children_share_the_host_limit_even_on_nullpool(db, tmp_path):
    child = """
try:
    create_engine(url, poolclass=NullPool, pool_timeout=0.05).connect()
except Exception as error:
    print(error.phase)
"""
    script = f"""
import subprocess
engine = create_engine(url, poolclass=NullPool)
with engine.connect(), create_engine("sqlite:///side.db").connect():
    subprocess.run([sys.executable, "-c", {PRELUDE + child!r}, url], cwd="elsewhere")
assert engine.pool.checkedin() == 0
"""
    (tmp_path / "elsewhere").mkdir()
    flags = "--pool-host-limit=1", "--pool-host-dir=locks"
    assert check(script, db.url(), *flags, cwd=tmp_path) == "host limit\n"


def test_the_programs_own_sitecustomize_runs_and_its_engines_count(db, tmp_path):
    (tmp_path / "sitecustomize.py").write_text("from sqlalchemy import create_engine as early")
    script = """
import sitecustomize
print(type(sitecustomize.early(url).pool).__name__)
"""
    assert check(script, db.url(), env=with_path(tmp_path)) == "SmartPool\n"


def test_an_error_in_the_programs_sitecustomize_is_reported_as_usual(tmp_path):
    (tmp_path / "sitecustomize.py").write_text("import no_such_module")
    done = under_run("--", sys.executable, "-c", "", env=with_path(tmp_path))
    assert done.returncode == 0
    assert "no_such_module" in done.stderr


def test_a_program_without_sqlalchemy_sees_no_difference():
    script = "import sys; print(sys.path, sys.argv, [m for m in sys.modules if 'sqla' in m])"
    command = [sys.executable, "-c", script, "--", "--pool-size", "--help"]
    assert under_run("--", *command).stdout == subprocess.check_output(command, text=True)


class TestAnotherPython:
    @pytest.fixture
    def python(self, tmp_path):
        venv.create(tmp_path / "venv", symlinks=True)
        env = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
        (packages,) = tmp_path.glob("venv/lib/*/site-packages")

        def python(script, *, modules=(), pth=""):
            for module in modules:
                source = Path(getattr(module, "__path__", [module.__file__])[0])
                (packages / source.name).symlink_to(source)
            (packages / "early.pth").write_text(pth)
            return under_run("--", "env", "-C", tmp_path, "venv/bin/python", "-c", script, env=env)

        return python

    SHOW_POOL = """
from sqlalchemy import create_engine
for _ in range(2):
    print(type(create_engine("sqlite:///file.db").pool).__name__)
"""

    def test_with_nothing_installed(self, python):
        done = python("try: import sqlalchemy\nexcept ImportError as error: print(error.name)")
        assert (done.returncode, done.stdout, done.stderr) == (0, "sqlalchemy\n", "")

    def test_without_this_package_it_keeps_its_pool_and_says_so_once(self, python):
        done = python(self.SHOW_POOL, modules=[sqlalchemy, typing_extensions])
        assert (done.returncode, done.stdout) == (0, "QueuePool\n" * 2)
        assert done.stderr.count("keep their own pools") == done.stderr.count("\n") == 1

    def test_that_imports_sqlalchemy_before_sitecustomize(self, python):
        modules = [sqlalchemy, typing_extensions, sys.modules["sqla_smartpool"]]
        done = python(self.SHOW_POOL, modules=modules, pth="import sqlalchemy")
        assert (done.stdout, done.stderr) == ("SmartPool\n" * 2, "")


def test_the_exit_status_is_the_programs_and_no_extra_is_needed():
    assert run_without("rich", "run", "sh", "-c", "exit 42").returncode == 42


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGPIPE])
def test_signals_reach_the_program(number):
    command = [*SMARTPOOL_RUN, "--", "sh", "-c", "echo $$; read line"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        assert int(process.stdout.readline()) == process.pid
        process.send_signal(number)
        assert process.wait(20) == -number


@pytest.mark.parametrize(
    ("args", "code", "cause"),
    [
        ([], 2, "name a program"),
        (["--"], 2, "name a program"),
        (["--pool-size=many", "--", "absent"], 2, "pool_size accepts"),
        (["--pool-sise=3", "--", "absent"], 2, "--pool-sise"),
        (["--pool-size=1", "--pool-min-idle=2", "--", "absent"], 2, "at most pool_size"),
        (["--", "no-such-program", "s3cret"], 127, "can't run no-such-program"),
        (["--", "PGPASSWORD=s3cret", "python"], 127, "can't run PGPASSWORD"),
        (["--", __file__], 126, "Permission denied"),
    ],
)
def test_bad_input(capsys, args, code, cause):
    got, out, err = run(capsys, "run", *args)
    assert (got, out, err.count("\n")) == (code, "", 1)
    assert cause in err
    assert "s3cret" not in err
