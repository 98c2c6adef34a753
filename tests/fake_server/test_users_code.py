"""A `creator` and the listeners of a connect run where they would on QueuePool."""

import signal
import subprocess
import sys
import threading

import pytest
from sqlalchemy import event, exc

from sqla_smartpool import SmartPool
from tests.fake_server.fake import Error, assert_full_capacity, fail
from tests.fake_server.test_checkout import fill
from tests.support.waiting import eventually


@pytest.mark.parametrize(
    "kind", ["creator", "do_connect", "first_connect", "connect", "once", "named"]
)
def test_it_can_take_its_callers_lock(server, kind):
    lock, calls = threading.RLock(), []

    def take_lock(*args, **named):
        with lock:
            calls.append(threading.current_thread())

    if kind == "creator":
        pool = server.pool(creator=lambda: take_lock() or server.connect(), timeout=5)
    else:
        pool = server.pool(timeout=5)
        modifiers = {kind: True} if kind in ("once", "named") else {}
        target = server.dialect if kind == "do_connect" else pool
        event.listen(target, "connect" if modifiers else kind, take_lock, **modifiers)
    with lock:
        pool.connect().close()

    assert calls == [threading.current_thread()]


def test_a_caller_with_listeners_still_takes_a_returned_connection_first(server, threads):
    pool, set_up = server.pool(), []
    event.listen(server.dialect, "do_connect", lambda _, record, *__: record.info.update(token=1))
    event.listen(pool, "connect", lambda connection, _: set_up.append(connection))
    held, gate = pool.connect(), server.hold_next("connect")
    returned = held.dbapi_connection
    waiter = threads.submit(pool.connect)
    eventually(lambda: gate.arrivals)
    held.close()
    assert waiter.result(20).dbapi_connection is returned

    gate.open()
    eventually(lambda: pool.checkedin() == 1)
    assert set_up == [returned]
    late = pool.connect()  # Whoever gets the other connection runs its listeners.
    assert set_up == [returned, late.dbapi_connection] and late.info == {"token": 1}
    assert pool.stats().connects == 2


def test_a_connection_that_no_listener_has_seen_closes_unseen(server, threads):
    pool, seen = server.pool(), []
    for name in ("connect", "close"):
        event.listen(pool, name, lambda *_, name=name: seen.append(name))
    held, gate = pool.connect(), server.hold_next("connect")
    waiter = threads.submit(lambda: pool.connect().close())
    eventually(lambda: gate.arrivals)
    held.close()
    waiter.result(20)
    gate.open()
    eventually(lambda: pool.checkedin() == 2)
    pool.dispose()

    assert seen == ["connect", "close"] and not server.open


def test_swapping_a_connect_listener_replaces_the_open_connections(server):
    def old(connection, record):
        record.info["by"] = "old"

    pool = server.pool()
    event.listen(pool, "connect", old)
    fill(pool, 1)
    event.remove(pool, "connect", old)
    event.listen(pool, "connect", lambda _, record: record.info.update(by="new"))

    assert pool.connect().info["by"] == "new"


def test_a_subclass_can_override_connect(server):
    class Counting(SmartPool):
        calls = 0

        def connect(self):
            self.calls += 1
            return super().connect()

    pool, rejections = server.pool(kind=Counting), [exc.DisconnectionError()]

    @event.listens_for(pool, "checkout")
    def reject(*args):
        if rejections:
            raise rejections.pop()

    assert pool.connect().is_valid and pool.calls == 1


@pytest.mark.parametrize("is_disconnect", [True, False])
def test_a_handle_error_listener_decides_what_a_failed_ping_means(server, is_disconnect):
    pool = server.pool(pool_size=1, max_overflow=0, pool_ping_after=0)

    @event.listens_for(server.dialect, "handle_error")
    def decide(context):
        context.is_disconnect = is_disconnect

    fill(pool, 1)
    server.on_next("ping", fail)
    if not is_disconnect:
        with pytest.raises(Error):
            pool.connect()
    assert_full_capacity(pool)


def test_the_pools_threads_accept_no_signal(server):
    masks = []
    server.on_next("connect", lambda _: masks.append(signal.pthread_sigmask(signal.SIG_BLOCK, ())))
    server.pool().connect().close()

    assert masks[0] >= {signal.SIGTERM, signal.SIGINT, signal.SIGALRM, signal.SIGCHLD}
    assert signal.SIGTERM not in signal.pthread_sigmask(signal.SIG_BLOCK, ())


def test_a_package_can_connect_while_it_is_being_imported(tmp_path):
    (tmp_path / "app.py").write_text(
        "from sqlalchemy import event\n"
        "from tests.fake_server.fake import Server\n"
        "pool = (server := Server()).pool(timeout=5)\n"
        "event.listen(server.dialect, 'do_connect', lambda *_: __import__('app') and None)\n"
        "event.listen(pool, 'connect', lambda *_: __import__('app'))\n"
        "pool.connect().close()\n"
    )
    program = f"import sys; sys.path.append({str(tmp_path)!r}); import app"

    assert subprocess.call([sys.executable, "-c", program]) == 0
