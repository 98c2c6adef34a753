import functools
import inspect

import pytest

from tests.drivers.fixtures import relay, rig, shared_database  # noqa: F401


@pytest.hookimpl(tryfirst=True)
def pytest_pyfunc_call(pyfuncitem):
    """A test that takes a rig runs inside it."""
    given, test = pyfuncitem.funcargs, pyfuncitem.obj
    if "rig" not in given:
        return None
    arguments = {name: given[name] for name in inspect.signature(test).parameters}
    given["rig"].run(functools.partial(test, **arguments))
    return True
