"""A signal handler's exception comes out of every phase, and costs no slot."""

import functools
import signal
import threading

import pytest

from tests.faults import phases
from tests.faults.harness import TimeLimit, assert_full_capacity, in_thread
from tests.support.waiting import eventually

ERRORS = [KeyboardInterrupt, TimeLimit, TimeoutError]


@pytest.fixture(params=ERRORS, ids=lambda error: error.__name__)
def interrupt(request):
    """`interrupt(call, when, then)` signals `call` once `when()` holds, and expects the error."""
    error = request.param

    def raise_error(number, frame):
        raise error

    def send(when, then):
        eventually(when)
        signal.pthread_kill(threading.main_thread().ident, signal.SIGUSR1)
        then()

    def interrupt(call, when, then=lambda: None):
        sender = in_thread(send, when, then)
        with pytest.raises(error) as raised:
            call()
        sender.result()
        assert raised.type is error

    # Ctrl-C's own handler is written in C, so it leaves no frame in the traceback.
    handler = signal.default_int_handler if error is KeyboardInterrupt else raise_error
    previous = signal.signal(signal.SIGUSR1, handler)
    yield interrupt
    signal.signal(signal.SIGUSR1, previous)


@pytest.mark.parametrize("phase", phases.PHASES)
def test_interruption_comes_out_and_costs_no_slot(link, relay, interrupt, phase):
    with phases.PHASES[phase](functools.partial(link.engine, relay), relay) as stalled:
        engine, call, has_arrived = stalled
        # psycopg2 runs no handler until its call returns, which it can't on a silent network.
        interrupt(call, has_arrived, then=relay.heal)

    assert engine.pool.stats().connect_failures == 0
    assert_full_capacity(engine)
    assert link.db.sql("SELECT count(*) FROM notes") == [(0,)]


def test_interruption_is_not_taken_for_the_ping_failure_that_follows(slow_link, relay, interrupt):
    make_engine = functools.partial(slow_link.engine, relay)
    with phases.ping(make_engine, relay, pool_ping_timeout=0.4) as (engine, call, has_arrived):
        interrupt(call, has_arrived)

    assert_full_capacity(engine)
