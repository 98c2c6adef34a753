"""The throwaway servers. Each starts when a suite first asks for it."""

import os
import platform
import re
from contextlib import ExitStack
from functools import cached_property
from importlib.metadata import version
from pathlib import Path
from tempfile import TemporaryDirectory

from sqlalchemy import URL

from tests.benchmarks.rivals import Setup
from tests.support.mariadb import MariaDB
from tests.support.pgbouncer import PgBouncer
from tests.support.postgres import Postgres
from tests.support.relay import Relay

MAX_CONNECTIONS = 100
SERVER_CONNECTIONS = 8

_PACKAGES = ["sqla-smartpool", "SQLAlchemy", "psycopg", "psycopg-pool"]
_PACKAGES += ["psycopg2-binary", "asyncpg", "PyMySQL"]


class Lab(ExitStack):
    def __init__(self):
        super().__init__()
        self._versions = {name: version(name) for name in _PACKAGES}

    @cached_property
    def db(self):
        server = self.enter_context(Postgres(max_connections=MAX_CONNECTIONS))
        self._versions["Postgres"] = server.sql("SHOW server_version")[0][0].split()[0]
        return server.database()

    @cached_property
    def bouncer(self):
        server = PgBouncer(self.db, default_pool_size=SERVER_CONNECTIONS, max_client_conn=500)
        self.enter_context(server)
        self._versions["PgBouncer"] = server.admin("SHOW VERSION")[0]["version"].split()[-1]
        return server

    def postgres(self, driver="psycopg", *, tls=False, via=None, **setup):
        url = self.db.url(driver, tls=tls, port=via and via.port)
        return Setup(url, self.db.connect_args(driver, tls), **setup)

    def mariadb(self):
        db = self.enter_context(MariaDB()).database()
        self._versions["MariaDB"] = db.sql("SELECT VERSION()")[0][0].split("-")[0]
        return Setup(db.url("pymysql"), db.connect_args("pymysql"))

    def sqlite(self, **setup):
        path = Path(self.enter_context(TemporaryDirectory()), "bench.db")
        return Setup(URL.create("sqlite", database=str(path)), **setup)

    def relay(self, round_trip=0):
        relay = self.enter_context(Relay(self.db.host, self.db.port))
        relay.delay(round_trip)
        return relay

    def describe(self):
        model = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
        memory = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
        return {
            "cpu": model[1] if model else platform.machine(),
            "cores": len(os.sched_getaffinity(0)),
            "memory_gib": round(memory / 2**30),
            "system": f"{platform.system()} {platform.release()}",
            "load_average": os.getloadavg()[0],
            "versions": {"Python": platform.python_version()} | self._versions,
        }
