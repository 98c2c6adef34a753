"""Find a server's programs on this machine, and run them in a temporary directory."""

from __future__ import annotations

import glob
import os
import random
import shutil
import socket
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

HOST = "127.0.0.1"
# Where a user who isn't root gets the system's Postgres packages: in the virtual environment.
UNPACKED = Path(sys.prefix, "postgres")


def find_binary(name: str) -> str | None:
    """Look on PATH, then where distributions keep server programs."""
    versioned = glob.glob("/usr/lib/postgresql/*/bin") + glob.glob("/usr/pgsql-*/bin")
    unpacked = map(str, UNPACKED.glob("usr/lib/postgresql/*/bin"))
    directories = [*os.get_exec_path(), "/usr/sbin", *sorted(versioned, reverse=True), *unpacked]
    return shutil.which(name, path=os.pathsep.join(directories))


def free_port() -> int:
    """A port below the ephemeral range, so no client takes it while its server is stopped."""
    while True:
        port = random.SystemRandom().randrange(15000, 32000)
        with socket.socket() as probe:
            try:
                probe.bind((HOST, port))
            except OSError:
                continue
        return port


class LocalProcess:
    """A server process and its temporary directory. Under root, both belong to ``nobody``."""

    def __init__(self, command: list[str], stop_signal: int) -> None:
        self.command = command
        self._stop_signal = stop_signal
        self._process: subprocess.Popen[bytes] | None = None
        self._identity: dict[str, Any] = {}
        if os.geteuid() == 0:
            import pwd  # Windows has none, and bench must still import this file there.

            nobody = pwd.getpwnam("nobody")
            self._identity = {"user": nobody.pw_uid, "group": nobody.pw_gid, "extra_groups": []}
        self.directory = Path(tempfile.mkdtemp(prefix="smartpool-"))
        self._hand_over(self.directory)

    def write(self, name: str, text: str) -> None:
        path = self.directory / name
        path.write_text(text)
        path.chmod(0o600)
        self._hand_over(path)

    def run(self, *command: str) -> None:
        """Run a set-up command to its end."""
        if self._spawn(command).wait():
            raise RuntimeError(f"{command[0]} failed:\n{self.log()}")

    def start(self) -> None:
        self._process = self._spawn(self.command)

    def running(self) -> bool:
        return self._process is not None and self._process.poll() is None

    def stop(self) -> None:
        if self._process is not None:
            self._process.send_signal(self._stop_signal)  # This does nothing if it has ended.
            self._process.wait()

    def remove(self) -> None:
        self.stop()
        shutil.rmtree(self.directory)

    def log(self) -> str:
        return (self.directory / "log").read_text(errors="replace")

    def _hand_over(self, path: Path) -> None:
        if self._identity:
            os.chown(path, self._identity["user"], self._identity["group"])

    def _spawn(self, command: Sequence[str]) -> subprocess.Popen[bytes]:
        program = find_binary(command[0])
        if program is None:
            raise RuntimeError(f"{command[0]} is not installed")
        with (self.directory / "log").open("a") as log:
            return subprocess.Popen(
                [program, *command[1:]],
                cwd=self.directory,
                env=_environment(program),
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                **self._identity,
            )


def _environment(program: str) -> dict[str, str] | None:
    """An unpacked program needs the libraries that were unpacked with it."""
    if not Path(program).is_relative_to(UNPACKED):
        return None
    libraries = [*UNPACKED.glob("usr/lib/*-linux-*"), *UNPACKED.glob("lib/*-linux-*")]
    return os.environ | {"LD_LIBRARY_PATH": os.pathsep.join(map(str, libraries))}
