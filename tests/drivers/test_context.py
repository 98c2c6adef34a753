"""A connect for a caller sees that caller's context variables. A spare's sees none."""

from contextvars import ContextVar
from unittest import mock

import pytest
from sqlalchemy import event

from tests.drivers.rig import on_every_driver

tenant = ContextVar("tenant", default=None)


@on_every_driver
@pytest.mark.parametrize("background", [True, False], ids=["background", "inline"])
def test_only_the_callers_own_connect_sees_its_context(rig, background):
    engine = rig.engine(pool_min_idle=2, pool_background=background)
    seen = []
    event.listen(engine, "do_connect", lambda *_: seen.append(tenant.get()))

    def serve():
        tenant.set("acme")
        rig.use(engine)
        engine.pool.warm()
        assert tenant.get() == "acme"

    rig.join(rig.spawn(serve))

    assert seen[0] == "acme"
    assert set(seen[1:]) == {None}


@on_every_driver
def test_the_dialects_own_first_statements_run_in_the_caller(rig):
    engine = rig.engine()
    with mock.patch.object(engine.dialect, "initialize", lambda _: callers.append(rig.caller())):
        callers = []
        engine.connect().close()

    assert callers == [rig.caller()]
