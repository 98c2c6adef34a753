"""A script that times one short life of a program. Its input names the pool and the database."""

import importlib
import json
import os
import sys
import time


def main():
    module, pool, url = json.load(sys.stdin)
    marks = {"start": time.monotonic()}
    sqlalchemy = importlib.import_module("sqlalchemy")
    importlib.import_module("psycopg")
    poolclass = getattr(importlib.import_module(module), pool)
    marks["import"] = time.monotonic()
    engine = sqlalchemy.create_engine(url, poolclass=poolclass, pool_pre_ping=True)
    marks["create_engine"] = time.monotonic()
    engine.connect().close()
    marks["first_checkout"] = time.monotonic()
    if (child := os.fork()) == 0:
        os._exit(0)
    os.waitpid(child, 0)
    marks["fork"] = time.monotonic()
    print(json.dumps(marks))
    return engine


if __name__ == "__main__":
    engine_alive_at_exit = main()
