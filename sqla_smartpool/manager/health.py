"""Whether a connection still works: a free look at its socket, and a ping when in doubt."""

from __future__ import annotations

import enum
import functools
import inspect
from collections.abc import Callable
from typing import TYPE_CHECKING

from sqlalchemy.engine import Dialect
from sqlalchemy.util import await_only

from sqla_smartpool.core.slot import CLOSING, FRESH, GOOD, IDLE, LOST, Deadline, Job, Reason, Slot
from sqla_smartpool.options import NEVER, Options
from sqla_smartpool.runtime import tcp
from sqla_smartpool.runtime.interrupts import raise_if_interrupted, was_sent_from_outside
from sqla_smartpool.runtime.threads import clock
from sqla_smartpool.sqla import compat
from sqla_smartpool.sqla.record import Record

if TYPE_CHECKING:
    from sqla_smartpool.manager.manager import PoolManager

# A wake-up that comes later than this shows that the process or its event loop was stalled.
STALL = 0.25
# After a stall, the server gets this much more time to answer.
GRACE = 1.0


class Step(enum.Enum):
    """What has to happen to a slot before a checkout can lend it."""

    REPLACE = enum.auto()
    PING = enum.auto()
    SET_UP = enum.auto()  # Its `connect` listeners have yet to run.


class HealthCheck:
    def __init__(self, manager: PoolManager, options: Options) -> None:
        self._manager, self._options = manager, options
        self._ledger, self._driver, self._dialect = manager.ledger, manager.driver, manager.dialect
        self._connector = manager.connector
        self._ping_after = options.pool_ping_after
        self.can_ping = options.pool_ping is not None or isinstance(manager.dialect, Dialect)
        may_send = options.pool_reset_on_return is not None
        self.can_survey = may_send and bool(manager.driver.nearly_full_query)
        self.enabled = self.can_ping and options.pool_pre_ping is not False

    def next_step(self, slot: Slot, record: Record, now: float) -> Step | None:
        """The one place that decides whether a slot may go out. None means that it may."""
        if slot.expires_at <= now and slot.is_spent(now):
            return Step.REPLACE
        if self.enabled and slot.health is not FRESH:
            if slot.health is not GOOD or now - slot.alive_at >= self._ping_after:
                return Step.PING
            socket = record.socket
            try:
                if socket is None:
                    if self._options.pool_pre_ping:
                        return Step.PING
                elif (pipeline := record.pipeline) and pipeline.owes_reply:
                    if socket.poll() and (not pipeline.collect_if_arrived() or socket.poll()):
                        return Step.PING
                elif not self._driver.still_has(record.raw_connection, socket.fd) or socket.poll():
                    return Step.PING  # Readable doesn't mean dead: a NOTIFY does it too.
            except Exception as error:
                raise_if_interrupted(error)
                return Step.PING
        return Step.SET_UP if record.dbapi_connection is None else None

    def poll_spares(self) -> None:
        """The same look at the socket, so that killed spares are replaced before a caller comes."""
        for slot in self._manager.locked(self._ledger.idle.copy) if self.enabled else ():
            record = slot.record
            if record and record.socket and record.socket.is_readable():
                self._manager.locked(self._ledger.suspect, slot)

    def check_idle(self, job: Job) -> None:
        """A background check. It retires a connection that fails."""
        if job.slot.record and job.slot.expires_at > clock():
            self.ping(job.slot.record, NEVER, self._survey if job.surveys else self._send_ping)

    def _survey(self, record: Record) -> bool:
        """A ping that asks how full the server is. If it nearly is, the connection leaves."""
        try:
            if self._driver.has_rows(record.raw_connection, self._driver.nearly_full_query):
                self._manager.retire(record.slot, Reason.SERVER_FULL)
        except Exception as error:
            raise_if_interrupted(error)
            if not self._send_ping(record):
                return False
            self.can_survey = False  # The connection works, so this server can't be asked.
        return True

    def cut_vanished(self) -> None:
        """End the calls that are sending to a peer that has gone. TCP's keepalive ends the rest."""
        seconds = self._options.pool_network_timeout
        for slot in self._manager.locked(self._ledger.slots.copy) if seconds < NEVER else ():
            socket = slot.record.socket if slot.record and slot.state is not IDLE else None
            if socket and socket.is_open() and tcp.has_vanished(socket.fd, seconds):
                self._manager.locked(self._ledger.lose, slot, Reason.TIMED_OUT)
                socket.shutdown()

    # Pings

    def ping(
        self, record: Record, give_up_at: float, send: Callable[[Record], bool] | None = None
    ) -> bool:
        """One round trip. At its deadline, the timer shuts the socket down."""
        slot, options, started = record.slot, self._options, clock()
        self._manager.locked(self._ledger.touch, slot)
        if_queued = -NEVER
        if self._connector.behind_pooler:  # A saturated pooler queues the ping.
            if_queued = give_up_at if give_up_at < NEVER else started + options.io_timeout
        if record.socket or isinstance(slot.holder, Job):  # Or nothing could cut it short.
            ends_at = min(started + options.pool_ping_timeout, give_up_at)
            self._manager.set_deadline(slot, Deadline(ends_at, if_queued))
        alive = (send or self._send_ping)(record)
        record.activity.clear()  # The ping is not the next holder's doing.

        now = clock()
        # A silence says nothing about the others if the ping was queued, or had hardly any time.
        fair_wait = min(options.pool_ping_timeout, (options.pool_timeout or NEVER) / 2)
        queued = -NEVER < if_queued <= now
        tells = slot.health is not LOST or (not queued and now - started >= fair_wait * 0.99)
        return self._manager.locked(
            self._ledger.pinged, slot, alive, started if tells else None, now
        )

    def _send_ping(self, record: Record) -> bool:
        manager, custom = self._manager, self._options.pool_ping
        try:
            if custom is None and record.pipeline and record.pipeline.has_rows([""]) is not None:
                alive = True
            elif custom is None:
                alive = self._driver.ping(self._dialect, record.raw_connection)
            else:
                answer = custom(record.raw_connection)
                answer = await_only(answer) if inspect.isawaitable(answer) else answer
                alive = answer is None or bool(answer)
            # The user's ping, or an unknown driver's, may have begun a transaction.
            if (
                alive
                and (custom or not self._driver.connects_on_worker)
                and self._options.pool_reset_on_return
            ):
                self._dialect.do_rollback(record.raw_connection)
        except Exception as error:
            raise_if_interrupted(error)
            was_cut = record.slot.health is LOST
            if isinstance(error, manager.driver_error):
                dead = custom or compat.is_still_disconnect(self._dialect, error) or was_cut
            else:
                by_user = custom and not was_sent_from_outside(error)
                dead = isinstance(error, OSError) or by_user or was_cut
            if not dead:
                raise
            manager.logger.info("Ping of connection %r failed: %r", record.raw_connection, error)
            return False
        if alive and record.socket:
            self._connector.find_socket(record)  # Some drivers reconnect by themselves.
        return alive

    # Deadlines

    def on_overdue(self, slot: Slot, deadline: Deadline) -> None:
        """I/O has passed its deadline. A blocked event loop is judged only once it runs again."""
        if slot.state is CLOSING:  # No reply is wanted, so there is nothing to judge.
            self._shut_down(slot, deadline)
        else:
            slot.runtime.after_ready_work(functools.partial(self._judge, slot, deadline))

    def _judge(self, slot: Slot, deadline: Deadline) -> None:
        """Tell a silent server from a slow client. A reply that has arrived is never cut off."""
        now, record = clock(), slot.record
        socket = record.socket if record else None
        if not slot.runtime.running:  # A caller can resume its loop. A job must not wait for that.
            patient_until = -NEVER if isinstance(slot.holder, Job) else now + GRACE
        elif now < deadline.if_queued and socket and socket.is_acknowledged():
            patient_until = deadline.if_queued
        elif now - deadline.at > STALL or (socket and socket.is_open() and socket.is_readable()):
            patient_until = now + GRACE
        else:
            patient_until = -NEVER
        if patient_until < now:
            self._shut_down(slot, deadline)
            return
        with self._manager.lock:
            if slot.deadline is deadline:
                self._manager.set_deadline(slot, Deadline(patient_until, deadline.if_queued))

    def _shut_down(self, slot: Slot, deadline: Deadline) -> None:
        with self._manager.lock:
            if slot.deadline is not deadline:
                return
            socket = slot.record.socket if slot.record else None
            self._manager.locked(self._ledger.time_out, slot, clock())
        if socket:
            socket.shutdown()
        self._manager.schedule_upkeep()
