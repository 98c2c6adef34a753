"""A child neither uses nor harms its parent's connections."""

import gc
import json
import os
import signal
import traceback

import pytest
from sqlalchemy import exc

from sqla_smartpool import InheritedConnectionError
from tests.drivers.rig import PATIENCE, on_network_drivers, with_and_without_tls

pytestmark = [on_network_drivers, pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")]


def in_child(rig, body):
    """What `body` returns in a forked child, which has an event loop of its own if need be."""
    reader, writer = os.pipe()
    if (pid := os.fork()) == 0:
        try:
            signal.signal(signal.SIGALRM, signal.SIG_DFL)
            signal.alarm(PATIENCE)
            os.write(writer, json.dumps(rig.drive(body)).encode())
            os._exit(0)
        except BaseException:
            os.write(2, traceback.format_exc().encode())
        finally:
            os._exit(1)
    os.close(writer)
    with open(reader) as answer:
        assert os.waitpid(pid, 0)[1] == 0
        return json.load(answer)


@with_and_without_tls
def test_a_child_leaves_its_parents_connections_and_transaction_alone(rig, tls):
    rig.db.sql("DROP TABLE IF EXISTS jobs")
    rig.db.sql("CREATE TABLE jobs (id int)")
    engine = rig.engine(tls=tls, pool_size=2, max_overflow=0, pool_pre_ping=False)
    parents = rig.fill(engine, 2)

    def child():
        own = rig.fill(engine, 2)
        with pytest.raises((InheritedConnectionError, exc.StatementError), match="before a fork"):
            rig.backend(held)
        held.close()
        engine.dispose()
        gc.collect(1)
        return list(own)

    with engine.connect() as held:
        held.exec_driver_sql("INSERT INTO jobs VALUES (1)")
        assert len(set(in_child(rig, child)) - parents) == 2
        assert rig.db.sql("SELECT id FROM jobs") == []
        held.commit()

    assert rig.db.sql("SELECT id FROM jobs") == [(1,)]
    assert rig.fill(engine, 2) == parents
