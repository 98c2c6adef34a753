"""A child is forked inside its parent's transaction, does one thing, and exits normally."""

import gc
import sys

from sqlalchemy import text
from sqlalchemy.orm import Session

from sqla_smartpool import InheritedConnectionError
from tests.faults.harness import FORKS, ask, backend, exit_code, fill
from tests.faults.programs import make_engine, report
from tests.support.waiting import eventually

REFUSED = 3
COUNT = "SELECT count(*) FROM notes"


def collect(engine, held):
    held.clear()
    gc.collect()


def use_own_connections(engine, held):
    assert len(fill(engine, 2)) == 2


ACTS = {
    "exits": lambda engine, held: None,
    "disposes": lambda engine, held: engine.dispose(),
    "disposes without closing": lambda engine, held: engine.dispose(close=False),
    "closes the pool": lambda engine, held: engine.pool.close(),
    "uses its own connections": use_own_connections,
    "collects": collect,
    "closes": lambda engine, held: held["connection"].close(),
    "invalidates": lambda engine, held: held["connection"].invalidate(),
    "raises out of the block": lambda engine, held: held["block"].__exit__(
        OSError, OSError(), None
    ),
    "leaves the block": lambda engine, held: held["block"].__exit__(None, None, None),
    "executes": lambda engine, held: ask(held["connection"], COUNT),
    "uses a session": lambda engine, held: Session(held["connection"]).execute(text(COUNT)),
}


def act_as_child(act, engine, held):
    try:
        act(engine, held)
    except Exception as error:
        if not isinstance(getattr(error, "orig", error), InheritedConnectionError):
            raise
        assert "belongs to the parent process" in str(error)
        sys.exit(REFUSED)
    sys.exit()


def trial(act, fork, engine):
    backends = fill(engine, 2)
    held = {"block": engine.begin()}  # The only references, so that the child can drop them.
    held["connection"] = held["block"].__enter__()
    held["connection"].exec_driver_sql("INSERT INTO notes DEFAULT VALUES")
    eventually(lambda: not engine.pool.stats().opening)

    if (pid := fork()) == 0:
        act_as_child(act, engine, held)
    child = {0: "fine", REFUSED: "refused"}.get(code := exit_code(pid), code)

    with engine.connect() as other:
        seen = {
            "child": child,
            "committed": ask(other, COUNT) > 0,
            "rolled back": ask(held["connection"], COUNT) == 0,
            "connections kept": {backend(other), backend(held["connection"])} == backends,
        }
    held["connection"].exec_driver_sql("DELETE FROM notes")
    held["block"].__exit__(None, None, None)
    return seen


engine = make_engine(pool_size=2, max_overflow=0)
fill(engine, 2)
gc.freeze()  # Or each child's exit spends most of its time on SQLAlchemy's modules.
report({name: trial(act, FORKS[sys.argv[1]], engine) for name, act in ACTS.items()})
