"""A task is cancelled at each turn of the loop in turn, until one gets to finish.

asyncio cancels one await. An anyio scope cancels every await inside it, the clean-up's too.
"""

import asyncio
import itertools
import selectors

import anyio
import pytest
from sqlalchemy import create_engine, event, text
from sqlalchemy.ext.asyncio import AsyncEngine, AsyncSession
from sqlalchemy.util import await_only

from sqla_smartpool.drivers import AsyncPsycopg
from tests.drivers.rig import on
from tests.event_loops.engines import (
    disposing,
    fill,
    is_quiet,
    on_every_driver,
    on_network_drivers,
    use,
)
from tests.support.versions import is_older
from tests.support.waiting import aeventually

CAP = 2


class Turns(selectors.DefaultSelector):
    """Counts the loop's turns without adding any, which a task that counted them would."""

    _left, _action = -1, None

    def after(self, turns, action):
        self._left, self._action = turns, action

    def select(self, timeout=None):
        ready = super().select(timeout)
        if self._left == 0:
            self._action()
        self._left -= 1
        return ready


def start_in_task(work):
    task = asyncio.create_task(work())
    return task, task.cancel


def start_in_scope(work):
    scope = anyio.CancelScope()

    async def scoped():
        with scope:
            await work()
        if scope.cancelled_caught:
            raise asyncio.CancelledError

    return asyncio.create_task(scoped()), scope.cancel


class Trial:
    def __init__(self, rig, start, observer):
        self.rig, self.start, self.observer = rig, start, observer
        self.turns = Turns()
        self.loop = asyncio.SelectorEventLoop(self.turns)
        self.complaints = []
        self.loop.set_exception_handler(lambda loop, context: self.complaints.append(context))

    def engine(self, **options):
        return self.rig.async_engine(pool_size=CAP, max_overflow=0, pool_timeout=20, **options)

    def at_every_turn(self, attempt):
        """`attempt(turn)` returns what `cancel_at` did."""
        for turn in itertools.count():
            if not self.loop.run_until_complete(attempt(turn)):
                break
        assert turn > 0

    async def cancel_at(self, turn, work):
        """False if the work ended before that turn came."""
        task, cancel = self.start(work)
        came = []
        self.turns.after(turn, lambda: task.done() or came.append(cancel()))
        await asyncio.wait([task])
        self.turns.after(-1, None)
        if not task.cancelled():
            task.result()
            assert not came or self.start is start_in_scope, f"swallowed at turn {turn}"
        return bool(came)

    async def expect_no_harm(self, engine):
        await aeventually(lambda: is_quiet(engine.pool), timeout=10)
        if self.observer:
            lock = "SELECT id FROM jobs FOR UPDATE SKIP LOCKED"
            await aeventually(lambda: self.observer.exec_driver_sql(lock).all(), timeout=10)
        backends = await fill(self.rig, engine, CAP)
        assert len(backends) == CAP
        if self.observer:
            await aeventually(lambda: self.backends() == backends, timeout=10)
        assert self.complaints == []

    def backends(self):
        db = self.rig.db
        return set(self.observer.exec_driver_sql(db._BACKENDS, (db.user,)).scalars())

    def close(self):
        for engine in self.rig.engines:
            self.loop.run_until_complete(AsyncEngine(engine).dispose())
        self.loop.run_until_complete(self.loop.shutdown_asyncgens())
        self.loop.close()


@pytest.fixture
def observer(rig):
    """A superuser's connection, to look for stray backends and locks. SQLite has none."""
    if rig.name == "aiosqlite":
        yield None
        return
    db = rig.db
    db.sql("DROP TABLE IF EXISTS jobs")
    db.sql("CREATE TABLE jobs AS SELECT 1 AS id")
    engine = create_engine(db.server.url(database=db.name), isolation_level="AUTOCOMMIT")
    with engine.connect() as connection:
        yield connection
    engine.dispose()


@pytest.fixture(params=[start_in_task, start_in_scope], ids=["asyncio", "anyio"])
def trial(request, rig, observer):
    trial = Trial(rig, request.param, observer)
    yield trial
    trial.close()


def checking_out(engine):
    async def work():
        async with engine.connect():
            pass

    return work


@on_every_driver
def test_in_the_queue_and_at_hand_off(trial):
    engine = trial.engine(pool_ping_after=60)

    async def attempt(turn):
        async with engine.connect():
            held = await engine.connect()

            async def release_then_queue_behind():
                for _ in range(3):
                    await asyncio.sleep(0)
                await asyncio.gather(held.close(), checking_out(engine)())

            others = asyncio.create_task(release_then_queue_behind())
            cancelled = await trial.cancel_at(turn, checking_out(engine))
            await others
        await trial.expect_no_harm(engine)
        return cancelled

    trial.at_every_turn(attempt)


@on_every_driver
@pytest.mark.parametrize("background", [True, False], ids=["background", "inline"])
def test_in_connect(trial, background):
    engine = trial.engine(pool_background=background, pool_ping_after=60)
    trial.loop.run_until_complete(use(trial.rig, engine))

    async def attempt(turn):
        async with engine.connect():
            spare = await engine.connect()
            await spare.invalidate()
            await spare.close()
            await aeventually(lambda: not engine.pool.stats().closing)
            cancelled = await trial.cancel_at(turn, checking_out(engine))
        await trial.expect_no_harm(engine)
        return cancelled

    trial.at_every_turn(attempt)


@on_every_driver
def test_in_the_first_connect_which_sets_the_dialect_up(trial):
    async def attempt(turn):
        async with disposing(trial.engine(pool_background=False)) as engine:
            cancelled = await trial.cancel_at(turn, checking_out(engine))
            await trial.expect_no_harm(engine)
        return cancelled

    trial.at_every_turn(attempt)


@on_network_drivers
def test_in_ping(trial):
    engine = trial.engine(pool_ping_after=0)
    trial.loop.run_until_complete(use(trial.rig, engine))

    async def attempt(turn):
        cancelled = await trial.cancel_at(turn, checking_out(engine))
        await trial.expect_no_harm(engine)
        return cancelled

    trial.at_every_turn(attempt)


async def commit_in_core(engine, statement):
    async with engine.begin() as connection:
        await connection.exec_driver_sql(statement)


async def roll_back_in_session(engine, statement):
    async with AsyncSession(engine) as session:
        await session.execute(text(statement))


@on_every_driver
@pytest.mark.parametrize("transact", [commit_in_core, roll_back_in_session])
def test_in_query_and_return(trial, transact):
    engine = trial.engine(pool_ping_after=60)
    statement = "UPDATE jobs SET id = id + 1" if trial.observer else "SELECT 1"
    trial.loop.run_until_complete(use(trial.rig, engine))

    async def attempt(turn):
        cancelled = await trial.cancel_at(turn, lambda: transact(engine, statement))
        await trial.expect_no_harm(engine)
        return cancelled

    trial.at_every_turn(attempt)


@on(["psycopg_async", "asyncpg"])
@pytest.mark.parametrize("libpq", ["newest", "before 17"])
def test_a_long_statement_is_stopped_on_the_server_too(trial, libpq, monkeypatch):
    if libpq == "before 17":
        monkeypatch.setattr(AsyncPsycopg, "take_notes", lambda d, c: d.raw(c).pgconn.get_cancel())
    engine = trial.engine()
    statement = "UPDATE jobs SET id = 2 WHERE pg_sleep(600) IS NULL"
    sleeping = "SELECT 1 FROM pg_stat_activity WHERE wait_event = 'PgSleep' AND usename = %s"

    async def main():
        task, cancel = trial.start(lambda: commit_in_core(engine, statement))
        await aeventually(lambda: trial.rig.db.sql(sleeping, [trial.rig.db.user]))
        cancel()
        await asyncio.wait([task])
        assert task.cancelled()
        if trial.rig.driver == "asyncpg" and is_older("sqlalchemy", "2.0.24"):
            # On any pool, these drop the connection before asyncpg has sent its request to cancel.
            trial.rig.db.kill_backends()
        await trial.expect_no_harm(engine)

    trial.loop.run_until_complete(main())


@on_network_drivers
def test_in_a_ping_that_gets_no_answer(trial, relay):
    engine = trial.engine(relay=relay, pool_ping_after=0, pool_ping_timeout=600)

    async def main():
        await use(trial.rig, engine)
        relay.silence_open()
        task, cancel = trial.start(checking_out(engine))
        await aeventually(lambda: engine.pool.checkedout())
        cancel()
        await asyncio.wait([task])
        assert task.cancelled()
        assert engine.pool.stats().timeouts == 0
        relay.heal()
        await trial.expect_no_harm(engine)

    trial.loop.run_until_complete(main())


def pool_workers():
    return {task for task in asyncio.all_tasks() if task.get_name() == "smartpool-worker"}


@on_network_drivers
def test_with_its_worker_before_that_has_begun(trial, monkeypatch):
    monkeypatch.setattr("sqla_smartpool.core.ledger.JOB_LIMIT", 600)  # Upkeep must not be needed.
    engine = trial.engine()

    async def main():
        task, cancel = trial.start(checking_out(engine))
        while not pool_workers():
            await asyncio.sleep(0)
        for worker in pool_workers():
            worker.cancel()
        cancel()
        await asyncio.wait([task])
        await trial.expect_no_harm(engine)

    trial.loop.run_until_complete(main())


@on_network_drivers
def test_a_crowd_that_gives_up_at_once_does_not_start_a_crowd_of_workers(trial):
    engine = trial.engine()

    async def main():
        crowd = [asyncio.create_task(checking_out(engine)()) for _ in range(100)]
        await asyncio.sleep(0)  # All have queued, and no worker has begun its connect.
        for task in crowd:
            task.cancel()
        workers = set()
        for _ in range(10):
            await asyncio.sleep(0)
            workers |= pool_workers()
        assert all(task.cancelled() for task in crowd)
        assert 0 < len(workers) <= 2 * CAP  # Each job is offered once more.
        await trial.expect_no_harm(engine)

    trial.loop.run_until_complete(main())


@on(["asyncpg", "aiosqlite"])
def test_in_a_connect_that_runs_the_users_listeners(trial):
    engine = trial.engine(pool_recycle=0)
    for name in ("do_connect", "connect"):
        event.listen(engine.sync_engine, name, lambda *_: await_only(asyncio.sleep(0)))

    async def attempt(turn):
        cancelled = await trial.cancel_at(turn, checking_out(engine))
        await aeventually(lambda: is_quiet(engine.pool), timeout=10)
        return cancelled

    trial.at_every_turn(attempt)
