"""What the pool can ask of a driver, with the answers for one that it doesn't know.

Methods take the DBAPI connection as SQLAlchemy sees it: for async drivers, its adapter.
"""

from __future__ import annotations

import contextlib
import re
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from sqla_smartpool.core.backoff import Failure
from sqla_smartpool.sqla import compat
from sqla_smartpool.sqla.compat import Arguments
from sqla_smartpool.sqla.record import Record

if TYPE_CHECKING:
    from sqla_smartpool.drivers.pipeline import Pipeline

Params = Mapping[str, Any]
Attempt = tuple[dict[str, Any], float]  # Parameters to add, and the time that they allow a host.
_LOOPBACK = re.compile(r"|localhost|127\.0\.0\.1|::1|/.*")


class Driver:
    """One that we don't know: it connects in the caller's thread and gets real pings."""

    package = ""  # The top-level module of its code.
    lowest_version = ""  # An older one is treated as a driver that we don't know.
    in_process = False
    connects_on_worker = False
    needs_cancelling = False  # It is async, and has no timeout that covers a whole connect.
    rolls_back_at_once = False  # So a slow rollback means a dead network.
    keeps_alive = True  # It turns TCP's keepalive on, unless the user says not to.
    nearly_full_query = ""  # It returns a row if this user has little room left on the server.
    switch_names: tuple[str, ...] = ()
    read_only_query = ""  # It returns a row if the server takes writes from nobody.

    # Connecting

    def timeout_params(self) -> tuple[str, ...]:
        """The parameters that bound a connect, in seconds."""
        return ()

    def timeouts(self, arguments: Arguments, seconds: int) -> dict[str, Any]:
        """The parameters to add, so that a connect which the pool has given up on ends too."""
        return {name: seconds for name in self.timeout_params() if name not in arguments.params}

    def failover_attempts(self, arguments: Arguments, seconds: float) -> list[Attempt]:
        """What to try in turn, so that a silent host leaves the next a part of `seconds`."""
        return []

    def name_program(self, arguments: Arguments, name: str) -> dict[str, Any]:
        """The parameters that tell the server who is connecting, unless the user's do."""
        return {}

    def clear_timeout(self, connection: Any, added: Params) -> None:
        """Undo those of the `added` timeouts that would also bound statements."""

    def address(self, params: Params) -> str | None:
        """The server, named alike for every driver that reaches it."""
        return address(params["host"], params.get("port", "")) if "host" in params else None

    def classify(self, error: BaseException) -> Failure:
        return Failure.DOWN

    def is_behind_pooler(self, connection: Any) -> bool:
        return False

    def carries_prepared_statements(self, connection: Any) -> bool:
        """Whether the pooler in between can be shown to."""
        return False

    def stop_preparing(self, connection: Any, params: Params) -> None:
        """Stop relying on one server session, unless the user's `params` say otherwise."""

    def take_notes(self, connection: Any) -> Any:
        """Whatever the methods that take `notes` will need, from a connection that is new."""

    # In use

    def fileno(self, connection: Any) -> int:
        """The socket's descriptor. Negative, or an error, when it has none or has closed it."""
        return -1

    def still_has(self, connection: Any, fd: int) -> bool:
        """False once the driver has closed or replaced its socket. Asked at every checkout."""
        return self.fileno(connection) == fd

    def needs_rollback(self, connection: Any) -> bool:
        """False only where the driver knows that a rollback would do nothing."""
        return True

    def in_transaction(self, connection: Any) -> bool:
        """Whether an error in one of the pool's own statements would spoil the user's work."""
        return False

    def ping(self, dialect: Any, connection: Any) -> bool:
        return bool(dialect.do_ping(connection))

    def query(self, connection: Any, sql: str) -> Sequence[Sequence[Any]]:
        """The rows of one of the pool's own statements. It leaves no new transaction open."""
        with contextlib.closing(connection.cursor()) as cursor:
            cursor.execute(sql)
            rows = cursor.fetchall() if cursor.description else []
        return [list(row.values()) if isinstance(row, Mapping) else row for row in rows]

    def has_rows(self, connection: Any, *statements: str) -> bool:
        """Run statements in one round trip. Only the last may return rows: True if it did."""
        return bool(self.query(connection, "\n;".join(statements)))

    def is_refused_write(self, error: BaseException) -> bool:
        return False

    def explain(self, error: BaseException, notes: Any) -> BaseException | None:
        """A clearer error, for one that the pool has caused."""
        return None

    def has_stale_plan(self, error: BaseException) -> bool:
        """Whether a table changed under a prepared statement, as it has for other connections."""
        return False

    def forget_plans(self, record: Record) -> None:
        """Have it drop its prepared statements before its next. Another thread may be using it."""

    # The session

    def switches(self, connection: Any) -> tuple[Any, ...]:
        """The driver's own state, such as autocommit."""
        return tuple([getattr(connection, name) for name in self.switch_names])

    def fingerprint(self, connection: Any) -> object:
        """Quick to take, as every return does. It differs if a switch does, or `is_watched`, or
        if a transaction may have outlasted the rollback."""
        return self.switches(connection)

    def restore_switches(self, connection: Any, saved: tuple[Any, ...]) -> None:
        for name, value in zip(self.switch_names, saved, strict=True):
            if getattr(connection, name) != value:
                setattr(connection, name, value)

    def watch(self, record: Record) -> bool:
        """Have its statements noted in its activity from now on. False if some may be missed."""
        return True  # Only a Postgres session is reset, so there is nothing to miss.

    def is_watched(self, connection: Any) -> bool:
        """Whether `watch` is still in effect. A holder can undo it."""
        return True

    def make_pipeline(self, record: Record, *, overlaps: bool) -> Pipeline | None:
        return None

    def forget_notifications(self, connection: Any) -> None:
        """The session has stopped listening, so what the driver keeps of that must go too."""

    # Ending

    def cancel_statement(self, connection: Any, notes: Any, timeout: float) -> None:
        """Before a close: don't leave the server running a statement, and holding its locks."""

    def abort(self, connection: Any) -> None:
        """Free an async connection without awaiting."""
        compat.force_close(connection)

    def inherit(self, connection: Any, notes: Any, *, in_use: bool) -> None:
        """Called in a forked child. `in_use` says that another thread of the parent had it."""

    def release_inherited(self) -> None:
        """Called before each connect, and by `dispose()`."""


class InProcess(Driver):
    in_process = True


def listed(value: Any) -> list[str]:
    """The hosts or ports of a parameter that may name several."""
    parts = value if isinstance(value, list | tuple) else str(value).split(",")
    return [str(part).strip() for part in parts]


def address(host: Any, port: Any) -> str:
    hosts = ["localhost" if _LOOPBACK.fullmatch(name.lower()) else name for name in listed(host)]
    return f"{','.join(hosts)}:{','.join(listed(port))}".lower()
