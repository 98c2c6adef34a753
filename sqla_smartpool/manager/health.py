"""Whether a connection still works: a free look at its socket, and a ping when in doubt."""

from __future__ import annotations

import inspect

from sqlalchemy.engine import Dialect
from sqlalchemy.util import await_only

from sqla_smartpool.core.slot import Slot
from sqla_smartpool.manager.connector import Connector
from sqla_smartpool.options import Options
from sqla_smartpool.runtime.interrupts import raise_if_interrupted
from sqla_smartpool.runtime.sockets import Socket, poller
from sqla_smartpool.sqla.compat import Record


class Liveness:
    def __init__(self, connector: Connector, options: Options) -> None:
        self._connector = connector
        self._driver = connector.driver
        self._custom_ping = options.pool_ping
        self._resets = options.pool_reset_on_return is not None
        self._ping_after = options.pool_ping_after
        self._trust_without_socket = options.pool_pre_ping is None
        self.can_ping = options.pool_ping is not None or isinstance(connector.dialect, Dialect)
        self.enabled = self.can_ping and options.pool_pre_ping is not False

    def needs_ping(self, slot: Slot, now: float) -> bool:
        if not self.enabled or slot.fresh:
            return False
        if slot.suspect or now - slot.heard_at >= self._ping_after:
            return True
        record = slot.record
        socket: Socket | None = record.socket
        if socket is None:
            return not self._trust_without_socket
        try:  # Readable doesn't mean dead: a NOTIFY does it too.
            return not self._driver.still_has(record.live, socket.fd) or socket.readable() != []
        except Exception as error:
            raise_if_interrupted(error)
            return True

    def is_stirring(self, slot: Slot) -> bool:
        """The same look, for a slot that a caller may take meanwhile."""
        socket = slot.record and slot.record.socket
        try:
            return bool(self.enabled and socket and (not socket.is_open() or poller(socket.fd)()))
        except (OSError, ValueError):
            return True

    def ping(self, record: Record) -> bool:
        """One round trip. It ends by the slot's deadline, when the socket is cut."""
        connector = self._connector
        try:
            if self._custom_ping is None:
                alive = connector.driver.ping(connector.dialect, record.live)
            else:
                alive = self._ping_users_way(record)
        except Exception as error:
            raise_if_interrupted(error)
            from_driver = isinstance(error, (connector.driver_error, OSError))
            if not (from_driver or self._custom_ping or record.slot.lost):
                raise
            connector.pool.logger.info("Ping of connection %r failed: %r", record.live, error)
            return False
        if alive and record.socket:
            connector.find_socket(record)  # Some drivers reconnect by themselves.
        return alive

    def _ping_users_way(self, record: Record) -> bool:
        assert self._custom_ping
        dialect = self._connector.dialect
        answer = self._custom_ping(record.live)
        if inspect.isawaitable(answer):
            answer = await_only(answer)
        if self._resets:  # It may have begun a transaction.
            dialect.do_rollback(record.live)
        return answer is None or bool(answer)
