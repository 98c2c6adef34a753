"""What all Postgres drivers share."""

from __future__ import annotations

import functools
import os
import re
import secrets
from collections.abc import Mapping, Sequence
from typing import Any

from sqla_smartpool.core.backoff import Failure
from sqla_smartpool.drivers import messages
from sqla_smartpool.drivers.base import Attempt, Driver, Params, address, listed
from sqla_smartpool.runtime.interrupts import raise_if_interrupted
from sqla_smartpool.sqla.compat import Arguments
from sqla_smartpool.sqla.record import Record

# libpq passes the server's words on as "SEVERITY:  message", once for each host that it tried.
_SERVER_SAID = re.compile(r"(?:\A|(?<=\S): )[^\s:]+:  (\S.*)")
_BY_SQLSTATE = {"53300": Failure.FULL, "57P03": Failure.STARTING}
_NETWORK_SQLSTATE = re.compile(r"08(?!P01)|57P")  # PgBouncer says 08P01 for everything.


@functools.cache
def _patterns() -> dict[Failure, re.Pattern[str]]:
    def any_of(by_language: Mapping[str, list[str]]) -> re.Pattern[str]:
        parts = (re.escape(part) for parts in by_language.values() for part in parts)
        return re.compile("|".join(parts), re.IGNORECASE)

    return {
        Failure.LOGIN: any_of(messages.LOGIN),
        Failure.FULL: any_of(messages.FULL),
        Failure.STARTING: any_of(messages.STARTING),
        Failure.DOWN: any_of(messages.DOWN),
        Failure.FATAL: any_of(messages.BAD_SETTING),
    }


def _judge(message: str, otherwise: Failure) -> Failure:
    return next((kind for kind, words in _patterns().items() if words.search(message)), otherwise)


class Postgres(Driver):
    connects_on_worker = True
    rolls_back_at_once = True
    switch_names: tuple[str, ...] = ("autocommit",)
    # A read-only mode that the session, its role or its URL asked for says nothing of the server.
    read_only_query = """
        SELECT 1 FROM pg_settings WHERE name = 'default_transaction_read_only' AND (
            pg_is_in_recovery()
            OR setting = 'on' AND source IN ('configuration file', 'command line')
        )"""
    nearly_full_query = """
        SELECT 1 FROM pg_roles AS role, pg_database AS base
        WHERE rolname = session_user AND datname = current_database() AND (
            (SELECT sum(numbackends) FROM pg_stat_database) >= 0.85 * (
                current_setting('max_connections')::int
                - current_setting('superuser_reserved_connections')::int
                - coalesce(current_setting('reserved_connections', true)::int, 0))
            OR NOT rolsuper AND (
                datconnlimit >= 0 AND pg_stat_get_db_numbackends(base.oid) >= 0.85 * datconnlimit
                OR rolconnlimit >= 0 AND 0.85 * rolconnlimit <= (
                    SELECT count(*) FROM pg_stat_activity WHERE usesysid = role.oid)))"""

    def name_program(self, arguments: Arguments, name: str) -> dict[str, Any]:
        given = [*arguments.args, *arguments.params.items(), os.environ.get("PGOPTIONS")]
        users_own = "application_name" in str(given) or "async_creator_fn" in arguments.params
        return {} if users_own else self.application_name(arguments.params, name)

    def application_name(self, params: Params, name: str) -> dict[str, Any]:
        return {}

    def sqlstate(self, error: BaseException) -> str | None:
        return getattr(error, "sqlstate", None) or getattr(error, "pgcode", None)

    def backend_pid(self, connection: Any) -> int:
        """As reported at login. 0 if it was not."""
        return int(connection.info.backend_pid)

    def classify(self, error: BaseException) -> Failure:
        if state := self.sqlstate(error):
            otherwise = Failure.DOWN if _NETWORK_SQLSTATE.match(state) else Failure.LOGIN
            return _BY_SQLSTATE.get(state) or _judge(str(error), otherwise)
        found = {_judge(said, Failure.LOGIN) for said in _SERVER_SAID.findall(str(error))}
        # With several hosts, one that refused the login outweighs the others.
        return next((kind for kind in Failure if kind in found), _judge(str(error), Failure.DOWN))

    def is_refused_write(self, error: BaseException) -> bool:
        return self.sqlstate(error) == "25006"

    def address(self, params: Params) -> str | None:
        host = params.get("host") or params.get("hostaddr")
        if not host and (params.get("service") or params.get("dsn") or "PGSERVICE" in os.environ):
            return None
        host = host or os.environ.get("PGHOST") or os.environ.get("PGHOSTADDR", "")
        return address(host, params.get("port") or os.environ.get("PGPORT", 5432))

    def watch(self, record: Record) -> bool:
        return False

    def in_transaction(self, connection: Any) -> bool:
        return self.needs_rollback(connection)

    def query(self, connection: Any, sql: str) -> Sequence[Sequence[Any]]:
        switch = not connection.autocommit and not self.needs_rollback(connection)
        if switch:
            connection.autocommit = True
        try:
            return super().query(connection, sql)
        finally:
            if switch and not getattr(connection, "closed", False):
                connection.autocommit = False

    def is_behind_pooler(self, connection: Any) -> bool:
        """A pooler makes up the pid that it reports at login, or reports none."""
        pid = self.backend_pid(connection)
        return self.has_rows(connection, f"SELECT 1 WHERE pg_backend_pid() <> {pid}")

    def carries_prepared_statements(self, connection: Any) -> bool:
        """A pooler that does gives each a name of its own on the server."""
        name = f"smartpool_{secrets.token_hex(8)}"
        is_renamed = f"SELECT 1 WHERE '{name}' NOT IN (SELECT name FROM pg_prepared_statements)"
        try:
            if self.has_rows_when_prepared(connection, name, is_renamed):
                return True
            self.has_rows(connection, f"DEALLOCATE {name}")
        except Exception as error:  # One step met another server connection than the last.
            raise_if_interrupted(error)
        return False

    def has_rows_when_prepared(self, connection: Any, name: str, sql: str) -> bool:
        """Only a driver that prepares statements by itself needs this."""
        raise NotImplementedError


class Libpq(Postgres):
    def application_name(self, params: Params, name: str) -> dict[str, Any]:
        return {"fallback_application_name": name}  # The environment or a service file wins.

    def timeouts(self, arguments: Arguments, seconds: int) -> dict[str, Any]:
        params, dsn = arguments.params, _dsn(arguments)
        users_own = any(
            name in params or name in dsn or f"PG{name.upper()}" in os.environ
            for name in ("connect_timeout", "service")  # A service file may have a timeout in it.
        )
        return {} if users_own else {"connect_timeout": seconds}

    def failover_attempts(self, arguments: Arguments, seconds: float) -> list[Attempt]:
        """libpq gives each host the whole of `connect_timeout`, which is at least 2."""
        params = arguments.params
        in_dsn = re.search(r"(?:\bhost=|://(?:[^@/]*@)?)([^/?\s]+)", _dsn(arguments))
        named = params.get("host") or params.get("hostaddr") or (in_dsn and in_dsn[1])
        hosts = listed(named or os.environ.get("PGHOST"))
        share = max(2, int(seconds / len(hosts)))
        return [({"connect_timeout": share}, share)] if hosts[1:] else []


def _dsn(arguments: Arguments) -> str:
    return " ".join(map(str, [*arguments.args, *map(arguments.params.get, ("dsn", "conninfo"))]))
