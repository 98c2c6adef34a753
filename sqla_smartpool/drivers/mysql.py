"""The drivers for MySQL and MariaDB."""

from __future__ import annotations

import contextlib
from typing import Any

from sqla_smartpool.core.backoff import Failure
from sqla_smartpool.drivers.base import Driver, Params, address
from sqla_smartpool.sqla import compat
from sqla_smartpool.sqla.compat import Arguments

_FULL = (1040, 1203)
_SHUTTING_DOWN = 1053
_USER_LIMIT = 1226  # It names the limit: connections at once, or one of the hourly quotas.
_WENT_AWAY = (1152, 1158, 1159, 1160, 1161, 1184, 1927)
_CLIENT_ERRORS = range(2000, 3000)
_REFUSED_WRITE = (1290, 1792, 1836)


class MySQL(Driver):
    connects_on_worker = True
    read_only_query = "SELECT 1 FROM DUAL WHERE @@global.read_only OR @@global.innodb_read_only"
    nearly_full_query = """SHOW GLOBAL STATUS
        WHERE Variable_name = 'Threads_connected' AND Value >= 0.85 * @@global.max_connections"""

    def timeouts(self, arguments: Arguments, seconds: int) -> dict[str, Any]:
        params = arguments.params
        if params.keys() & {"read_default_file", "read_default_group"}:  # It may set timeouts.
            return {}
        return super().timeouts(arguments, max(seconds, params.get("connect_timeout") or 0))

    def classify(self, error: BaseException) -> Failure:
        code = error.args[0] if error.args else None
        if code in _FULL or (code == _USER_LIMIT and "max_user_connections" in str(error)):
            return Failure.FULL
        if code == _SHUTTING_DOWN:
            return Failure.STARTING
        from_server = isinstance(code, int) and code >= 1000 and code not in _CLIENT_ERRORS
        return Failure.LOGIN if from_server and code not in _WENT_AWAY else Failure.DOWN

    def is_refused_write(self, error: BaseException) -> bool:
        return bool(error.args) and error.args[0] in _REFUSED_WRITE

    def switches(self, connection: Any) -> tuple[Any, ...]:
        return (getattr(connection, "driver_connection", connection).get_autocommit(),)

    def restore_switches(self, connection: Any, saved: tuple[Any, ...]) -> None:
        connection.autocommit(*saved)

    def address(self, params: Params) -> str | None:
        return address(params.get("host", ""), params.get("port") or 3306)


class MySQLdb(MySQL):
    package, lowest_version = "MySQLdb", "2.1"

    def timeout_params(self) -> tuple[str, ...]:
        return ("connect_timeout",)

    def fileno(self, connection: Any) -> int:
        return int(connection.fileno())


class PyMySQL(MySQL):
    package, lowest_version = "pymysql", "1.0.2"

    def timeout_params(self) -> tuple[str, ...]:
        return ("read_timeout",)  # Its own connect_timeout misses the handshake.

    def clear_timeout(self, connection: Any, added: Params) -> None:
        if "read_timeout" in added:
            connection._read_timeout = None

    def fileno(self, connection: Any) -> int:
        return int(connection._sock.fileno())


class Aiomysql(MySQL):
    package, lowest_version = "aiomysql", "0.2"  # Before it, a refused login is error 2003.
    needs_cancelling = True

    def ping(self, dialect: Any, connection: Any) -> bool:
        return compat.ping_aiomysql(connection)

    def fileno(self, connection: Any) -> int:
        transport = connection.driver_connection._writer.transport
        return -1 if transport.is_closing() else int(transport.get_extra_info("socket").fileno())

    def abort(self, connection: Any) -> None:
        with contextlib.suppress(RuntimeError):  # On a closed loop, it takes two calls.
            connection.driver_connection.close()
        connection.driver_connection.close()
