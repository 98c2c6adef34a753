"""How a command ends: an exit code, and one line if it failed."""

from enum import IntEnum

from sqlalchemy.exc import DBAPIError

EXIT_CODES = """\
exit codes:
  0  all is well
  1  it ran and found a problem
  2  bad input, or a missing driver or extra
  3  the server or directory can't be used"""


class Exit(IntEnum):
    OK = 0
    PROBLEM = 1
    BAD_INPUT = 2
    UNAVAILABLE = 3
    NOT_RUNNABLE = 126
    NOT_FOUND = 127
    INTERRUPTED = 130


class CommandError(Exception):
    def __init__(self, message: str, code: Exit = Exit.BAD_INPUT) -> None:
        super().__init__(message)
        self.code = code


def one_line(text: str) -> str:
    """Text from elsewhere, with nothing left in it that a terminal would act on."""
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in " ".join(text.split()))


def reason(error: BaseException) -> str:
    """The first line of what the driver said."""
    cause = error.orig if isinstance(error, DBAPIError) else error
    return str(cause).strip().partition("\n")[0] or type(cause).__name__
