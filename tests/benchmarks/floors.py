"""Pools that do next to nothing, to show how much of a figure is not the pool's."""

from collections import deque
from queue import SimpleQueue
from threading import Lock

from sqlalchemy import Pool


class ListPool(Pool):
    """The floor: no check, no cap, no order."""

    def __init__(self, creator, **kw):
        super().__init__(creator, **kw)
        self._idle = []

    def _do_get(self):
        try:
            return self._idle.pop()
        except IndexError:
            return self._create_connection()

    def _do_return_conn(self, record):
        self._idle.append(record)

    def dispose(self):
        while self._idle:
            self._idle.pop().close()

    def recreate(self):
        return self


class CappedListPool(ListPool):
    """The floor for more threads than connections: the cheapest gate that Python has."""

    def __init__(self, creator, pool_size, **kw):
        super().__init__(creator, **kw)
        self._permits = SimpleQueue()
        for _ in range(pool_size):
            self._permits.put(None)

    def _do_get(self):
        self._permits.get()
        return super()._do_get()

    def _do_return_conn(self, record):
        self._idle.append(record)
        self._permits.put(None)


class HandOffPool(ListPool):
    """The floor for a fair pool: a returned connection goes straight to the longest waiter."""

    def __init__(self, creator, pool_size, **kw):
        super().__init__(creator, **kw)
        self._lock = Lock()
        self._free = pool_size
        self._line = deque()

    def _do_get(self):
        turn = Lock()
        with self._lock:
            if self._free:
                self._free -= 1
            else:
                turn.acquire()
                self._line.append(turn)
        turn.acquire()
        return super()._do_get()

    def _do_return_conn(self, record):
        self._idle.append(record)
        with self._lock:
            if self._line:
                self._line.popleft().release()
            else:
                self._free += 1
