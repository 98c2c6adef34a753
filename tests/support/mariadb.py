"""A throwaway MariaDB, from the machine's binaries."""

import contextlib
import secrets
import signal

import pymysql
from sqlalchemy import URL

from tests.support.process import LocalProcess
from tests.support.server import Database, Server
from tests.support.tls import client_context, server_pem
from tests.support.versions import is_older

DEFAULT_SETTINGS = {"innodb_flush_log_at_trx_commit": 0, "innodb_log_file_size": "8M"}


class MariaDB(Server):
    """`MariaDB(max_connections=10)`: passwords on loopback, with or without TLS."""

    user = "root"
    _connect_error = pymysql.OperationalError

    def url(
        self, driver="pymysql", *, tls=False, port=None, user=None, password=None, database=None
    ):
        """The superuser's URL by default. TLS on pymysql and aiomysql needs `connect_args` too."""
        queries = {
            "pymysql": {} if tls else {"ssl_disabled": "true"},
            "mysqldb": {"ssl_mode": "REQUIRED" if tls else "DISABLED"},
            "aiomysql": {},
        }
        if driver == "mysqldb" and is_older("mysqlclient", "2.2"):  # No ssl_mode for MariaDB.
            queries[driver] = {"ssl_cipher": "HIGH"} if tls else {}
        return URL.create(
            f"mysql+{driver}",
            username=user or self.user,
            password=self.password if password is None else password,
            host=self.host,
            port=port or self.port,
            database=database,
            query=queries[driver],
        )

    def connect_args(self, driver="pymysql", tls=False):
        return {"ssl": client_context()} if tls and driver != "mysqldb" else {}

    def database(self, connection_limit=None):
        return MariaDBDatabase(self, connection_limit)

    def _connect(self, database):
        return pymysql.connect(
            host=self.host,
            port=self.port,
            user=self.user,
            password=self.password,
            database=database,
            ssl_disabled=True,
            autocommit=True,
        )

    def _set_up(self, settings):
        self.password = secrets.token_hex(12)
        self._runner = runner = LocalProcess(["mariadbd", "--no-defaults"], signal.SIGTERM)
        data = f"--datadir={runner.directory / 'data'}"
        own = {
            "bind_address": self.host,
            "port": self.port,
            "socket": runner.directory / "socket",
            "tmpdir": runner.directory,
            "init_file": runner.directory / "init.sql",
            "ssl_key": runner.directory / "server.pem",
            "ssl_cert": runner.directory / "server.pem",
        }
        runner.command += [data, "--skip-name-resolve", *_flags(own | DEFAULT_SETTINGS | settings)]
        runner.write("server.pem", server_pem())
        runner.write(
            "init.sql",
            f"CREATE OR REPLACE USER root@'{self.host}' IDENTIFIED BY '{self.password}';\n"
            f"GRANT ALL ON *.* TO root@'{self.host}' WITH GRANT OPTION;\n",
        )
        runner.run(
            "mariadb-install-db",
            "--no-defaults",
            "--skip-test-db",
            data,
            *_flags({"tmpdir": runner.directory} | DEFAULT_SETTINGS),
        )
        self.start()


class MariaDBDatabase(Database):
    _BACKENDS = "SELECT id FROM information_schema.processlist WHERE user = %s"

    def __init__(self, server, connection_limit):
        super().__init__(server)
        server.sql(f"CREATE DATABASE {self.name}")
        server.sql(
            f"GRANT ALL ON {self.name}.* TO {self.user} IDENTIFIED BY %s"
            " WITH MAX_USER_CONNECTIONS %s",
            [self.password, connection_limit or 0],
        )

    def drop(self):
        self.server.sql(f"DROP USER {self.user}")
        self.kill_backends()
        self.server.sql(f"DROP DATABASE IF EXISTS {self.name}")

    def _kill(self, pids):
        for pid in pids:
            with contextlib.suppress(pymysql.OperationalError):  # It has ended by itself.
                self.server.sql("KILL %s", [pid])


def _flags(settings):
    return [f"--{name}={value}" for name, value in settings.items()]
