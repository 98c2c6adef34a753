"""The pool faces other processes: a full server, a host limit or PgBouncer."""
