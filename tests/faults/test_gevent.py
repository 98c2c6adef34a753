"""Under monkey-patching, no wait blocks the hub, and a timeout comes out of every phase."""

from tests.faults.phases import PHASES


def test_timeouts_come_out_and_greenlets_share_the_pool(link):
    seen = link.run("under_gevent")

    assert seen["timeouts"] == {phase: ["Timeout", "TimeLimit", "TimeoutError"] for phase in PHASES}
    assert seen["tokens"] == list(range(50))
    assert seen["backends"] <= 3
    assert seen["silent connection replaced"]
    assert seen["nested"] == ["deadlock"]
    assert seen["child shares no backend"]
