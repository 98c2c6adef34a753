"""A throwaway PgBouncer in front of one test database."""

import secrets
import signal

import psycopg

from tests.support.process import LocalProcess
from tests.support.server import Server, fetch
from tests.support.tls import server_pem


class PgBouncer(Server):
    """`url()` goes through the pooler; `sql` and the backends are those of the database itself."""

    _connect_error = psycopg.OperationalError

    def __init__(self, db, pool_mode="transaction", **settings):
        self.db = db
        self.connect_args = db.connect_args
        self.backends = db.backends
        self.kill_backends = db.kill_backends
        self.watch_backends = db.watch_backends
        super().__init__(pool_mode=pool_mode, **settings)

    def url(self, driver="psycopg", *, port=None, **overrides):
        return self.db.url(driver, port=port or self.port, **overrides)

    def sql(self, statement, params=None):
        return self.db.sql(statement, params)

    def admin(self, command):
        """Run a console command, such as `SHOW POOLS` or `PAUSE`. Rows are dicts."""
        with self._connect("pgbouncer") as connection:
            return fetch(connection, command)

    def _connect(self, database):
        return psycopg.connect(
            host=self.host,
            port=self.port,
            user="admin",
            password=self._admin_password,
            dbname="pgbouncer",
            sslmode="disable",
            autocommit=True,
            row_factory=psycopg.rows.dict_row,
        )

    def _set_up(self, settings):
        db = self.db
        self._admin_password = secrets.token_hex(12)
        defaults = {
            "listen_addr": self.host,
            "listen_port": self.port,
            "unix_socket_dir": "",
            "auth_type": "scram-sha-256",
            "auth_file": "users",
            "admin_users": "admin",
            "client_tls_sslmode": "allow",
            "client_tls_key_file": "server.pem",
            "client_tls_cert_file": "server.pem",
            "server_tls_sslmode": "disable",
        }
        lines = ["[databases]", f"{db.name} = host={db.host} port={db.port}", "[pgbouncer]"]
        lines += [f"{name} = {value}" for name, value in (defaults | settings).items()]
        # Which of the gentler signals waits for clients differs between versions.
        self._runner = LocalProcess(["pgbouncer", "pgbouncer.ini"], signal.SIGKILL)
        self._runner.write("pgbouncer.ini", "\n".join(lines) + "\n")
        self._runner.write(
            "users", f'"{db.user}" "{db.password}"\n"admin" "{self._admin_password}"\n'
        )
        self._runner.write("server.pem", server_pem())
        self.start()
