"""Set up whatever the tests need, then run them: `python tests/run.py [pytest arguments]`."""

import os
import subprocess
import sys
import venv
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
VENV = Path(os.environ.get("SMARTPOOL_TEST_VENV") or ROOT / ".venv").resolve()
PYTHON = VENV / "bin" / "python"


def say(message):
    print(f"==> {message}", flush=True)


def run(*command):
    if subprocess.call(command, cwd=ROOT):
        sys.exit(f"Set-up failed at: {' '.join(map(str, command))}")


def install_project():
    """Needs no package index while pyproject.toml is as it was at the last install."""
    wanted = (ROOT / "pyproject.toml").read_bytes()
    installed = VENV / "installed-pyproject.toml"
    if installed.exists() and installed.read_bytes() == wanted:
        return
    say(f"Installing the project and its test dependencies in {VENV}")
    if not (VENV / "bin" / "pip").exists():
        venv.create(VENV, symlinks=True, with_pip=True)
    run(PYTHON, "-m", "pip", "install", "-q", "--disable-pip-version-check", "-e", ".[test]")
    installed.write_bytes(wanted)


def main():
    install_project()
    run(PYTHON, "-c", "from tests.support import postgres; postgres.install_if_needed()")
    os.chdir(ROOT)
    os.execv(PYTHON, [PYTHON, "-m", "pytest", "-n", "auto", "--maxprocesses=4", *sys.argv[1:]])


if __name__ == "__main__":
    main()
