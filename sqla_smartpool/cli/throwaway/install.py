"""Get Postgres from the operating system's own packages."""

from __future__ import annotations

import os
import shutil
import subprocess
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

from sqla_smartpool.cli.outcome import CommandError, Exit
from sqla_smartpool.cli.throwaway.process import UNPACKED

_INSTALLERS = {
    "apt-get": ["apt-get update -qq", "apt-get install -qq --no-install-recommends postgresql"],
    "dnf": ["dnf install -y postgresql-server"],
    "apk": ["apk add postgresql"],
    "brew": ["brew install postgresql@17", "brew link postgresql@17"],
}


def install_postgres() -> None:
    """Install it where we may. Without root, Debian's packages can still be unpacked."""
    manager = next(filter(shutil.which, _INSTALLERS), None)
    needs_sudo = manager not in (None, "brew") and os.geteuid() != 0
    if manager and (not needs_sudo or _may_sudo()):
        _say(f"Installing Postgres from the system's packages, with {manager}")
        prefix = ["sudo"] * needs_sudo + ["env", "DEBIAN_FRONTEND=noninteractive"]
        for command in _INSTALLERS[manager]:
            _run(*prefix, *command.split())
    elif manager == "apt-get" and os.access(UNPACKED.parent, os.W_OK):
        _say(f"Unpacking the system's Postgres packages in {UNPACKED}, which needs no root")
        _unpack()
    else:
        raise CommandError(
            "can't install Postgres here. Install it yourself, and put its initdb on PATH",
            Exit.UNAVAILABLE,
        )


def _say(message: str) -> None:
    print(f"==> {message}", file=sys.stderr, flush=True)


def _run(*command: str) -> None:
    # Their output goes to standard error, to keep the report on standard output by itself.
    if subprocess.call(command, stdout=2):
        raise CommandError(f"installing Postgres failed at: {' '.join(command)}", Exit.UNAVAILABLE)


def _may_sudo() -> bool:
    return shutil.which("sudo") is not None and subprocess.call(["sudo", "true"]) == 0


def _unpack() -> None:
    with TemporaryDirectory(dir=UNPACKED.parent) as directory:
        work = Path(directory)
        for name in ("lists", "archives"):
            (work / name / "partial").mkdir(parents=True)
        options = [f"Dir::State::Lists={work}/lists", f"Dir::Cache={work}", "Debug::NoLocking=1"]
        apt = ["apt-get", "-qq", *(f"-o{option}" for option in options)]
        _run(*apt, "update")
        _run(*apt, "install", "--download-only", "--no-install-recommends", "postgresql")
        (work / "root").mkdir()
        for package in work.glob("archives/*.deb"):
            _run("dpkg", "--extract", str(package), str(work / "root"))
        (work / "root").rename(UNPACKED)
