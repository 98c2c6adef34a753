"""Whatever happens in whichever phase, the caller's exception comes out and no slot is lost."""

import contextlib
import ctypes
import gc
import inspect
import itertools
import linecache
import signal
import sys
import threading
import time

import pytest
from sqlalchemy import event, exc

import sqla_smartpool
from sqla_smartpool.runtime.threads import launches
from tests.fake_server import fake
from tests.fake_server.fake import Error, assert_full_capacity
from tests.fake_server.test_checkout import fill, queue_up
from tests.support.waiting import eventually

PHASES = ("connect", "reset", "ping", "close")
OPTIONS = {"pool_size": 2, "max_overflow": 0, "pool_ping_after": 0}


class TimeLimit(Exception):
    """Like Celery's and Airflow's, it is no BaseException."""


class PaddedTimeLimit(Exception):
    def __init__(self, message="out of time"):
        super().__init__(message)


class Alarm:
    """Interrupts the main thread with a real signal."""

    def __init__(self, kind):
        self.kind, self.sent = kind, 0
        self._armed = False

    def handle(self, number, frame):
        if self._armed:
            self._armed = False
            raise self.kind

    def send(self, connection=None):
        self.sent += 1
        self._armed = True
        # One that arrives just before a thread blocks is noticed only with the next.
        while self._armed:
            signal.pthread_kill(threading.main_thread().ident, signal.SIGUSR1)
            time.sleep(0.001)


@pytest.fixture
def alarm(request):
    alarm = Alarm(getattr(request, "param", TimeLimit))
    before = signal.signal(signal.SIGUSR1, lambda number, frame: alarm.handle(number, frame))
    yield alarm
    signal.signal(signal.SIGUSR1, before)


def go_through_every_phase(pool, alarm):
    for step in (lambda: pool.connect().close(), lambda: pool.connect().close(), pool.dispose):
        sent_before, came_out = alarm.sent, False
        try:
            step()
        except alarm.kind:
            came_out = True
        except (Error, exc.TimeoutError):
            pass
        assert came_out == (alarm.sent > sent_before)
        eventually(lambda: not pool.stats().opening)


def arrange(server, phase, outcome, alarm):
    if outcome == "fails":
        server.on_next(phase, fake.fail)
    elif outcome == "interrupted":
        server.on_next(phase, alarm.send)
    elif outcome == "slow":  # It ends only after other threads have had a turn at the pool.
        server.on_next(phase, lambda _: join_thread(server.pools[-1].stats))
    elif outcome == "hangs" and phase == "connect":
        server.hold_next(phase)
    elif outcome == "hangs":
        server.on_next(phase, fake.hang)


def join_thread(work):
    thread = threading.Thread(target=work)
    thread.start()
    thread.join()


@pytest.mark.parametrize("first", ["succeeds", "fails", "slow", "interrupted"])
@pytest.mark.parametrize("background", [True, False])
def test_every_combination_of_outcomes(alarm, background, first):
    for rest in itertools.product(["succeeds", "fails", "slow", "interrupted"], repeat=3):
        server = fake.Server()
        pool = server.pool(**OPTIONS, pool_background=background)
        for phase, outcome in zip(PHASES, (first, *rest), strict=True):
            arrange(server, phase, outcome, alarm)
        go_through_every_phase(pool, alarm)
        server.behave()
        assert_full_capacity(pool)
        assert server.peak <= 2
        assert pool.close() and not server.open


@pytest.mark.parametrize("phase", PHASES)
def test_a_step_that_hangs(server, alarm, phase):
    pool = server.pool(**OPTIONS, timeout=0.5, pool_ping_timeout=0.05)
    arrange(server, phase, "hangs", alarm)
    go_through_every_phase(pool, alarm)
    assert server.calls[phase]
    assert_full_capacity(pool)
    server.behave()  # A connect that was given up on ends now, and is closed.
    eventually(lambda: len(server.open) == 2 and not pool.stats().closing)


@pytest.mark.parametrize("alarm", [KeyboardInterrupt, TimeLimit, TimeoutError], indirect=True)
@pytest.mark.parametrize("phase", PHASES)
def test_each_kind_of_interruption(server, alarm, phase):
    pool = server.pool(**OPTIONS, pool_ping=lambda connection: connection.step("ping"))
    server.on_next(phase, alarm.send)
    go_through_every_phase(pool, alarm)
    assert alarm.sent == 1
    assert_full_capacity(pool)


def test_an_interruption_that_the_driver_wraps_comes_out(server, alarm):
    def wrap(connection):
        try:
            alarm.send()
        except TimeLimit as error:
            raise Error("lost connection") from error

    pool = server.pool(**OPTIONS)
    fill(pool, 1)
    server.on_next("ping", wrap)
    with pytest.raises(TimeLimit):
        pool.connect()


@pytest.mark.parametrize("phase", ["ping", "reset"])
def test_an_interruption_whose_clean_up_fails_comes_out(server, phase):
    def fail_to_clean_up(connection):
        try:
            raise KeyboardInterrupt
        finally:
            raise Error("a command is in progress")

    pool = server.pool(**OPTIONS)
    fill(pool, 1)
    server.on_next(phase, fail_to_clean_up)
    with pytest.raises(KeyboardInterrupt):
        pool.connect().close()
    assert_full_capacity(pool)


def test_an_interruption_that_is_wrapped_twice_comes_out(server, alarm):
    def wrap(connection, times=2):
        try:
            wrap(connection, times - 1) if times > 1 else alarm.send()
        except Exception as error:
            raise Error("lost connection") from error

    pool = server.pool(**OPTIONS)
    server.on_next("reset", wrap)
    with pytest.raises(TimeLimit):
        pool.connect().close()


def test_a_handler_that_drops_its_arguments_is_still_recognised(server, alarm):
    def handler(number, frame):
        del number, frame
        raise TimeLimit

    signal.signal(signal.SIGUSR1, handler)
    pool = server.pool(**OPTIONS)
    server.on_next("reset", lambda _: signal.raise_signal(signal.SIGUSR1))
    with pytest.raises(TimeLimit):
        pool.connect().close()


@pytest.mark.parametrize("kind", [TimeLimit, PaddedTimeLimit])
@pytest.mark.parametrize("phase", ["ping", "reset"])
def test_an_exception_sent_from_another_thread_comes_out(server, phase, kind):
    def receive(connection):
        # Up to Python 3.11, a thread that is just starting has its creator's id, and would get it.
        eventually(lambda: not launches.pending)
        me = ctypes.c_ulong(threading.get_ident())
        ctypes.pythonapi.PyThreadState_SetAsyncExc(me, ctypes.py_object(kind))
        while True:
            pass

    pool = server.pool(**OPTIONS, pool_ping=lambda connection: connection.step("ping"))
    fill(pool, 1)
    server.on_next(phase, receive)
    with pytest.raises(kind):
        pool.connect().close()
    assert_full_capacity(pool)


def test_a_rollbacks_own_error_is_only_logged_as_on_queuepool(server, caplog):
    def refuse(connection):
        raise RuntimeError

    server.on_next("reset", refuse)
    server.pool().connect().close()
    assert "Exception during reset" in caplog.text


@pytest.mark.parametrize("depth", [0, 1, 2])
def test_a_ping_that_looks_at_a_frame_is_no_signal_handler(server, depth):
    def ping(connection):
        frame = sys._getframe(depth)
        raise Error(frame.f_code.co_name)

    pool = server.pool(**OPTIONS, pool_ping=ping)
    [dead] = fill(pool, 1)
    assert pool.connect().dbapi_connection is not dead


def test_clean_up_after_an_interruption_is_not_interrupted_again(server, alarm):
    pool = server.pool(**OPTIONS)
    fill(pool, 1)
    server.on_next("ping", fake.fail)
    try:
        alarm.send()
    except TimeLimit:
        assert pool.connect().is_valid
    assert alarm.sent == 1


def test_interrupted_in_the_queue(server, threads, alarm):
    pool = server.pool(pool_size=1, max_overflow=0)
    held = pool.connect()
    threads.submit(lambda: eventually(lambda: pool.stats().waiting) and alarm.send())
    with pytest.raises(TimeLimit):
        pool.connect()
    held.close()
    assert_full_capacity(pool)


@pytest.mark.parametrize("kind", [RuntimeError, KeyboardInterrupt])
@pytest.mark.parametrize(
    "name", ["first_connect", "connect", "checkout", "reset", "checkin", "invalidate", "close"]
)
def test_a_listener_that_raises(server, name, kind):
    pool, errors = server.pool(**OPTIONS), [kind]

    def listener(*args):
        if errors:
            raise errors.pop()

    event.listen(pool, name, listener)
    with pytest.raises(kind):
        pool.connect().close()
        pool.connect().invalidate()
    assert_full_capacity(pool)
    assert server.peak == 2


@contextlib.contextmanager
def at_step(number, action):
    """Run `action` at the given call, line or return of the package's code, on this thread."""
    steps, fired, entered = itertools.count(), [], set()

    def handlers_can_run(frame, kind):
        """Python runs none at a `try:`, nor between a block's end and its lock's release."""
        line = linecache.getline(frame.f_code.co_filename, frame.f_lineno).strip()
        if kind != "line":
            return kind != "exception" and not frame.f_code.co_flags & inspect.CO_GENERATOR
        if line.startswith("with "):
            entered.symmetric_difference_update({place := (id(frame), frame.f_lineno)})
            return place in entered
        # Nor does it run one before the call that unblocks signals, which starts a `finally`.
        return not line.startswith(("try:", "except", "raise", "set_mask(_signal.SIG_SETMASK"))

    def trace(frame, kind, argument):
        if not frame.f_code.co_filename.startswith(sqla_smartpool.__path__[0]):
            return None
        if handlers_can_run(frame, kind) and next(steps) == number:
            fired.append(f"{kind} at {frame.f_code.co_filename}:{frame.f_lineno}")
            action()
        return trace

    gc.disable()  # Earlier pools' finalizers would swallow the exception.
    sys.settrace(trace)
    try:
        yield fired
    finally:
        sys.settrace(None)
        gc.enable()


def idle_connection(server, pool, threads):
    fill(pool, 1)
    return lambda: pool.connect().close()


def cold_pool(server, pool, threads):
    return lambda: pool.connect().close()


def cold_pool_with_listeners(server, pool, threads):
    event.listen(server.dialect, "do_connect", lambda *_: None)
    event.listen(pool, "connect", lambda *_: None)
    return lambda: pool.connect().close()


def dead_connection(server, pool, threads):
    fill(pool, 1)[0].kill()
    return lambda: pool.connect().close()


def hand_off(server, pool, threads):
    held = [pool.connect()]
    queue_up(pool, threads, lambda: pool.connect().close())
    return lambda: held.pop().close()


def disposal(server, pool, threads):
    fill(pool, 1)
    return pool.dispose


def every_step(scenario, threads, background, action):
    for number in itertools.count():
        server = fake.Server()
        pool = server.pool(pool_size=1, max_overflow=0, timeout=10, pool_background=background)
        run = scenario(server, pool, threads)
        if not action(number, pool, run):
            assert number > 50
            return
        del run
        assert_full_capacity(pool)
        assert server.peak == 1
        assert signal.SIGTERM not in signal.pthread_sigmask(signal.SIG_BLOCK, ())
        server.shut_down()


SCENARIOS = [
    idle_connection,
    cold_pool,
    cold_pool_with_listeners,
    dead_connection,
    hand_off,
    disposal,
]


@pytest.mark.parametrize("background", [True, False])
@pytest.mark.parametrize("scenario", SCENARIOS)
def test_interrupted_at_every_line(scenario, threads, background):
    def interrupt():
        raise KeyboardInterrupt

    def attempt(number, pool, run):
        came_out = False
        try:
            with at_step(number, interrupt) as fired:
                # A tracer that raises can leak the exception being handled; a generator ends that.
                next(run() for _ in "x")
        except KeyboardInterrupt:
            came_out = True
        assert came_out == bool(fired), fired
        print(fired)
        return fired

    every_step(scenario, threads, background, attempt)


@pytest.mark.parametrize("how", ["dropped", "closed"])
@pytest.mark.parametrize("scenario", SCENARIOS)
def test_a_finalizer_returns_a_connection_at_every_line(scenario, threads, how):
    """The collector can run anywhere, inside the pool's lock too."""
    for number in itertools.count():
        server = fake.Server()
        pool = server.pool(pool_size=2, max_overflow=0, timeout=10)
        other = [pool.connect()]
        run = scenario(server, pool, threads)
        finalizer = other.clear if how == "dropped" else other[0].close
        with at_step(number, finalizer) as fired:
            run()
        if not fired:
            assert number > 50
            return
        eventually(lambda pool=pool: pool._manager.ledger.in_use == 0)
        assert_full_capacity(pool)
        server.shut_down()


def test_a_collected_lease_cannot_touch_the_next_holders_connection(server):
    pool, outcomes = server.pool(pool_size=1, max_overflow=0), []

    class Owner:
        def __del__(self):
            next_holder = pool.connect()
            resets = server.calls["reset"]
            self.lease.rollback()
            with pytest.raises(exc.ResourceClosedError):
                self.lease.commit()
            self.lease.close()
            outcomes.append((server.calls["reset"] - resets, pool.checkedout(), next_holder.closed))

    owner = Owner()
    owner.lease, owner.cycle = pool.connect(), owner
    del owner
    gc.collect()
    assert outcomes == [(0, 1, False)]
