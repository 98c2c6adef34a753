"""The only file that touches SQLAlchemy's private names.

SQLAlchemy's own checkout reconnects in place, past any deadline or limit, and its return loses
the slot if a listener raises. So the pool drives its records and proxies itself, through the
subclasses here, and fires the same events in the same order.
"""

from __future__ import annotations

import inspect
import socket
import threading
import traceback
import weakref
from collections.abc import Callable, Mapping, Sized
from os import getpid
from typing import Any, NoReturn, Protocol, cast

from sqlalchemy import exc
from sqlalchemy.engine import Connection, Dialect
from sqlalchemy.pool import Pool, PoolProxiedConnection, PoolResetState
from sqlalchemy.pool.base import _ConnectionFairy, _ConnectionRecord

from sqla_smartpool.core.slot import Slot
from sqla_smartpool.errors import InheritedConnectionError
from sqla_smartpool.options import NEVER
from sqla_smartpool.runtime.interrupts import raise_if_interrupted
from sqla_smartpool.runtime.loops import AnyLoopLock
from sqla_smartpool.runtime.sockets import Socket
from sqla_smartpool.runtime.threads import clock

# The arguments of `Pool` that are not options.
BASE_ARGUMENTS = ("dialect", "events", "_dispatch")


class PoolBase(Pool):
    """Turns `Pool`'s private hooks into calls on the subclass."""

    _sqla_logger_namespace = "sqlalchemy.pool.impl.SmartPool"

    def _check_in(self, lease: Lease, was_reset: bool) -> None:
        raise NotImplementedError

    def _on_dropped(self, ticket: object) -> None:
        raise NotImplementedError

    def _on_disconnect(self, slot: Slot | None) -> None:
        raise NotImplementedError

    def _on_new_dialect(self) -> None:
        raise NotImplementedError

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "_dialect":  # create_engine(pool=...) sets it after the pool is made.
            self._on_new_dialect()
        super().__setattr__(name, value)

    def _invalidate(
        self,
        connection: PoolProxiedConnection,
        exception: BaseException | None = None,
        _checkin: bool = True,
    ) -> None:
        self._on_disconnect(connection.slot if isinstance(connection, Lease) else None)
        if _checkin and connection.is_valid:
            connection.invalidate(exception)

    def _close_connection(self, connection: Any, *, terminate: bool = False) -> None:
        if not terminate:  # Otherwise a `connect` listener has raised, and the connector aborts.
            super()._close_connection(connection)

    def _should_wrap_creator(self, creator: Any) -> Any:
        create = super()._should_wrap_creator(creator)

        def create_and_adopt(record: Record) -> Any:
            record.live = create(record)
            record.keeper.adopt(record)
            return record.live

        return create_and_adopt


def dialect_of(pool: Pool) -> Any:
    """A standalone pool has a stub that can only commit, roll back and close."""
    return pool._dialect


def inheritance(pool: Pool) -> dict[str, Any]:
    """The constructor arguments that give a new pool this one's factory, dialect and listeners."""
    return {"creator": pool._creator, "dialect": pool._dialect, "_dispatch": pool.dispatch}


def connect_params(creator: Callable[..., Any]) -> Mapping[str, Any]:
    """What `create_engine` will pass to the driver. Empty for a factory of the user's."""
    if getattr(creator, "__module__", None) != "sqlalchemy.engine.create":
        return {}
    return cast(Mapping[str, Any], inspect.getclosurevars(creator).nonlocals["cparams"])


class Listeners:
    """Live views of the listeners on a pool and on its classes. Testing one costs no call."""

    def __init__(self, pool: Pool) -> None:
        def views(event: Any) -> tuple[Sized, Sized]:
            collection = event.for_modify(pool.dispatch)
            return collection.listeners, collection.parent_listeners

        self.connect, self.class_connect = views(pool.dispatch.connect)
        self.checkout, self.class_checkout = views(pool.dispatch.checkout)
        self.reset, self.class_reset = views(pool.dispatch.reset)
        self.checkin, self.class_checkin = views(pool.dispatch.checkin)


def renew_listener_locks(pool: Pool) -> None:
    """The first connect's listeners run under a lock. A fork can leave it held, and on an async
    engine it belongs to one loop."""
    dispatch: Any = pool.dispatch
    for event in (dispatch.connect, dispatch.first_connect):
        lock = AnyLoopLock() if pool._dialect.is_async else threading.Lock()
        event.for_modify(dispatch)._exec_once_mutex = lock


def dialect_ping(dialect: Dialect, connection: Any) -> bool:
    """As SQLAlchemy's pre-ping, which would swallow an interruption that the driver wrapped."""
    try:
        return dialect.do_ping(connection)
    except dialect.loaded_dbapi.Error as error:
        raise_if_interrupted(error)
        try:
            Connection._handle_dbapi_exception_noconnection(
                error,
                dialect,
                is_disconnect=dialect.is_disconnect(error, connection, None),
                invalidate_pool_on_disconnect=False,
                is_pre_ping=True,
            )
        except exc.StatementError as wrapped:
            traceback.clear_frames(wrapped.__traceback__)  # A cycle that holds the caller's frames.
        return False


def force_close(async_adapter: Any) -> None:
    async_adapter._terminate_force_close()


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


def drop_statement_cache(asyncpg_adapter: Any) -> None:
    asyncpg_adapter._prepared_statement_cache = None


def use_unnamed_statements(asyncpg_adapter: Any) -> None:
    asyncpg_adapter._prepared_statement_name_func = lambda: ""


class Inherited:
    """Stands in, in a forked child, for a connection that is its parent's."""

    def rollback(self) -> None:
        """The transaction is the parent's to end."""

    close = rollback

    def __getattr__(self, name: str) -> NoReturn:
        if name.startswith("__"):
            raise AttributeError(name)
        raise InheritedConnectionError(
            "This connection was checked out before a fork and belongs to the parent process. "
            "Check out a new one in the child."
        )


class Keeper(Protocol):
    """Whoever opens and closes a record's connection."""

    pid: int
    rollback_limit: float

    def adopt(self, record: Record) -> None: ...
    def hang_up(self, record: Record, *, in_job: bool = False) -> None: ...


class Record(_ConnectionRecord):
    """Holds one connection at a time. It is reused, so `record_info` outlives a reconnect."""

    slot: Slot

    def __init__(self, pool: Pool, keeper: Keeper) -> None:
        super().__init__(pool, connect=False)
        self.pool = pool
        self.keeper = keeper
        self.live: Any = None  # The driver's connection, until it is really closed.
        self.socket: Socket | None = None
        self.twin: socket.socket | None = None  # Outlives the close, to see the server hang up.
        self.params: Mapping[str, Any] = {}  # What the driver was given.
        self.added_params: Mapping[str, Any] = {}  # What the pool added to that.
        self.cancel_key: Any = None
        self.adopted = False
        self.invalidated = False
        self.files: dict[str, Any] = {}
        self.read_only = False

    def open(self) -> None:
        """Connect, and run the `connect` listeners."""
        self.adopted = self.invalidated = False
        self.get_connection()

    def invalidate(self, e: BaseException | None = None, soft: bool = False) -> None:
        connection, pool = self.dbapi_connection, self.pool
        if connection is None or self.keeper.pid != getpid():
            return
        self.slot.retire("invalidated")
        pool.logger.info(
            "%sInvalidate connection %r (reason: %r)", "Soft " if soft else "", connection, e
        )
        if soft:
            pool.dispatch.soft_invalidate(connection, self, e)
            return
        self.invalidated = True
        try:
            pool.dispatch.invalidate(connection, self, e)
        finally:
            self.close()

    def close(self) -> None:
        connection = self.dbapi_connection
        if connection is None or self.keeper.pid != getpid():
            return
        if self.slot.expires_at > clock():
            self.slot.retire("closed")
        self.forget_settings()
        try:
            self.pool.dispatch.close(connection, self)
        finally:
            self.dbapi_connection = None
            self.keeper.hang_up(self)

    def wipe(self) -> None:
        """Its connection is gone, and the next may be another slot's."""
        self.fairy_ref = self.socket = self.cancel_key = None
        self.params = self.added_params = {}

    def is_lent_to(self, ticket: object) -> bool:
        return self.fairy_ref is ticket

    def forget_settings(self) -> None:
        """They can't be undone on a connection that is leaving the pool."""
        self.finalize_callback.clear()

    def check_in(self, listeners: Listeners) -> None:
        """Undo the holder's settings, such as its isolation level, and tell the listeners."""
        was_detached, self.fairy_ref = self.fairy_ref is None, None
        if was_detached or not (
            self.finalize_callback or listeners.checkin or listeners.class_checkin
        ):
            return
        connection = self.dbapi_connection
        try:
            while self.finalize_callback and connection is not None:
                self.finalize_callback.pop()(connection)
        finally:
            self.pool.dispatch.checkin(connection, self)

    def disown(self) -> None:
        lease = self.fairy_ref() if self.fairy_ref else None
        self.dbapi_connection = cast(Any, Inherited())
        if lease is not None:
            lease.dbapi_connection = self.dbapi_connection


class Lease(_ConnectionFairy):
    """What a checkout returns. Its `ticket` marks what it holds, and reports its collection."""

    __slots__ = ("slot", "ticket")
    _pool: PoolBase

    def __init__(self, pool: PoolBase) -> None:
        self._pool = pool
        self._connection_record = None
        self.dbapi_connection: Any = None
        self.slot: Slot | None = None
        self.ticket: Any = weakref.ref(self, pool._on_dropped)

    def attach(self, slot: Slot) -> None:
        self.slot = slot
        self._connection_record = record = slot.record
        self.dbapi_connection = record.dbapi_connection
        record.fairy_ref = self.ticket

    def release(self) -> None:
        self.dbapi_connection = self._connection_record = self.slot = self.ticket = None

    def is_current(self) -> bool:
        """False after a fork, or once the pool has taken the connection back.

        The collector reports a lease before it runs the finalizers that may still use it.
        """
        slot = self.slot
        return slot is None or (slot.holder is self.ticket and slot.record.keeper.pid == getpid())

    def _usable(self) -> Any:
        if self.is_current():
            return self.dbapi_connection
        if self.slot and self.slot.record and self.slot.record.keeper.pid != getpid():
            return Inherited()
        raise exc.ResourceClosedError("This connection has gone back to the pool")

    def cursor(self, *args: Any, **kwargs: Any) -> Any:
        return self._usable().cursor(*args, **kwargs)

    def commit(self) -> None:
        self._usable().commit()

    def rollback(self) -> None:
        slot = self.slot
        if slot is None:
            self.dbapi_connection.rollback()
        elif self.is_current():
            try:
                slot.deadline = clock() + slot.record.keeper.rollback_limit
                self.dbapi_connection.rollback()
            finally:
                slot.deadline = NEVER

    def invalidate(self, e: BaseException | None = None, soft: bool = False) -> None:
        if self.is_current():
            super().invalidate(e, soft)
        elif not soft:
            self.release()

    def detach(self) -> None:
        slot, connection = self.slot, self._usable()
        if slot is None or isinstance(connection, Inherited):
            return
        record, info = slot.record, self.info.copy()
        record.fairy_ref = record.dbapi_connection = record.live = record.socket = None
        record.forget_settings()
        slot.retire("detached")
        try:
            self._pool._check_in(self, True)
        finally:
            self.dbapi_connection, self.__dict__["info"] = connection, info
        self._pool.dispatch.detach(connection, record)

    def close(self, transaction_reset: bool = False) -> None:
        if self.slot is not None:
            self._pool._check_in(self, transaction_reset)
        elif self.dbapi_connection is not None:
            self._close_detached(transaction_reset)

    _close_special = close

    def _checkin(self, transaction_was_reset: bool = False) -> None:
        self.close(transaction_was_reset)

    def _close_detached(self, transaction_was_reset: bool) -> None:
        pool, connection = self._pool, self.dbapi_connection
        self._echo = False
        try:
            self._reset(pool, transaction_was_reset, terminate_only=True, asyncio_safe=True)
        except Exception:
            pool.logger.error("Exception during reset or similar", exc_info=True)
        finally:
            self.release()
            pool.dispatch.close_detached(connection)
            pool._close_connection(connection)


def announce_reset(record: Record, transaction_was_reset: bool, *, usable: bool) -> None:
    state = PoolResetState(transaction_was_reset, terminate_only=not usable, asyncio_safe=usable)
    record.pool.dispatch.reset(record.dbapi_connection, record, state)
