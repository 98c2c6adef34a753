"""Run a server from the machine's own binaries."""

import glob
import os
import pwd
import random
import shutil
import socket
import subprocess
import tempfile
from pathlib import Path

HOST = "127.0.0.1"


def find_binary(name):
    """Look on PATH, then where distributions keep server programs. None if it's absent."""
    versioned = glob.glob("/usr/lib/postgresql/*/bin") + glob.glob("/usr/pgsql-*/bin")
    directories = [*os.get_exec_path(), "/usr/sbin", *sorted(versioned, reverse=True)]
    return shutil.which(name, path=os.pathsep.join(directories))


def free_port():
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
    """A server process and its temporary directory. Under root, both belong to `nobody`."""

    def __init__(self, command, stop_signal):
        self.directory = Path(tempfile.mkdtemp(prefix="smartpool-"))
        self.command = command
        self._stop_signal = stop_signal
        self._process = None
        self._identity = {}
        if os.geteuid() == 0:
            nobody = pwd.getpwnam("nobody")
            self._identity = {"user": nobody.pw_uid, "group": nobody.pw_gid, "extra_groups": []}
        self._hand_over(self.directory)

    def write(self, name, text):
        path = self.directory / name
        path.write_text(text)
        path.chmod(0o600)
        self._hand_over(path)

    def run(self, *command):
        """Run a set-up command to its end."""
        if self._spawn(command).wait():
            raise RuntimeError(f"{command[0]} failed:\n{self.log()}")

    def start(self):
        self._process = self._spawn(self.command)

    def running(self):
        return self._process is not None and self._process.poll() is None

    def stop(self):
        if self.running():
            self._process.send_signal(self._stop_signal)
            self._process.wait()

    def remove(self):
        self.stop()
        shutil.rmtree(self.directory)

    def log(self):
        return (self.directory / "log").read_text(errors="replace")

    def _hand_over(self, path):
        if self._identity:
            os.chown(path, self._identity["user"], self._identity["group"])

    def _spawn(self, command):
        program = find_binary(command[0])
        if program is None:
            raise RuntimeError(f"{command[0]} is not installed")
        with (self.directory / "log").open("a") as log:
            return subprocess.Popen(
                [program, *command[1:]],
                cwd=self.directory,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                **self._identity,
            )
