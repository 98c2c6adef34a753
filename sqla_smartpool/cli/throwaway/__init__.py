"""Temporary servers from the machine's own binaries, for ``smartpool bench`` and the tests."""
