"""The errors that the pool raises itself. A failed connect raises the driver's own."""

from sqlalchemy import exc


class PoolTimeoutError(exc.TimeoutError):
    """A checkout ran out of time, or of room in the queue."""

    def __init__(self, message: str, phase: str = "queue") -> None:
        super().__init__(message)
        self.phase = phase  # "queue", "ping", "connect", "host limit" or "deadlock"


class PoolClosedError(exc.InvalidRequestError):
    """The pool has been closed for good."""

    def __init__(self, message: str = "This pool has been closed") -> None:
        super().__init__(message)


class InheritedConnectionError(exc.InvalidRequestError):
    """A forked child used a connection that belongs to its parent."""


class HostLimitError(exc.SQLAlchemyError):
    """The lock files behind ``pool_host_limit`` can't be used."""
