"""What a caller gets when a connect fails, for each kind of failure."""

import pytest
from sqlalchemy import event
from sqlalchemy.exc import OperationalError, ProgrammingError

from tests.faults.harness import (
    PATIENCE,
    assert_full_capacity,
    backend,
    fill,
    in_thread,
    next_backend,
)
from tests.support.waiting import eventually

SMALL = {"pool_size": 2, "max_overflow": 0}


def failures(engine):
    return engine.pool.stats().connect_failures


def assert_one_try_each(engine, error, match=None):
    for _ in range(3):
        before = engine.pool.stats()
        with pytest.raises(error, match=match):
            engine.connect()
        after = engine.pool.stats()
        assert after.timeouts == before.timeouts
        assert after.connect_failures - before.connect_failures == 1
        assert after.in_use == after.opening == after.waiting == 0


def waiting_caller(engine):
    """A checkout that has seen several connects fail, and is still waiting."""
    before = failures(engine)
    caller = in_thread(next_backend, engine)
    eventually(lambda: failures(engine) >= before + 3 or caller.done())
    assert not caller.done(), caller.result()
    return caller


def cut_off(engine, relay):
    fill(engine, 1)
    engine.dispose()  # The engine remembers that it has connected.
    relay.refuse()


@pytest.mark.parametrize(
    ("mistake", "message"),
    [({"password": "wrong"}, "authentication failed"), ({"database": "absent"}, "does not exist")],
    ids=["password", "database"],
)
@pytest.mark.parametrize("has_connected", [False, True])
def test_rejected_login_fails_at_once(link, mistake, message, has_connected):
    engine = link.engine(**SMALL)
    if has_connected:
        fill(engine, 1)
        engine.dispose()
    _, wrong = engine.dialect.create_connect_args(link.url(**mistake))

    @event.listens_for(engine, "do_connect")
    def misdirect(dialect, record, args, params):
        params.update(wrong)

    assert_one_try_each(engine, OperationalError, message)


@pytest.mark.parametrize("name", ["do_connect", "connect"])
def test_listeners_error_fails_at_once_and_leaves_no_backend(link, name):
    engine = link.engine(**SMALL)
    fill(engine, 1)
    engine.dispose()

    def refuse(*args):
        raise LookupError("no such tenant")

    event.listen(engine, name, refuse)
    assert_one_try_each(engine, LookupError, "no such tenant")
    eventually(lambda: not link.db.backends())

    event.remove(engine, name, refuse)
    assert_full_capacity(engine)


def test_listeners_bad_statement_is_not_taken_for_an_outage(link):
    engine = link.engine(**SMALL)
    fill(engine, 1)
    engine.dispose()
    event.listen(engine, "connect", lambda connection, _: connection.cursor().execute("SELEC"))

    assert_one_try_each(engine, ProgrammingError, "syntax error")


def test_full_server_is_waited_for_even_past_the_retry_period(link):
    link.db.sql(f"ALTER ROLE {link.db.user} CONNECTION LIMIT 0")
    engine = link.engine(**SMALL, pool_connect_retry=0.001)
    caller = waiting_caller(engine)

    link.db.sql(f"ALTER ROLE {link.db.user} CONNECTION LIMIT -1")

    assert caller.result(PATIENCE) in link.db.backends()


def test_full_server_gives_its_own_error_at_the_timeout(slow_link):
    slow_link.db.sql(f"ALTER ROLE {slow_link.db.user} CONNECTION LIMIT 0")
    engine = slow_link.engine(**SMALL, pool_timeout=0.7)

    with pytest.raises(OperationalError, match="too many connections"):
        engine.connect()

    assert engine.pool.stats().timeouts == 1
    assert failures(engine) <= 7  # Backoff from 25 ms, doubling, with up to half taken off.


def test_caller_refused_by_a_full_server_takes_a_returned_connection(link):
    engine = link.engine(**SMALL)
    with engine.connect() as held:
        link.db.sql(f"ALTER ROLE {link.db.user} CONNECTION LIMIT 0")
        caller = waiting_caller(engine)
        returned = backend(held)

    assert caller.result(PATIENCE) == returned


def test_server_that_takes_no_logins_just_now_is_waited_for(slow_link, relay, twin, postgres):
    """Starting up has the same error code as a smart shutdown, which lasts as long as we like."""
    relay.retarget(twin.host, twin.port)
    with slow_link.engine(twin).connect():
        twin.sql("COPY (SELECT LIMIT 0) TO PROGRAM 'kill -TERM $(head -1 postmaster.pid)'")
        eventually(lambda: refuses_logins(twin))
        caller = waiting_caller(slow_link.engine(relay, **SMALL))
        relay.retarget(postgres.host, postgres.port)
        assert caller.result(PATIENCE) in slow_link.db.backends()
    twin.stop()


def refuses_logins(server):
    try:
        server.sql("SELECT 1")
    except Exception as error:
        return "shutting down" in str(error)


def test_refusal_before_any_success_fails_at_once(link, relay):
    relay.refuse()
    engine = link.engine(relay, **SMALL)

    assert_one_try_each(engine, OperationalError, "refused")

    relay.heal()
    assert_full_capacity(engine)


def test_refusal_after_a_success_is_waited_out(link, relay):
    engine = link.engine(relay, **SMALL)
    cut_off(engine, relay)
    caller = waiting_caller(engine)

    relay.heal()

    assert caller.result(PATIENCE) in link.db.backends()


@pytest.mark.parametrize("has_connected", [False, True])
def test_unrecognised_failure_counts_as_a_refusal(slow_link, relay, twin, postgres, has_connected):
    engine = slow_link.engine(relay, **SMALL)
    if has_connected:
        fill(engine, 1)
        engine.dispose()
    twin.stop()
    relay.retarget(twin.host, twin.port)  # The relay accepts, finds nobody, and resets the flow.

    if has_connected:
        caller = waiting_caller(engine)
        relay.retarget(postgres.host, postgres.port)
        assert caller.result(PATIENCE) in slow_link.db.backends()
    else:
        assert_one_try_each(engine, OperationalError)


@pytest.mark.parametrize("retry", [0, 0.1])
def test_long_outage_fails_fast_and_recovers_by_itself(link, relay, retry):
    engine = link.engine(relay, **SMALL, pool_connect_retry=retry)
    cut_off(engine, relay)

    with pytest.raises(OperationalError, match="refused"):
        engine.connect()
    assert (failures(engine) > 1) == (retry > 0)
    assert_one_try_each(engine, OperationalError, "refused")

    relay.heal()
    assert_full_capacity(engine)


def test_fifty_waiters_cause_one_prober(link, relay):
    engine = link.engine(relay, pool_size=10, max_overflow=10, pool_connect_retry=PATIENCE)
    cut_off(engine, relay)
    first = waiting_caller(engine)
    at_once = []
    event.listen(engine, "do_connect", lambda *_: at_once.append(engine.pool.stats().opening))

    callers = [first, *(in_thread(next_backend, engine) for _ in range(49))]
    eventually(lambda: engine.pool.stats().waiting == 50)
    tries = len(at_once)
    eventually(lambda: len(at_once) > tries)

    assert set(at_once) == {1}
    assert len(at_once) < 25
    relay.heal()
    assert all(caller.result(PATIENCE) for caller in callers)
