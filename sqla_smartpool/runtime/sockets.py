"""A connection's socket, seen from outside its driver. Never read while in use: TLS breaks."""

from __future__ import annotations

import asyncio
import contextlib
import functools
import os
import select
import selectors
import socket
import sys
from collections.abc import Callable
from typing import Any

from sqlalchemy.util import await_only

from sqla_smartpool.runtime.interrupts import raise_if_interrupted
from sqla_smartpool.runtime.threads import clock


def poller(fd: int) -> Callable[[], list[Any]]:
    """A function that never blocks, and returns [] unless `fd` is readable or broken."""
    if not hasattr(select, "poll"):
        return lambda: select.select([fd], [], [], 0)[0]
    monkey = sys.modules.get("gevent.monkey")  # Its poll(0) would yield to the hub.
    poll = (monkey.get_original("select", "poll") if monkey else select.poll)()
    poll.register(fd, select.POLLIN)
    return functools.partial(poll.poll, 0)


def wait_readable(fd: int, seconds: float) -> bool:
    with selectors.DefaultSelector() as selector:
        selector.register(fd, selectors.EVENT_READ)
        return bool(selector.select(seconds))


def file_identity(file: int | str) -> tuple[int, int] | None:
    try:
        status = os.stat(file)
    except OSError as error:  # Closed, or on Windows.
        raise_if_interrupted(error)
        return None
    return status.st_dev, status.st_ino


class Socket:
    """The driver may close the descriptor and its number be reused, so each act checks first."""

    __slots__ = ("_identity", "fd", "poll")

    def __init__(self, fd: int) -> None:
        self.fd = fd
        self.poll = poller(fd)
        self._identity = file_identity(fd)

    def is_open(self) -> bool:
        return file_identity(self.fd) == self._identity

    def is_readable(self) -> bool:
        """`poll` for any thread. That one is only for whoever has the connection."""
        try:
            return not self.is_open() or bool(poller(self.fd)())
        except (OSError, ValueError) as error:
            raise_if_interrupted(error)
            return True

    def dup(self) -> socket.socket | None:
        """A second handle, for a connection that is ending: it may make both non-blocking."""
        try:
            copy = socket.dup(self.fd)
            if file_identity(copy) == self._identity:
                return socket.socket(fileno=copy)
            socket.close(copy)
        except OSError as error:
            raise_if_interrupted(error)
        return None

    def shutdown(self) -> None:
        """End whatever call is blocked on it, on any thread or loop, in any driver."""
        if dup := self.dup():
            with dup, contextlib.suppress(OSError):
                dup.shutdown(socket.SHUT_RDWR)

    def redirect_to_null(self) -> None:
        """In a forked child: whatever the driver still writes goes nowhere."""
        if self.is_open():
            null = os.open(os.devnull, os.O_RDWR)
            os.dup2(null, self.fd, inheritable=False)
            os.close(null)

    def is_acknowledged(self) -> bool:
        """Whether the peer's host has received all that was sent. True where that can't be told."""
        if sys.platform != "linux":
            return True
        import fcntl
        import termios

        try:
            return not any(fcntl.ioctl(self.fd, termios.TIOCOUTQ, bytes(4)))
        except OSError:
            return False


def wait_for_server_close(dup: socket.socket, until: float, *, on_loop: bool) -> None:
    """Given a duplicate of a socket that its driver has closed, wait for the server to close too.

    Postgres does so only after freeing the backend's place, so a slot reused after that can't
    take the server's own count past the cap.
    """
    try:
        dup.setblocking(False)
        dup.shutdown(socket.SHUT_WR)
        while (left := until - clock()) > 0:
            if on_loop:
                receive = asyncio.get_running_loop().sock_recv(dup, 65536)
                data = await_only(asyncio.wait_for(receive, left))
            else:
                data = dup.recv(65536) if wait_readable(dup.fileno(), left) else b""
            if not data:
                break
    except (OSError, asyncio.TimeoutError) as error:
        raise_if_interrupted(error)
