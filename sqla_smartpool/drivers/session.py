"""Notes a Postgres session as its `connect` listeners left it, and brings it back to that."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import dataclass

HOLDS_LOCK = "SELECT 1 FROM pg_locks WHERE locktype = 'advisory' AND pid = pg_backend_pid() LIMIT 1"

# What lives in the session, each with the statement that removes it.
OBJECTS = """
    SELECT 'object', '', format('DEALLOCATE %I', name) FROM pg_prepared_statements WHERE from_sql
    UNION ALL SELECT 'object', '', format('CLOSE %I', name) FROM pg_cursors WHERE is_holdable
    UNION ALL SELECT 'object', '', format(
        'DROP %s IF EXISTS pg_temp.%I CASCADE',
        CASE relkind WHEN 'v' THEN 'VIEW' WHEN 'S' THEN 'SEQUENCE' ELSE 'TABLE' END, relname)
    FROM pg_class WHERE pg_my_temp_schema() <> 0 AND relnamespace = pg_my_temp_schema()
        AND relkind IN ('r', 'p', 'v', 'S')"""

# The rest of the session, each part with the statement that restores it. The roles come last,
# as they may lack the right to change a setting. pg_settings never lists a custom setting, so
# those are asked for by name.
_SNAPSHOT = """
    WITH listed AS (SELECT name, setting, source FROM pg_settings), settings AS (
        SELECT name, setting FROM listed WHERE source = 'session' AND name !~ '^transaction_'
        UNION ALL SELECT name, current_setting(name, true) FROM ({custom}) AS custom (name)
        WHERE CASE WHEN name NOT IN (SELECT name FROM listed)
            THEN current_setting(name, true) <> '' END
    )
    SELECT '1 setting', name, format('SELECT 1 WHERE pg_catalog.set_config(%L, %L, false) IS NULL',
        name, setting) FROM settings
    UNION ALL SELECT '2 role', 'authorization', format('SET SESSION AUTHORIZATION %I', session_user)
    UNION ALL SELECT '3 role', 'role', format('SET ROLE %I', current_setting('role'))
    UNION ALL SELECT '4 channel', name, format('LISTEN %I', name) FROM pg_listening_channels() name
    UNION ALL SELECT 'lock', '', '' FROM ({lock}) AS held
    UNION ALL {objects}"""
_SET_IN_FUNCTIONS = r"""
    UNION SELECT (regexp_matches(
        prosrc, $$\mset(?:_config|\s+session)?\W+(\w+(?:\.\w+)+)$$, 'gi'))[1]
    FROM pg_proc WHERE oid >= 16384"""
_CUSTOM_NAME = re.compile(r"(?<![\w.])[a-z_]\w{0,62}(?:\.\w{1,63}){1,3}(?![\w.])")
# A pooler sets these for each client itself, on whichever server connection it gets.
_KEPT_BY_POOLERS = "application_name client_encoding datestyle standard_conforming_strings timezone"

# Unlike DISCARD ALL, this leaves advisory locks and the driver's prepared statements alone.
_RESET = ["RESET ALL", "SET SESSION AUTHORIZATION DEFAULT", "RESET ROLE", "UNLISTEN *"]
_RESET += ["DISCARD SEQUENCES"]


def snapshot_query(set_up: str, *, search_functions: bool) -> str:
    """`set_up` is whatever is known of the text that set the session up."""
    names = ",".join(set(_CUSTOM_NAME.findall(set_up.lower().replace('"', ""))))
    custom = f"SELECT unnest('{{{names}}}'::text[])" + _SET_IN_FUNCTIONS * search_functions
    return _SNAPSHOT.format(custom=custom, lock=HOLDS_LOCK, objects=OBJECTS)


@dataclass(frozen=True, slots=True)
class Session:
    restore: list[str]
    objects: frozenset[str]
    listens: bool
    holds_lock: bool

    @classmethod
    def from_snapshot(cls, rows: Sequence[Sequence[str]], only_named_in: str | None) -> Session:
        """A pooler's server connection may show what another client left on it. So there, only
        what the text `only_named_in` speaks of is taken for this session's own."""
        if only_named_in is not None:
            named = f"{_KEPT_BY_POOLERS} {only_named_in.lower()}"
            named = named.replace("schema", "search_path")
            rows = [row for row in rows if (row[1] or "?").lower() in named or _is_mode(row, named)]
        return cls(
            restore=[sql for kind, _, sql in sorted(map(tuple, rows)) if kind[0].isdigit()],
            objects=frozenset(sql for kind, _, sql in rows if kind == "object"),
            listens=any(kind == "4 channel" for kind, _, _ in rows),
            holds_lock=any(kind == "lock" for kind, _, _ in rows),
        )

    def reset_statements(self, objects_now: set[str]) -> list[str]:
        """`objects_now` may be left empty if there were none at first, and no PREPARE has run."""
        removals = objects_now - self.objects
        return [
            *_RESET,
            *removals,
            *([] if self.objects else ["CLOSE ALL", "DISCARD TEMP"]),
            *self.restore,
        ]


def _is_mode(row: Sequence[str], named: str) -> bool:
    return row[1].startswith("default_transaction_") and "characteristics" in named
