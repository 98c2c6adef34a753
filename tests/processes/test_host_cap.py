"""A host group never has more connections than its limit, whoever its members are."""

import asyncio
import os
import shutil
import subprocess
import sys
from subprocess import PIPE

import pytest
from sqlalchemy import text
from sqlalchemy.ext.asyncio import create_async_engine

from sqla_smartpool import PoolTimeoutError, SmartPool
from tests.support.waiting import eventually

TASK = "SELECT pg_sleep(0.02)"
OWN_PID_NAMESPACE = ["unshare", "--map-root-user", "--pid", "--fork", "--kill-child"]


def enforce(db, limit):
    """Sampling could miss a brief excess. The server's own count can't."""
    db.server.sql(f"ALTER ROLE {db.user} CONNECTION LIMIT {limit}")


def assert_share(db, limit, crowd):
    enforce(db, limit)
    for peer in crowd:
        peer.stats()  # It has started.
    for peer in crowd:
        peer.begin("run_many", TASK, 3, 5)
    assert [peer.result().connect_failures for peer in crowd] == [0] * len(crowd)


def test_spawned_unrelated_and_async_processes(host, db):
    crowd = [host.peer(3, start="spawn"), host.peer(3, "psycopg2", start=[])]
    crowd += [host.peer(3, driver) for driver in ("psycopg", "asyncpg", "asyncpg")]
    assert_share(db, 3, crowd)


def test_processes_in_other_pid_namespaces(host, db):
    if not shutil.which("unshare") or subprocess.call([*OWN_PID_NAMESPACE, "true"]):
        pytest.skip("pid namespaces aren't allowed here")
    contained = [host.peer(2, start=OWN_PID_NAMESPACE) for _ in range(2)]
    for peer in contained:
        peer.take()
    assert host.holders() == {1: 2}
    for peer in contained:
        peer.release()
    assert_share(db, 2, [*contained, host.peer(2)])


def test_a_server_with_two_slots_to_spare_refuses_no_forked_process(host, ten_slots, peers):
    with ten_slots.database() as db:
        refusals = ten_slots.log().count("too many clients")
        parent = peers(db.url(), **host.options(8))
        parent.run()
        assert parent.fork_tasks(60, TASK) == 0
        assert ten_slots.log().count("too many clients") == refusals


def test_the_whole_limit_can_be_used(host):
    first, second = host.peer(3), host.peer(3)
    assert len({first.take(), first.take(), second.take()}) == 3
    assert host.holders() == {first.pid: 2, second.pid: 1}


def test_sync_and_async_engines_in_one_process(host, db):
    enforce(db, 2)
    plain = [host.engine(2), host.engine(2, "psycopg2")]
    awaited = create_async_engine(db.url("asyncpg"), poolclass=SmartPool, **host.options(2))

    def run(engine):
        with engine.connect() as connection:
            connection.execute(text(TASK))

    async def arun():
        async with awaited.connect() as connection:
            await connection.execute(text(TASK))

    async def main():
        for _ in range(3):
            threads = [asyncio.to_thread(run, engine) for engine in plain * 2]
            await asyncio.gather(arun(), arun(), *threads)

    asyncio.run(main())
    stats = [engine.pool.stats() for engine in [*plain, awaited]]
    assert [(s.checkouts, s.connect_failures) for s in stats] == [(6, 0)] * 3


def test_a_blocked_event_loop_gives_up_its_idle_connection(host, db):
    awaited = create_async_engine(db.url("asyncpg"), poolclass=SmartPool, **host.options(1))

    async def main():
        async with awaited.connect():
            pass
        with host.engine(1, pool_timeout=10).connect():  # It blocks the loop.
            eventually(lambda: len(db.backends()) == 1)

    asyncio.run(main())


def test_a_connection_from_before_dispose_still_counts(host):
    engine = host.engine(1, pool_timeout=0)
    with engine.connect():
        engine.dispose()
        with pytest.raises(PoolTimeoutError, match="host limit"):
            engine.connect()


def test_the_default_group_is_the_servers_address(host, db, engines):
    by_name = engines(db.url("psycopg2").set(host="localhost"), **host.options(1, pool_timeout=0))
    with host.engine(1).connect():
        with pytest.raises(PoolTimeoutError, match=f"localhost:{db.port}"):
            by_name.connect()
        host.engine(1, pool_host_group="reports").connect().close()


def test_the_largest_limit_caps_the_group_and_each_pool_keeps_to_its_own(host, caplog, threads):
    generous, strict = host.peer(4), host.engine(2)
    for _ in range(3):
        generous.take()
    first = strict.connect()
    second = threads.submit(strict.connect)
    eventually(lambda: os.getpid() in host.waiters())
    generous.release()
    with first, second.result(20):
        generous.release()
        third = threads.submit(strict.connect)
        eventually(lambda: strict.pool.stats().waiting)
        generous.take()
        assert host.holders() == {generous.pid: 2, os.getpid(): 2} and not third.done()
    third.result(20).close()
    assert caplog.text.count("pool_host_limit values [2, 4]. The largest caps the group") == 1


def test_slots_from_a_larger_limit_still_count_once_that_has_gone(host):
    generous, strict = host.peer(4), [host.peer(2), host.peer(2)]
    generous.take(), generous.take()
    for peer in strict:
        peer.take()
    generous.kill()

    with pytest.raises(PoolTimeoutError):
        host.engine(2, pool_timeout=0.3).connect()


def test_a_process_on_the_first_release_shares_the_cap(host):
    """That release locks one byte for each slot, and keeps a record of this form."""
    program = """
import os, struct, sys, time
fd = os.open(sys.argv[1], os.O_RDWR | os.O_CREAT)
os.pwrite(fd, struct.pack("<IIIIdd", os.getpid(), 2, 1, 0, 0, time.time()), 32)
for offset in (32, 1 << 30):
    os.lseek(fd, offset, 0)
    os.lockf(fd, os.F_TLOCK, 1)
print(flush=True)
input()
os.lseek(fd, (1 << 30) + 1, 0)
os.lockf(fd, os.F_TLOCK, 1)"""
    command = [sys.executable, "-c", program, host.directory / f"localhost:{host.db.port}.lock"]
    with subprocess.Popen(command, stdin=PIPE, stdout=PIPE, stderr=PIPE) as old:
        old.stdout.readline()
        with host.engine(2).connect():
            with pytest.raises(PoolTimeoutError, match=str(old.pid)):
                host.engine(2, pool_timeout=0.3).connect()
            assert b"BlockingIOError" in old.communicate(b"\n")[1]


def test_the_limit_of_an_unused_pool_binds_nobody(host):
    strict, generous = host.engine(1), host.engine(2, pool_timeout=10)
    strict.connect().close()
    strict.pool.dispose()
    with generous.connect(), generous.connect():
        assert host.holders() == {os.getpid(): 2}
