"""A network driver whose every step ends when and how the test says."""

import socket
import threading
import types
import weakref
from collections import Counter, defaultdict, deque

from sqlalchemy import NullPool, create_engine
from sqlalchemy.dialects import registry
from sqlalchemy.engine.default import DefaultDialect

from sqla_smartpool import SmartPool, drivers


class Error(Exception):
    pass


class Dialect(DefaultDialect):
    name = driver = "fake"

    def do_ping(self, connection):
        connection.step("ping")
        return True

    def is_disconnect(self, error, connection, cursor):
        return True


class Driver(drivers.Driver):
    connects_on_worker = True
    rolls_back_at_once = True

    def timeout_params(self):
        return ("connect_timeout",)

    def fileno(self, connection):
        return connection.socket.fileno()


drivers.DRIVERS["fake", False] = Driver()
registry.register("fake", __name__, "Dialect")


class Connection:
    def __init__(self, server):
        self.server = server
        self.socket, self.peer = socket.socketpair()
        self.closed = False

    def step(self, phase):
        self.server.step(phase, self)
        if phase != "close" and self.peer.fileno() < 0:
            raise Error("the server closed the connection")

    def cursor(self):
        """Making one stands for running a statement."""

    def rollback(self):
        self.step("reset")

    def commit(self):
        self.step("commit")

    def close(self):
        try:
            if not self.closed:
                self.step("close")
        finally:
            self.closed = True
            self.server.refs.discard(weakref.ref(self))
            self.socket.close()
            self.peer.close()

    def kill(self):
        self.peer.close()


class Server:
    def __init__(self):
        self.refs = set()  # Weak: like a real one, a connection closes when it is dropped.
        self.peak = 0
        self.calls = Counter()
        self.pools = []
        self._scripts = defaultdict(deque)
        self._gates = []
        self._lock = threading.RLock()

    @property
    def open(self):
        return {ref() for ref in self.refs.copy()} - {None}

    def pool(self, **options):
        """A pool whose way to connect is create_engine's own. Its dialect is `self.dialect`."""
        dbapi = types.SimpleNamespace(connect=self.connect, Error=Error, paramstyle="qmark")
        engine = create_engine("fake://", module=dbapi, poolclass=NullPool, _initialize=False)
        self.dialect = engine.dialect
        creator = options.pop("creator", engine.pool._creator)
        kind = options.pop("kind", SmartPool)
        self.pools.append(kind(creator, dialect=engine.dialect, **options))
        return self.pools[-1]

    def connect(self, **params):
        self.params = params
        self.step("connect", None)
        with self._lock:
            connection = Connection(self)
            self.refs.add(weakref.ref(connection))
            self.peak = max(self.peak, len(self.open))
        return connection

    def step(self, phase, connection):
        with self._lock:
            self.calls[phase] += 1
            action = self._scripts[phase].popleft() if self._scripts[phase] else None
        if action:
            action(connection)

    def on_next(self, phase, action, times=1):
        self._scripts[phase].extend([action] * times)

    def hold_next(self, phase, times=1):
        gate = Gate()
        self._gates.append(gate)
        self.on_next(phase, gate.wait, times)
        return gate

    def behave(self):
        self._scripts.clear()
        for gate in self._gates:
            gate.open()

    def shut_down(self):
        self.behave()
        for pool in self.pools:
            pool.close(timeout=0)


class Gate:
    def __init__(self):
        self.arrivals = []
        self._open = threading.Event()

    def wait(self, connection):
        self.arrivals.append(connection)
        assert self._open.wait(60)

    def open(self):
        self._open.set()


def fail(connection):
    raise Error("it failed")


def hang(connection):
    """As on a silent network: only cutting the socket ends it."""
    connection.socket.recv(1)
    raise Error("the connection was cut")


def assert_full_capacity(pool):
    cap = pool.stats().cap
    held = [pool.connect() for _ in range(cap)]
    assert len({id(lease.dbapi_connection) for lease in held}) == cap
    assert not any(lease.closed for lease in held)
    for lease in held:
        lease.close()
    stats = pool.stats()
    assert (stats.in_use, stats.waiting) == (0, 0)
