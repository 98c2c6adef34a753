"""Reach a database that may be dead or silent, without hanging or showing its password."""

from __future__ import annotations

import statistics
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future, wait
from typing import TypeVar

from sqlalchemy import URL, Connection, Engine, NullPool, create_engine
from sqlalchemy.exc import DBAPIError

from sqla_smartpool.cli.outcome import CommandError, Exit, one_line, reason

T = TypeVar("T")


def label(url: URL) -> str:
    """The URL with no password, and no query, which can hold one too."""
    bare = URL.create(url.drivername, url.username, None, url.host, url.port)
    return one_line(f"{bare}/{url.database or ''}")


def with_psycopg(url: URL) -> URL:
    """The same Postgres, through the driver that the ``cli`` extra installs."""
    query = dict(url.query)
    if url.get_driver_name() == "asyncpg":
        query.pop("prepared_statement_cache_size", None)
        if "ssl" in query:
            query["sslmode"] = query.pop("ssl")
    return url.set(drivername="postgresql+psycopg", query=query)


def visit(url: URL, work: Callable[[Engine], T], seconds: float) -> T:
    """Run ``work`` on an engine with no pool. A failure or a silence is a ``CommandError``."""
    try:
        engine = create_engine(url, poolclass=NullPool, isolation_level="AUTOCOMMIT")
    except ImportError as error:
        raise CommandError(f"install the driver for {url.drivername}: {reason(error)}") from None
    except ValueError as error:
        raise CommandError(f"can't use a parameter in the URL: {reason(error)}") from None
    outcome = attempt(lambda: work(engine), seconds)
    if not outcome.done():
        raise CommandError(f"no answer from {label(url)} in {seconds:g} s", Exit.UNAVAILABLE)
    try:
        return outcome.result()
    except (DBAPIError, OSError, TypeError, ValueError) as error:  # the last two: bad parameters
        raise CommandError(f"can't use {label(url)}: {reason(error)}", Exit.UNAVAILABLE) from None


def round_trip_ms(connection: Connection) -> float:
    """The median time of ``SELECT 1``. psycopg would prepare a sixth, which poolers may refuse."""

    def one() -> float:
        started = time.perf_counter()
        connection.exec_driver_sql("SELECT 1").close()
        return time.perf_counter() - started

    return round(statistics.median(one() for _ in range(5)) * 1000, 3)


def attempt(work: Callable[[], T], seconds: float) -> Future[T]:
    """Wait this long for ``work``. It runs on a daemon thread, so a hang can't delay the exit."""
    outcome: Future[T] = Future()

    def run() -> None:
        try:
            outcome.set_result(work())
        except Exception as error:
            outcome.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    wait([outcome], seconds)
    return outcome
