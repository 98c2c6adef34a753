"""All that is particular to a driver. To add one, subclass and list it in `DRIVERS`.

Methods take the DBAPI connection as SQLAlchemy sees it: for async drivers, its adapter.
"""

from __future__ import annotations

import asyncio
import contextlib
import os
import re
from collections.abc import Mapping
from typing import Any

from sqlalchemy.util import await_only

from sqla_smartpool.core.backoff import Failure
from sqla_smartpool.runtime.interrupts import raise_if_interrupted
from sqla_smartpool.runtime.threads import THREADS
from sqla_smartpool.sqla import compat as internals

Params = Mapping[str, Any]
_LOOPBACK = re.compile(r"|localhost|127\.0\.0\.1|::1|/.*")


class Driver:
    """One that we don't know: it connects in the caller's thread and gets real pings."""

    in_process = False
    connects_on_worker = False
    rolls_back_at_once = False  # So a slow rollback means a dead network.

    def timeout_params(self) -> tuple[str, ...]:
        """The parameters that bound a connect, in seconds. Cancelling bounds an async one."""
        return ()

    def fileno(self, connection: Any) -> int:
        """The socket's descriptor. Negative, or an error, when it has none or has closed it."""
        return -1

    def still_has(self, connection: Any, fd: int) -> bool:
        """Whether `fd` is still its socket. Asked at every checkout."""
        return self.fileno(connection) == fd

    def needs_rollback(self, connection: Any) -> bool:
        """False only where the driver knows that a rollback would do nothing."""
        return True

    def ping(self, dialect: Any, connection: Any) -> bool:
        return internals.dialect_ping(dialect, connection)

    def classify(self, error: BaseException) -> Failure:
        return Failure.DOWN

    def is_read_only_server(self, error: BaseException) -> bool:
        return False

    def address(self, params: Params) -> str | None:
        """The server, named alike for every driver that reaches it."""
        return _address(params["host"], params.get("port", "")) if "host" in params else None

    def clear_timeout(self, connection: Any, added: Params) -> None:
        """Undo those of the `added` timeouts that would also bound statements."""

    def is_behind_pooler(self, connection: Any) -> bool:
        return False

    def wait_for_server(self, connection: Any) -> None:
        """A pooler lets a client in before it has a server connection for it."""

    def adapt_to_pooler(self, connection: Any, params: Params) -> None:
        """Stop relying on one server session, unless the user's `params` say otherwise."""

    def cancel_key(self, connection: Any) -> Any:
        """Whatever `cancel_statement` needs that the driver may have dropped by then."""

    def cancel_statement(self, connection: Any, key: Any, timeout: float) -> None:
        """Before a close: don't leave the server running a statement, and holding its locks."""

    def abort(self, connection: Any) -> None:
        """Free an async connection without awaiting."""
        internals.force_close(connection)


def _address(host: Any, port: Any) -> str:
    def listed(value: Any) -> list[str]:
        parts = value if isinstance(value, list | tuple) else str(value).split(",")
        return [str(part).strip().lower() for part in parts]

    hosts = ["localhost" if _LOOPBACK.fullmatch(name) else name for name in listed(host)]
    return f"{','.join(hosts)}:{','.join(listed(port))}"


class InProcess(Driver):
    in_process = True


class Postgres(Driver):
    connects_on_worker = True
    rolls_back_at_once = True

    # libpq gives no SQLSTATE on connect, and the server translates its messages.
    _BUSY = re.compile(
        r"too many (clients|connections)|connection slots are reserved|no more connections allowed"
        r"|database system is (starting up|in recovery|not (yet )?accepting|shutting down)"
        r"|zu viele Verbindungen|verbleibenden Verbindungen|Datenbanksystem startet"
        r"|demasiad[oa]s (clientes|conexiones)|conexiones restantes|está iniciándose"
        r"|trop de (clients|connexions)|connexions restants|données se lance"
        r"|tropp[ie] (client|connessioni)|rimanenti slot|si sta avviando"
        r"|för många (klienter|uppkopplingar)|resterande anslutningsslottar|startar upp"
        r"|слишком много (клиентов|подключений)|оставшиеся слоты|данных запускается"
        r"|забагато клієнтів|багато підключень|слоти підключень|даних запускається"
        r"|多すぎます|残りの接続スロット|起動処理中|太多|已保留的连接|系统启动中"
        r"|초과했습니다|남은 연결 슬롯|새로 가동 중"
    )
    _FATAL = re.compile(
        r"authentication failed|no password supplied|does not exist|no such (database|user)"
        r"|pg_hba\.conf|permission denied for database|not permitted to log in"
        r"|certificate verify failed|invalid (value|connection option)"
    )

    def sqlstate(self, error: BaseException) -> str | None:
        return getattr(error, "sqlstate", None) or getattr(error, "pgcode", None)

    def backend_pid(self, connection: Any) -> int:
        return int(connection.info.backend_pid)

    def classify(self, error: BaseException) -> Failure:
        state = self.sqlstate(error) or ""
        if state in ("53300", "57P03") or self._BUSY.search(str(error)):
            return Failure.BUSY
        if state.startswith(("28", "3D", "42", "22")) or self._FATAL.search(str(error)):
            return Failure.FATAL
        return Failure.DOWN

    def is_read_only_server(self, error: BaseException) -> bool:
        return self.sqlstate(error) == "25006"

    def address(self, params: Params) -> str | None:
        host = params.get("host") or params.get("hostaddr")
        if not host and (params.get("service") or params.get("dsn") or "PGSERVICE" in os.environ):
            return None
        host = host or os.environ.get("PGHOST") or os.environ.get("PGHOSTADDR", "")
        return _address(host, params.get("port") or os.environ.get("PGPORT", 5432))

    def is_behind_pooler(self, connection: Any) -> bool:
        """A pooler makes up the pid that it reports at login."""
        return self.backend_pid(connection) != self._ask_backend_pid(connection)

    def wait_for_server(self, connection: Any) -> None:
        self._ask_backend_pid(connection)

    def _ask_backend_pid(self, connection: Any) -> int:
        # Outside a transaction, unless the user's factory has begun one.
        switch = not connection.autocommit and not self.needs_rollback(connection)
        if switch:
            connection.autocommit = True
        with contextlib.closing(connection.cursor()) as cursor:
            cursor.execute("SELECT pg_backend_pid()")
            row = cursor.fetchone()
        if switch:
            connection.autocommit = False
        return int(next(iter(row.values() if isinstance(row, Mapping) else row)))


class Libpq(Postgres):
    def timeout_params(self) -> tuple[str, ...]:
        return () if "PGCONNECT_TIMEOUT" in os.environ else ("connect_timeout",)


class Psycopg2(Libpq):
    def fileno(self, connection: Any) -> int:
        return int(connection.fileno())

    def still_has(self, connection: Any, fd: int) -> bool:
        return not connection.closed

    def needs_rollback(self, connection: Any) -> bool:
        return bool(connection.status != 1 or connection.closed)  # 1 is STATUS_READY.


class Psycopg(Libpq):
    _ACTIVE = 1
    _EMPTY_QUERY = 0
    _WAKE_EVERY = 0.1

    def fileno(self, connection: Any) -> int:
        return int(self._pgconn(connection).socket)

    def still_has(self, connection: Any, fd: int) -> bool:
        return not connection.pgconn.status  # 0 is CONNECTION_OK.

    def needs_rollback(self, connection: Any) -> bool:
        return bool(connection.pgconn.transaction_status or connection._tpc or connection._pipeline)

    def ping(self, dialect: Any, connection: Any) -> bool:
        """An empty query. The dialect's is slower, and holds a cancellation up or swallows it."""
        from psycopg import generators

        pgconn = self._pgconn(connection)
        pgconn.send_query(b"")
        results = self._wait(generators.execute(pgconn), pgconn.socket)
        return [result.status for result in results] == [self._EMPTY_QUERY]

    def _pgconn(self, connection: Any) -> Any:
        return connection.pgconn

    def _wait(self, steps: Any, fd: int) -> Any:
        from psycopg import waiting

        return waiting.wait(steps, fd, self._WAKE_EVERY)

    def adapt_to_pooler(self, connection: Any, params: Params) -> None:
        if "prepare_threshold" not in params and connection.prepare_threshold == 5:
            connection.prepare_threshold = None

    def cancel_statement(self, connection: Any, key: Any, timeout: float) -> None:
        if connection.info.transaction_status == self._ACTIVE:
            connection.cancel_safe(timeout=timeout)


class AsyncPsycopg(Psycopg):
    def _pgconn(self, connection: Any) -> Any:
        return connection.driver_connection.pgconn

    def _wait(self, steps: Any, fd: int) -> Any:
        from psycopg import waiting

        return await_only(waiting.wait_async(steps, fd, self._WAKE_EVERY))

    def still_has(self, connection: Any, fd: int) -> bool:
        return super().still_has(connection.driver_connection, fd)

    def needs_rollback(self, connection: Any) -> bool:
        return super().needs_rollback(connection.driver_connection)

    def adapt_to_pooler(self, connection: Any, params: Params) -> None:
        super().adapt_to_pooler(connection.driver_connection, params)

    def cancel_key(self, connection: Any) -> Any:
        from psycopg import NotSupportedError

        try:
            return self._pgconn(connection).cancel_conn()
        except (AttributeError, NotSupportedError):  # Before psycopg 3.2 or libpq 17.
            return self._pgconn(connection).get_cancel()

    def cancel_statement(self, connection: Any, key: Any, timeout: float) -> None:
        from psycopg import Error, generators, waiting

        # Cancelled twice, as anyio does it, psycopg hangs up with the statement still running.
        if not (connection.closed or connection.info.transaction_status == self._ACTIVE):
            return

        def cancel_blocking() -> None:
            with contextlib.suppress(Error):
                key.cancel()

        if not hasattr(key, "start"):
            THREADS.spawn(cancel_blocking)
        else:
            key.start()
            sending = waiting.wait_conn_async(generators.cancel(key), self._WAKE_EVERY)
            await_only(asyncio.wait_for(sending, timeout))

    def abort(self, connection: Any) -> None:
        self._pgconn(connection).finish()


class Asyncpg(Postgres):
    def fileno(self, connection: Any) -> int:
        return int(connection.driver_connection._transport.get_extra_info("socket").fileno())

    def still_has(self, connection: Any, fd: int) -> bool:
        return not connection.driver_connection.is_closed()

    def needs_rollback(self, connection: Any) -> bool:
        return internals.asyncpg_in_transaction(connection)

    def ping(self, dialect: Any, connection: Any) -> bool:
        """One round trip where the dialect's takes three, and nothing is prepared."""
        try:
            await_only(connection.driver_connection.execute("SELECT 1"))
        except Exception as error:  # Its errors share no base class.
            raise_if_interrupted(error)
            return False
        return True

    def backend_pid(self, connection: Any) -> int:
        return int(connection.driver_connection.get_server_pid())

    def _ask_backend_pid(self, connection: Any) -> int:
        raw = connection.driver_connection
        statement = await_only(raw.prepare("SELECT pg_backend_pid()", name=""))
        return int(await_only(statement.fetchval()))

    def adapt_to_pooler(self, connection: Any, params: Params) -> None:
        if params.get("prepared_statement_cache_size"):
            return
        internals.drop_statement_cache(connection)
        if "statement_cache_size" not in params:
            with contextlib.suppress(AttributeError):  # Before 0.29.
                connection.driver_connection._stmt_cache_enabled = False
        if "prepared_statement_name_func" not in params:
            internals.use_unnamed_statements(connection)

    def abort(self, connection: Any) -> None:
        connection.driver_connection.terminate()


class Pg8000(Postgres):
    def timeout_params(self) -> tuple[str, ...]:
        return ("timeout",)

    def fileno(self, connection: Any) -> int:
        return int(connection._usock.fileno())

    def needs_rollback(self, connection: Any) -> bool:
        return bool(connection._in_transaction or connection._xid)

    def ping(self, dialect: Any, connection: Any) -> bool:
        """The dialect's would begin a transaction, and leave it open."""
        connection.execute_simple("SELECT 1")
        return True

    def clear_timeout(self, connection: Any, added: Params) -> None:
        if "timeout" in added:
            connection._usock.settimeout(None)

    def sqlstate(self, error: BaseException) -> str | None:
        fields = error.args[0] if error.args else None
        return fields.get("C") if isinstance(fields, dict) else None

    def backend_pid(self, connection: Any) -> int:
        return int.from_bytes(connection._backend_key_data[:4], "big", signed=True)


class MySQL(Driver):
    connects_on_worker = True

    _BUSY = (1040, 1053, 1203, 1226)
    _FATAL = (1044, 1045, 1049, 1130, 1698, 1862, 3118, 4151)
    _READ_ONLY = (1290, 1792, 1836)

    def classify(self, error: BaseException) -> Failure:
        code = error.args[0] if error.args else None
        if code in self._BUSY:
            return Failure.BUSY
        return Failure.FATAL if code in self._FATAL else Failure.DOWN

    def is_read_only_server(self, error: BaseException) -> bool:
        return bool(error.args) and error.args[0] in self._READ_ONLY

    def address(self, params: Params) -> str | None:
        return _address(params.get("host", ""), params.get("port") or 3306)


class MySQLdb(MySQL):
    def timeout_params(self) -> tuple[str, ...]:
        return ("connect_timeout",)

    def fileno(self, connection: Any) -> int:
        return int(connection.fileno())


class PyMySQL(MySQL):
    def timeout_params(self) -> tuple[str, ...]:
        return ("read_timeout",)  # Its own connect_timeout misses the handshake.

    def fileno(self, connection: Any) -> int:
        return int(connection._sock.fileno())

    def clear_timeout(self, connection: Any, added: Params) -> None:
        if "read_timeout" in added:
            connection._read_timeout = None


class Aiomysql(MySQL):
    def fileno(self, connection: Any) -> int:
        transport = connection.driver_connection._writer.transport
        return -1 if transport.is_closing() else int(transport.get_extra_info("socket").fileno())

    def abort(self, connection: Any) -> None:
        with contextlib.suppress(RuntimeError):  # On a closed loop, it takes two calls.
            connection.driver_connection.close()
        connection.driver_connection.close()


# By SQLAlchemy's name for the driver, and whether it is async.
DRIVERS: dict[tuple[str, bool], Driver] = {
    ("psycopg", False): Psycopg(),
    ("psycopg", True): AsyncPsycopg(),
    ("psycopg2", False): Psycopg2(),
    ("asyncpg", True): Asyncpg(),
    ("pg8000", False): Pg8000(),
    ("mysqldb", False): MySQLdb(),
    ("pymysql", False): PyMySQL(),
    ("aiomysql", True): Aiomysql(),
}


def driver_for(dialect: Any) -> Driver:
    if getattr(dialect, "name", None) in ("sqlite", "duckdb"):
        return InProcess()
    return DRIVERS.get((getattr(dialect, "driver", ""), dialect.is_async)) or Driver()
