"""What the fault tests, their programs and the soak all do to an engine."""

import contextlib
import ctypes
import faulthandler
import os
import pickle
import signal
import sys
import threading
import traceback
from concurrent.futures import Future

from sqla_smartpool import PoolTimeoutError
from sqla_smartpool.runtime.sockets import wait_readable
from tests.support.waiting import eventually

PATIENCE = 30


class TimeLimit(Exception):
    """Like a task runner's time limit, it is no BaseException that a library would let pass."""


def ask(connection, statement):
    return connection.exec_driver_sql(statement).scalar()


def backend(connection):
    """What tells one open connection from another."""
    if connection.dialect.name == "sqlite":
        return id(connection.connection.dbapi_connection)
    return ask(connection, "SELECT pg_backend_pid()")


def next_backend(engine):
    with engine.connect() as connection:
        return backend(connection)


def write(engine):
    with engine.begin() as connection:
        connection.exec_driver_sql("INSERT INTO notes DEFAULT VALUES")


def connect_patiently(engine):
    """A busy machine can outlast a test's short pool_timeout. A full pool is still an error."""

    def attempt():
        try:
            return engine.connect()
        except PoolTimeoutError as error:
            if error.phase == "queue":
                raise

    return eventually(attempt)


def fill(engine, count):
    """Hold `count` connections at once, return them, and give their backends' ids."""
    with contextlib.ExitStack() as held:
        return {backend(held.enter_context(connect_patiently(engine))) for _ in range(count)}


def assert_full_capacity(engine):
    stats = engine.pool.stats()
    assert (stats.in_use, stats.waiting) == (0, 0), stats
    backends = fill(engine, stats.cap)
    assert len(backends) == stats.cap, backends


def in_thread(work, *args):
    """A daemon thread, so that a test which hangs it still ends."""
    future = Future()

    def run():
        try:
            future.set_result(work(*args))
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return future


def open_descriptors():
    return len(os.listdir("/dev/fd"))


def fork_without_hooks():
    """As uWSGI does: from C, holding the GIL, and telling Python nothing."""
    return ctypes.PyDLL(None).fork()


FORKS = {"hooks": os.fork, "no hooks": fork_without_hooks}


def exit_code(pid, timeout=PATIENCE):
    """Wait for a child. One that hangs is killed, and fails the test."""
    try:
        [status] = eventually(lambda: (s := os.waitpid(pid, os.WNOHANG))[0] and s[1:], timeout)
    except AssertionError:
        os.kill(pid, signal.SIGKILL)
        os.waitpid(pid, 0)
        raise AssertionError("the child hung") from None
    return os.waitstatus_to_exitcode(status)


class Child:
    """Runs `work` in a forked process."""

    def __init__(self, work, *args, fork=os.fork):
        self._reader, writer = os.pipe()
        self.pid = fork()
        if self.pid == 0:
            try:
                faulthandler.register(signal.SIGUSR2, sys.__stderr__)
                try:
                    outcome = work(*args), None
                except BaseException:
                    outcome = None, traceback.format_exc()
                with open(writer, "wb") as pipe:
                    pickle.dump(outcome, pipe)
            finally:
                os._exit(0)
        os.close(writer)

    def result(self, timeout=PATIENCE / 2):
        with open(self._reader, "rb") as pipe:
            try:
                if not wait_readable(self._reader, timeout):
                    os.kill(self.pid, signal.SIGUSR2)  # Have it print where.
                    wait_readable(self._reader, 1)
                    raise AssertionError("the child hung")
                value, failure = pickle.load(pipe)
            finally:
                os.kill(self.pid, signal.SIGKILL)
                os.waitpid(self.pid, 0)
        assert failure is None, f"the child failed:\n{failure}"
        return value
