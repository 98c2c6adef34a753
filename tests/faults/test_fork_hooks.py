"""What a fork and an exit wait for, and what a child keeps clear of."""

import asyncio
import os
import subprocess
import sys
import textwrap
import threading
import weakref
from types import SimpleNamespace
from unittest.mock import Mock, patch

import pytest

from sqla_smartpool.runtime import loops
from sqla_smartpool.runtime import process as forking
from sqla_smartpool.runtime.threads import Launches
from tests.faults.harness import PATIENCE, Child, in_thread
from tests.support.waiting import eventually

pytestmark = pytest.mark.filterwarnings("ignore:.*is multi-threaded, use of fork")
ANOTHER_THREAD = -1


def fork_unnoticed():
    """Skips only our hook. A bare C fork hangs its child if a pytest thread wants the GIL."""
    with patch.object(forking, "_become_child"):
        return os.fork()


each_fork = pytest.mark.parametrize("fork", [os.fork, fork_unnoticed])


class Time:
    """A sleep takes no time. It moves the clock, and runs what the test wants done meanwhile."""

    now = 100

    def __init__(self):
        self.sleeps = 0
        self.meanwhile = lambda: None

    def sleep(self, seconds):
        self.sleeps += 1
        self.now += 0.125
        assert self.sleeps < 100
        self.meanwhile()


@pytest.fixture
def process(monkeypatch):
    """A process with no pools, loops or workers left from other tests."""
    this_process, real = forking.this_process, forking.this_process()

    def unless_left_over():
        return real if threading.current_thread().name.startswith("smartpool") else this_process()

    monkeypatch.setattr(forking, "this_process", unless_left_over)
    monkeypatch.setattr(forking, "_process", forking.Process())
    monkeypatch.setattr(forking, "_inherited", [])
    monkeypatch.setattr(forking, "launches", Launches())  # An exit bars new threads for good.
    monkeypatch.setattr(loops, "known_loops", {})
    return forking.this_process()


@pytest.fixture
def time(monkeypatch, process):
    fake = Time()
    monkeypatch.setattr(forking, "time", fake)
    monkeypatch.setattr(forking, "clock", lambda: fake.now)
    return fake


@pytest.fixture
def other_thread():
    """`other_thread(block)` has a thread enter a `with` block. It returns a way to end it."""
    leave, threads = threading.Event(), []

    def end():
        leave.set()
        for thread in threads:
            thread.join(PATIENCE)

    def start(block):
        entered = threading.Event()

        def stay():
            with block:
                entered.set()
                leave.wait(PATIENCE)

        threads.append(threading.Thread(target=stay))
        threads[-1].start()
        assert entered.wait(PATIENCE)
        return end

    yield start
    end()


def fork():
    Child(os.getpid).result()


def test_a_fork_waits_until_a_worker_is_out_of_its_driver(time, other_thread):
    time.meanwhile = other_thread(forking.in_driver())
    fork()

    assert time.sleeps == 1


def test_a_fork_waits_only_once_for_a_worker_that_is_stuck(time, other_thread):
    other_thread(forking.in_driver())
    fork()
    assert time.now == Time.now + 1

    fork()
    assert time.now == Time.now + 1


def test_a_forks_wait_has_an_end_whatever_workers_do(time, process):
    time.meanwhile = lambda: process.in_drivers.update({ANOTHER_THREAD: time.now})
    time.meanwhile()
    fork()

    assert time.now == Time.now + 1


def test_a_worker_that_forks_does_not_wait_for_itself(time):
    forking.worker_ends()
    with forking.in_driver():
        fork()

    assert time.sleeps == 0


def test_no_worker_enters_a_driver_during_a_fork_and_any_can_afterwards(time, other_thread):
    def gate_is_open():
        if is_open := forking._gate.acquire(blocking=False):
            forking._gate.release()
        return is_open

    end, seen = other_thread(forking.in_driver()), []
    time.meanwhile = lambda: (seen.append(in_thread(gate_is_open).result(PATIENCE)), end())
    in_child = Child(lambda: in_thread(gate_is_open).result(PATIENCE)).result()

    assert seen == [False]
    assert in_child and in_thread(gate_is_open).result(PATIENCE)


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux lists a process's threads")
@pytest.mark.parametrize(("ends", "sleeps"), [(True, 1), (False, 8)])
def test_a_fork_waits_once_for_a_worker_that_is_ending(time, other_thread, ends, sleeps):
    class Ending:
        def __enter__(self):
            forking.worker_ends()
            self.entry = f"/proc/self/task/{threading.get_native_id()}"

        def __exit__(self, *error):
            pass

    end = other_thread(ending := Ending())
    if ends:
        time.meanwhile = lambda: (end(), eventually(lambda: not os.path.exists(ending.entry)))
    fork()
    fork()

    assert time.sleeps == sleeps


def test_elsewhere_an_ending_worker_gets_a_moment(time, process, monkeypatch):
    monkeypatch.setattr(forking, "sys", SimpleNamespace(platform="darwin"))
    process.ending.append((ANOTHER_THREAD, time.now))
    fork()

    assert time.sleeps == 1


class Resident:
    def __init__(self):
        self.calls = []

    def after_fork(self):
        self.calls.append("after fork")


def test_a_child_lets_go_before_it_runs_any_of_the_users_code(process):
    process.pools.add(resident := Resident())

    assert Child(lambda: resident.calls).result() == ["after fork"]
    assert resident.calls == []


@each_fork
def test_a_child_never_collects_what_it_inherited(process, fork):
    # Collecting a pool would run its driver's finalizers, which say goodbye to the server.
    kept = [Resident()]
    process.pools.add(kept[0])

    def survives():
        forking.this_process()
        resident = weakref.ref(kept.pop())
        return resident() is not None

    assert Child(survives, fork=fork).result()


@each_fork
def test_a_child_that_ends_its_parents_loop_evicts_nobody(process, fork):
    async def main():
        home, tenant = loops.current_loop(), Mock()
        home.pools.add(tenant)

        def end_loop():
            forking.this_process()
            home.evict()
            return tenant.on_loop_end.called, len(loops.known_loops)

        return Child(end_loop, fork=fork).result()

    assert asyncio.run(main()) == (False, 0)


def test_a_child_pins_a_connection_whose_socket_it_cannot_redirect():
    # A reference that nothing drops, not even the interpreter as it exits.
    kept = [Resident()]
    connection = weakref.ref(kept[0])
    forking.keep_forever(kept.pop())

    assert connection() is not None


def test_an_exit_stops_the_spares_and_waits_briefly_for_workers(time, process, other_thread):
    other_thread(forking.in_driver())
    forking._at_exit()

    assert process.exiting
    assert time.sleeps == 2


def test_a_real_exit_runs_the_hook():
    program = """
        import atexit
        atexit.register(lambda: print(forking.this_process().exiting))
        from sqla_smartpool.runtime import process as forking
    """
    output = subprocess.check_output([sys.executable, "-c", textwrap.dedent(program)], text=True)

    assert output == "True\n"


def test_an_exit_evicts_ended_loops_and_unhooks_the_rest(process):
    ended = Mock(loops.EventLoop, loop="ended", closed=True)
    running = Mock(loops.EventLoop, loop="running", closed=False, is_vacated=False)
    inherited = Mock(loops.EventLoop)
    loops.known_loops.update(ended=ended, running=running)
    forking._inherited.extend([Resident(), inherited])
    forking._at_exit()

    assert ended.evict.called and not running.evict.called and not inherited.evict.called
    assert running.unhook.called and inherited.unhook.called
