"""A fast, fair and fork-safe connection pool for SQLAlchemy."""

from .errors import HostLimitError, InheritedConnectionError, PoolClosedError, PoolTimeoutError
from .pool import SmartPool
from .stats import PoolStats

__all__ = [
    "HostLimitError",
    "InheritedConnectionError",
    "PoolClosedError",
    "PoolStats",
    "PoolTimeoutError",
    "SmartPool",
]
