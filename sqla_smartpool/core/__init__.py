"""Decisions about slots. No I/O, lock, clock or SQLAlchemy."""
