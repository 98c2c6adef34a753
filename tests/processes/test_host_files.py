"""The lock files behind a host limit: where they go, and what happens when they can't be used."""

import errno
import os
import shutil
import stat
import subprocess
import sys
import threading

import pytest
from sqlalchemy import create_engine, exc

from sqla_smartpool import HostLimitError, PoolTimeoutError, SmartPool
from sqla_smartpool.hostlimit import lockfile as host_file
from tests.support.waiting import eventually


@pytest.fixture
def default_directory(monkeypatch, tmp_path):
    monkeypatch.setattr(host_file, "default_directory", lambda: tmp_path / "default")
    return tmp_path / "default"


def delete_directory(directory):
    directory.rename(directory.with_name("deleted"))  # At one stroke, as holders remake it.
    shutil.rmtree(directory.with_name("deleted"))


def delete_files(directory):
    for path in sorted(directory.iterdir()):
        path.unlink()


@pytest.mark.parametrize("delete", [delete_directory, delete_files])
def test_the_cap_survives_deletion(host, delete):
    holder, newcomer = host.peer(1), host.engine(1, pool_timeout=1)
    holder.take()
    delete(host.directory)
    with pytest.raises(PoolTimeoutError, match=f"pids: {holder.pid} "):
        newcomer.connect()
    holder.release()
    assert host.peer(1).take()


def test_a_holder_that_slept_through_a_deletion_gives_up_the_excess(host, db):
    sleeper = host.peer(1)
    sleeper.run()
    sleeper.stop()
    delete_directory(host.directory)
    backend = host.peer(1).take()
    sleeper.resume()
    eventually(lambda: db.backends() == {backend})


def test_a_new_directory_leaves_time_for_the_first_checkout(host, engines):
    options = host.options(1, pool_host_dir=host.directory / "a" / "b", pool_timeout=0)
    engines(host.db.url(), **options).connect().close()


def test_a_directory_that_cannot_be_made_is_a_clear_error_until_it_can(host):
    host.directory.rmdir()
    host.directory.touch()
    engine = host.engine(1, pool_min_idle=1)
    with pytest.raises(HostLimitError, match=f"{host.directory}.*pool_host_dir"):
        engine.connect()
    with pytest.raises(PoolTimeoutError, match="pool_host_dir"):
        engine.pool.warm(timeout=0.1)
    assert not host.db.backends()
    host.directory.unlink()
    engine.connect().close()


def test_an_unwritable_directory_is_a_clear_error(host):
    host.directory.chmod(0o555)
    # Without this capability, root is bound by the mode like anybody else.
    prefix = ["setpriv", "--bounding-set=-dac_override"] if os.geteuid() == 0 else []
    if prefix and not shutil.which("setpriv"):
        pytest.skip("root can write anywhere")
    with pytest.raises(HostLimitError, match=r"pool_host_dir.*Permission denied"):
        host.peer(1, start=prefix).take()


def test_a_platform_without_file_locks_is_refused_at_create_engine(host, monkeypatch):
    monkeypatch.delattr(os, "lockf")
    with pytest.raises(exc.ArgumentError, match="POSIX file locks"):
        host.engine(1)


def test_a_file_system_without_locks_is_a_clear_error(host, monkeypatch):
    def lockf(*args):
        raise OSError(errno.ENOLCK, "No locks available")

    monkeypatch.setattr(os, "lockf", lockf)
    with pytest.raises(HostLimitError, match="No locks available"):
        host.engine(1).connect()


def test_a_factory_needs_a_group_name():
    with pytest.raises(exc.ArgumentError, match="pool_host_group"):
        SmartPool(object, pool_host_limit=1)


def test_a_service_file_hides_the_address_so_it_needs_a_group_name():
    with pytest.raises(exc.ArgumentError, match="pool_host_group"):
        create_engine("postgresql+psycopg:///?service=jobs", poolclass=SmartPool, pool_host_limit=1)


def test_the_default_directory_is_per_user_whatever_tmpdir_says(monkeypatch, tmp_path):
    before = host_file.default_directory()
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    assert host_file.default_directory() == before
    monkeypatch.setattr(os, "getuid", lambda: 54321)
    assert host_file.default_directory() != before


def test_the_default_directory_is_made_private(host, default_directory):
    host.engine(1, pool_host_dir=None).connect().close()
    assert stat.S_IMODE(default_directory.stat().st_mode) == 0o700


@pytest.mark.parametrize("flaw", ["open to others", "a symlink", "another user's"])
def test_a_default_directory_that_is_not_private_is_refused(
    host, default_directory, monkeypatch, flaw
):
    host.directory.chmod(0o777 if flaw == "open to others" else 0o700)
    if flaw == "a symlink":
        default_directory.symlink_to(host.directory)
    else:
        host.directory.rename(default_directory)
    if flaw == "another user's":
        monkeypatch.setattr(os, "getuid", lambda: 54321)
    with pytest.raises(HostLimitError, match="private"):
        host.engine(1, pool_host_dir=None).connect()
    assert not list(default_directory.iterdir())


@pytest.mark.parametrize("name", ["../x", "..", ".", "a/b", "a%2Fb", "é" * 40])
def test_a_group_name_stays_inside_the_directory(host, name):
    with host.engine(1, pool_host_group=name).connect():
        assert [group.name for group in host_file.survey(str(host.directory))] == [name]
        assert set(host.directory.parent.rglob("*")) == {host.directory, *host.directory.iterdir()}


def test_nothing_is_made_before_first_use_or_left_after_the_last(host):
    def resources():
        agents = {t for t in threading.enumerate() if t.name == "smartpool-host-limit"}
        return agents | set(os.listdir("/dev/fd"))

    before = resources()
    engine = host.engine(2)
    engine.dispose()
    assert resources() <= before
    assert not list(host.directory.iterdir())
    engine.connect().close()
    assert not resources() <= before
    engine.dispose()
    eventually(lambda: resources() <= before)
    assert [path.suffix for path in host.directory.iterdir()] == [".lock"]


def test_processes_that_come_and_go_reuse_one_place(host):
    for _ in range(3):
        peer = host.peer(1)
        peer.take()
        peer.kill()
    assert sorted(path.suffix for path in host.directory.iterdir()) == [".bell", ".lock"]


AT_EXIT = """
import _thread, atexit, os, sys
from sqlalchemy import create_engine, text
from sqla_smartpool import SmartPool

engine = create_engine(
    os.environ["URL"], poolclass=SmartPool, pool_host_limit=1, pool_host_dir=sys.argv[1]
)

@atexit.register
def last_words():
    if sys.version_info < (3, 12):  # Have it raise RuntimeError, as 3.12 does here.
        _thread.stack_size(1 << 60)
    with engine.connect() as connection:
        print(connection.scalar(text("SELECT 'goodbye'")))
"""


def test_an_atexit_handler_waits_its_turn_with_no_thread(host, db):
    holder = host.peer(1)
    holder.take()
    with subprocess.Popen(
        [sys.executable, "-c", AT_EXIT, host.directory],
        env=os.environ | {"URL": db.url().render_as_string(hide_password=False)},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    ) as exiting:
        eventually(lambda: exiting.pid in host.waiters() or exiting.poll() is not None)
        holder.release()
        assert exiting.communicate()[0] == "goodbye\n"


def test_files_can_be_used_by_whoever_can_write_the_directory(host):
    host.directory.chmod(0o770)
    with host.engine(1).connect():
        modes = [path.stat().st_mode & 0o662 for path in host.directory.iterdir()]
    assert modes == [0o660, 0o660]
