"""What did this holder's statements do? Session resets and saved round trips both ask that.

A statement is judged by its text, as Postgres would split it into words. Whatever isn't
recognised is taken to be capable of anything. Every pattern here takes linear time.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Sized
from typing import NamedTuple

from sqla_smartpool.core import functions

# A statement's effects, as bits. They are plain numbers because an enum's `|` is slow.
WRITES = 1  # It does more than read, so the end of its transaction matters to others.
CHANGES_SESSION = 2
LOCKS_SESSION = 4  # It takes or frees a session advisory lock.
PREPARES = 8  # It is a PREPARE.
UNKNOWN = 16
UNPIPELINED = 32  # It is not one ordinary statement, so it must be sent by itself.
COMMITS = 64
ANYTHING = WRITES | CHANGES_SESSION | UNKNOWN

_MOST_CACHED, _LONGEST_CACHED, _LONGEST_LOG = 2000, 16_384, 100
_ORDINARY = {"select": 0, "with": 0, "values": 0, "table": 0}
_ORDINARY |= dict.fromkeys(["insert", "update", "delete", "merge"], WRITES)
# These last no longer than the transaction, whatever their effect on the data.
_TRANSACTIONAL = re.compile(
    r"(begin|start|rollback|abort|savepoint|release|prepare transaction|lock|notify"
    r"|truncate|copy|explain|declare|fetch|move|close|set (transaction|constraints))\b"
)
_CERTAIN_CHANGE = re.compile(
    r"set (?!session characteristics)(?:session (?=\S+ ))?(?P<setting>[\w.\"]+)|(?P<listen>listen)"
    r"|(?P<prepare>prepare)"
)
_TEMPORARY = re.compile(r"\b(?:create|replace|into)(?: local| global)? temp(?:orary)? |\bpg_temp\.")
_WRITING_WORD = re.compile(r"\b(?:insert|update|delete|merge|into|for (?:key )?share)\b")

# Text that is not SQL. Each kind runs to the end if it is never closed.
_NOT_SQL = re.compile(
    r"""(?<![\w$])e'(?:[^'\\]+|\\.|'')*'?
      | '[^']*'?
      | (?P<name>"[^"]*"?)
      | --[^\n\r]*
      | (?P<comment>/\*.*?(?:\*/|\Z))
      | (?<![\w$])\$(?P<tag>(?!\d)\w*)\$.*?(?:\$(?P=tag)\$|\Z)
    """,
    re.VERBOSE | re.DOTALL,
)
_PARAMETER = re.compile(r"%\([^()]*\)[sbt]")
# A name and its list of columns, which looks like a call: of an insert, an alias or a WITH.
_COLUMN_LIST = re.compile(
    r"""\b(?:into|as|copy)\ [\w$."]+\ ?\(
      | (?<![\w$."])[\w$"]+\ ?\([\w$",\ ]*\)\ ?as\ ?(?:not\ )?(?:materialized\ ?)?
        \((?=\ ?(?:select|values|insert|update|delete|with|\())""",
    re.VERBOSE,
)
_CALL = re.compile(r'(?<![\w$."])([\w$."]+) ?\(')
_SET_CONFIG = re.compile(r"\bset_config ?\((?:[^()]|\([^()]{0,99}\)){0,199}, ?(true|false) ?\)")


class Verdict(NamedTuple):
    effects: int
    change: str = ""  # What it is sure to leave in the session. It never holds a value.


class _Verdicts(dict[object, Verdict]):
    """The statements seen lately. Looking a short one up calls no Python code."""

    def __missing__(self, sql: str) -> Verdict:
        key = sql if len(sql) <= _LONGEST_CACHED else (len(sql), hash(sql))
        verdict = self.get(key) or _judge(sql)
        if len(self) >= _MOST_CACHED:
            self.clear()
        self[key] = verdict
        return verdict


_verdicts = _Verdicts()
judge = _verdicts.__getitem__


def _judge(sql: str) -> Verdict:
    code = " ".join(_NOT_SQL.sub(_placeholder, _PARAMETER.sub("?", sql.lower())).split())
    code = code.replace(" .", ".").replace(". ", ".").replace("pg_catalog.", "")
    if "/*" in code:
        return Verdict(ANYTHING | UNPIPELINED)
    statements = [statement for part in code.split(";") if (statement := part.strip("( "))]
    effects, change = 0 if len(statements) == 1 else UNPIPELINED, ""
    for statement in set(statements):
        for verdict in _judge_command(statement), _judge_calls(statement):
            effects, change = effects | verdict.effects, max(change, verdict.change)
    return Verdict(effects, change)


def _placeholder(match: re.Match[str]) -> str:
    if match["comment"]:  # Comments nest. One that does is left in, so that it isn't recognised.
        return " /* " if "/*" in match["comment"][2:] else " "
    return '"' if match["name"] else " " if match[0].startswith("--") else " ? "


def _judge_command(statement: str) -> Verdict:
    verb = re.split(r"\W", statement, maxsplit=1)[0]
    if "temp" in statement and _TEMPORARY.search(statement):
        is_certain = not statement.startswith(("drop", "select", "insert", "update", "delete"))
        lasts = is_certain and "on commit drop" not in statement
        return Verdict(ANYTHING | UNPIPELINED, "a temporary table" if lasts else "")
    if verb in _ORDINARY:
        effects = _ORDINARY[verb] or (WRITES if _WRITING_WORD.search(statement) else 0)
        return Verdict(ANYTHING if effects and "pg_settings" in statement else effects)
    if verb == "show":
        return Verdict(UNPIPELINED)
    if statement.startswith("set local "):
        return Verdict(WRITES)
    if verb == "declare" and " with hold " in statement:
        return Verdict(WRITES | CHANGES_SESSION | UNPIPELINED, "a cursor WITH HOLD")
    if verb in ("commit", "end"):
        return Verdict(WRITES | UNPIPELINED | COMMITS)
    if _TRANSACTIONAL.match(statement):
        return Verdict(WRITES | UNPIPELINED | (ANYTHING if " execute " in statement else 0))
    if match := _CERTAIN_CHANGE.match(statement):
        if match["setting"]:
            return Verdict(WRITES | CHANGES_SESSION, f"SET {match['setting'][:63]}")
        effects = WRITES | CHANGES_SESSION | UNPIPELINED | (PREPARES if match["prepare"] else 0)
        return Verdict(effects, match[0].upper())
    return Verdict(ANYTHING | UNPIPELINED)


def _judge_calls(statement: str) -> Verdict:
    effects, change = 0, ""
    if "set_config" in statement:
        scopes = _SET_CONFIG.findall(statement)
        only_local = scopes.count("true") == statement.count("set_config")
        effects = WRITES if only_local else WRITES | CHANGES_SESSION
        change = "set_config" if "false" in scopes else ""
    names = set(_CALL.findall(_COLUMN_LIST.sub(" (", statement))) - {"set_config"}
    for name in names - functions.SYNTAX - functions.READING - functions.FROM_EXTENSIONS:
        if name in functions.WRITING:
            effects |= WRITES
        elif name in functions.SESSION_LOCKING:
            effects |= WRITES | LOCKS_SESSION
        elif not name.startswith(functions.POSTGIS_PREFIX) or "." in name:
            effects |= ANYTHING
    return Verdict(effects, change)


class Activity:
    """What has been done on one connection since its last return."""

    def __init__(self) -> None:
        self.watched = False  # Whether its statements can be seen at all.
        self.before_next_statement: Callable[[], None] | None = None  # Any thread may set it.
        self.transaction_effects = 0  # A transaction can outlast a return.
        self.clear()

    def clear(self) -> None:
        self.used = False  # Whether a statement has been run, or may have been.
        self.exposed = False  # Whether the holder has had the driver's own connection.
        self.effects = 0
        self.change = self.committed_change = ""
        self.refused_write = self.session_was_reset = False
        self.round_trips_saved = 0
        self.log: list[tuple[str, str]] = []  # What may have changed the session, with its values.

    def note(self, sql: object, values: tuple[object, ...] = ()) -> None:
        """Anything but text counts as unknown."""
        effects, change = judge(sql) if isinstance(sql, str) else (ANYTHING, "")
        self.used = True
        self.effects |= effects
        self.transaction_effects |= effects
        if effects & CHANGES_SESSION and isinstance(sql, str):
            shown = (
                repr(values)[:_LONGEST_CACHED]
                if any(isinstance(v, Sized) and len(v) for v in values)
                else ""
            )
            self.change = change or (
                "set_config" if "set_config" in sql and "False" in shown else self.change
            )
            self.log = [*self.log[-_LONGEST_LOG:], (sql[:_LONGEST_CACHED], shown)]
        if effects & COMMITS:
            self.committed_change = self.change or self.committed_change

    def logged_text(self) -> str:
        return " ".join(f"{sql} {values}" for sql, values in self.log)

    def expose(self) -> None:
        self.exposed = True
        self.effects |= ANYTHING
        self.transaction_effects |= ANYTHING

    def end_transaction(self, *, committed: bool) -> None:
        """A rollback undoes a change, so only a committed one is certain."""
        if committed and self.change:
            self.committed_change = self.change
        self.transaction_effects = 0
        self.change = ""
