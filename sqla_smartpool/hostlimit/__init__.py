"""One cap for all of a host's processes. Imported only by a pool that has one."""
