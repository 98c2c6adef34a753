"""The only users of SQLAlchemy's private names."""
