"""A Postgres cluster that listens on loopback, asks for a password, and is then deleted."""

from __future__ import annotations

import os
import secrets
import signal
import time
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager

from sqlalchemy import URL

from sqla_smartpool.cli.outcome import CommandError, Exit
from sqla_smartpool.cli.throwaway.process import HOST, LocalProcess, find_binary, free_port

SUPERUSER = "postgres"
FAST_SHUTDOWN = signal.SIGINT
_DEFAULT_SETTINGS = {"fsync": "off", "shared_buffers": "32MB"}
_START_SECONDS = 60


def is_installed() -> bool:
    return os.name == "posix" and all(map(find_binary, ["initdb", "postgres"]))


def server_command(settings: Mapping[str, object]) -> list[str]:
    command = ["postgres"]
    for name, value in {**_DEFAULT_SETTINGS, **settings}.items():
        command += ["-c", f"{name}={value}"]
    return command


def create_cluster(port: int, password: str, settings: Mapping[str, object]) -> LocalProcess:
    """A server that is ready to be started. The caller must remove it."""
    address = ["-h", HOST, "-p", str(port), "-k", ""]
    server = LocalProcess([*server_command(settings), "-D", "data", *address], FAST_SHUTDOWN)
    try:
        server.write("password", password)
        server.run(
            "initdb",
            "--pgdata=data",
            f"--username={SUPERUSER}",
            "--pwfile=password",
            "--auth=scram-sha-256",
            "--encoding=UTF8",
            "--no-locale",
            "--no-sync",
        )
    except BaseException:
        server.remove()
        raise
    return server


@contextmanager
def running(**settings: object) -> Iterator[URL]:
    """The URL of a new server, which is gone when the block ends."""
    url = URL.create("postgresql", SUPERUSER, secrets.token_hex(12), HOST, free_port(), "postgres")
    assert url.port and url.password
    with ExitStack() as cleanup:
        cleanup.enter_context(_without_libpq_variables())
        try:
            server = create_cluster(url.port, url.password, settings)
            cleanup.callback(server.remove)
            server.start()
            _wait_until_ready(server, url.port)
        except (OSError, RuntimeError) as error:
            message = f"can't start a temporary Postgres, so give a database's URL. {error}"
            raise CommandError(message, Exit.UNAVAILABLE) from None
        yield url.set(drivername="postgresql+psycopg")


def _wait_until_ready(server: LocalProcess, port: int) -> None:
    from psycopg import pq  # Imported here, so that bench on another database doesn't need it.

    give_up = time.monotonic() + _START_SECONDS
    address = f"host={HOST} port={port} user={SUPERUSER} connect_timeout=2".encode()
    while pq.PGconn.ping(address) != pq.Ping.OK:
        if not server.running() or time.monotonic() > give_up:
            raise RuntimeError(f"It never answered:\n{server.log()}")
        time.sleep(0.02)


@contextmanager
def _without_libpq_variables() -> Iterator[None]:
    """They are meant for the user's own server, and PGHOSTADDR would even send us there."""
    hidden = {name: os.environ.pop(name) for name in list(os.environ) if name.startswith("PG")}
    try:
        yield
    finally:
        os.environ.update(hidden)
