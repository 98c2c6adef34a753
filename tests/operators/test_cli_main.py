"""What every command does with bad input."""

import json
import subprocess
import sys
from urllib.parse import quote

import pytest

from sqla_smartpool import __version__
from sqla_smartpool.cli import main
from tests.support.process import free_port


def run(capsys, *args):
    code = main([str(arg) for arg in args])
    return code, *capsys.readouterr()


def run_json(capsys, *args):
    code, out, err = run(capsys, *args, "--json")
    assert not err
    return code, json.loads(out)


def pasted(url):
    """The password is quoted here, because older SQLAlchemy leaves a % in it as it is."""
    password = quote(url.password or "", safe="")
    return url.render_as_string().replace(":***@", f":{password}@", 1)


def run_without(module, *args):
    script = f"""
import runpy, sys
sys.modules[{module!r}] = None
runpy.run_module("sqla_smartpool", run_name="__main__")
"""
    return subprocess.run([sys.executable, "-c", script, *args], capture_output=True, text=True)


@pytest.mark.parametrize("command", ["bench", "doctor"])
@pytest.mark.parametrize(
    ("args", "code", "cause"),
    [
        (["host=127.0.0.1 password=s3cret"], 2, "can't read the URL"),
        (["postgres://app:s3cret"], 2, "can't read the URL"),
        (["postgres://app:p@s3cret@127.0.0.1:{port}/app"], 2, "%40"),
        (["postgresql+nope://app:s3cret@127.0.0.1:{port}/app"], 2, "no database or driver"),
        (["{url}?pool_size=many"], 2, "pool_size accepts"),
        (["{url}?pool_sise=3"], 2, "no option 'pool_sise'"),
        (["{url}", "--max-overflow", "-0.5"], 2, "max_overflow accepts"),
        (["{url}", "{url}"], 2, "unrecognized arguments"),
        (["{url}"], 3, "Connection refused"),
        (["{url}?password=s3cret"], 3, "Connection refused"),
        (["{url}?nonsense=1"], 3, "nonsense"),
    ],
)
def test_a_failure_is_one_line_with_no_password(capsys, command, args, code, cause):
    port = free_port()
    url = f"postgres://app:s3cret@127.0.0.1:{port}/app"
    got, out, err = run(capsys, command, *(arg.format(url=url, port=port) for arg in args))
    assert (got, out, err.count("\n")) == (code, "", 1)
    assert cause in err
    assert "s3cret" not in err


def test_a_url_in_place_of_the_command_is_not_repeated(capsys):
    code, _, err = run(capsys, "postgres://app:s3cret@127.0.0.1/app")
    assert code == 2
    assert "invalid choice" in err
    assert "s3cret" not in err


@pytest.mark.parametrize("command", ["run", "bench", "doctor", "slots"])
def test_help(capsys, command):
    with pytest.raises(SystemExit, match="0"):
        main([command, "--help"])
    assert "exit codes" in capsys.readouterr().out


@pytest.mark.parametrize(("module", "cure"), [("rich", "[cli]"), ("psycopg", "install the driver")])
def test_a_missing_package_is_named(module, cure):
    done = run_without(module, "doctor", f"postgres://127.0.0.1:{free_port()}/app")
    assert (done.returncode, done.stderr.count("\n")) == (2, 1)
    assert module in done.stderr
    assert cure in done.stderr


def test_the_version_needs_no_extra():
    assert run_without("rich", "--version").stdout == f"smartpool {__version__}\n"
