"""The pool's own work doesn't grow with the number of pools, or of callers who give up."""

from unittest.mock import Mock, patch

import pytest

from sqla_smartpool import PoolTimeoutError
from sqla_smartpool.core.ledger import Ledger
from sqla_smartpool.runtime.threads import THREADS
from sqla_smartpool.runtime.timer import Timer


def test_the_timer_visits_only_the_pools_that_are_due(monkeypatch):
    timer, now = Timer(), [0]
    timer.wake = lambda: None
    monkeypatch.setattr("sqla_smartpool.runtime.timer.clock", lambda: now[0])
    pools = [Mock() for _ in range(300)]
    handles = [timer.handle(pool) for pool in pools]
    for later in (2000, 1000, 0):  # Each request replaces the last.
        for number, handle in enumerate(handles):
            timer.schedule(handle, later + number + 1)
        assert timer.step() == later + 1
    now[0] = 2

    assert timer.step() == 1
    assert [pool.on_timer.call_count for pool in pools] == [1, 1] + [0] * 298
    assert len(timer._heap) <= 2 * len(pools) + 100


def test_timeouts_repair_nothing_and_start_no_worker_twice(server):
    pool = server.pool(pool_size=1, max_overflow=0, timeout=0.001)
    repairs = []
    with (
        patch.object(THREADS, "spawn", return_value=True) as spawn,  # A worker slow to begin.
        patch.object(Ledger, "repair", lambda ledger: repairs.append(ledger)),
    ):
        for _ in range(20):
            with pytest.raises(PoolTimeoutError):
                pool.connect()

    assert pool._manager.ledger not in repairs
    assert (
        sum(
            call.args[0].args[0].slot in pool._manager.ledger.slots for call in spawn.call_args_list
        )
        == 1
    )
