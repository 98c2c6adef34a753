"""Set up whatever the tests need, then run them: `python tests/run.py [pytest arguments]`."""

import os
import shutil
import subprocess
import sys
import venv
from pathlib import Path

from support.process import find_binary

ROOT = Path(__file__).resolve().parent.parent
VENV = Path(os.environ.get("SMARTPOOL_TEST_VENV") or ROOT / ".venv").resolve()
PYTHON = VENV / "bin" / "python"
UNPACKED = VENV / "postgres"
POSTGRES_INSTALLERS = {
    "apt-get": ["apt-get update -qq", "apt-get install -qq --no-install-recommends postgresql"],
    "dnf": ["dnf install -y postgresql-server"],
    "apk": ["apk add postgresql"],
    "brew": ["brew install postgresql@17", "brew link postgresql@17"],
}


def say(message):
    print(f"==> {message}", flush=True)


def run(*command, cwd=ROOT):
    if subprocess.call(command, cwd=cwd):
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


def docker_answers():
    check = "from tests.support.container import docker_answers; exit(not docker_answers())"
    return subprocess.call([PYTHON, "-c", check], cwd=ROOT) == 0


def install_postgres():
    manager = next(filter(shutil.which, POSTGRES_INSTALLERS), None)
    needs_sudo = os.geteuid() != 0 and manager != "brew"
    say("No Docker engine answers and Postgres is not installed")
    if manager and (not needs_sudo or may_sudo()):
        say(f"Installing Postgres from the system's packages, with {manager}")
        prefix = ["sudo"] * needs_sudo + ["env", "DEBIAN_FRONTEND=noninteractive"]
        for command in POSTGRES_INSTALLERS[manager]:
            run(*prefix, *command.split())
    elif manager == "apt-get":
        say(f"Unpacking the system's Postgres packages in {UNPACKED}, which needs no root")
        unpack_postgres()
    else:
        sys.exit("Start Docker, or install Postgres and put its initdb on PATH. Then try again.")


def may_sudo():
    return shutil.which("sudo") and subprocess.call(["sudo", "true"]) == 0


def unpack_postgres():
    work = VENV / "apt"
    for directory in ("lists", "archives"):
        (work / directory / "partial").mkdir(parents=True, exist_ok=True)
    options = [f"Dir::State::Lists={work}/lists", f"Dir::Cache={work}", "Debug::NoLocking=1"]
    apt = ["apt-get", "-qq", *(f"-o{option}" for option in options)]
    run(*apt, "update")
    run(*apt, "install", "--download-only", "--no-install-recommends", "postgresql")
    for package in work.glob("archives/*.deb"):
        run("dpkg", "--extract", package, work / "root")
    (work / "root").rename(UNPACKED)
    shutil.rmtree(work)
    use_unpacked_postgres()


def use_unpacked_postgres():
    for variable, patterns in {
        "PATH": ["usr/lib/postgresql/*/bin"],
        "LD_LIBRARY_PATH": ["usr/lib/*-linux-*", "lib/*-linux-*"],
    }.items():
        if found := [str(path) for pattern in patterns for path in UNPACKED.glob(pattern)]:
            os.environ[variable] = os.pathsep.join(filter(None, [os.getenv(variable), *found]))


def main():
    install_project()
    use_unpacked_postgres()
    if not find_binary("initdb") and not docker_answers():
        install_postgres()
    os.chdir(ROOT)
    os.execv(PYTHON, [PYTHON, "-m", "pytest", "-n", "auto", "--maxprocesses=4", *sys.argv[1:]])


if __name__ == "__main__":
    main()
