"""Fixtures that give a test its rig. The asyncio tests use them too."""

import contextlib
import functools

import pytest

from tests.drivers.rig import RIGS, SQLiteFile, make_rig
from tests.support.relay import Relay
from tests.support.waiting import eventually


@pytest.fixture(scope="module")
def shared_database(request):
    """One database per server and module: making one costs more than most of these tests."""
    with contextlib.ExitStack() as databases:
        yield functools.cache(
            lambda server: databases.enter_context(request.getfixturevalue(server).database())
        )


@pytest.fixture
def rig(request, shared_database, tmp_path):
    """Every test with a server also checks that it leaves no backend behind."""
    server = RIGS[request.param][0]
    if server is None:
        yield make_rig(request.param, SQLiteFile(tmp_path / "test.db"))
        return
    if request.param == "mysqlclient":
        pytest.importorskip("MySQLdb")
    request.getfixturevalue(server)
    db = shared_database(server)
    yield make_rig(request.param, db)
    try:
        eventually(lambda: not db.backends(), timeout=10)
    except AssertionError:
        db.kill_backends()
        raise


@pytest.fixture
def relay(rig):
    with Relay(rig.db.host, rig.db.port) as relay:
        yield relay
