"""Who gets a host's slots: no process can keep another out, whatever state it is in."""

import contextlib
import os
import threading

import pytest
from sqlalchemy import event

from sqla_smartpool import PoolTimeoutError
from sqla_smartpool.hostlimit.lockfile import survey
from tests.support.waiting import eventually


@pytest.fixture
def holder(host):
    """A process that is using the only slot."""
    peer = host.peer(1)
    peer.take()
    return peer


def test_processes_are_served_in_order(host, db, holder):
    db.sql("CREATE SEQUENCE turns")
    queue = [host.queue_up(host.peer(1), "run", "SELECT nextval('turns')") for _ in range(5)]
    holder.release()
    assert [peer.result() for peer in queue] == [1, 2, 3, 4, 5]


def test_an_idle_connection_stays_until_somebody_waits(host):
    idle = host.peer(2)
    backend = idle.run()
    host.peer(2).take()
    assert idle.run() == backend
    host.peer(2).take()
    assert idle.stats().closes == {"host limit": 1}


def test_a_connection_in_use_is_never_taken(host, db, holder):
    backends = db.backends()
    with pytest.raises(PoolTimeoutError):
        host.peer(1, pool_timeout=0.5).take()
    assert db.backends() == backends


def test_busy_processes_take_turns(host):
    busy = [host.peer(1), host.peer(1)]
    for peer in busy:
        peer.stay_busy()
    eventually(lambda: all(peer.stats().connects >= 2 for peer in busy))
    assert host.peer(1).take()


def test_a_waiter_takes_a_connection_returned_in_its_own_process(host, threads):
    engine = host.engine(1)
    with engine.connect():
        checkout = threads.submit(engine.connect)
        eventually(lambda: os.getpid() in host.waiters())
    checkout.result().close()
    assert engine.pool.stats().connects == 1


def test_spares_give_way_and_come_back_only_to_a_free_slot(host):
    warm = host.peer(2, pool_min_idle=2)
    warm.warm()
    first, second = host.peer(2), host.peer(2, pool_idle_timeout=0)
    first.take()
    second.take()
    connects = warm.stats().connects
    third = host.queue_up(host.peer(2), "take")
    first.release()
    third.result()
    assert (warm.stats().idle, warm.stats().connects) == (0, connects)
    second.release()
    eventually(lambda: warm.stats().idle == 1)


def test_spares_push_out_no_idle_connection(host):
    idle = host.peer(1)
    backend = idle.run()
    pool = host.engine(1, pool_min_idle=1).pool
    pool.warm()  # A worker that starts while the group is full must still start.
    assert pool.stats().connects == 0
    assert idle.run() == backend


def test_a_killed_holders_slot_is_free(host, holder):
    waiter = host.queue_up(host.peer(1), "take")
    holder.kill()
    assert holder.pid not in host.holders()
    assert waiter.result()


@pytest.mark.parametrize("fate", ["kill", "stop"])
def test_a_waiter_that_is_gone_holds_nobody_up(host, holder, fate):
    first, second = (host.queue_up(host.peer(1), "run") for _ in range(2))
    getattr(first, fate)()
    holder.release()
    assert second.result()
    if fate == "stop":
        first.resume()
        assert first.result()


def test_a_stopped_holder_keeps_its_slot_as_its_connection_is_open(host, holder):
    holder.release()
    holder.stop()
    with pytest.raises(PoolTimeoutError, match=str(holder.pid)):
        host.engine(1, pool_timeout=0.5).connect()
    holder.resume()
    assert host.peer(1).take()


def test_a_forked_child_keeps_none_of_its_parents_slots(host, db, holder):
    child = holder.fork_sleeper()
    holder.kill()
    backend = host.peer(1).take()
    eventually(lambda: db.backends() == {backend})
    os.kill(child, 0)  # It is still there.


def test_a_forked_child_neither_shares_nor_frees_its_parents_slot(host):
    parent = host.peer(1, pool_timeout=0)
    parent.take()
    assert parent.fork_tasks(1, "SELECT 1") == 1
    assert host.holders() == {parent.pid: 1}


def test_a_timeout_names_the_limit_and_its_holders(host):
    first, second = host.peer(3), host.peer(3)
    for peer in (first, first, second):
        peer.take()
    with pytest.raises(PoolTimeoutError) as caught:
        host.engine(3, pool_timeout=0.5).connect()
    assert caught.value.phase == "host limit"
    for part in ("pool_host_limit=3", f"{first.pid} (2)", f"{second.pid} (1)"):
        assert part in str(caught.value)
    assert host.db.password not in str(caught.value)
    eventually(lambda: not host.waiters())


def test_zero_timeout_connects_but_does_not_queue(host, holder):
    engine = host.engine(1, pool_timeout=0)
    with pytest.raises(PoolTimeoutError, match=f"pids: {holder.pid} "):
        engine.connect()
    holder.kill()
    engine.connect().close()


def test_zero_timeout_is_not_shut_out_by_an_idle_connection(host, holder):
    holder.release()
    engine = host.engine(1, pool_timeout=0)

    def connects():
        with contextlib.suppress(PoolTimeoutError), engine.connect():
            return True

    eventually(connects)


def test_zero_timeout_spares_the_caller_whose_connection_is_opening(host, threads):
    engine, may_connect = host.engine(1, pool_timeout=0), threading.Event()
    event.listen(engine, "do_connect", lambda *args: may_connect.wait(20) and None)
    first = threads.submit(engine.connect)
    eventually(lambda: engine.pool.stats().opening)
    with pytest.raises(PoolTimeoutError, match="host limit"):
        engine.connect()
    may_connect.set()
    first.result().close()


def test_a_connect_that_the_limit_left_no_time_for_does_not_blame_the_network(
    host, holder, relay, engines, threads
):
    engine = engines(
        host.db.url(port=relay.port),
        **host.options(1, pool_timeout=1.5, pool_host_group=f"localhost:{host.db.port}"),
    )
    relay.silence_all()
    checkout = threads.submit(engine.connect)
    eventually(
        lambda: any(
            seconds > 0.9
            for group in survey(str(host.directory))
            for seconds in group.waiters.values()
        )
    )
    holder.kill()

    error = checkout.exception(20)
    assert error.phase == "host limit" and "network" not in str(error)


def test_a_limit_that_makes_a_process_reconnect_all_the_time_is_warned_of_once(host, caplog):
    engine, other = host.engine(1), host.peer(1)
    for _ in range(13):
        engine.connect().close()
        other.run()

    [warning] = caplog.messages
    assert "PgBouncer" in warning


def test_processes_that_each_hold_one_and_need_two_fail_only_one(host):
    crowd = [host.peer(3) for _ in range(6)]
    for peer in crowd[:3]:
        peer.take()
    for peer in crowd[3:]:
        host.queue_up(peer, "take_two")
    for peer in crowd[:3]:
        peer.begin("take_two")
    errors = []
    for peer in crowd:
        try:
            peer.result()
        except PoolTimeoutError as error:
            errors.append(error)

    [error] = errors
    assert error.phase == "deadlock" and str(error).count("worker.py:") == 2
    assert "pool_host_limit=3" in str(error)


def test_the_slot_kept_for_holders_is_given_out_once_none_wants_it(host):
    holders, latecomer = [host.peer(2) for _ in range(2)], host.peer(2)
    for peer in holders:
        peer.take()
    host.queue_up(latecomer, "run")
    for peer in holders:
        peer.begin("take_another_and_keep_one")

    assert sorted(peer.result() for peer in holders) == [0, 1]
    assert latecomer.result()
