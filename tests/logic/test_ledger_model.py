"""Drives the ledger, planner and sweep through random histories, against a simple model."""

import itertools
import random
from contextlib import ExitStack
from contextvars import Context
from unittest.mock import patch

from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

from sqla_smartpool.core.backoff import Failure
from sqla_smartpool.core.ledger import Ledger
from sqla_smartpool.core.planner import MANY, Planner
from sqla_smartpool.core.slot import CHECKING, CLOSING, GONE, HELD, IDLE, OPENING, Slot, Waiter
from sqla_smartpool.core.upkeep import Sweep
from sqla_smartpool.options import NEVER, Options
from sqla_smartpool.stats import Counters

HOME = object()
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


def repeatable():
    """Hypothesis replays histories, so jitter and the order of sets must not vary."""
    numbers, jitter, patches = itertools.count(), random.Random(0), ExitStack()

    class NumberedSlot(Slot):
        def __init__(self, *args, **kwargs):
            super().__init__(*args, **kwargs)
            self.number = next(numbers)

        def __hash__(self):
            return self.number

    patches.enter_context(patch("sqla_smartpool.core.ledger.Slot", NumberedSlot))
    patches.enter_context(patch("sqla_smartpool.core.ledger._jitter", jitter))
    patches.enter_context(patch("sqla_smartpool.core.backoff._jitter", jitter))
    return patches


class PoolHistory(RuleBasedStateMachine):
    """The model: who queues, in order; who holds what; and which jobs are with workers."""

    @initialize(limits=limits, linger=st.sampled_from([0, 5]), lifo=st.booleans())
    def start(self, limits, linger, lifo):
        self.patches = repeatable()
        self.fixed = {"pool_recycle": 100, "pool_overflow_linger": linger, "pool_use_lifo": lifo}
        self.ledger = Ledger(Options(**limits, **self.fixed), Counters())
        self.planner = Planner(self.ledger, callers_connect=False)
        self.now = 0.0
        self.queue, self.held, self.jobs = [], [], []

    def settle(self):
        ledger, before = self.ledger, len(self.ledger.slots)
        if self.now >= ledger.wake_at:
            Sweep(self.planner, self.now, True, lambda slot: False)
        self.planner.plan(self.now)
        assert len(ledger.slots) <= max(before, ledger.cap), "it opened past the cap"
        for slot in ledger.jobs:
            slot.holder, slot.deadline = "worker", NEVER
            self.jobs.append(slot)
        ledger.jobs.clear()

        self.queue = [waiter for waiter in self.queue if not waiter.error]
        while self.queue and self.queue[0].slot:
            self.hold(self.queue.pop(0).slot)
        assert not any(waiter.slot for waiter in self.queue), "a waiter was overtaken"

    def hold(self, slot):
        assert slot not in self.held, "a slot was lent twice"
        self.ledger.lend(slot, self.now, self.now, False)
        self.held.append(slot)

    @rule(callers=st.integers(1, 3))
    def check_out(self, callers):
        for _ in range(callers):
            ticket = object()
            if slot := self.ledger.take(ticket, HOME):
                assert not self.queue
                self.hold(slot)
            else:
                self.queue.append(Waiter(ticket, HOME, lambda: None, Context(), self.now, NEVER))
                self.ledger.enqueue(self.queue[-1])
            self.settle()

    @precondition(lambda self: self.held)
    @rule(which=any_one, how=st.sampled_from(["fine", "fine", "dead", "interrupted"]))
    def give_back(self, which, how):
        slot = pick(self.held, which)
        expired = slot.expires_at <= self.now
        if how == "interrupted":
            self.ledger.reclaim(slot.holder, self.now)
        elif how == "dead":
            self.ledger.found_dead(slot, self.now)
            self.ledger.discard(slot, "dead", self.now)
        elif not self.ledger.give_back(slot, self.now):
            self.ledger.discard(slot, "closed", self.now)
        assert slot.state is CLOSING or (how == "fine" and not expired)
        self.settle()

    @precondition(lambda self: self.queue)
    @rule(which=any_one)
    def time_out(self, which):
        del self.ledger.waiters[pick(self.queue, which)]
        self.settle()

    @precondition(lambda self: self.jobs)
    @rule(which=any_one, failure=st.sampled_from([None, None, None, *Failure]))
    def finish_job(self, which, failure):
        slot, ledger = pick(self.jobs, which), self.ledger
        if slot.state is CLOSING:
            ledger.remove(slot)
        elif slot.state is CHECKING and failure:
            ledger.discard(slot, "dead", self.now)
        elif slot.state is CHECKING:
            ledger.passed(slot, self.now)
        elif failure:
            self.planner.connect_failed(slot, failure, OSError(), self.now)
        else:
            slot.record = "connection"
            ledger.opened(slot, self.now)
        self.settle()

    @rule(seconds=st.sampled_from([0.02, 1, 6, 90, 130]))
    def pass_time(self, seconds):
        self.now += seconds
        self.settle()

    @rule(limits=limits)
    def resize(self, limits):
        self.ledger.configure(Options(**limits, **self.fixed))
        self.ledger.wake_by(self.now)
        self.settle()

    @rule()
    def expire_all(self):
        self.ledger.retire_all("disconnect")
        self.settle()

    @invariant()
    def every_slot_is_accounted_for(self):
        ledger = self.ledger
        assert list(ledger.waiters) == self.queue
        assert ledger.working == set(self.jobs) and len(ledger.working) == len(self.jobs)
        assert ledger.slots == {*self.held, *self.jobs, *ledger.idle}
        assert len(ledger.slots) == len(self.held) + len(self.jobs) + len(ledger.idle)
        assert all(slot.state is HELD for slot in self.held)
        assert all(slot.state is IDLE for slot in ledger.idle)
        assert all(slot.state is not GONE for slot in ledger.slots)
        assert ledger.count(OPENING) <= MANY

    @invariant()
    def nobody_waits_for_nothing(self):
        ledger = self.ledger
        if self.queue:
            assert not ledger.idle
            has_alarm = any(self.now < waiter.alarm < NEVER for waiter in self.queue)
            was_woken = any(waiter.alarm <= self.now for waiter in self.queue)
            assert len(ledger.slots) >= ledger.cap or self.jobs or has_alarm or was_woken

    def teardown(self):
        if hasattr(self, "ledger"):
            with self.patches:
                self.expect_to_shrink_when_left_alone()

    def expect_to_shrink_when_left_alone(self):
        for _ in range(40):
            while self.jobs:
                self.finish_job(0, None)
            while self.held:
                self.give_back(0, "fine")
            self.pass_time(20)
        while self.jobs:
            self.finish_job(0, None)
        used = self.ledger.home is not None
        assert not self.queue
        assert len(self.ledger.slots) == used * self.ledger.options.pool_min_idle


TestPoolHistory = PoolHistory.TestCase
TestPoolHistory.settings = settings(
    max_examples=150, stateful_step_count=60, derandomize=True, deadline=None, database=None
)
