"""The private names of SQLAlchemy and the drivers that the package reads, writes or overrides.

Each is looked for on a stock engine, because the pool's own write would create a name that
has gone. To use a new one, list it in `NAMES` under the object that has it.
"""

import ast
import inspect
import re
from pathlib import Path

import pytest
import sqlalchemy
from sqlalchemy import event
from sqlalchemy.util import await_only, greenlet_spawn

import sqla_smartpool
from sqla_smartpool.sqla.lease import Lease, PoolBase
from sqla_smartpool.sqla.record import Record
from tests.drivers.rig import RIGS, on
from tests.support.versions import is_older

PACKAGE = Path(sqla_smartpool.__path__[0])
EVERY = list(RIGS)
PSYCOPG = ["psycopg", "psycopg_async"]
ASYNCPG = ["asyncpg"]

# The rigs, the object (see `objects`), its names, and the release that they came in, if that is
# later than the lowest. A few have no underscore, but belong to a class that is private.
NAMES = [
    (EVERY, "base", "_ConnectionFairy _ConnectionRecord", None),
    (EVERY, "pool", "_creator _invoke_creator _dialect _invalidate _close_connection", None),
    (EVERY, "fairy", "_pool _connection_record _echo _reset _checkin _close_special", None),
    (EVERY, "record", "fairy_ref finalize_callback starttime", None),
    (EVERY, "listeners", "_exec_once_mutex _exec_w_sync_on_first_run", None),
    (EVERY, "listeners", "exec_once_unless_exception for_modify listeners parent_listeners", None),
    (EVERY, "connection", "_handle_dbapi_exception_noconnection _sqla_logger_namespace", None),
    (EVERY, "dialect", "_on_connect_isolation_level", None),
    (PSYCOPG, "dialect", "_type_info_fetch", None),
    (ASYNCPG, "adapter", "_transaction _handle_exception _isolation_setting _prepare", None),
    (ASYNCPG, "adapter", "_prepared_statement_cache _prepared_statement_name_func", None),
    (["asyncpg", "aiomysql"], "adapter", "_terminate_force_close", "sqlalchemy 2.0.44"),
    (["aiosqlite"], "adapter", "_terminate_force_close", "sqlalchemy 2.0.46"),
    (PSYCOPG, "raw", "_tpc _pipeline _prepared _num_transactions _get_tx_start_command", None),
    (PSYCOPG, "raw", "_autocommit _isolation_level _read_only _deferrable", None),
    (PSYCOPG, "raw", "_notifies_backlog", "psycopg 3.2.4"),
    (PSYCOPG, "raw._prepared", "_names", None),
    (PSYCOPG, "raw._prepared", "_to_flush", "psycopg 3.2"),
    (PSYCOPG, "raw._prepared", "clear maybe_add_to_cache validate maintain_gen", "psycopg 3.2"),
    (PSYCOPG, "raw.cursor_factory", "_convert_query", None),
    (PSYCOPG, "raw.server_cursor_factory", "_convert_query", None),
    (PSYCOPG, "raw.cursor_factory", "_execute_gen _start_query _query_cls", "psycopg 3.2"),
    (PSYCOPG, "raw.cursor_factory", "_get_prepared _execute_send _send_prepare", "psycopg 3.2"),
    (PSYCOPG, "raw.cursor_factory", "_send_query_prepared _check_results", "psycopg 3.2"),
    (PSYCOPG, "raw.cursor_factory", "_set_results", "psycopg 3.2"),
    (ASYNCPG, "raw", "_transport _listeners", None),
    (ASYNCPG, "raw", "_stmt_cache_enabled", "asyncpg 0.29"),
    (["pg8000"], "raw", "_usock _in_transaction _xid _backend_key_data", None),
    (["pymysql"], "raw", "_sock _read_timeout", None),
    (["aiomysql"], "raw", "_writer", None),
    (["aiosqlite"], "raw", "_connection", None),
]
# These are no attributes, so each has a test of its own below.
TESTED_APART = {"_dispatch", "_AsyncIoGreenlet"}
# What looks like a private name of SQLAlchemy or a driver, but isn't one.
PYTHONS = {"_active", "_at_fork_reinit", "_delete", "_get_running_loop", "_getframe", "_is_owned"}
PYTHONS |= {"_log_destroy_pending", "_signal", "_thread", "_socket", "_current_frames"}
OURS = {"_file", "_running", "_seconds", "_smartpool_hook", "_timeout"}


def objects(connection):
    pool, fairy = connection.engine.pool, connection.connection
    return {
        "base": sqlalchemy.pool.base,
        "pool": pool,
        "fairy": fairy,
        "record": fairy._connection_record,
        "listeners": pool.dispatch.connect,
        "connection": connection,
        "dialect": connection.dialect,
        "adapter": fairy.dbapi_connection,
        "raw": fairy.driver_connection,
    }


@on(EVERY)
def test_each_name_exists(rig):
    missing = []
    with rig.engine(poolclass=None).connect() as connection:
        for rigs, path, names, release in NAMES:
            if rig.name in rigs and not (release and is_older(*release.split())):
                root, _, step = path.partition(".")
                owner = objects(connection)[root]
                owner = getattr(owner, step) if step else owner
                missing += [f"{path}.{name}" for name in names.split() if not hasattr(owner, name)]

    assert missing == []


def test_the_private_arguments_exist():
    on_error = sqlalchemy.Connection._handle_dbapi_exception_noconnection

    assert "_dispatch" in inspect.signature(sqlalchemy.Pool).parameters
    assert "_checkin" in inspect.signature(sqlalchemy.Pool._invalidate).parameters
    assert {"is_disconnect", "invalidate_pool_on_disconnect", "is_pre_ping"} <= set(
        inspect.signature(on_error).parameters
    )


@on(["aiosqlite"])
def test_the_bridges_greenlet_has_its_name(rig):
    from greenlet import getcurrent

    assert type(await_only(greenlet_spawn(getcurrent))).__name__ == "_AsyncIoGreenlet"


@pytest.mark.parametrize("wrapping", ["once", "named"])
def test_the_closures_that_are_taken_apart_have_their_variables(wrapping):
    pool = sqlalchemy.create_engine("sqlite://").pool
    event.listen(pool, "connect", lambda *args, **kwargs: None, **{wrapping: True})
    variables = set(pool._creator.__code__.co_freevars)

    assert pool._creator.__module__ == "sqlalchemy.engine.create"
    assert {"dialect", "cparams"} <= variables
    assert {"cargs", "cargs_tup"} & variables
    assert "fn" in pool.dispatch.connect.listeners[-1].__code__.co_freevars


def private(names):
    return {name for name in names if re.fullmatch(r"_[A-Za-z]\w*", name)}


def mentioned(tree):
    """Attributes, imports, keyword arguments, and strings, which `getattr` may be given."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Attribute):
            yield node.attr
        elif isinstance(node, ast.Constant) and isinstance(node.value, str):
            yield node.value
        elif isinstance(node, ast.keyword):
            yield node.arg or ""
        elif isinstance(node, ast.alias):
            yield from node.name.split(".")
        elif isinstance(node, ast.ImportFrom):
            yield from (node.module or "").split(".")


def defined(tree):
    """What classes give themselves: methods, class variables and attributes set on `self`."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store):
            if ast.unparse(node.value) in ("self", "cls"):
                yield node.attr
        elif isinstance(node, ast.ClassDef):
            for member in node.body:
                if isinstance(member, ast.FunctionDef | ast.AsyncFunctionDef):
                    yield member.name
                elif isinstance(member, ast.Assign | ast.AnnAssign):
                    names = (part for part in ast.walk(member) if isinstance(part, ast.Name))
                    yield from (name.id for name in names if isinstance(name.ctx, ast.Store))


def used_by_the_package():
    """A file's private names are its own only if it defines them, and overrides nothing so."""
    import psycopg

    trees = [ast.parse(path.read_text()) for path in PACKAGE.rglob("*.py")]
    used = {name for tree in trees for name in set(mentioned(tree)) - set(defined(tree))}

    with sqlalchemy.create_engine("sqlite://", poolclass=sqlalchemy.QueuePool).connect() as stock:
        parts = objects(stock)
        inherited = {
            PoolBase.__name__: [sqlalchemy.Pool, sqlalchemy.NullPool(lambda: None)],
            "SmartPool": [sqlalchemy.Pool, sqlalchemy.NullPool(lambda: None)],
            Lease.__name__: [parts["fairy"]],
            Record.__name__: [parts["record"]],
            "Pipelined": [psycopg.Cursor],
            "AsyncPipelined": [psycopg.AsyncCursor],
        }
        classes = [node for t in trees for node in ast.walk(t) if isinstance(node, ast.ClassDef)]
        assert inherited.keys() <= {node.name for node in classes}
        for node in classes:
            for base in inherited.get(node.name, []):
                used |= {name for name in defined(node) if hasattr(base, name)}
    # `PoolBase` declares hooks that other files call. Its logger's name overrides nothing, but
    # SQLAlchemy looks for one on every class that logs.
    shared = {name for node in classes if node.name == "PoolBase" for name in defined(node)}
    theirs = shared & {*dir(sqlalchemy.Pool), *dir(sqlalchemy.Connection)}
    return private((used - shared) | theirs)


def test_the_list_has_exactly_the_names_that_the_package_uses():
    listed = private(name for _, _, names, _ in NAMES for name in names.split()) | TESTED_APART

    assert used_by_the_package() - PYTHONS - OURS == listed
