"""A fast, fair and fork-safe connection pool for SQLAlchemy."""

from sqla_smartpool.errors import (
    HostLimitError,
    InheritedConnectionError,
    PoolClosedError,
    PoolTimeoutError,
)
from sqla_smartpool.pool import SmartPool
from sqla_smartpool.stats import PoolStats

__version__ = "0.2.0"

__all__ = [
    "HostLimitError",
    "InheritedConnectionError",
    "PoolClosedError",
    "PoolStats",
    "PoolTimeoutError",
    "SmartPool",
]
