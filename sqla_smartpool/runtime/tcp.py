"""Notices a peer that has vanished, by the acknowledgements that its host no longer sends.

While a reply is awaited, TCP's keepalive does that. It is silent while anything sent is still
unacknowledged, and TCP_USER_TIMEOUT, which covers that, also cuts a live server that is slow to
read. So the pool looks at the kernel's counters for itself.
"""

from __future__ import annotations

import _socket
import contextlib
import functools
import socket
import struct
import sys
from collections.abc import Iterator

from sqla_smartpool.runtime.interrupts import raise_if_interrupted

_TCP = socket.IPPROTO_TCP
_KEEPALIVE_TIMERS = [
    getattr(socket, "TCP_KEEPIDLE", getattr(socket, "TCP_KEEPALIVE", None)),  # macOS's name.
    getattr(socket, "TCP_KEEPINTVL", None),
    getattr(socket, "TCP_KEEPCNT", None),
    getattr(socket, "TCP_USER_TIMEOUT", None),
]
_TCP_RTO_MAX_MS = 44  # From Linux 6.15.
# From Linux's tcp_info: retransmits, unanswered probes, and ms since the last send and last ACK.
_TCP_INFO = struct.Struct("2x2B40xI8xI")


@contextlib.contextmanager
def _borrow(fd: int) -> Iterator[_socket.socket]:
    # Told that it is non-blocking, Python leaves its mode alone under `setdefaulttimeout`.
    kind = socket.SOCK_STREAM | getattr(socket, "SOCK_NONBLOCK", 0)
    borrowed = _socket.socket(socket.AF_INET, kind, 0, fd)
    try:
        yield borrowed
    finally:
        borrowed.detach()


def _timers(connection: _socket.socket) -> list[int]:
    return [connection.getsockopt(_TCP, timer) for timer in _KEEPALIVE_TIMERS if timer]


@functools.cache
def _system_timers() -> list[int]:
    with contextlib.closing(_socket.socket()) as unused:
        return _timers(unused)


def _our_timers(seconds: float) -> list[int]:
    idle, interval = (min(max(1, int(seconds / parts)), 32767) for parts in (3, 6))
    return [idle, interval, max(1, round((seconds - idle) / interval))]


def keep_alive(fd: int, seconds: float, *, on_by_default: bool) -> None:
    """Unless it isn't TCP, or the user has chosen timers or turned the driver's keepalive off."""
    if socket.getdefaulttimeout() is not None and not hasattr(socket, "SOCK_NONBLOCK"):
        return
    try:
        with _borrow(fd) as connection:
            is_on = connection.getsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE)
            if _timers(connection) != _system_timers() or (on_by_default and not is_on):
                return
            connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
            for timer, value in zip(_KEEPALIVE_TIMERS, _our_timers(seconds), strict=False):
                if timer:
                    connection.setsockopt(_TCP, timer, value)
            if sys.platform == "linux":  # Or the probes of a full window slow to one in 2 minutes.
                with contextlib.suppress(OSError):
                    connection.setsockopt(_TCP, _TCP_RTO_MAX_MS, 1000 * _our_timers(seconds)[1])
    except OSError as error:
        raise_if_interrupted(error)


def has_vanished(fd: int, seconds: float) -> bool:
    """Whether the peer has been asked again and again, and acknowledged nothing for that long."""
    if sys.platform != "linux":
        return False
    with contextlib.suppress(OSError), _borrow(fd) as connection:
        info = connection.getsockopt(_TCP, socket.TCP_INFO, _TCP_INFO.size)
        retransmits, probes, since_send, since_ack = _TCP_INFO.unpack(info)
        was_asked = probes > 1 or (retransmits > 1 and since_send < since_ack)
        still_ours = _timers(connection) == [*_our_timers(seconds), 0]  # A listener may set others.
        return bool(was_asked and since_ack >= 1000 * seconds and still_ours)
    return False
