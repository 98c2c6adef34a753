"""All that is particular to a driver. To add one, subclass and list it in `DRIVERS`."""

from __future__ import annotations

from typing import Any

from sqla_smartpool.drivers.asyncpg import Asyncpg
from sqla_smartpool.drivers.base import Driver, InProcess
from sqla_smartpool.drivers.mysql import Aiomysql, MySQL, MySQLdb, PyMySQL
from sqla_smartpool.drivers.pg8000 import Pg8000
from sqla_smartpool.drivers.postgres import Postgres
from sqla_smartpool.drivers.psycopg import AsyncPsycopg, Psycopg
from sqla_smartpool.drivers.psycopg2 import Psycopg2
from sqla_smartpool.drivers.sqlite import SQLite

__all__ = ["DRIVERS", "Driver", "MySQL", "Postgres", "driver_for"]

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
_IN_PROCESS = {"sqlite": SQLite(), "duckdb": InProcess()}


def driver_for(dialect: Any) -> Driver:
    by_name = DRIVERS.get((getattr(dialect, "driver", ""), dialect.is_async))
    return _IN_PROCESS.get(getattr(dialect, "name", "")) or by_name or Driver()
