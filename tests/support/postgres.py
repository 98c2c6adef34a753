"""A throwaway Postgres: in a container if Docker answers, else from the machine's binaries."""

import os
import secrets
import sys

import psycopg
from sqlalchemy import URL

from sqla_smartpool.cli.outcome import CommandError
from sqla_smartpool.cli.throwaway import postgres as throwaway
from sqla_smartpool.cli.throwaway.install import install_postgres
from tests.support.container import Container, docker_answers
from tests.support.server import Database, Server
from tests.support.tls import client_context, server_pem
from tests.support.versions import is_older
from tests.support.waiting import eventually

DEFAULT_IMAGE = "postgres:17"
TLS_PARAMETER = {"psycopg": "sslmode", "psycopg2": "sslmode", "asyncpg": "ssl", "pg8000": None}


def install_if_needed():
    if not throwaway.is_installed() and not docker_answers():
        try:
            install_postgres()
        except CommandError as error:
            sys.exit(f"No Docker engine answers, and {error}")


class Postgres(Server):
    """`Postgres(max_connections=10)`: SCRAM passwords on loopback, with or without TLS."""

    user = throwaway.SUPERUSER
    _connect_error = psycopg.OperationalError

    def url(
        self, driver="psycopg", *, tls=False, port=None, user=None, password=None, database=None
    ):
        """The superuser's URL by default. pg8000 needs `connect_args` too, with TLS or without."""
        parameter = TLS_PARAMETER[driver]
        return URL.create(
            f"postgresql+{driver}",
            username=user or self.user,
            password=self.password if password is None else password,
            host=self.host,
            port=port or self.port,
            database=database or "postgres",
            query={parameter: "require" if tls else "disable"} if parameter else {},
        )

    def connect_args(self, driver="psycopg", tls=False):
        """What a URL can't say: pg8000 uses TLS wherever it's offered, unless told otherwise."""
        if driver != "pg8000":
            return {}
        if is_older("pg8000", "1.31"):  # It uses TLS only if asked, and checks the certificate.
            return {"ssl_context": client_context()} if tls else {}
        return {"ssl_context": tls}

    def database(self, connection_limit=None):
        return PostgresDatabase(self, connection_limit)

    def _connect(self, database):
        return psycopg.connect(
            host=self.host,
            port=self.port,
            user=self.user,
            password=self.password,
            dbname=database or "postgres",
            sslmode="disable",
            # Stay able to undo it, when a test has made the server read-only.
            options="-c default_transaction_read_only=off",
            autocommit=True,
            cursor_factory=psycopg.ClientCursor,
        )

    def _set_up(self, settings):
        self.password = secrets.token_hex(12)
        if docker_answers():
            self._runner = Container(
                os.environ.get("SMARTPOOL_TEST_IMAGE") or DEFAULT_IMAGE,
                throwaway.server_command(settings),
                throwaway.FAST_SHUTDOWN,
                env={"POSTGRES_PASSWORD": self.password},
                inner_port=5432,
                port=self.port,
            )
        else:
            self._runner = throwaway.create_cluster(self.port, self.password, settings)
        self.start()
        if "ssl" not in settings:
            self._enable_tls()

    def _enable_tls(self):
        # The server writes its own key, so the file has the owner it insists on in any image.
        self.sql(
            "COPY (SELECT unnest(%s::text[])) TO PROGRAM 'umask 077; tee server.crt >server.key'",
            [server_pem().splitlines()],
        )
        self.sql("ALTER SYSTEM SET ssl = on")
        self.sql("SELECT pg_reload_conf()")
        eventually(lambda: self.sql("SHOW ssl") == [("on",)])


class PostgresDatabase(Database):
    _BACKENDS = """
        SELECT pid FROM pg_stat_activity WHERE usename = %s AND backend_type = 'client backend'
    """

    def __init__(self, server, connection_limit):
        super().__init__(server)
        server.sql(
            f"CREATE ROLE {self.user} LOGIN PASSWORD %s CONNECTION LIMIT %s",
            [self.password, -1 if connection_limit is None else connection_limit],
        )
        server.sql(f"CREATE DATABASE {self.name} OWNER {self.user}")
        # So that the owner can use the tables that a test makes with `sql()`.
        self.sql(
            f"ALTER DEFAULT PRIVILEGES GRANT ALL ON TABLES TO {self.user};"
            f"ALTER DEFAULT PRIVILEGES GRANT ALL ON SEQUENCES TO {self.user}"
        )

    def drop(self):
        # Lock the role out first, or a pool that is still alive could reconnect in between.
        self.server.sql(f"ALTER ROLE {self.user} NOLOGIN")
        self.server.sql(f"DROP DATABASE IF EXISTS {self.name} WITH (FORCE)")

    def _kill(self, pids):
        self.server.sql("SELECT pg_terminate_backend(unnest(%s::int[]))", [list(pids)])
