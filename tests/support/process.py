"""The tests start their servers with the same code as `smartpool bench`."""

from sqla_smartpool.cli.throwaway.process import HOST, LocalProcess, find_binary, free_port

__all__ = ["HOST", "LocalProcess", "find_binary", "free_port"]
