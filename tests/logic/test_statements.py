"""What a statement may do, judged by its text."""

import pytest

from sqla_smartpool.core import statements
from sqla_smartpool.core.statements import (
    CHANGES_SESSION,
    LOCKS_SESSION,
    UNKNOWN,
    UNPIPELINED,
    WRITES,
    judge,
)

READS = [
    "SELECT 1;",
    "select count(*), lower(name), pg_catalog.now() from t where id in (1, 2) and x = any(%(ids)s)",
    "(SELECT 1) UNION (SELECT CAST(x AS NUMERIC(10, 2)), y::VARCHAR(5) FROM t)",
    "WITH RECURSIVE tree(id, parent) AS (SELECT 1, 2) SELECT * FROM tree",
    "SELECT * FROM (VALUES (1)) AS v (x) JOIN u USING (x)",
    "SELECT sum(x) FILTER (WHERE y) OVER (PARTITION BY z) FROM t",
    "SELECT 'set role x; f()', $a$ '; f() $a$, E'\\'; f()', \"update\", $1 -- ; f()",
    "/* SET x; */ SELECT updated_at, attempt FROM t WHERE name LIKE 'a' ESCAPE '\\'",
    "SELECT ST_AsEWKB(geom) FROM t WHERE a = %(update)s",
]
WRITINGS = [
    "INSERT INTO app.t (a, b) VALUES (%s, %s) ON CONFLICT (a) DO UPDATE SET b = 1 RETURNING a",
    'INSERT INTO "T" ("A") SELECT p0 FROM (VALUES (1)) AS imp_sen(p0) ORDER BY p0',
    "UPDATE t SET a = nextval('s')",
    "WITH gone AS (DELETE FROM t RETURNING *) SELECT * FROM gone",
    "SELECT * FROM t FOR UPDATE SKIP LOCKED",
    "SELECT * FROM t FOR\n  KEY /* */ SHARE",
    "SELECT pg_advisory_xact_lock(1), pg_notify('a', 'b')",
    "SELECT * INTO copy FROM t",
    "SET LOCAL role = 'a'",
    "SELECT set_config('a.b', lower(%(x)s), true)",
    "SAVEPOINT a",
    "SET TRANSACTION READ ONLY",
    "DECLARE c CURSOR FOR SELECT 1",
]
CHANGES = {
    "set  Search_Path to secret": "SET search_path",
    "SET SESSION app.tenant = 'secret'": "SET app.tenant",
    "SELECT 1; SET ROLE secret": "SET role",
    "SELECT set_config('a.b', 'secret', false)": "set_config",
    "SELECT set_config('a.b', '', true), set_config('a.c', '', %s)": "",
    "CREATE TEMP TABLE t (x int)": "a temporary table",
    "SELECT 1 INTO TEMPORARY t": "",
    "LISTEN a": "LISTEN",
    "DECLARE c CURSOR WITH HOLD FOR SELECT 1": "a cursor WITH HOLD",
    "UPDATE pg_settings SET setting = '1'": "",
}
UNKNOWNS = [
    "SELECT mine()",
    "SELECT app . count (1)",
    'SELECT "Count"(1)',
    "SELECT * FROM mine(x) AS (a int)",
    "SELECT mine/* */(1)",
    "INSERT INTO t VALUES (mine())",
    "SELECT 1 /* /* */ ' */, mine() --'",
    "SELECT a$$, mine(), b$$",
    "SELECT 1 AS type'', mine()",
    "DO $$ BEGIN END $$",
    "CALL p()",
    "EXPLAIN ANALYZE EXECUTE p",
    "\ufeffSELECT 1",
]


@pytest.mark.parametrize("sql", READS)
def test_plain_reads(sql):
    assert judge(sql) == (0, "")


@pytest.mark.parametrize("sql", WRITINGS)
def test_writes_and_locks_that_end_with_their_transaction(sql):
    assert judge(sql).effects & ~UNPIPELINED == WRITES


@pytest.mark.parametrize(("sql", "change"), CHANGES.items())
def test_changes_to_the_session_are_named_without_their_values(sql, change):
    assert judge(sql).effects & CHANGES_SESSION and judge(sql).change == change


@pytest.mark.parametrize("sql", UNKNOWNS)
def test_what_is_not_recognised_may_do_anything(sql):
    assert judge(sql).effects & UNKNOWN and judge(sql).effects & CHANGES_SESSION


def test_a_session_lock_is_no_reason_to_reset():
    assert judge("SELECT pg_try_advisory_lock(1)").effects == WRITES | LOCKS_SESSION


@pytest.mark.parametrize("sql", ["", "SELECT 1; SELECT 2", "COPY t FROM STDIN", "VACUUM"])
def test_only_one_ordinary_statement_can_be_pipelined(sql):
    assert judge(sql).effects & UNPIPELINED


def test_the_cache_is_bounded_in_number_and_length():
    for number in range(2100):
        judge(f"SELECT {number}")
    judge(long := "SELECT 1" + " " * 20_000)

    assert len(statements._verdicts) <= 2000 and long not in statements._verdicts
