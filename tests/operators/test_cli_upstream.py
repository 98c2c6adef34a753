"""`doctor --pgbouncer` carries each connection parameter over exactly, or writes nothing."""

import configparser
import contextlib
import shutil
import tempfile
from pathlib import Path

import psycopg
import pytest
import trustme
from sqlalchemy import make_url

from tests.conftest import skip_without
from tests.operators.test_cli_doctor import connect, started
from tests.operators.test_cli_main import pasted, run, run_json
from tests.support import tls
from tests.support.process import free_port
from tests.support.waiting import eventually


@pytest.fixture
def home(monkeypatch):
    """A home directory that PgBouncer can read as any user, with the server's authority in it."""
    with tempfile.TemporaryDirectory() as directory:
        home = Path(directory)
        home.chmod(0o755)
        (home / ".postgresql").mkdir()
        tls._authority.cert_pem.write_to_path(home / "ca.pem")
        monkeypatch.setenv("HOME", directory)
        monkeypatch.setenv("SSL_CERT_FILE", str(home / "ca.pem"))
        monkeypatch.chdir(home)
        yield home


@pytest.fixture(params=["URL", "environment", "service file"])
def url_with(request, db, home, monkeypatch):
    """The database's URL, with these parameters given in each of the places that libpq looks."""
    variables = {o.keyword.decode(): o.envvar for o in psycopg.pq.Conninfo.get_defaults()}

    def url_with(**parameters):
        parameters = {"host": db.host, "port": str(db.port)} | parameters
        query = {}
        if request.param == "service file":
            lines = "".join(f"{name}={value}\n" for name, value in parameters.items())
            (home / ".pg_service.conf").write_text(f"[app]\n{lines}")
            query["service"] = "app"
        else:
            for name, value in parameters.items():
                if request.param == "environment" and variables[name]:
                    monkeypatch.setenv(variables[name].decode(), value)
                else:
                    query[name] = value
        url = make_url(f"postgresql://{db.user}:{db.password}@/{db.name}")
        return pasted(url.set(query=query))

    return url_with


def written(capsys, url, *flags):
    code, report = run_json(capsys, "doctor", url, "--pgbouncer", "out", *flags)
    assert code == 0
    config = configparser.ConfigParser(interpolation=None)
    config.read("out/pgbouncer.ini")
    return report["pgbouncer"], config["pgbouncer"]


@pytest.mark.parametrize(
    ("parameters", "mode"),
    [
        ({"sslrootcert": "system"}, "verify-full"),
        ({"sslmode": "verify-full", "sslrootcert": "ca.pem"}, "verify-full"),
        ({"sslmode": "require", "sslrootcert": "ca.pem"}, "verify-ca"),
    ],
)
def test_tls_is_as_strict(capsys, url_with, home, parameters, mode):
    _, settings = written(capsys, url_with(**parameters))
    assert settings["server_tls_sslmode"] == mode
    assert Path(settings["server_tls_ca_file"]) == home.resolve() / "ca.pem"


def test_the_files_that_libpq_finds_by_itself(capsys, db, home):
    files = home / ".postgresql"
    shutil.copy("ca.pem", files / "root.crt")
    client = trustme.CA().issue_cert("client")
    client.cert_chain_pems[0].write_to_path(files / "postgresql.crt")
    client.private_key_pem.write_to_path(files / "postgresql.key")
    (files / "postgresql.key").chmod(0o600)
    _, settings = written(capsys, pasted(db.url(tls=True)))
    assert {name: value for name, value in settings.items() if "tls" in name} == {
        "server_tls_sslmode": "verify-ca",
        "server_tls_ca_file": str(files / "root.crt"),
        "server_tls_cert_file": str(files / "postgresql.crt"),
        "server_tls_key_file": str(files / "postgresql.key"),
    }


def test_real_pgbouncer_connects_as_libpq_did(capsys, db, home):
    skip_without("pgbouncer")
    query = {
        "sslrootcert": "system",
        "ssl_max_protocol_version": "TLSv1.2",
        "application_name": "orders",
        "connect_timeout": "7",
        "keepalives_idle": "11",
        "tcp_user_timeout": "9000",
    }
    url = pasted(db.url().set(query=query))
    setup, settings = written(capsys, url, "--pgbouncer-port", free_port())
    timers = ["server_connect_timeout", "tcp_keepidle", "tcp_user_timeout"]
    assert [settings[name] for name in timers] == ["7", "11", "9000"]

    def ask():
        url = make_url(setup["url"]).set(password=db.password)
        with contextlib.suppress(psycopg.OperationalError), connect(url) as connection:
            return connection.execute(
                "SELECT version, current_setting('application_name')"
                " FROM pg_stat_ssl WHERE pid = pg_backend_pid()"
            ).fetchone()

    with started(setup["command"]):
        assert eventually(ask) == ("TLSv1.2", "orders")


@pytest.mark.parametrize(
    ("parameters", "named"),
    [
        ({"host": "127.0.0.1,127.0.0.1", "port": "{port},{port}"}, "failover between hosts"),
        ({"host": "localhost", "hostaddr": "127.0.0.1"}, "hostaddr"),
        ({"target_session_attrs": "read-write"}, "target_session_attrs"),
        ({"options": "-capp.key=s3cret"}, "options"),
        ({"channel_binding": "require"}, "channel_binding"),
        ({"require_auth": "scram-sha-256"}, "require_auth"),
        ({"sslcrl": "revoked.pem"}, "sslcrl"),
        ({"sslpassword": "s3cret"}, "sslpassword"),
    ],
)
def test_what_cannot_be_carried_is_refused(capsys, db, url_with, parameters, named):
    url = url_with(**{name: value.format(port=db.port) for name, value in parameters.items()})
    code, out, err = run(capsys, "doctor", url, "--pgbouncer", "out")
    assert (code, out) == (2, "")
    assert f"without: {named} (PgBouncer" in err
    assert "s3cret" not in err
    assert not Path("out").exists()
