"""Each driver's lowest version, and what happens below it."""

import re
import sys
from pathlib import Path

import pytest
from packaging.version import Version

from sqla_smartpool import drivers
from tests.drivers.rig import on, on_network_drivers
from tests.support.versions import is_older

ROOT = Path(__file__).parents[2]


@pytest.fixture(autouse=True)
def forget_the_versions():
    drivers._is_too_old.cache_clear()
    yield
    drivers._is_too_old.cache_clear()


def test_the_code_the_docs_and_the_pins_agree():
    pins = re.findall(r"^(\S+)==(\S+)", (ROOT / ".ci/lowest_drivers.txt").read_text(), re.M)
    pinned = {name.removesuffix("-binary"): Version(version) for name, version in pins}
    docs = (ROOT / "docs/drivers.md").read_text()
    rows = re.findall(r"^\| (?:sqlite3, )?(\w+) \|[^|\d]*([\d.]+) \|", docs, re.M)
    distributions = {"MySQLdb": "mysqlclient", "pymysql": "PyMySQL"}

    assert {name: Version(version) for name, version in rows} == pinned
    ours = [d for d in drivers.DRIVERS.values() if d.__module__.startswith("sqla_smartpool")]
    assert ours  # The fake server adds one of its own.
    for driver in ours:
        name = distributions.get(driver.package, driver.package)
        assert Version(driver.lowest_version) == pinned[name]


@on_network_drivers
def test_a_supported_driver_is_known(rig, caplog):
    assert drivers.driver_for(rig.engine().dialect) in drivers.DRIVERS.values()
    assert caplog.messages == []


@on_network_drivers
def test_an_older_driver_is_pooled_as_an_unknown_one_with_one_warning(rig, monkeypatch, caplog):
    engine = rig.engine()
    known = drivers.DRIVERS[engine.driver, engine.dialect.is_async]
    name = {"pymysql": "VERSION", "MySQLdb": "version_info"}.get(known.package, "__version__")
    version = "0.1.9" if name == "__version__" else (0, 1, 9, "final")
    monkeypatch.setattr(sys.modules[known.package], name, version)

    assert type(drivers.driver_for(engine.dialect)) is drivers.Driver
    assert rig.use(engine) == rig.use(engine)
    [warning] = caplog.messages
    assert f"{known.package} 0.1.9 is older than {known.lowest_version}," in warning


@on(["psycopg", "psycopg_async"])
def test_psycopg_is_pinged_on_every_version_and_pipelined_from_3_2(rig):
    engine = rig.engine(pool_ping_after=0)

    assert rig.use(engine) == rig.use(engine)
    stats = engine.pool.stats()
    assert stats.pings_sent == 1
    assert (stats.round_trips_saved == 0) == is_older("psycopg", "3.2")
