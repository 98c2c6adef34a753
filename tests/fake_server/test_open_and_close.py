"""Opening and closing one connection, and what kind of failure a connect had."""

import logging
import sys
import threading
import weakref
from unittest.mock import Mock

import pytest
from sqlalchemy import event

from sqla_smartpool import PoolTimeoutError, drivers
from sqla_smartpool.runtime import process
from tests.fake_server.fake import Error, assert_full_capacity, fail, hang
from tests.fake_server.test_checkout import fill
from tests.support.waiting import eventually


@pytest.fixture
def driver(monkeypatch):
    """A copy of the fake driver, for the test to change."""
    monkeypatch.setitem(
        drivers.DRIVERS, ("fake", False), copy := type(drivers.DRIVERS["fake", False])()
    )
    return copy


def was_cut(connection):
    connection.peer.setblocking(False)
    try:
        return connection.peer.recv(1) == b""
    except BlockingIOError:
        return False


def watch_for_cut(server):
    """Whether the socket had been cut when the driver was asked to close it."""
    seen = []
    server.on_next("close", lambda connection: seen.append(was_cut(connection)))
    return seen


def time_limit(*args):
    """As a task runner's signal handler raises it: a plain Exception."""

    def handler(number, frame):
        raise TimeoutError

    handler(14, sys._getframe())


# Opening


def test_the_added_timeout_outlasts_the_pools_own_and_is_cleared(server, driver):
    driver.clear_timeout = Mock()
    lease = server.pool(timeout=20.5).connect()

    assert server.params == {"connect_timeout": 84}
    driver.clear_timeout.assert_called_once_with(lease.dbapi_connection, server.params)


@pytest.mark.parametrize("pooler", [False, True])
def test_only_behind_a_pooler_does_each_connection_ask(server, driver, pooler):
    driver.is_behind_pooler, driver.stop_preparing = Mock(return_value=pooler), Mock()
    fill(server.pool(), 3)

    assert driver.is_behind_pooler.call_count == (3 if pooler else 1)
    assert driver.stop_preparing.call_count == 3 * pooler


def test_a_server_that_hangs_up_at_the_question_is_soon_asked_no_more(server, driver):
    driver.is_behind_pooler = lambda connection: connection.kill() or fail(connection)

    assert server.pool().connect().is_valid
    assert server.calls["connect"] == 3


def test_a_connection_that_hides_its_socket_is_left_as_it_is(server, driver):
    driver.fileno, driver.is_behind_pooler = Mock(side_effect=AttributeError), Mock()
    driver.cancel_statement = Mock()
    server.pool().connect().invalidate()

    assert not (server.open or driver.is_behind_pooler.called or driver.cancel_statement.called)


def test_a_connection_whose_listener_fails_is_cut_and_closed(server):
    pool, cut = server.pool(), watch_for_cut(server)
    event.listen(pool, "connect", lambda connection, record: fail(connection))
    server.dialect.is_disconnect = lambda *args: False
    with pytest.raises(Error):
        pool.connect()

    assert cut == [True] and pool.stats().connect_failures == 1


@pytest.mark.parametrize("how", ["close", "kill"])
def test_a_listeners_error_is_retried_if_the_server_has_gone(server, how):
    pool, endings = server.pool(), [how]
    server.dialect.is_disconnect = lambda *args: False

    @event.listens_for(pool, "connect")
    def set_up(connection, record):
        if endings:
            getattr(connection, endings.pop())()
            raise Error

    assert pool.connect().is_valid


@pytest.mark.parametrize(("error", "retried"), [(Error, True), (KeyError, False), (OSError, False)])
def test_only_the_drivers_errors_are_retried(server, error, retried):
    pool = server.pool()
    held = pool.connect()
    server.on_next("connect", Mock(side_effect=error))
    if not retried:
        with pytest.raises(error):
            pool.connect()

    assert pool.connect().is_valid and held.is_valid
    assert server.calls["connect"] == 3


def test_each_outage_is_warned_of_once(server, caplog):
    pool = server.pool()
    held = [pool.connect()]
    for _ in range(2):
        server.on_next("connect", fail, times=2)
        held.append(pool.connect())

    assert [record.levelno for record in caplog.records] == [logging.WARNING] * 2


def test_an_error_that_nobody_gets_lets_go_of_the_drivers_socket(server):
    pool, sockets = server.pool(), weakref.WeakSet()

    def connect(_):
        sockets.add(socket := threading.Event())
        error = Error(repr(socket))
        raise error  # A cycle: this frame holds the error, which holds the frame.

    held = pool.connect()
    server.on_next("connect", connect)
    assert pool.connect().is_valid and held.is_valid
    eventually(lambda: not sockets, timeout=2)


@pytest.mark.parametrize("background", [True, False])
def test_a_fork_waits_for_workers_only(server, background):
    seen, in_drivers = [], process.this_process().in_drivers
    server.on_next("connect", lambda _: seen.append(threading.get_ident() in in_drivers))
    server.pool(pool_background=background).connect()

    assert seen == [background]


# Closing


@pytest.mark.parametrize("silent", [False, True])
def test_a_silent_connection_is_cut_and_a_live_one_has_its_statement_cancelled(
    server, driver, silent
):
    driver.take_notes, driver.cancel_statement = Mock(return_value="key"), Mock(side_effect=Error)
    pool, cut = server.pool(pool_ping_after=0, pool_ping_timeout=0.01), watch_for_cut(server)
    fill(pool, 1)
    server.on_next("ping", hang if silent else fail)
    held = pool.connect()

    assert eventually(lambda: cut) == [silent] and held.is_valid
    keys = [call.args[1] for call in driver.cancel_statement.call_args_list]
    assert keys == ([] if silent else ["key"])


def test_a_close_that_blocks_holds_no_checkout_past_its_timeout(server):
    pool = server.pool(pool_size=1, max_overflow=0, timeout=0.05, pool_ping_after=0)
    fill(pool, 1)
    server.on_next("ping", fail)
    gate = server.hold_next("close")

    with pytest.raises(PoolTimeoutError):
        pool.connect()
    gate.open()


def test_a_holders_close_on_a_silent_network_ends(server):
    pool = server.pool(pool_size=1, max_overflow=0)
    server.on_next("close", hang)
    pool.connect().invalidate()

    assert_full_capacity(pool)


@pytest.mark.parametrize("invalidated", [True, False])
def test_only_an_invalidated_connection_is_terminated(server, invalidated):
    pool = server.pool(recycle=0)
    server.dialect.do_terminate = Mock(wraps=server.dialect.do_terminate)
    lease = pool.connect()
    lease.invalidate() if invalidated else lease.close()

    assert server.dialect.do_terminate.called == invalidated and not server.open


def test_a_close_that_fails_is_forced_and_logged_as_an_error(server, caplog):
    pool = server.pool()
    [connection] = fill(pool, 1)
    server.dialect.do_close = Mock(side_effect=Error)
    pool.dispose()

    assert was_cut(connection) and not pool.stats().closing
    assert [(r.levelname, r.message[:17]) for r in caplog.records] == [
        ("ERROR", "Exception closing")
    ]
    connection.close()


@pytest.mark.parametrize("step", ["fileno", "take_notes", "cancel_statement"])
def test_a_time_limit_in_a_step_whose_errors_are_ignored_comes_out(server, driver, step):
    setattr(driver, step, time_limit)

    with pytest.raises(TimeoutError):
        server.pool(pool_background=False).connect().invalidate()
    assert not server.open
