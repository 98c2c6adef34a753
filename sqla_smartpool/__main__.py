"""``python -m sqla_smartpool``, the same as ``smartpool``."""

from sqla_smartpool.cli import main

if __name__ == "__main__":
    raise SystemExit(main())
