"""Brings a ledger into each state through its own methods, with the time given by hand."""

from contextvars import Context
from types import SimpleNamespace
from unittest.mock import Mock

from sqla_smartpool.core.ledger import Ledger
from sqla_smartpool.core.slot import Ticket, Waiter
from sqla_smartpool.options import NEVER, Options
from sqla_smartpool.stats import Counters


class Loop:
    running, closed = True, False


HOME, OTHER_LOOP = Loop(), Loop()


def make_ledger(**options):
    ledger = Ledger(Options(**options), Counters())
    ledger.activate(HOME, 0)
    return ledger


def new_ticket():
    ticket = Ticket(HOME)
    ticket.caller = ticket.site = None
    ticket.taken_at = 0
    return ticket


def new_waiter(now=0, runtime=HOME, deadline=NEVER, connects_itself=False):
    return Waiter(new_ticket(), runtime, Mock(), Context(), now, deadline, connects_itself)


def queue(ledger, *args, **kwargs):
    ledger.enqueue(waiter := new_waiter(*args, **kwargs))
    return waiter


def opening(ledger, now=0, runtime=HOME, **purpose):
    job = ledger.add(runtime, now, **purpose)
    ledger.take_pending(lambda pending: pending is job)
    ledger.claim(job, "worker", now)
    ledger.attach(job.slot, SimpleNamespace(socket=None))
    return job


def opening_for_itself(ledger):
    waiter = queue(ledger, connects_itself=True)
    return waiter, opening(ledger, waiter=waiter)


def idle(ledger, now=0, runtime=HOME):
    ledger.opened(job := opening(ledger, now, runtime), now)
    return job.slot


def check_out(ledger, now=0):
    slot = ledger.take(ticket := new_ticket(), HOME)
    ticket.caller, ticket.taken_at = object(), now
    ledger.lend(slot, 0, False)
    return slot


def held(ledger, now=0):
    idle(ledger, now)
    return check_out(ledger, now)


def give_back(ledger, slot, now, answered=True):
    return ledger.give_back(slot, now - slot.holder.taken_at, answered, now)


def checking(ledger, slot, now, expected_by=-NEVER):
    ledger.start_check(slot, expected_by, now)
    return slot.holder
