"""Opening and closing one connection, and what kind of failure a connect had."""

import asyncio
import sys
from types import SimpleNamespace
from unittest.mock import Mock

import pytest
from sqlalchemy import event, exc
from sqlalchemy.util import greenlet_spawn

from sqla_smartpool import SmartPool
from sqla_smartpool.core.backoff import Failure
from sqla_smartpool.core.slot import Slot
from sqla_smartpool.manager.connector import Connector, before_connect
from sqla_smartpool.manager.engine_state import Lineage
from sqla_smartpool.options import JOB_LIMIT, Options
from sqla_smartpool.runtime.loops import EventLoop
from sqla_smartpool.runtime.threads import THREADS, clock
from tests.fake_server.fake import Dialect, Driver, Error, fail


def make_connector(server, *, is_async=False, in_process=False, **options):
    dialect = Dialect(dbapi=SimpleNamespace(Error=Error, paramstyle="qmark"))
    dialect.is_async, dialect.do_terminate = is_async, Mock(wraps=dialect.do_terminate)
    driver = Mock(wraps=Driver(), in_process=in_process)
    driver.abort = Mock(side_effect=lambda connection: connection.close())
    pool = SmartPool(server.connect, dialect=dialect)
    return Connector(pool, driver, Options(**options), Lineage())


def open_slot(connector, home=THREADS):
    slot = Slot(home)
    connector.open(slot)
    return slot


def close_slot(connector, slot):
    connector.close(slot)
    connector.see_off(slot, wait=False)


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


class SqlStateError(Exception):
    sqlstate = "57P03"


# Opening


def test_the_users_own_timeout_wins_and_no_password_is_kept(server):
    connector = make_connector(server, pool_timeout=20.5)
    connector.driver.timeout_params.return_value = "connect_timeout", "read_timeout"
    params = {"read_timeout": 99, "password": "secret"}

    def connect(record):
        connector.add_timeouts(record, params)
        return server.connect()

    connector.pool._creator = connect
    record = open_slot(connector).record

    assert (params["connect_timeout"], params["read_timeout"]) == (21, 99)
    connector.driver.clear_timeout.assert_called_once_with(record.live, {"connect_timeout": 21})
    assert not record.params
    record.live.close()


def test_timeouts_are_added_for_this_pool_and_no_other_that_shares_its_dialect(server):
    connector, slot = make_connector(server), Slot(THREADS)
    connector.driver.timeout_params.return_value = ("connect_timeout",)
    connector.open(slot)
    ours, theirs = {}, {}
    before_connect(connector.dialect, slot.record, [], ours)
    before_connect(connector.dialect, object(), [], theirs)

    assert (ours, theirs) == ({"connect_timeout": 30}, {})
    assert slot.record.params is ours  # What a pooler's settings defer to.
    close_slot(connector, slot)


def test_a_failed_connects_record_is_reused_without_its_password(server):
    connector, slot = make_connector(server), Slot(THREADS)
    server.on_next("connect", fail)
    with pytest.raises(Error):
        connector.open(slot)
    record = slot.record
    connector.add_timeouts(record, {"password": "secret"})
    connector.reuse_record(slot)

    assert not record.params
    assert open_slot(connector).record is record
    record.live.close()


@pytest.mark.parametrize("pooler", [False, True])
def test_only_the_first_connection_looks_for_a_pooler(server, pooler):
    connector = make_connector(server)
    connector.dialect._on_connect_isolation_level = None
    driver = connector.driver
    driver.is_behind_pooler.return_value = pooler
    for _ in range(3):
        close_slot(connector, open_slot(connector))

    assert driver.is_behind_pooler.call_count == 1
    assert driver.wait_for_server.call_count == 2 * pooler
    assert driver.adapt_to_pooler.call_count == 3 * pooler


def test_a_connection_that_hides_its_socket_is_left_as_it_is(server):
    connector = make_connector(server)
    connector.driver.fileno.side_effect = AttributeError
    slot = open_slot(connector)

    assert slot.record.socket is None
    connector.driver.is_behind_pooler.assert_not_called()
    slot.lost = True
    close_slot(connector, slot)
    assert not server.open


def test_a_connection_whose_listener_fails_is_cut_and_closed(server):
    connector, slot = make_connector(server), Slot(THREADS)
    event.listen(connector.pool, "connect", lambda connection, record: fail(connection))
    cut = watch_for_cut(server)
    with pytest.raises(Error):
        connector.open(slot)

    assert cut == [True]
    assert slot.record.dbapi_connection is None and connector.is_finished(slot)


@pytest.mark.parametrize(("server_goes", "failure"), [(True, Failure.DOWN), (False, Failure.FATAL)])
def test_a_listeners_error_is_retried_if_the_socket_has_gone(server, server_goes, failure):
    connector, slot = make_connector(server), Slot(THREADS)
    connector.lineage.has_connected = True
    connector.dialect.is_disconnect = lambda *args: False

    @event.listens_for(connector.pool, "connect")
    def set_up(connection, record):
        if server_goes:
            connection.close()
        raise Error

    with pytest.raises(Error) as raised:
        connector.open(slot)

    assert connector.classify(slot.record, raised.value) is failure


@pytest.mark.parametrize(
    ("seen", "failure"), [(Failure.DOWN, Failure.FATAL), (Failure.BUSY, Failure.BUSY)]
)
def test_a_first_connect_waits_for_a_full_server_but_not_a_missing_one(server, seen, failure):
    connector = make_connector(server)
    connector.driver.classify.return_value = seen

    assert connector.classify(Mock(adopted=False), Error()) is failure


@pytest.mark.parametrize(
    ("is_async", "error", "failure"),
    [
        (False, Error(), Failure.DOWN),
        (False, exc.DBAPIError(None, None, Error()), Failure.DOWN),
        (False, ConnectionRefusedError(), Failure.DOWN),
        (False, FileNotFoundError("a certificate"), Failure.FATAL),
        (False, KeyError(), Failure.FATAL),
        (True, Error(), Failure.DOWN),
        (True, OSError("no route to host"), Failure.DOWN),
        (True, asyncio.TimeoutError(), Failure.DOWN),
        (True, SqlStateError(), Failure.DOWN),
        (True, KeyError(), Failure.FATAL),
    ],
)
def test_only_the_networks_and_the_drivers_errors_are_retried(server, is_async, error, failure):
    connector = make_connector(server, is_async=is_async)
    connector.lineage.has_connected = True

    assert connector.classify(Mock(adopted=False), error) is failure


@pytest.mark.parametrize(
    ("error", "is_disconnect", "failure"),
    [
        (Error(), True, Failure.DOWN),
        (Error(), False, Failure.FATAL),
        (ConnectionRefusedError("some other service"), True, Failure.FATAL),
    ],
)
def test_a_listeners_error_is_retried_only_if_the_server_went(
    server, error, is_disconnect, failure
):
    connector = make_connector(server)
    connector.lineage.has_connected = True
    connector.dialect.is_disconnect = lambda *args: is_disconnect

    assert connector.classify(Mock(adopted=True), error) is failure


def test_an_in_process_database_has_no_outages(server):
    connector = make_connector(server, in_process=True)
    connector.lineage.has_connected = True

    assert connector.classify(Mock(adopted=False), Error()) is Failure.FATAL


# Closing


@pytest.mark.parametrize("lost", [False, True])
def test_a_silent_connection_is_cut_and_a_live_one_has_its_statement_cancelled(server, lost):
    connector = make_connector(server)
    connector.driver.cancel_key.return_value = "key"
    slot, cut = open_slot(connector), watch_for_cut(server)
    slot.lost = lost
    close_slot(connector, slot)

    assert cut == [lost]
    keys = [call.args[1] for call in connector.driver.cancel_statement.call_args_list]
    assert keys == ([] if lost else ["key"])


def test_a_connection_with_no_socket_is_only_closed(server):
    connector = make_connector(server)
    connector.driver.fileno.return_value = -1
    close_slot(connector, open_slot(connector))

    assert not server.open and not connector.driver.cancel_statement.called


def test_a_close_by_the_holder_has_a_deadline(server):
    connector = make_connector(server)
    slot = open_slot(connector)
    close_slot(connector, slot)

    assert slot.deadline <= clock() + JOB_LIMIT


@pytest.mark.parametrize(
    ("invalidated", "in_process", "terminated"),
    [(True, False, True), (False, False, False), (True, True, False)],
)
def test_only_an_invalidated_network_connection_is_terminated(
    server, invalidated, in_process, terminated
):
    connector = make_connector(server, in_process=in_process)
    slot = open_slot(connector)
    slot.record.invalidated = invalidated
    close_slot(connector, slot)

    assert connector.dialect.do_terminate.called == terminated
    assert not server.open


def test_a_cancel_that_fails_does_not_spoil_the_goodbye(server):
    connector = make_connector(server)
    connector.driver.cancel_statement.side_effect = Error
    slot, cut = open_slot(connector), watch_for_cut(server)
    close_slot(connector, slot)

    assert cut == [False]


def test_a_close_that_fails_is_forced_and_logged(server, caplog):
    connector = make_connector(server)
    slot = open_slot(connector)
    connector.dialect.do_close = Mock(side_effect=Error)
    connection = slot.record.live
    with caplog.at_level("DEBUG", connector.pool.logger.name):
        slot.record.close()
    connector.see_off(slot, wait=False)

    assert was_cut(connection) and connector.is_finished(slot)
    assert "Exception closing connection" in caplog.text
    connection.close()


def time_limit(*args):
    """As a task runner's signal handler raises it: a plain Exception."""

    def handler(number, frame):
        raise TimeoutError

    handler(0, sys._getframe())


def test_a_time_limit_while_finding_the_socket_comes_out(server):
    connector = make_connector(server)
    connector.driver.fileno = time_limit

    with pytest.raises(TimeoutError):
        open_slot(connector)
    assert not server.open


def test_a_time_limit_while_cancelling_comes_out(server):
    connector = make_connector(server)
    connector.driver.cancel_statement = time_limit
    slot = open_slot(connector)

    with pytest.raises(TimeoutError):
        connector.close(slot)
    assert not server.open


def test_a_time_limit_while_forcing_a_close_comes_out(server):
    connector = make_connector(server)
    event.listen(connector.pool, "connect", lambda connection, record: fail(connection))
    server.on_next("close", time_limit)

    with pytest.raises(TimeoutError):
        open_slot(connector)


@pytest.mark.parametrize(
    ("options", "wait", "waits"),
    [
        ({}, True, True),
        ({}, False, False),
        ({"pool_background": False}, True, False),
        ({"is_async": True}, True, False),  # Outside its loop, it can't await.
    ],
)
def test_a_closed_connection_is_seen_off_only_where_waiting_is_harmless(
    server, monkeypatch, options, wait, waits
):
    monkeypatch.setattr("sqla_smartpool.manager.connector.await_hang_up", await_hang_up := Mock())
    connector = make_connector(server, **options)
    slot = open_slot(connector)
    asyncio.run(greenlet_spawn(connector.close, slot))
    assert connector.is_finished(slot) == ("pool_background" in options)
    connector.see_off(slot, wait=wait)

    assert await_hang_up.called == waits
    assert connector.is_finished(slot)


def test_an_async_job_sees_its_connection_off_on_the_loop(server, monkeypatch):
    monkeypatch.setattr("sqla_smartpool.manager.connector.await_hang_up", await_hang_up := Mock())
    connector = make_connector(server, is_async=True)
    slot = open_slot(connector)
    asyncio.run(greenlet_spawn(connector.close, slot))
    asyncio.run(greenlet_spawn(connector.see_off, slot, wait=True))

    assert await_hang_up.call_args.kwargs == {"on_loop": True}


def test_a_slot_whose_connect_never_began_can_be_closed(server):
    connector, slot = make_connector(server), Slot(THREADS)
    assert connector.is_finished(slot)
    close_slot(connector, slot)
    connector.reuse_record(slot)


def test_a_reused_record_does_not_answer_for_its_old_socket(server):
    connector = make_connector(server)
    slot = open_slot(connector)
    record = slot.record
    close_slot(connector, slot)
    connector.reuse_record(slot)

    assert record.socket is None


def test_an_async_holder_leaves_the_close_to_the_job(server):
    connector = make_connector(server, is_async=True)
    slot = open_slot(connector)
    slot.record.close()
    assert server.open and not connector.is_finished(slot)

    close_slot(connector, slot)
    assert not server.open


@pytest.mark.parametrize(
    ("lost", "can_await", "aborted"),
    [(True, True, True), (False, False, True), (False, True, False)],
)
def test_an_async_close_is_awaited_only_if_it_can_end(server, lost, can_await, aborted):
    connector = make_connector(server, is_async=True)
    slot = open_slot(connector)
    slot.lost = lost
    if can_await:
        asyncio.run(greenlet_spawn(close_slot, connector, slot))
    else:
        close_slot(connector, slot)

    assert connector.driver.abort.called == aborted
    assert server.calls["close"] == 1


@pytest.mark.parametrize(
    ("is_current", "is_open", "freed_here"),
    [(True, True, True), (False, True, False), (False, False, True)],
)
def test_an_async_connection_is_freed_on_its_own_loop_while_that_is_open(
    server, is_current, is_open, freed_here
):
    connector = make_connector(server, is_async=True)
    home = Mock(EventLoop, is_current=is_current, **{"call.return_value": is_open})
    slot = open_slot(connector, home)
    connection, slot.lost = slot.record.live, True
    connector.close(slot)

    assert connection.closed == freed_here
    if not freed_here:
        assert was_cut(connection)
        home.call.call_args.args[0]()
        assert connection.closed
