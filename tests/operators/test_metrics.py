import asyncio
import contextlib
import gc
import os
import subprocess
import sys
import weakref
from concurrent.futures import ThreadPoolExecutor
from subprocess import PIPE

import pytest
from opentelemetry.instrumentation.sqlalchemy import SQLAlchemyInstrumentor
from opentelemetry.sdk.metrics import MeterProvider
from opentelemetry.sdk.metrics.export import InMemoryMetricReader
from prometheus_client import CollectorRegistry, generate_latest
from prometheus_client.multiprocess import MultiProcessCollector
from prometheus_client.parser import text_string_to_metric_families
from sqlalchemy import create_engine, exc
from sqlalchemy.ext.asyncio import create_async_engine

from sqla_smartpool import SmartPool
from sqla_smartpool.metrics import otel, prometheus
from sqla_smartpool.metrics.series import COUNTERS
from tests.operators.test_plugin import with_plugin
from tests.support.waiting import eventually


class Prometheus:
    """Reads back what a scrape would see. `read` gives None for a series that is absent."""

    def __init__(self):
        self.registry = CollectorRegistry()
        self.names = {
            "used": ("smartpool_connections", "in_use"),
            "idle": ("smartpool_connections", "idle"),
            "cap": ("smartpool_cap",),
            "waiting": ("smartpool_waiting",),
            "timeouts": ("smartpool_timeouts_total",),
            "closes": ("smartpool_closes_total",),
            "waits": ("smartpool_wait_seconds_count",),
            "holds": ("smartpool_hold_seconds_count",),
            "connects": ("smartpool_connect_seconds_count",),
        }

    def instrument(self, engine, name=None):
        prometheus.instrument(engine, name=name, registry=self.registry)

    def samples(self):
        for family in text_string_to_metric_families(generate_latest(self.registry).decode()):
            for sample in family.samples:
                yield sample.name, sample.labels.values(), sample.value

    def read(self, pool, *keys):
        samples = list(self.samples())

        def total(name, *labels):
            found = [v for n, has, v in samples if n == name and {pool, *labels} <= set(has)]
            return sum(found) if found else None

        return [total(*self.names[key]) for key in keys]


class OpenTelemetry(Prometheus):
    """The names are spelt out, since dashboards rely on them whatever the conventions become."""

    def __init__(self):
        self.reader = InMemoryMetricReader()
        self.provider = MeterProvider([self.reader], shutdown_on_exit=False)
        self.names = {
            "used": ("db.client.connection.count", "used"),
            "idle": ("db.client.connection.count", "idle"),
            "cap": ("db.client.connection.limit",),
            "waiting": ("db.client.connection.pending_requests",),
            "timeouts": ("db.client.connection.timeouts",),
            "closes": ("smartpool.closes",),
            "waits": ("db.client.connection.wait_time",),
            "holds": ("db.client.connection.use_time",),
            "connects": ("db.client.connection.create_time",),
        }

    def instrument(self, engine, name=None):
        otel.instrument(engine, name=name, meter_provider=self.provider)

    def metrics(self):
        data = self.reader.get_metrics_data()
        for resource in data.resource_metrics if data else []:
            for scope in resource.scope_metrics:
                yield from scope.metrics

    def samples(self):
        for metric in self.metrics():
            for point in metric.data.data_points:
                value = point.value if hasattr(point, "value") else point.count
                yield metric.name, point.attributes.values(), value


@pytest.fixture(params=[Prometheus, OpenTelemetry])
def sdk(request):
    return request.param()


@pytest.fixture
def make_engine(db):
    engines = weakref.WeakSet()

    def make(**options):
        engines.add(engine := create_engine(db.url(), poolclass=SmartPool, **options))
        return engine

    yield make
    for engine in engines:
        engine.dispose()


def python(script, **env):
    command = [sys.executable, "-c", script]
    return subprocess.run(command, env=os.environ | env, capture_output=True, text=True)


def test_gauges_and_histograms_follow_the_pool(sdk, make_engine):
    engine = make_engine(pool_size=1, max_overflow=0)
    sdk.instrument(engine, "app")
    assert sdk.read("app", "used", "idle", "cap") == [0, 0, 1]
    with ThreadPoolExecutor() as threads, engine.connect():
        threads.submit(lambda: engine.connect().close())
        eventually(lambda: sdk.read("app", "used", "idle", "waiting") == [1, 0, 1])
    assert sdk.read("app", "used", "idle", "waiting") == [0, 1, 0]
    assert sdk.read("app", "waits", "holds", "connects") == [2, 2, 1]


def test_counters_and_histograms_go_on_across_dispose(sdk, make_engine):
    engine = make_engine(pool_size=1, max_overflow=0, pool_timeout=0)
    sdk.instrument(engine, "app")
    for turn in (1, 2):
        with engine.connect(), pytest.raises(exc.TimeoutError):
            engine.connect()
        assert sdk.read("app", "idle", "timeouts", "holds") == [1, turn, turn]
        engine.dispose()
        assert sdk.read("app", "idle", "closes") == [0, turn]


def test_a_sync_and_an_async_engine_together(sdk, db, make_engine):
    odd_name = 'a "b"\n\\é'

    async def main():
        sync = make_engine(max_overflow=-1)
        engine = create_async_engine(db.url("asyncpg"), poolclass=SmartPool)
        sdk.instrument(sync, odd_name)
        sdk.instrument(engine, "async")
        with sync.connect():
            async with engine.connect(), engine.connect():
                assert sdk.read(odd_name, "used", "waits", "cap") == [1, 1, None]
                assert sdk.read("async", "used", "waits", "cap") == [2, 2, 15]
        await engine.dispose()

    asyncio.run(main())


def test_a_dropped_engine_is_freed_and_so_is_its_name(sdk, make_engine):
    engine = make_engine()
    sdk.instrument(engine, "app")
    engine.connect().close()
    engine.dispose()
    reference = weakref.ref(engine)
    del engine
    eventually(lambda: gc.collect() >= 0 and reference() is None)
    assert sdk.read("app", "cap") == [None]

    sdk.instrument(make_engine(), "app")
    sdk.instrument(successor := make_engine(pool_size=1), "app")
    assert sdk.read("app", "cap") == [successor.pool.stats().cap]


def test_names(sdk, db, make_engine):
    engine, named = make_engine(), make_engine(pool_logging_name="jobs")
    for each in (engine, named, named):
        sdk.instrument(each)
    named.connect().close()
    assert sdk.read(f"{db.host}:{db.port}/{db.name}", "cap") == [15]
    assert sdk.read("jobs", "waits") == [1]
    with pytest.raises(exc.ArgumentError, match="Another engine"):
        sdk.instrument(make_engine())
    with pytest.raises(exc.ArgumentError, match="already instrumented, as 'jobs'"):
        sdk.instrument(named, "other")


def test_another_pool_class_is_refused(sdk):
    with pytest.raises(exc.ArgumentError, match="poolclass=SmartPool"):
        sdk.instrument(create_engine("sqlite://"))


@pytest.mark.parametrize(
    ("extra", "module"), [("prometheus", "prometheus_client"), ("otel", "opentelemetry")]
)
def test_a_missing_extra_is_named(extra, module):
    done = python(
        f"import sys; sys.modules[{module!r}] = None; import sqla_smartpool.metrics.{extra}"
    )
    last_line = done.stderr.splitlines()[-1]
    assert last_line.startswith("ImportError")
    assert f"sqla-smartpool[{extra}]" in last_line


def test_otel_histograms_have_buckets_for_seconds(make_engine):
    sdk, engine = OpenTelemetry(), make_engine()
    sdk.instrument(engine)
    engine.connect().close()
    (metric,) = (m for m in sdk.metrics() if m.name.endswith("wait_time"))
    assert metric.unit == "s"
    assert metric.data.data_points[0].explicit_bounds[0] < 0.001


def test_otel_engines_from_before_and_after_the_global_provider_is_set():
    done = python("""
from opentelemetry.metrics import set_meter_provider
from tests.operators.test_metrics import OpenTelemetry, SmartPool, create_engine, otel
early, late = (create_engine("sqlite://", poolclass=SmartPool) for _ in range(2))
otel.instrument(early, "early")
sdk = OpenTelemetry()
set_meter_provider(sdk.provider)
otel.instrument(late, "late")
early.connect().close()
print(sdk.read("early", "cap", "waits"), sdk.read("late", "cap"))
""")
    assert (done.stdout, done.stderr) == ("[15, 1] [15]\n", "")


def test_every_listed_counter_is_exported(sdk, make_engine):
    sdk.instrument(engine := make_engine())
    engine.connect().close()
    exported = " ".join(name for name, _, _ in sdk.samples())
    in_histograms = {"checkouts", "connects"} if isinstance(sdk, OpenTelemetry) else set()
    assert [name for name in COUNTERS.keys() - in_histograms if name not in exported] == []


# The master never connects. Each worker does as the test says, and then waits to be let go.
PREFORK = """
import contextlib, os, sys, sqlalchemy
from sqla_smartpool.metrics.prometheus import instrument
engine = sqlalchemy.create_engine(sys.argv[1])
instrument(engine, "app")
for _ in range(2):
    if not os.fork():
        exec(sys.argv[2])
        sys.stdin.read()
        sys.exit()
os.wait(), os.wait()
"""


class TestPrometheusInMultiprocessMode:
    @pytest.fixture
    def sdk(self, tmp_path):
        sdk = Prometheus()
        MultiProcessCollector(sdk.registry, str(tmp_path))
        return sdk

    @pytest.fixture
    def workers(self, db, tmp_path):
        @contextlib.contextmanager
        def workers(work, **options):
            url = with_plugin(db.url(), pool_size="1", max_overflow="0", **options)
            command = [sys.executable, "-c", PREFORK, url, work]
            env = os.environ | {"PROMETHEUS_MULTIPROC_DIR": str(tmp_path)}
            with subprocess.Popen(command, env=env, stdin=PIPE, stderr=PIPE) as master:
                yield
                assert b"Traceback" not in master.communicate(timeout=60)[1]

        return workers

    def test_gauges_add_up_and_counters_outlive_their_workers(self, sdk, workers):
        work = "engine.connect().close(); engine.dispose(); held = engine.connect()"
        with workers(work):
            keys = "used", "idle", "cap", "closes", "timeouts", "waits"
            eventually(lambda: sdk.read("app", *keys) == [2, 0, 2, 2, 0, 4])
        assert sdk.read("app", *keys) == [0, 0, 0, 2, 0, 4]

    def test_a_worker_that_exits_at_once_is_counted(self, sdk, workers):
        with workers("engine.connect().close(); engine.dispose(); sys.exit()"):
            pass
        assert sdk.read("app", "closes", "holds") == [2, 2]

    def test_workers_that_never_get_a_connection(self, sdk, workers, make_engine, tmp_path):
        limit = {"pool_host_limit": "1", "pool_host_dir": str(tmp_path / "locks")}
        work = "with contextlib.suppress(sqlalchemy.exc.TimeoutError): engine.connect()"
        with make_engine(**limit).connect(), workers(work, pool_timeout="0.01", **limit):
            eventually(lambda: sdk.read("app", "timeouts", "used") == [2, 0])


class TestTheGaugesOfOpenTelemetrysOwnInstrumentation:
    """They are kept by pool events, so any event that is skipped or doubled shows as a drift."""

    @pytest.fixture
    def watch(self, db, make_engine):
        sdk, instrumentor = OpenTelemetry(), SQLAlchemyInstrumentor()

        def counts():
            # The instrumentation has only one metric, whose name differs between its releases.
            samples = list(sdk.samples())
            return [sum(n for _, has, n in samples if state in has) for state in ("used", "idle")]

        def watch(**options):
            engine = make_engine(pool_logging_name="app", **options)
            # Releases before 0.67 work on SQLAlchemy 2.1, but decline to unless they are told to.
            instrumentor.instrument(engine=engine, meter_provider=sdk.provider, skip_dep_check=True)

            def expect(*, used, idle):
                eventually(
                    lambda: (
                        counts() == [used, idle]
                        and (engine.pool.checkedout(), engine.pool.checkedin()) == (used, idle)
                        and len(db.backends()) == used + idle
                    )
                )

            return engine, expect

        yield watch
        instrumentor.uninstrument()

    def test_warm_up_and_dispose(self, watch):
        engine, expect = watch(pool_min_idle=3)
        engine.pool.warm()
        expect(used=0, idle=3)
        with engine.connect():
            expect(used=1, idle=3)
        engine.dispose()
        expect(used=0, idle=0)

    def test_recycling(self, watch):
        engine, expect = watch(pool_size=2, pool_min_idle=2, pool_recycle=0.5)
        engine.pool.warm()
        eventually(lambda: engine.pool.stats().connects >= 6)
        engine.dispose()
        expect(used=0, idle=0)

    def test_a_backend_killed_while_idle(self, watch, db):
        engine, expect = watch(pool_ping_after=0)
        engine.connect().close()
        db.kill_backends()
        with engine.connect():
            expect(used=1, idle=0)
        expect(used=0, idle=1)

    def test_a_backend_killed_in_use(self, watch, db):
        engine, expect = watch()
        with engine.connect() as connection, pytest.raises(exc.OperationalError):
            db.kill_backends()
            connection.exec_driver_sql("SELECT 1")
        expect(used=0, idle=0)

    @pytest.mark.parametrize("soft", [False, True])
    def test_invalidation(self, watch, soft):
        engine, expect = watch()
        lease = engine.raw_connection()
        lease.invalidate(soft=soft)
        lease.close()
        with engine.connect():
            expect(used=1, idle=0)
        expect(used=0, idle=1)

    def test_trimming(self, watch):
        engine, expect = watch(pool_size=1, pool_overflow_linger=0.05)
        with engine.connect(), engine.connect(), engine.connect():
            expect(used=3, idle=0)
        expect(used=0, idle=1)
