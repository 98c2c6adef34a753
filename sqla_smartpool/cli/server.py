"""What ``doctor`` reads from Postgres. It runs nothing but SELECT."""

from __future__ import annotations

import statistics
import time
from dataclasses import dataclass

from sqlalchemy import URL, Connection, Engine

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


def examine(engine: Engine) -> tuple[Server, URL]:
    """The server, and its URL as libpq completed it from the environment and ``.pgpass``."""
    engine.connect().close()  # the first connect also runs SQLAlchemy's own queries
    started = time.perf_counter()
    with engine.connect() as connection:
        connect_ms = _ms_since(started)
        driver_connection = connection.connection.driver_connection
        assert driver_connection is not None
        driver_connection.prepare_threshold = None  # a pooler may not carry prepared statements
        server = Server(
            **connection.exec_driver_sql(_FACTS).mappings().one(),
            behind_pooler=driver_for(engine.dialect).is_behind_pooler(driver_connection),
            connect_ms=connect_ms,
            round_trip_ms=statistics.median(_round_trip_ms(connection) for _ in range(5)),
        )
        info = driver_connection.info
        return server, engine.url.set(
            username=info.user,
            password=info.password,
            host=info.host,
            port=info.port,
            database=info.dbname,
        )


def _round_trip_ms(connection: Connection) -> float:
    started = time.perf_counter()
    connection.exec_driver_sql("SELECT 1")
    return _ms_since(started)


def _ms_since(started: float) -> float:
    return round((time.perf_counter() - started) * 1000, 2)
