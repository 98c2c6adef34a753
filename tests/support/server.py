"""What the throwaway servers and their databases have in common."""

import contextlib
import os
import secrets
import threading
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

from tests.support.process import HOST, free_port
from tests.support.waiting import eventually


class Server:
    """Running once constructed, and gone after `close()` or its `with` block.

    A subclass supplies `_connect`, and a `_set_up` that creates `_runner` and starts it.
    """

    host = HOST

    def __init__(self, **settings):
        self.port = free_port()
        self._owner = os.getpid()
        self._runner = None
        try:
            self._set_up(settings)
        except BaseException:
            self.close()
            raise

    def __enter__(self):
        return self

    def __exit__(self, *exc_info):
        self.close()

    def sql(self, statement, params=None, *, database=None):
        """Run a statement as superuser, in autocommit, on a connection of its own."""
        with self._connect(database) as connection:
            return fetch(connection, statement, params)

    def start(self):
        """Return once the server answers, on the same port as before."""
        if not self._runner.running():
            self._runner.start()
        try:
            eventually(self._answers, timeout=60)
        except AssertionError:
            raise RuntimeError(f"the server never answered:\n{self.log()}") from None

    def stop(self):
        """End every session and return once the server is down. Its data stays."""
        self._runner.stop()

    def restart(self):
        self.stop()
        self.start()

    def log(self):
        return self._runner.log()

    def close(self):
        # A forked child that unwinds through the `with` block must leave its parent's server be.
        if self._runner is not None and os.getpid() == self._owner:
            self._runner.remove()
            self._runner = None

    def _answers(self):
        if not self._runner.running():
            raise RuntimeError(f"the server exited:\n{self.log()}")
        try:
            self._connect(None).close()
        except self._connect_error:
            return False
        return True


class Database:
    """A fresh database, and a fresh ordinary user of the same name who owns it.

    Only that user's sessions count as its backends. A subclass supplies `_BACKENDS`, `_kill`
    and `drop`.
    """

    def __init__(self, server):
        self.server = server
        self._owner = os.getpid()
        self.host, self.port = server.host, server.port
        self.name = self.user = f"test_{secrets.token_hex(6)}"
        self.password = secrets.token_hex(12)

    def __enter__(self):
        return self

    def __exit__(self, *exc_info):
        if os.getpid() == self._owner:
            self.drop()

    def url(self, *args, **overrides):
        own = {"user": self.user, "password": self.password, "database": self.name}
        return self.server.url(*args, **own | overrides)

    def connect_args(self, *args, **kwargs):
        return self.server.connect_args(*args, **kwargs)

    def sql(self, statement, params=None):
        """Run a statement in this database as superuser, who owns whatever it creates."""
        return self.server.sql(statement, params, database=self.name)

    def backends(self):
        """The server's ids for this user's sessions."""
        return {pid for (pid,) in self.server.sql(self._BACKENDS, [self.user])}

    def kill_backends(self):
        """End this user's sessions, and return their ids once they are gone."""
        killed = self.backends()
        self._kill(killed)
        eventually(lambda: not killed & self.backends())
        return killed

    @contextlib.contextmanager
    def watch_backends(self, interval=0.005):
        """Sample the number of backends, from a thread, and keep the highest in `.peak`.

        The watcher takes one of the server's `max_connections`. A server lists a backend for a
        moment after its client has closed it, so a close and then a connect can read as two.
        """
        watch = SimpleNamespace(peak=0)
        done = threading.Event()

        def sample():
            watch.peak = max(watch.peak, len(fetch(connection, self._BACKENDS, [self.user])))

        def keep_sampling():
            while not done.wait(interval):
                sample()
            sample()

        with self.server._connect(None) as connection, ThreadPoolExecutor(1) as executor:
            sample()
            sampling = executor.submit(keep_sampling)
            try:
                yield watch
            finally:
                done.set()
            sampling.result()


def fetch(connection, statement, params=None):
    with connection.cursor() as cursor:
        cursor.execute(statement, params)
        return list(cursor.fetchall()) if cursor.description else []
