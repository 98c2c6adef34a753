"""Every other use of SQLAlchemy's private names, and what differs between its versions."""

from __future__ import annotations

import asyncio
import inspect
import threading
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from sqlalchemy import exc
from sqlalchemy.engine import URL, Connection, Dialect
from sqlalchemy.engine.default import DefaultDialect
from sqlalchemy.pool import ConnectionPoolEntry, Pool

from sqla_smartpool.runtime.loops import AnyLoopLock

if TYPE_CHECKING:
    from sqla_smartpool.sqla.record import Record

# The arguments of `Pool` that are not options.
BASE_ARGUMENTS = ("dialect", "events", "_dispatch")


def dialect_of(pool: Pool) -> Any:
    """A standalone pool has a stub that can only commit, roll back and close."""
    return pool._dialect


def inheritance(pool: Pool) -> dict[str, Any]:
    """The constructor arguments that give a new pool this one's factory, dialect and listeners."""
    return {"creator": pool._creator, "dialect": pool._dialect, "_dispatch": pool.dispatch}


def query_of(url: URL) -> dict[str, tuple[str, ...]]:
    """Each parameter's values. The URL's own property for this raises on older versions."""
    return {key: (v,) if isinstance(v, str) else tuple(v) for key, v in url.query.items()}


def is_sqlalchemys(function: object) -> bool:
    return str(getattr(function, "__module__", "")).startswith("sqlalchemy.")


def stock_rollback(dialect: Any) -> object:
    """What the dialect's `do_rollback` equals, unless someone has overridden or patched it."""
    return DefaultDialect.do_rollback.__get__(dialect)


@dataclass(frozen=True, slots=True)
class Arguments:
    """What the driver's `connect` is called with. They hold the password."""

    args: list[Any]
    params: dict[str, Any]

    def __repr__(self) -> str:
        return "<Arguments>"


class Factory:
    """A pool's way to connect. The one that `create_engine` makes is taken apart, so that its
    `do_connect` listeners can run in one thread and the driver's `connect` in another."""

    def __init__(self, pool: Pool) -> None:
        self._pool = pool
        creator: Any = pool._creator
        self.creator = creator
        self._parts: dict[str, Any] = {}
        if getattr(creator, "__module__", None) == "sqlalchemy.engine.create":
            cells = (cell.cell_contents for cell in creator.__closure__ or ())
            self._parts = dict(zip(creator.__code__.co_freevars, cells, strict=True))

    @property
    def is_stock(self) -> bool:
        """False for the user's own `creator`."""
        return "cparams" in self._parts and self._pool._creator is self.creator

    @property
    def params(self) -> dict[str, Any]:
        return dict(self._parts.get("cparams", {}))

    @property
    def listeners(self) -> list[Callable[..., Any]]:
        return list(self._parts["dialect"].dispatch.do_connect) if self.is_stock else []

    def begin(self, record: Record) -> Arguments | None:
        """Run the user's part of a connect. None if that has made the connection itself."""
        if not self.is_stock:
            record.raw_connection = self._pool._invoke_creator(record)
            return None
        parts = self._parts
        if "cargs" in parts:  # Older versions let the listeners' changes last.
            args, params = parts["cargs"], parts["cparams"]
        else:
            args, params = list(parts["cargs_tup"]), self.params
        for listener in self.listeners:
            record.raw_connection = listener(parts["dialect"], record, args, params)
            if record.raw_connection is not None:
                return None
        return Arguments(list(args), dict(params))

    def connect(self, record: Record, args: list[Any], params: dict[str, Any]) -> None:
        record.raw_connection = self._parts["dialect"].connect(*args, **params)


class Listeners:
    """Live views of the listeners on a pool and on its classes. Testing one costs no call."""

    def __init__(self, pool: Pool) -> None:
        def views(event: Any) -> tuple[deque[Any], deque[Any]]:
            collection = event.for_modify(pool.dispatch)
            return collection.listeners, collection.parent_listeners

        self.connect, self.class_connect = views(pool.dispatch.connect)
        self.checkout, self.class_checkout = views(pool.dispatch.checkout)
        self.reset, self.class_reset = views(pool.dispatch.reset)
        self.checkin, self.class_checkin = views(pool.dispatch.checkin)
        self._first_connect = views(pool.dispatch.first_connect)
        self.note_connect_listeners()

    def note_connect_listeners(self) -> None:
        self.noted = [*self.connect, *self.class_connect]

    def users_at_connect(self) -> list[Callable[..., Any]]:
        """The `connect` and `first_connect` listeners that are not SQLAlchemy's own."""
        groups = self.connect, self.class_connect, *self._first_connect
        listeners = (_unwrap(listener) for group in groups for listener in group.copy())
        return [listener for listener in listeners if not is_sqlalchemys(listener)]


def _unwrap(listener: Any) -> Any:
    """`once=True` and `named=True` put a function of SQLAlchemy's around the user's."""
    while is_sqlalchemys(listener) and "fn" in listener.__code__.co_freevars:
        listener = listener.__closure__[listener.__code__.co_freevars.index("fn")].cell_contents
    return listener


def run_connect_listeners(pool: Pool, connection: Any, record: ConnectionPoolEntry) -> None:
    dispatch: Any = pool.dispatch
    if pool._dialect.is_async:
        vars(pool._dialect).setdefault("initialize", _initialize)
    if dispatch.first_connect:
        dispatch.first_connect.for_modify(dispatch).exec_once_unless_exception(connection, record)
    dispatch.connect.for_modify(dispatch)._exec_w_sync_on_first_run(connection, record)


def _initialize(connection: Connection) -> None:
    """Older versions roll back after a cancelled first connect, unless it has been invalidated.
    The rollback's error would hide the cancellation, and the pool would connect again."""
    try:
        type(connection.dialect).initialize(connection.dialect, connection)
    except asyncio.CancelledError:
        connection.invalidate()
        raise


def renew_listener_locks(pool: Pool) -> None:
    """The first connect's listeners run under a lock. A fork can leave it held, and on an async
    engine it belongs to one loop."""
    dispatch: Any = pool.dispatch
    for event in (dispatch.connect, dispatch.first_connect):
        lock = AnyLoopLock() if pool._dialect.is_async else threading.Lock()
        event.for_modify(dispatch)._exec_once_mutex = lock


def is_still_disconnect(dialect: Dialect, error: BaseException) -> bool:
    """Show the `handle_error` listeners a failed ping. One may say that it is no disconnect."""
    traceback = error.__traceback__
    try:
        Connection._handle_dbapi_exception_noconnection(
            error,
            dialect,
            is_disconnect=True,
            invalidate_pool_on_disconnect=False,
            is_pre_ping=True,
        )
    except exc.DBAPIError as wrapped:
        wrapped.__traceback__ = None  # It is part of a cycle that holds the caller's frames.
        error.__traceback__ = traceback
        return wrapped.connection_invalidated


def force_close(async_adapter: Any) -> None:
    if hasattr(async_adapter, "_terminate_force_close"):
        async_adapter._terminate_force_close()
        return
    # Older adapters lack it. These are what it calls on asyncpg, aiosqlite and the MySQL drivers.
    raw = async_adapter.driver_connection
    for name in ("terminate", "stop", "close"):
        if hasattr(raw, name) and not inspect.iscoroutinefunction(getattr(raw, name)):
            getattr(raw, name)()
            return


def ping_aiomysql(adapter: Any) -> bool:
    """Beside a new PyMySQL, some versions of the dialect leave out the argument, and fail."""
    adapter.ping(False)  # Don't reconnect.
    return True


def avoid_setup_transactions(dialect: Any, connection: Any) -> None:
    """Both psycopgs look hstore up in a transaction, which statement pooling refuses."""
    if dialect._on_connect_isolation_level == "AUTOCOMMIT":
        dialect.set_isolation_level(connection, "AUTOCOMMIT")
        if dialect.driver == "psycopg":
            dialect._type_info_fetch = _fetch_type_info


def _fetch_type_info(connection: Any, name: str) -> Any:
    from psycopg.types import TypeInfo

    query = "SELECT oid, typarray FROM pg_type WHERE oid = to_regtype(%s)"
    row = connection.exec_driver_sql(query, (name,)).first()
    return row and TypeInfo(name, *row)


def asyncpg_in_transaction(asyncpg_adapter: Any) -> bool:
    return asyncpg_adapter._transaction is not None


def raise_as_dbapi_error(asyncpg_adapter: Any, error: Exception) -> None:
    asyncpg_adapter._handle_exception(error)


ASYNCPG_SWITCHES = ("isolation_level", "_isolation_setting", "readonly", "deferrable")
ASYNCPG_STATEMENT_METHOD = "_prepare"  # The adapter's, which is called for cached statements too.


def drop_statement_cache(asyncpg_adapter: Any) -> None:
    asyncpg_adapter._prepared_statement_cache = None


def use_unnamed_statements(asyncpg_adapter: Any) -> None:
    asyncpg_adapter._prepared_statement_name_func = lambda: ""
