"""Exits while a thread is slow to begin, and asks for another at the very end."""

import _thread
import atexit
import threading
import time

from tests.faults.programs import report


@atexit.register  # Before the pool is imported, so it runs after the pool's own handler.
def last_handler():
    begun = sum(thread.name == "slow" and thread.is_alive() for thread in threading.enumerate())
    report({"begun": begun, "another": concurrency.start_thread(int, "late")})


def start_slowly(launch, arguments, start=_thread.start_new_thread):
    start(lambda: (time.sleep(0.1), launch()), arguments)


from sqla_smartpool.runtime import threads as concurrency  # noqa: E402

concurrency.JOB_LIMIT = 600
_thread.start_new_thread = start_slowly
concurrency.start_thread(threading.Event().wait, "slow")
