"""Another process with an engine of its own, which a test drives step by step."""

import functools
import multiprocessing
import os
import signal
import subprocess
import sys
from pathlib import Path

from tests.processes import worker
from tests.support.waiting import eventually

ROOT = Path(__file__).parents[2]
multiprocessing.set_forkserver_preload(
    [worker.__name__, "pytest", "psycopg", "psycopg2", "sqlalchemy.dialects.postgresql"]
)


class Peer:
    """`peer.take()` runs `Worker.take` there. `peer.begin("take")` doesn't wait for `result()`.

    `start` is a multiprocessing start method, or a list of words to put before a new interpreter.
    """

    def __init__(self, url, options, start):
        self._pipe, theirs = multiprocessing.Pipe()
        with theirs:
            if isinstance(start, str):
                context = multiprocessing.get_context(start)
                process = context.Process(target=worker.serve, args=(theirs,))
                process.start()
                self._wait = process.join
            else:
                command = [*start, sys.executable, "-m", worker.__name__, str(theirs.fileno())]
                process = subprocess.Popen(command, cwd=ROOT, pass_fds=[theirs.fileno()])
                self._wait = process.wait
        self._process, self.pid = process, process.pid
        self._pipe.send((url, options))

    def __getattr__(self, method):
        return functools.partial(self.call, method)

    def call(self, method, *args):
        self.begin(method, *args)
        return self.result()

    def begin(self, method, *args):
        self._pipe.send((method, args))

    def is_done(self):
        return self._pipe.poll()

    def result(self):
        assert self._pipe.poll(60), "the other process never answered"
        result = self._pipe.recv()
        if isinstance(result, Exception):
            raise result
        return result

    def stop(self):
        os.kill(self.pid, signal.SIGSTOP)
        eventually(lambda: "T" in subprocess.getoutput(f"ps -o state= -p {self.pid}"))

    def resume(self):
        os.kill(self.pid, signal.SIGCONT)

    def kill(self):
        self._process.kill()
        self._wait()

    def close(self):
        self.kill()
        self._pipe.close()
