"""SQLAlchemy's entry for one pooled connection, as listeners see it.

SQLAlchemy's own checkout reconnects in place, past any deadline or limit, and its return loses
the slot if a listener raises. So the pool drives its records itself, through this subclass, and
fires the same events in the same order.
"""

from __future__ import annotations

import socket
import time
from collections.abc import Callable
from os import getpid
from typing import TYPE_CHECKING, Any, NoReturn, Protocol

from sqlalchemy.pool import Pool, PoolResetState
from sqlalchemy.pool.base import _ConnectionRecord

from sqla_smartpool.core.slot import Reason, Slot
from sqla_smartpool.core.statements import Activity
from sqla_smartpool.errors import InheritedConnectionError
from sqla_smartpool.runtime.sockets import Socket
from sqla_smartpool.sqla import compat

if TYPE_CHECKING:  # The record carries these for the layers above, and never calls them.
    from sqla_smartpool.drivers.pipeline import Pipeline
    from sqla_smartpool.manager.session import Baseline


class Owner(Protocol):
    """What a record and its lease ask of the pool's manager."""

    pid: int

    @property
    def roll_back(self) -> Callable[[Record, Any], None]: ...

    def retire(self, slot: Slot, reason: Reason) -> None: ...
    def close_connection(self, record: Record) -> None: ...
    def on_statement_error(self, record: Record, error: BaseException) -> BaseException | None: ...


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


class Record(_ConnectionRecord):
    """Holds one connection at a time. It is reused, so `record_info` outlives a reconnect.

    Only whoever has its slot writes to it, so it needs no lock.
    """

    __slots__ = (
        "activity",
        "baseline",
        "driver_notes",
        "dup",
        "has_drivers_class",
        "invalidated",
        "owner",
        "pipeline",
        "pool",
        "raw_connection",
        "slot",
        "socket",
    )

    def __init__(self, pool: Pool, owner: Owner) -> None:
        super().__init__(pool, connect=False)
        self.pool = pool
        self.owner = owner

    def begin(self, slot: Slot) -> None:
        """Forget the last connection, before opening the next."""
        self.slot = slot
        # The driver's connection, from when it opens until it is really closed. Listeners see it
        # as `dbapi_connection`, which is set only between the `connect` and `close` events.
        self.raw_connection: Any = None
        self.socket: Socket | None = None
        self.dup: socket.socket | None = None  # Outlives the close, to see the server hang up.
        self.driver_notes: Any = None
        self.has_drivers_class = False  # As opposed to a class of the user's.
        self.invalidated = False
        self.activity = Activity()
        self.baseline: Baseline | None = None
        self.pipeline: Pipeline | None = None
        self.fairy_ref = None
        self.starttime = time.time()
        self.info.clear()

    @property
    def owes_reply(self) -> bool:
        return self.pipeline is not None and self.pipeline.owes_reply

    def run_connect_listeners(self) -> None:
        self.dbapi_connection = self.raw_connection
        compat.run_connect_listeners(self.pool, self.raw_connection, self)

    def invalidate(self, e: BaseException | None = None, soft: bool = False) -> None:
        if not soft:
            try:
                self.announce_invalid(e)
            finally:
                self.close()
        elif self._is_ours():
            self.owner.retire(self.slot, Reason.INVALIDATED)
            self.pool.logger.info(
                "Soft Invalidate connection %r (reason: %r)", self.raw_connection, e
            )
            self.pool.dispatch.soft_invalidate(self.raw_connection, self, e)

    def close(self) -> None:
        if self._is_ours():
            try:
                self.announce_close()
            finally:
                self.owner.close_connection(self)

    def announce_invalid(self, error: BaseException | None) -> None:
        if self._is_ours():
            self.owner.retire(self.slot, Reason.INVALIDATED)
            self.invalidated = True
            self.pool.logger.info(
                "Invalidate connection %r (reason: %r)", self.raw_connection, error
            )
            self.pool.dispatch.invalidate(self.raw_connection, self, error)

    def announce_close(self) -> None:
        """Tell the listeners. The connection itself is closed afterwards, perhaps by a worker."""
        if self._is_ours():
            self.owner.retire(self.slot, Reason.CLOSED)
            self.forget_settings()
            try:
                self.pool.dispatch.close(self.raw_connection, self)
            finally:
                self.dbapi_connection = None

    def announce_reset(self, transaction_was_reset: bool, *, usable: bool) -> None:
        state = PoolResetState(
            transaction_was_reset, terminate_only=not usable, asyncio_safe=usable
        )
        self.pool.dispatch.reset(self.dbapi_connection, self, state)

    def _is_ours(self) -> bool:
        return self.dbapi_connection is not None and self.owner.pid == getpid()

    def forget_settings(self) -> None:
        """They can't be undone on a connection that is leaving the pool."""
        self.finalize_callback.clear()

    def undo_settings(self) -> None:
        """Those that the holder made through SQLAlchemy, such as its isolation level."""
        while self.finalize_callback and self.dbapi_connection is not None:
            self.finalize_callback.pop()(self.dbapi_connection)

    def stand_in_after_fork(self) -> None:
        lease: Any = self.fairy_ref() if self.fairy_ref else None
        stand_in: Any = Inherited()
        self.dbapi_connection = stand_in
        if lease is not None:
            lease.dbapi_connection = stand_in
