"""Drives the real ledger, planner and sweep through random histories, against a simple model."""

import random
from contextlib import ExitStack
from types import SimpleNamespace
from unittest.mock import patch

from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

from sqla_smartpool.core.backoff import Failure
from sqla_smartpool.core.ledger import Ledger
from sqla_smartpool.core.planner import Planner
from sqla_smartpool.core.slot import CHECKING, CLOSING, GONE, HELD, IDLE, OPENING, Reason
from sqla_smartpool.core.upkeep import Abilities, Sweep
from sqla_smartpool.options import NEVER, Options
from sqla_smartpool.stats import Counters
from tests.logic.ledgers import Loop, give_back, new_waiter

any_one = st.integers(0, 100)
limits = st.fixed_dictionaries(
    {
        "pool_size": st.integers(2, 4),
        "max_overflow": st.integers(0, 2),
        "pool_min_idle": st.integers(0, 2),
    }
)


def pick(items, number):
    return items.pop(number % len(items))


class PoolHistory(RuleBasedStateMachine):
    """The model: who queues, in order; who holds what; and which jobs are running."""

    @initialize(limits=limits, linger=st.sampled_from([0, 5]), lifo=st.booleans())
    def start(self, limits, linger, lifo):
        self.patches, jitter = ExitStack(), random.Random(0)  # Hypothesis replays histories.
        for module in ("ledger", "backoff"):
            self.patches.enter_context(patch(f"sqla_smartpool.core.{module}._jitter", jitter))
        options = Options(
            **limits, pool_recycle=100, pool_overflow_linger=linger, pool_use_lifo=lifo
        )
        self.ledger = Ledger(options, Counters())
        self.planner = Planner(self.ledger)
        self.loops = [Loop(), Loop()]
        self.now = 0.0
        self.callers, self.held, self.jobs = [], [], []

    @property
    def queue(self):
        return [waiter for waiter in self.callers if not waiter.job]

    def reconcile(self):
        ledger, before = self.ledger, len(self.ledger.slots)
        while True:
            if self.now >= ledger.wake_at:
                Sweep(ledger, Abilities(ping=True, renew=True), self.now)
            self.planner.plan(self.now)
            assert len(ledger.slots) <= max(before, ledger.cap), "it opened past the cap"
            if not (pending := ledger.take_pending()):
                break
            self.jobs += [job for job in pending if self.planner.claim(job, "worker", self.now)]
        self.jobs += [w.job for w in self.callers if w.job and w.job not in self.jobs]

        passed = False
        for waiter in [waiter for waiter in self.queue if not waiter.error]:
            assert not (waiter.slot and passed), "a waiter was overtaken"
            passed = passed or not waiter.slot
            if waiter.slot:
                self.hold(waiter.slot, waiter)
        self.callers = [waiter for waiter in self.callers if not (waiter.slot or waiter.error)]

    def hold(self, slot, waiter):
        assert slot not in self.held, "a slot was lent twice"
        assert slot.runtime is waiter.runtime, "a slot went to another loop"
        waiter.ticket.caller, waiter.ticket.taken_at = waiter, self.now
        self.ledger.lend(slot, 0, False)
        self.held.append(slot)

    @rule(callers=st.integers(1, 3), loop=st.sampled_from([0, 0, 0, 1]), itself=st.booleans())
    def check_out(self, callers, loop, itself):
        for _ in range(callers):
            self.now += 1e-6
            waiter = new_waiter(self.now, self.loops[loop], connects_itself=itself)
            if slot := self.ledger.take(waiter.ticket, waiter.runtime):
                assert not self.queue
                self.hold(slot, waiter)
            else:
                self.callers.append(waiter)
                self.ledger.enqueue(waiter)
            self.reconcile()

    @precondition(lambda self: self.held)
    @rule(which=any_one, how=st.sampled_from(["fine", "fine", "dead", "interrupted"]))
    def give_back(self, which, how):
        slot, ledger = pick(self.held, which), self.ledger
        ticket, expired = slot.holder, slot.expires_at <= self.now
        if how == "interrupted":
            ledger.repair()
            ledger.reclaim(ticket, self.now)
        elif how == "dead":
            ledger.pinged(slot, False, self.now, self.now)
            ledger.discard_held(slot, ticket, self.now)
        elif not give_back(ledger, slot, self.now):
            ledger.discard_held(slot, ticket, self.now)
        assert slot.state is CLOSING or (how == "fine" and not expired)
        self.reconcile()

    @precondition(lambda self: self.queue)
    @rule(which=any_one)
    def time_out(self, which):
        self.callers.remove(waiter := pick(self.queue, which))
        self.ledger.leave_queue(waiter)
        self.reconcile()

    @precondition(lambda self: self.jobs)
    @rule(which=any_one, failure=st.sampled_from([None] * 6 + [*Failure]), pass_on=st.booleans())
    def finish_job(self, which, failure, pass_on):
        job, ledger, now = pick(self.jobs, which), self.ledger, self.now
        if job.kind is CLOSING:
            if job.slot.holder is job:
                ledger.remove(job.slot)
        elif job.kind is CHECKING:
            ledger.pinged(job.slot, not failure, now, now)
            ledger.checked(job, now)
        elif failure:
            for waiter in self.planner.connect_failed(job, failure, now):
                ledger.fail(waiter, OSError())
        elif job.by_caller and pass_on:
            ledger.pass_to_worker(job, "arguments", now)
        else:
            ledger.attach(job.slot, SimpleNamespace(socket=None))
            ledger.opened(job, now)
            if job.by_caller and job.waiter.slot:  # Its own connect overtakes nobody.
                self.callers.remove(job.waiter)
                self.hold(job.slot, job.waiter)
        self.reconcile()

    @rule(seconds=st.sampled_from([0.02, 1, 6, 90, 130]))
    def pass_time(self, seconds):
        self.now += seconds
        self.reconcile()

    @rule(limits=limits)
    def resize(self, limits):
        self.ledger.resize(limits)
        self.reconcile()

    @rule()
    def expire_all(self):
        self.ledger.retire_all(Reason.DISCONNECT)
        self.reconcile()

    @precondition(lambda self: all(w.runtime is not self.loops[1] for w in self.callers))
    @rule()
    def end_the_second_loop(self):
        self.ledger.end_runtime(self.loops[1], self.now)
        self.loops[1] = Loop()
        self.reconcile()

    @invariant()
    def every_slot_is_accounted_for(self):
        ledger = self.ledger
        current = [job for job in self.jobs if job.slot.holder is job]
        assert list(ledger.waiters) == self.queue
        assert ledger.working == {job.slot: job for job in current}
        assert set(ledger.slots) == {*self.held, *ledger.working, *ledger.idle}
        assert len(ledger.slots) == len(self.held) + len(current) + len(ledger.idle)
        assert all(slot.state is HELD for slot in self.held)
        assert all(slot.state is IDLE for slot in ledger.idle)
        assert all(slot.state is not GONE for slot in ledger.slots)
        assert all(job.by_caller or job.slot.deadline for job in current)

    @invariant()
    def nobody_waits_for_nothing(self):
        ledger = self.ledger
        if queue := self.queue:
            assert all(slot.runtime is not queue[0].runtime for slot in ledger.idle)
            has_alarm = any(waiter.alarm < NEVER for waiter in queue)
            assert len(self.held) >= ledger.cap or ledger.working or has_alarm

    def teardown(self):
        if hasattr(self, "ledger"):
            with self.patches:
                self.expect_to_shrink_when_left_alone()

    def expect_to_shrink_when_left_alone(self):
        for _ in range(40):
            while self.jobs or self.held:
                self.finish_job(0, None, False) if self.jobs else self.give_back(0, "fine")
            self.pass_time(20)
        while self.jobs:
            self.finish_job(0, None, False)
        spares = self.ledger.options.pool_min_idle if self.ledger.spares_runtime else 0
        assert not self.callers and not self.ledger.count(OPENING)
        assert len(self.ledger.slots) == spares


TestPoolHistory = PoolHistory.TestCase
TestPoolHistory.settings = settings(
    max_examples=100, stateful_step_count=60, derandomize=True, deadline=None, database=None
)
