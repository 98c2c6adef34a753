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

from sqlalchemy import URL

from sqla_smartpool.cli.outcome import CommandError, Exit

_LOOPBACK = "127.0.0.1"
_TLS_FILES = {
    "sslrootcert": "server_tls_ca_file",
    "sslcert": "server_tls_cert_file",
    "sslkey": "server_tls_key_file",
}


@dataclass(frozen=True)
class Setup:
    config: str
    auth_file: str
    settings: Mapping[str, object]
    command: str
    url: str  # for the application, less the password


def write(directory: Path, server: URL, driver: str, port: int, **settings: object) -> Setup:
    directory = directory.expanduser().absolute()
    config, auth_file = directory / "pgbouncer.ini", directory / "userlist.txt"
    alias = _alias(server.database or "")
    host, database = _quote(server.host, "'"), _quote(server.database, "'")
    everything = {
        "listen_addr": _LOOPBACK,
        "listen_port": port,
        "unix_socket_dir": "",
        "auth_type": "scram-sha-256",
        "auth_file": auth_file,
        **settings,
        **_tls_settings(server),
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
    _create({config: ini, auth_file: [f"{_quote(server.username)} {_quote(password)}"]})

    is_root = hasattr(os, "geteuid") and os.geteuid() == 0  # PgBouncer refuses to run as root
    command = shlex.join(["pgbouncer", *(["-u", "nobody"] if is_root else []), str(config)])
    url = URL.create(driver, server.username, None, _LOOPBACK, port, alias)
    return Setup(str(config), str(auth_file), settings, command, str(url))


def _alias(database: str) -> str:
    """A name that needs no quoting as a key, and isn't that of PgBouncer's own console."""
    alias = re.sub(r"[^A-Za-z0-9_-]", "_", database)
    return "pgbouncer_db" if alias == "pgbouncer" else alias


def _quote(value: object, mark: str = '"') -> str:
    return mark + str(value).replace(mark, mark * 2) + mark


def _tls_settings(server: URL) -> dict[str, object]:
    """As strict as the connection that was just made, so that TLS is never dropped on the way."""

    def libpq(name: str) -> str | None:
        values = server.normalized_query.get(name)
        return values[-1] if values else os.environ.get(f"PG{name.upper()}")

    files = {
        ours: os.path.abspath(path) for name, ours in _TLS_FILES.items() if (path := libpq(name))
    }
    return {"server_tls_sslmode": libpq("sslmode") or "prefer", **files}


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
