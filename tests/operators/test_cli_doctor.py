import contextlib
import itertools
import os
import shlex
import subprocess
from types import SimpleNamespace

import psycopg
import pytest
from psycopg import sql
from sqlalchemy import NullPool, create_engine, exc, make_url

from sqla_smartpool import SmartPool
from sqla_smartpool.cli import sizing
from sqla_smartpool.drivers import pipeline
from sqla_smartpool.options import Options, parse
from tests.conftest import skip_without
from tests.operators.test_cli_main import pasted, run, run_json
from tests.support.process import find_binary, free_port
from tests.support.waiting import eventually


@pytest.fixture
def limited(postgres):
    with postgres.database(connection_limit=20) as database:
        yield database


def connect(url):
    return psycopg.connect(pasted(url.set(drivername="postgresql")))


def test_it_reads_the_limits_and_what_is_in_use(capsys, own_postgres):
    server = own_postgres(max_connections=30, superuser_reserved_connections=4)
    db = server.database(connection_limit=25)
    server.sql(f"ALTER DATABASE {db.name} CONNECTION LIMIT 28")
    server.sql(f"ALTER ROLE {db.user} SET default_transaction_read_only = on")
    expected = {
        "max_connections": 30,
        "reserved": 4,
        "in_use": 3,
        "role_limit": 25,
        "role_in_use": 1,
        "database_limit": 28,
        "database_in_use": 2,
        "behind_pooler": False,
    }

    def reads_right():  # A backend is listed for a moment after its client has left.
        code, report = run_json(capsys, "doctor", pasted(db.url()))
        return code == 0 and report["free"] == 23 and expected.items() <= report["server"].items()

    with connect(db.url()), connect(server.url(database=db.name)), connect(server.url()):
        eventually(reads_right)


@pytest.mark.parametrize("scheme", ["postgres", "postgresql", "POSTGRES", "postgresql+psycopg2"])
def test_urls_as_pasted_and_options_from_both_places(capsys, db, scheme):
    url = pasted(db.url().set(drivername=scheme)) + "&plugin=smartpool&pool_size=2&max_overflow=9"
    code, report = run_json(capsys, "doctor", f" {url}\n", "--processes=3", "--max-overflow", " 1")
    assert (code, report["worst_case"]) == (0, 9)
    assert report["arguments"] == {"pool_size": 2, "max_overflow": 1}


@pytest.mark.parametrize(
    "flags",
    [
        ["--processes=4"],
        ["--processes=40"],
        ["--processes=3", "--max-overflow=-1", "--pool-recycle=-1"],
        ["--processes=6", "--pool-min-idle=5"],
        ["--processes=4", "--pool-host-limit=50"],
    ],
)
def test_advice_can_be_pasted_and_passes_a_second_visit(capsys, limited, flags):
    url = limited.url()
    code, out, _ = run(capsys, "doctor", pasted(url), *flags)
    assert code == 1
    assert "Problem: The pools can open" in out
    assert limited.password not in out
    scope = {"create_engine": create_engine, "SmartPool": SmartPool, "url": url}
    exec(out[out.index("engine = ") :], scope)

    _, report = run_json(capsys, "doctor", pasted(url), *flags)
    advice = [f"--{name.replace('_', '-')}={value}" for name, value in report["arguments"].items()]
    code, report = run_json(capsys, "doctor", pasted(url), flags[0], *advice)
    assert (code, report["problems"]) == (0, [])


def test_a_plugin_url_is_answered_with_url_parameters(capsys, limited):
    url = pasted(limited.url())
    asked = f"{url}&plugin=smartpool&pool_size=20&pool_recycle=-1&pool_logging_name=a%26b"
    code, out, _ = run(capsys, "doctor", asked, "--processes=4")
    assert code == 1
    assert "create_engine" not in out
    assert limited.password not in out
    answer = f"{url}&{out.split()[-1]}"
    pool = create_engine(answer).pool
    assert (pool.stats().cap, pool.logging_name) == (4, "a&b")
    code, report = run_json(capsys, "doctor", answer, "--processes=4")
    assert (code, report["url_parameters"]) == (0, out.split()[-1])


def test_a_share_is_always_valid_and_within_the_budget():
    pools = [
        {},
        {"pool_size": 0},
        {"max_overflow": -1, "pool_min_idle": 5},
        {"pool_host_limit": 7},
        {"pool_background": False},
    ]
    for given, processes, budget in itertools.product(pools, [1, 2, 7, 500], [1, 2, 9, 90, 20000]):
        changes = sizing.share_out(Options(**given), processes, budget)
        assert 0 < sizing.worst_case(Options(**given | changes), processes) <= budget
        assert parse(changes) == changes


def test_cores_give_a_rule_of_thumb(capsys, db):
    flags = ["--processes=3", "--db-cores=4", "--db-disks=1"]
    _, report = run_json(capsys, "doctor", pasted(db.url()), *flags)
    assert report["arguments"] == {"pool_size": 3, "max_overflow": 0}
    assert "rule of thumb" in report["notes"][0]


@pytest.mark.parametrize(
    ("flag", "advice"),
    [
        ("--pool-min-idle=0", {"pool_idle_timeout": 48}),
        ("--pool-min-idle=1", {"pool_keepalive": 48}),
        ("--pool-keepalive=30", {}),
        ("--pool-idle-timeout=30", {}),
    ],
)
def test_a_server_idle_timeout_shorter_than_ours(capsys, db, flag, advice):
    db.sql(f"ALTER ROLE {db.user} SET idle_session_timeout = '1min'")
    code, report = run_json(capsys, "doctor", pasted(db.url()), flag)
    assert code == len(report["problems"]) == len(advice)
    assert advice.items() <= report["arguments"].items()


@pytest.mark.parametrize(
    ("driver", "flags", "version", "reason"),
    [
        ("psycopg", [], psycopg.__version__, None),
        ("psycopg", [], "4.0.0", "psycopg 4.0.0 is not a version"),
        ("psycopg", ["--pool-pipeline", "false"], psycopg.__version__, "pool_pipeline is False"),
        ("asyncpg", [], psycopg.__version__, "the URL's driver is asyncpg"),
    ],
)
def test_it_says_why_pipelining_is_off(capsys, monkeypatch, db, driver, flags, version, reason):
    monkeypatch.setattr(
        pipeline, "psycopg", SimpleNamespace(**vars(psycopg) | {"__version__": version})
    )
    monkeypatch.setattr(pipeline, "why_unavailable", pipeline.why_unavailable.__wrapped__)

    url = db.url().set(drivername=f"postgresql+{driver}")
    _, report = run_json(capsys, "doctor", pasted(url), *flags)

    notes = [note for note in report["notes"] if "Pipelining is off" in note]
    assert [reason in note for note in notes] == ([True] if reason else [])


def test_it_notices_a_pooler(capsys, db, pgbouncer):
    code, report = run_json(capsys, "doctor", pasted(pgbouncer(db).url()), "--processes=500")
    assert (code, report["server"]["behind_pooler"]) == (0, True)


def test_a_silent_server(capsys, db, relay):
    relay.silence_all()
    code, _, err = run(capsys, "doctor", pasted(db.url(port=relay.port)), "--timeout=0.2")
    assert code == 3
    assert "no answer" in err


def test_other_databases_are_refused(capsys):
    assert run(capsys, "doctor", "sqlite://") == (
        2,
        "",
        "smartpool: doctor reads only Postgres, not sqlite\n",
    )


@contextlib.contextmanager
def awkward(db, name, password):
    """Rename the database and change its owner's password."""
    rename = sql.SQL("ALTER DATABASE {} RENAME TO {}")
    db.server.sql(rename.format(sql.Identifier(db.name), sql.Identifier(name)))
    db.server.sql(f"ALTER ROLE {db.user} PASSWORD %s", [password])
    try:
        yield db.url(database=name, password=password, tls=True)
    finally:
        db.server.sql(f"ALTER ROLE {db.user} NOLOGIN")
        db.kill_backends()
        db.server.sql(rename.format(sql.Identifier(name), sql.Identifier(db.name)))


@contextlib.contextmanager
def started(command):
    program, *args = shlex.split(command)
    with subprocess.Popen([find_binary(program), *args]) as process:
        try:
            yield
        finally:
            process.kill()


@pytest.mark.parametrize(
    ("name", "password"),
    [("plain", "plain-secret"), ("""it's a "db" [x]=;#\\é""", """ p@ss "w" 'o';#%41\\/é """)],
)
def test_real_pgbouncer_runs_from_the_files(capsys, db, tmp_path, name, password):
    skip_without("pgbouncer")
    directory = tmp_path / "it's here"
    with awkward(db, name, password) as url:
        flags = ["--pgbouncer", directory, "--pgbouncer-port", free_port(), "--db-cores=2"]
        code, report = run_json(capsys, "doctor", pasted(url), "--processes=40", *flags)
        setup = report["pgbouncer"]
        assert code == 0
        assert setup["settings"] == {
            "pool_mode": "transaction",
            "default_pool_size": 5,
            "max_client_conn": 660,
        }
        config = (directory / "pgbouncer.ini").read_text()
        assert "listen_addr = 127.0.0.1\n" in config
        assert "server_tls_sslmode = require\n" in config
        assert password not in config + str(report)
        assert os.stat(setup["auth_file"]).st_mode & 0o777 == 0o600

        def ask(password):
            engine = create_engine(
                make_url(setup["url"]).set(password=password), poolclass=NullPool
            )
            with contextlib.suppress(exc.OperationalError), engine.connect() as connection:
                return connection.exec_driver_sql("SELECT current_database()").scalar()

        with started(setup["command"]):
            assert eventually(lambda: ask(password)) == name
            assert ask("wrong") is None


def test_a_password_from_the_environment_is_the_one_written(capsys, db, tmp_path, monkeypatch):
    monkeypatch.setenv("PGPASSWORD", db.password)
    url = pasted(db.url()).replace(f":{db.password}", "")
    code, out, _ = run(capsys, "doctor", url, "--pgbouncer", tmp_path)
    assert code == 0
    assert db.password not in out
    assert (tmp_path / "userlist.txt").read_text() == f'"{db.user}" "{db.password}"\n'


@pytest.mark.parametrize("name", ["pgbouncer.ini", "userlist.txt"])
def test_nothing_is_overwritten_or_half_written(capsys, db, tmp_path, name):
    (tmp_path / name).write_text("mine")
    code, _, err = run(capsys, "doctor", pasted(db.url()), "--pgbouncer", tmp_path)
    assert code == 2
    assert "already exists" in err
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == {name: "mine"}


def test_a_password_that_the_file_cannot_hold(capsys, db, tmp_path):
    with awkward(db, db.name + "_", "two\nlines") as url:
        code, _, err = run(capsys, "doctor", pasted(url), "--pgbouncer", tmp_path)
    assert code == 2
    assert "line break" in err
    assert not list(tmp_path.iterdir())
