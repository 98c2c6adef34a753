"""Seeded random programs for psycopg, each of which writes down everything that it can see."""

import random

import psycopg
from sqlalchemy import exc, text
from sqlalchemy.util import await_only

SCHEMA = """
    DROP TABLE IF EXISTS items; CREATE TABLE items (id int PRIMARY KEY, n int DEFAULT 0);
    INSERT INTO items SELECT generate_series(1, 5);
    CREATE OR REPLACE FUNCTION shout(n int) RETURNS int LANGUAGE plpgsql
        AS $$ BEGIN RAISE NOTICE 'heard %', n; RETURN n; END $$"""
STATEMENTS = [
    *["SELECT id, n FROM items WHERE id <= :n ORDER BY id", "SELECT count(*) FROM items"] * 3,
    "SELECT 10 / (:n - 1)",
    "SELECT current_setting('transaction_isolation'), current_setting('transaction_read_only')",
    "SELECT count(*) FROM pg_prepared_statements",
    "SELECT id FROM items WHERE id = :n FOR UPDATE",
    "SELECT shout(:n)",
    "SELECT 1; SELECT 2",
    "SELECT $1",
    "SELEC 1",
    "SELECT * FROM nowhere WHERE id = :n",
    "SELECT :unadaptable",
    "",
    "SET LOCAL work_mem = '9MB'",
    "SET TRANSACTION READ ONLY",
    "SHOW work_mem",
    *["UPDATE items SET n = n + 1 WHERE id = :n", "INSERT INTO items VALUES (:n) RETURNING id"] * 2,
    "DELETE FROM items WHERE id = :n",
]
OPTIONS = [
    *[{}] * 6,
    {"isolation_level": "AUTOCOMMIT"},
    {"isolation_level": "SERIALIZABLE"},
    {"isolation_level": "REPEATABLE READ", "postgresql_readonly": True},
]


class Program:
    def __init__(self, engine, seed, *, pooled):
        self.engine, self.random, self.seen = engine, random.Random(seed), []
        self.xid = f"test-{seed}"  # The same on both pools, because an error message may quote it.
        # What a pooler's server connection has prepared is not this client's alone.
        self.statements = [sql for sql in STATEMENTS if not (pooled and "pg_prepared" in sql)]
        self.steps = [*[self.statement] * 12, *[self.rollback] * 4, self.commit, self.commit]
        self.steps += [self.savepoint, self.many, self.stream, self.copy, self.own_cursor]
        self.steps += [self.status, self.in_pipeline, self.repeat, self.two_phase]
        self.steps += [self.raw_stream, self.too_many_parameters]

    def run(self, checkouts):
        for _ in range(checkouts):
            with self.engine.connect() as self.connection:
                self.connection.execution_options(**self.random.choice(OPTIONS))
                for step in self.random.choices(self.steps, k=self.random.randint(1, 4)):
                    self.seen.append((step.__name__, self.attempt(step)))
        with self.engine.connect() as connection:
            return [*self.seen, connection.execute(text("TABLE items ORDER BY id")).all()]

    def attempt(self, step):
        try:
            return step()
        except (exc.SQLAlchemyError, psycopg.Error) as error:
            cause = getattr(error, "orig", None) or error
            return type(error).__name__, getattr(cause, "sqlstate", None), str(cause)

    def wait(self, result):
        return await_only(result) if self.engine.dialect.is_async else result

    @property
    def raw(self):
        """As a listener may have kept it, so that the pool doesn't know who has it."""
        return self.connection.info["raw"]

    def statement(self, sql=None):
        sql = self.random.choice(self.statements) if sql is None else sql
        values = {"n": self.random.randint(1, 8), "unadaptable": Program}
        result = self.connection.execute(text(sql), values)
        return sql, result.rowcount, result.returns_rows and (list(result.keys()), result.all())

    def repeat(self):
        """Often enough for psycopg to prepare it."""
        sql = self.random.choice(self.statements)
        return [(self.attempt(lambda: self.statement(sql)), self.commit()) for _ in range(7)]

    def commit(self):
        self.connection.commit()

    def rollback(self):
        self.connection.rollback()

    def savepoint(self):
        with self.connection.begin_nested():
            return self.statement()

    def many(self):
        update = text("UPDATE items SET n = n + :n WHERE id = :n")
        try:
            return self.connection.execute(update, [{"n": 1}, {"n": 2}]).rowcount
        except exc.DBAPIError:
            return "failed"  # On any pool, psycopg raises the first row's error or the second's.

    def stream(self):
        options = {"stream_results": True}
        result = self.connection.execute(
            text("SELECT id FROM items ORDER BY 1"), execution_options=options
        )
        return result.all()

    def two_phase(self):
        self.connection.rollback()
        transaction = self.connection.begin_twophase(self.xid)
        try:
            outcome = self.statement("UPDATE items SET n = n + 1")
            transaction.prepare()
            transaction.commit()
        finally:
            self.connection.rollback()
        return outcome

    def status(self):
        return self.raw.info.transaction_status, self.raw.info.pipeline_status, self.raw.closed

    def copy(self):
        self.connection.execute(text("SELECT 1"))
        if not self.engine.dialect.is_async:
            with self.raw.cursor().copy("COPY (TABLE items ORDER BY id) TO STDOUT") as copy:
                return list(copy.rows())

    def raw_stream(self):
        self.statement("SELECT 1")
        self.rollback()
        if not self.engine.dialect.is_async:
            return list(self.raw.cursor().stream("SELECT 1"))

    def too_many_parameters(self):
        if self.random.random() < 0.05:
            self.connection.exec_driver_sql(f"SELECT 1 IN ({'%s,' * 65_536} 0)", (0,) * 65_536)

    def own_cursor(self):
        kind = psycopg.AsyncClientCursor if self.engine.dialect.is_async else psycopg.ClientCursor
        cursor = self.wait(kind(self.raw).execute("SELECT %s", [1]))
        return self.wait(cursor.fetchall()), self.status()

    def in_pipeline(self):
        if not self.engine.dialect.is_async:
            with self.raw.pipeline():
                return self.raw.execute("SELECT count(*) FROM items").fetchall()
