"""What a test can ask of another process. `python -m tests.processes.worker FD` serves it."""

import asyncio
import contextlib
import os
import sys
import threading
import traceback
from multiprocessing.connection import Connection

from sqlalchemy import create_engine, make_url, text
from sqlalchemy.ext.asyncio import create_async_engine

from sqla_smartpool import PoolTimeoutError, SmartPool

BACKEND = text("SELECT pg_backend_pid()")


class Worker:
    def __init__(self, pipe):
        self.pipe = pipe
        url, options = pipe.recv()
        self.is_async = make_url(url).get_dialect().is_async
        create = create_async_engine if self.is_async else create_engine
        self.engine = create(url, **{"poolclass": SmartPool} | options)
        self.held = []

    def stats(self):
        return self.engine.pool.stats()

    def warm(self):
        self.engine.pool.warm()

    def take(self):
        self.held.append(self.engine.connect())
        return self.held[-1].scalar(BACKEND)

    def release(self):
        self.held.pop().close()

    def take_two(self):
        try:
            while len(self.held) < 2:
                self.take()
        finally:
            while self.held:
                self.release()

    def take_another_and_keep_one(self):
        """Returns how many it still holds: none, if it couldn't get another."""
        with contextlib.suppress(PoolTimeoutError):
            self.take()
        self.release()
        return len(self.held)

    def run(self, statement="SELECT pg_backend_pid()"):
        with self.engine.begin() as connection:
            return connection.scalar(text(statement))

    def run_many(self, statement, callers, times):
        """Each of `callers` threads or tasks runs it `times` times."""

        async def caller():
            for _ in range(times):
                if self.is_async:
                    async with self.engine.begin() as connection:
                        await connection.execute(text(statement))
                else:
                    await asyncio.to_thread(self.run, statement)

        async def all_callers():
            await asyncio.gather(*(caller() for _ in range(callers)))

        asyncio.run(all_callers())
        return self.stats()

    def stay_busy(self):
        """From now on two threads share the pool, so that a returned connection is never idle."""

        def loop():
            while True:
                self.run("SELECT pg_sleep(0.005)")

        for _ in range(2):
            threading.Thread(target=loop, daemon=True).start()

    def fork_tasks(self, count, statement):
        """`count` children start together, run it once and exit. Returns how many failed."""
        start, starter = os.pipe()

        def task():
            os.close(starter)
            os.read(start, 1)
            self.run(statement)

        children = [_fork(task) for _ in range(count)]
        os.close(starter)
        return sum(os.waitpid(child, 0)[1] != 0 for child in children)

    def fork_sleeper(self):
        """A child that does nothing, until the test closes its end of the pipe."""
        return _fork(lambda: self.pipe.poll(None))


def _fork(task):
    if child := os.fork():
        return child
    try:
        task()
    except BaseException:
        traceback.print_exc(limit=0)
        os._exit(1)
    os._exit(0)


def serve(pipe):
    worker = Worker(pipe)
    while True:
        try:
            method, args = pipe.recv()
        except EOFError:
            return
        try:
            pipe.send(getattr(worker, method)(*args))
        except Exception as error:
            pipe.send(error)


if __name__ == "__main__":
    serve(Connection(int(sys.argv[1])))
