"""What a checkout returns, and the hooks of `Pool` that SQLAlchemy calls behind the user's back."""

from __future__ import annotations

import sys
from os import getpid
from typing import Any

from sqlalchemy import exc
from sqlalchemy.pool import Pool, PoolProxiedConnection
from sqlalchemy.pool.base import _ConnectionFairy

from sqla_smartpool.core.slot import Reason, Slot, Ticket
from sqla_smartpool.sqla.record import Inherited, Record


class PoolBase(Pool):
    """Turns `Pool`'s private hooks into calls on the subclass."""

    _sqla_logger_namespace = "sqlalchemy.pool.impl.SmartPool"

    def _check_in(self, lease: Lease, was_reset: bool) -> None:
        raise NotImplementedError

    def _on_dropped(self, ticket: Ticket) -> None:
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
        record = connection.record if isinstance(connection, Lease) else None
        self._on_disconnect(record.slot if record else None)
        if _checkin and connection.is_valid:
            connection.invalidate(exception)


class Lease(_ConnectionFairy):
    """Its `ticket` marks the slot that it holds. `record` is None once it holds none."""

    __slots__ = ("_raw", "record", "ticket")
    _pool: PoolBase

    def __init__(self, pool: PoolBase) -> None:
        self._pool = pool
        self._connection_record = None
        self._raw: Any = None
        self.record: Record | None = None
        ticket = Ticket(self, pool._on_dropped)
        ticket.caller = ticket.site = None
        ticket.echo = ticket.returning = ticket.leak_reported = False
        self.ticket: Ticket | None = ticket

    def attach(self, record: Record) -> None:
        self.record = self._connection_record = record
        self._raw = record.dbapi_connection
        record.fairy_ref = self.ticket

    def release(self) -> None:
        self._raw = self._connection_record = self.record = self.ticket = None

    def is_current(self) -> bool:
        """False after a fork, or once the pool has taken the connection back.

        The collector reports a lease before it runs the finalizers that may still use it.
        """
        record = self.record
        return record is None or (
            record.slot.holder is self.ticket and record.owner.pid == getpid()
        )

    def _usable(self) -> Any:
        if self.is_current():
            return self._raw
        if self.record and self.record.owner.pid != getpid():
            return Inherited()
        raise exc.ResourceClosedError("This connection has gone back to the pool")

    # The pool can't see all that is done with the driver's own connection, so it notes who asks.

    def _expose(self) -> Any:
        asker = sys._getframe(2).f_globals.get("__name__", "")
        if (
            self.record
            and not asker.startswith(("sqlalchemy.", "sqla_smartpool."))
            and self.is_current()
        ):
            self.record.activity.expose()
        return self._raw

    @property
    def dbapi_connection(self) -> Any:
        return self._expose()

    @dbapi_connection.setter
    def dbapi_connection(self, connection: Any) -> None:
        self._raw = connection

    @property
    def driver_connection(self) -> Any:  # type: ignore[override]
        self._expose()
        return super().driver_connection

    def __getattr__(self, name: str) -> Any:
        return getattr(self._expose(), name)

    @property
    def is_valid(self) -> bool:
        return self._raw is not None

    def cursor(self, *args: Any, **kwargs: Any) -> Any:
        cursor = (self._raw if self.is_current() else self._usable()).cursor(*args, **kwargs)
        if self.record:
            activity = self.record.activity
            activity.used = True
            if not activity.watched:
                activity.note(None)
            elif args or kwargs:  # They may choose another class of cursor, or one that is held.
                self._expose()
        return cursor

    def commit(self) -> None:
        self._usable().commit()
        if self.record and self.record.activity.transaction_effects:
            self.record.activity.end_transaction(committed=True)

    def rollback(self) -> None:
        record = self.record
        if record is None:
            self._raw.rollback()
        elif self.is_current():
            record.owner.roll_back(record, self._raw)

    def invalidate(self, e: BaseException | None = None, soft: bool = False) -> None:
        if self.is_current():
            super().invalidate(e, soft)
        elif not soft:
            self.release()

    def detach(self) -> None:
        record, connection = self.record, self._usable()
        if record is None or isinstance(connection, Inherited):
            return
        info = self.info.copy()
        record.fairy_ref = record.dbapi_connection = record.raw_connection = record.socket = None
        record.forget_settings()
        record.owner.retire(record.slot, Reason.DETACHED)
        try:
            self._pool._check_in(self, True)
        finally:
            self._raw, self.__dict__["info"] = connection, info
        self._pool.dispatch.detach(connection, record)

    def close(self, transaction_reset: bool = False) -> None:
        if self.record is not None:
            self._pool._check_in(self, transaction_reset)
        elif self._raw is not None:
            self._close_detached(transaction_reset)

    _close_special = close

    def _checkin(self, transaction_was_reset: bool = False) -> None:
        self.close(transaction_was_reset)

    def _close_detached(self, transaction_was_reset: bool) -> None:
        pool, connection = self._pool, self._raw
        self._echo = False
        try:
            self._reset(pool, transaction_was_reset, terminate_only=True, asyncio_safe=True)
        except Exception:
            pool.logger.error("Exception during reset or similar", exc_info=True)
        finally:
            self.release()
            pool.dispatch.close_detached(connection)
            pool._close_connection(connection)
