"""All that is particular to a driver. To add one, subclass and list it in `DRIVERS`."""

from __future__ import annotations

import functools
import logging
import re
import sys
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
_VERSION_NAMES = "VERSION", "version_info", "__version__"
_TOO_OLD = (
    "%s %s is older than %s, the lowest version that SmartPool knows. Until it is upgraded, "
    "the pool treats it as an unknown driver: no socket checks, deadlines or session resets."
)


def driver_for(dialect: Any) -> Driver:
    by_name = DRIVERS.get((getattr(dialect, "driver", ""), dialect.is_async))
    if by_name and _is_too_old(by_name.package, by_name.lowest_version):
        by_name = None
    return _IN_PROCESS.get(getattr(dialect, "name", "")) or by_name or Driver()


@functools.cache
def _is_too_old(package: str, lowest: str) -> bool:
    """It warns once. PyMySQL's `__version__` imitates mysqlclient's, so that is the last resort."""
    module = sys.modules.get(package)
    version = next((getattr(module, name) for name in _VERSION_NAMES if hasattr(module, name)), "")
    found = re.findall(r"\d+", str(version))[:3]
    if too_old := len(found) > 1 and [*map(int, found)] < [*map(int, lowest.split("."))]:
        logger = logging.getLogger("sqlalchemy.pool.impl.SmartPool")
        logger.warning(_TOO_OLD, package, ".".join(found), lowest)
    return too_old
