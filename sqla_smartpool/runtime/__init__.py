"""Threads, event loops, sockets and processes. Knows nothing of slots."""
