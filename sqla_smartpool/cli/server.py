"""What ``doctor`` reads from Postgres. It runs nothing but SELECT."""

from __future__ import annotations

import os
import time
from dataclasses import dataclass, field

from sqlalchemy import Engine

from sqla_smartpool.cli.database import round_trip_ms
from sqla_smartpool.drivers import driver_for

# An ordinary role sees no backend_type for other roles' sessions. Superusers are exempt from
# the limits of roles and databases.
_FACTS = """
    WITH others AS (
        SELECT usesysid, datid FROM pg_stat_activity
        WHERE pid <> pg_backend_pid() AND datid IS NOT NULL AND usesysid IS NOT NULL
          AND coalesce(backend_type, 'client backend') = 'client backend'
    )
    SELECT
        split_part(current_setting('server_version'), ' ', 1) AS version,
        current_setting('max_connections')::int AS max_connections,
        current_setting('superuser_reserved_connections')::int
            + coalesce(current_setting('reserved_connections', true)::int, 0) AS reserved,
        (SELECT count(*) FROM others) AS in_use,
        CASE WHEN NOT rolsuper AND rolconnlimit >= 0 THEN rolconnlimit END AS role_limit,
        (SELECT count(*) FROM others WHERE usesysid = r.oid) AS role_in_use,
        CASE WHEN NOT rolsuper AND datconnlimit >= 0 THEN datconnlimit END AS database_limit,
        (SELECT count(*) FROM others WHERE datid = d.oid) AS database_in_use,
        (SELECT nullif(setting::float8, 0) / 1000 FROM pg_settings
         WHERE name = 'idle_session_timeout') AS idle_session_timeout
    FROM pg_roles r, pg_database d
    WHERE rolname = session_user AND datname = current_database()
"""


@dataclass(frozen=True)
class Server:
    """The counts of what is in use leave out the connection that read them."""

    version: str
    max_connections: int
    reserved: int
    in_use: int
    role_limit: int | None
    role_in_use: int
    database_limit: int | None
    database_in_use: int
    idle_session_timeout: float | None
    behind_pooler: bool
    connect_ms: float
    round_trip_ms: float

    @property
    def free(self) -> int:
        """How many more connections this role can open, leaving the reserved ones alone."""
        limits = [
            (self.max_connections - self.reserved, self.in_use),
            (self.role_limit, self.role_in_use),
            (self.database_limit, self.database_in_use),
        ]
        return max(0, min(limit - used for limit, used in limits if limit is not None))


@dataclass(frozen=True)
class Login:
    """How libpq connected, given the URL, the environment, a service file and ``.pgpass``."""

    user: str
    password: str = field(repr=False)
    host: str
    port: int
    database: str
    uses_tls: bool
    parameters: dict[str, str] = field(repr=False)  # Only those that differ from the defaults.


def examine(engine: Engine) -> Server:
    engine.connect().close()  # the first connect also runs SQLAlchemy's own queries
    started = time.perf_counter()
    with engine.connect() as connection:
        connect_ms = round((time.perf_counter() - started) * 1000, 2)
        driver_connection = connection.connection.driver_connection
        assert driver_connection is not None
        driver_connection.prepare_threshold = None  # a pooler may not carry prepared statements
        return Server(
            **connection.exec_driver_sql(_FACTS).mappings().one(),
            behind_pooler=driver_for(engine.dialect).is_behind_pooler(driver_connection),
            connect_ms=connect_ms,
            round_trip_ms=round_trip_ms(connection),
        )


def read_login(engine: Engine) -> Login:
    with engine.connect() as connection:
        driver_connection = connection.connection.driver_connection
        assert driver_connection is not None
        info = driver_connection.info
        return Login(
            user=info.user,
            password=info.password,
            host=info.host,
            port=info.port,
            database=info.dbname,
            uses_tls=driver_connection.pgconn.ssl_in_use,
            parameters=_parameters(engine),
        )


def _parameters(engine: Engine) -> dict[str, str]:
    """Ask libpq itself, because psycopg tries hosts one by one and shows it only the current one.

    libpq reads a service file only when it starts to connect, so this starts and goes no further.
    """
    from psycopg import conninfo, pq  # Imported here, so that a missing driver is named first.

    known = {option.keyword.decode() for option in pq.Conninfo.get_defaults()}
    _, arguments = engine.dialect.create_connect_args(engine.url)
    given = conninfo.make_conninfo(**{k: v for k, v in arguments.items() if k in known})
    attempt = pq.PGconn.connect_start(given.encode())
    try:
        return {
            option.keyword.decode(): os.fsdecode(option.val)
            for option in attempt.info
            if option.val and option.val != option.compiled
        }
    finally:
        attempt.finish()
