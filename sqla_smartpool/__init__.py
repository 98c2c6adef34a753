"""A fast, fair and fork-safe connection pool for SQLAlchemy."""
