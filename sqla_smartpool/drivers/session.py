"""Notes a Postgres session as its `connect` listeners left it, and brings it back to that."""

from __future__ import annotations

import enum
import re
from collections.abc import Iterable, Sequence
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
        AND relkind IN ('r', 'p', 'v', 'S')
    UNION ALL SELECT 'object', '', format('DROP ROUTINE IF EXISTS %s CASCADE', oid::regprocedure)
    FROM pg_proc WHERE pg_my_temp_schema() <> 0 AND pronamespace = pg_my_temp_schema()"""

# The rest of the session, each part with the statement that restores it. The roles come last,
# as they may lack the right to change a setting. pg_settings never lists a custom setting, so
# those are asked for by name.
_SNAPSHOT = """
    WITH listed AS (SELECT name, setting, source FROM pg_settings), settings AS (
        SELECT name, setting FROM listed WHERE source = 'session' AND name !~ '^transaction_'
        UNION ALL SELECT name, current_setting(name, true) FROM ({custom}) AS custom (name)
        WHERE CASE WHEN name ~ '[.]' AND name NOT IN (SELECT name FROM listed)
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
    UNION SELECT lower((regexp_matches(
        prosrc, $$\mset(?:_config|\s+session)?\W+(\w+(?:\.\w+)*)$$, 'gi'))[1])
    FROM pg_proc WHERE oid >= 16384"""
_SET_IN_SESSION = " UNION SELECT name FROM pg_settings WHERE source = 'session'"
_RESET_NAMED = """
    SELECT 1 FROM ({names}) AS named (name) WHERE CASE
        WHEN name = 'role' OR name IN (SELECT unnest(ARRAY[name, lower(name)]) FROM pg_settings
            WHERE source = 'session' AND name !~ '^transaction_')
        THEN set_config(name, NULL, false) IS NULL
        WHEN name !~ '[.]' OR name IN (SELECT name FROM pg_settings) THEN false
        WHEN current_setting(name, true) <> '' THEN set_config(name, NULL, false) IS NULL
    END"""
_NAME = re.compile(r"(?<![\w.])[a-z_]\w{0,62}(?:\.\w{1,63}){0,3}(?![\w.])")
_READS_SETTING = re.compile(r"current_setting\s*\(\s*'[\w.]*'", re.IGNORECASE)
_MODES = [f"default_transaction_{mode}" for mode in ("isolation", "read_only", "deferrable")]
# Other words for a setting, in the statements that change it.
_ALIASES = {"schema": ["search_path"], "zone": ["timezone"], "names": ["client_encoding"]}
_ALIASES |= {"characteristics": _MODES}
# A pooler sets these for each client itself, on whichever server connection it gets.
_KEPT_BY_POOLERS = {"application_name", "client_encoding", "datestyle", "intervalstyle", "timezone"}
_KEPT_BY_POOLERS |= {"standard_conforming_strings"}
_RESET_ROLES = ["SET SESSION AUTHORIZATION DEFAULT", "RESET ROLE"]


def names_in(text: str) -> set[str]:
    """Every word that could be the name of a setting."""
    words = set(_NAME.findall(text.lower().replace('"', "")))
    return words.union(*(_ALIASES.get(word, ()) for word in words))


def _as_rows(names: Iterable[str], *, search_functions: bool) -> str:
    listed = ",".join(f'"{name}"' for name in names)
    return f"SELECT unnest('{{{listed}}}'::text[])" + _SET_IN_FUNCTIONS * search_functions


def snapshot_query(names: set[str], *, search_functions: bool) -> str:
    custom = _as_rows((name for name in names if "." in name), search_functions=search_functions)
    return _SNAPSHOT.format(custom=custom, lock=HOLDS_LOCK, objects=OBJECTS)


class Scope(enum.Enum):
    """Which settings a reset may return to their defaults, before it restores the session's own."""

    ALL = enum.auto()
    # The set-up may have made custom settings whose names the pool can't learn.
    ALL_BUT_UNNAMED_CUSTOM = enum.auto()
    # A pooler's server connection also has the pooler's own settings, and other clients'.
    NAMED = enum.auto()


@dataclass(frozen=True, slots=True)
class Session:
    scope: Scope
    restore: list[str]
    objects: frozenset[str]
    listens: bool
    holds_lock: bool

    @classmethod
    def from_snapshot(
        cls, rows: Sequence[Sequence[str]], scope: Scope, only: set[str] | None
    ) -> Session:
        """`only` names the settings to take for this session's own, where it is shared."""
        if only is not None:
            rows = [row for row in rows if row[1].lower() in only | _KEPT_BY_POOLERS]
        return cls(
            scope,
            restore=[sql for kind, _, sql in sorted(map(tuple, rows)) if kind[0].isdigit()],
            objects=frozenset(sql for kind, _, sql in rows if kind == "object"),
            listens=any(kind == "4 channel" for kind, _, _ in rows),
            holds_lock=any(kind == "lock" for kind, _, _ in rows),
        )

    def reset_statements(
        self, objects: set[str], changes: str | None, calls_unknown: bool
    ) -> list[str]:
        """Unlike DISCARD ALL, they leave advisory locks and the driver's prepared statements alone.

        `changes` is the text of the holder's statements. With None, every setting is reset.
        `objects` may be left empty if there were none at first, and no PREPARE has run.
        """
        if changes is None or self.scope is Scope.ALL:
            settings = ["RESET ALL", *_RESET_ROLES]
        else:
            names, shared = names_in(_READS_SETTING.sub("", changes)), self.scope is Scope.NAMED
            rows = _as_rows(names, search_functions=calls_unknown) + _SET_IN_SESSION * (not shared)
            roles = _RESET_ROLES * (not shared or "authorization" in names)
            settings = [*roles, _RESET_NAMED.format(names=rows)]
        removals = [
            *(objects - self.objects),
            *([] if self.objects else ["CLOSE ALL", "DISCARD TEMP"]),
        ]
        return [*settings, "UNLISTEN *", "DISCARD SEQUENCES", *removals, *self.restore]
