"""Write the files that put PgBouncer in front of one database."""

from __future__ import annotations

import os
import re
import secrets
import shlex
from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from sqlalchemy import URL

from sqla_smartpool.cli.outcome import CommandError, Exit
from sqla_smartpool.cli.server import Login
from sqla_smartpool.cli.upstream import translate

_LOOPBACK = "127.0.0.1"


@dataclass(frozen=True)
class Setup:
    config: str
    auth_file: str
    settings: Mapping[str, object]
    command: str
    url: str  # for the application, less the password


def write(directory: Path, server: Login, url: URL, port: int, **settings: object) -> Setup:
    upstream = translate(server)
    directory = directory.expanduser().absolute()
    config, auth_file = directory / "pgbouncer.ini", directory / "userlist.txt"
    alias = _alias(server.database)
    host, database = _quote(upstream.host, "'"), _quote(server.database, "'")
    everything = {
        "listen_addr": _LOOPBACK,
        "listen_port": port,
        "unix_socket_dir": "",
        "auth_type": "scram-sha-256",
        "auth_file": auth_file,
        **settings,
        **upstream.settings,
    }
    ini = [
        "[databases]",
        f"{alias} = host={host} port={server.port} dbname={database}",
        "",
        "[pgbouncer]",
        *(f"{name} = {value}" for name, value in everything.items()),
    ]
    # A server that asks for no password must not become open to every user of this host.
    password = server.password or secrets.token_urlsafe()
    _create({config: ini, auth_file: [f"{_quote(server.user)} {_quote(password)}"]})

    is_root = hasattr(os, "geteuid") and os.geteuid() == 0  # PgBouncer refuses to run as root
    command = shlex.join(["pgbouncer", *(["-u", "nobody"] if is_root else []), str(config)])
    query = _client_query(url, upstream.for_clients)
    url = URL.create(url.drivername, server.user, None, _LOOPBACK, port, alias, query)
    return Setup(str(config), str(auth_file), settings, command, str(url))


def _alias(database: str) -> str:
    """A name that needs no quoting as a key, and isn't that of PgBouncer's own console."""
    alias = re.sub(r"[^A-Za-z0-9_-]", "_", database)
    return "pgbouncer_db" if alias == "pgbouncer" else alias


def _quote(value: object, mark: str = '"') -> str:
    return mark + str(value).replace(mark, mark * 2) + mark


def _client_query(url: URL, for_clients: dict[str, str]) -> dict[str, Any]:
    """The parameters that belong between the application and PgBouncer."""
    if url.get_driver_name().startswith("psycopg"):
        return for_clients
    # Other drivers don't take libpq's parameters, so they keep only what their own URL had.
    kept = {*for_clients, "prepared_statement_cache_size"}
    return {name: value for name, value in url.query.items() if name in kept}


def _create(files: Mapping[Path, list[str]]) -> None:
    """All of the files or none, each new, and for its owner's eyes only."""
    if any("\n" in line or "\r" in line for lines in files.values() for line in lines):
        raise CommandError(
            "PgBouncer's files can't hold a name, path or password with a line break"
        )
    try:
        with ExitStack() as undo:
            for path, lines in files.items():
                path.parent.mkdir(parents=True, exist_ok=True)
                descriptor = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600)
                undo.callback(path.unlink)
                with open(descriptor, "w", encoding="utf-8") as file:
                    file.writelines(f"{line.rstrip()}\n" for line in lines)
            undo.pop_all()
    except FileExistsError as error:
        raise CommandError(f"{error.filename} already exists, so nothing was written") from None
    except OSError as error:
        raise CommandError(f"can't write PgBouncer's files: {error}", Exit.UNAVAILABLE) from None
