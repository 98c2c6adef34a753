"""Python runs this at start-up, because ``smartpool run`` puts its directory on PYTHONPATH.

Every Python that the program starts runs it, however old, so it keeps to syntax that all accept.
"""

import os
import sys

if sys.version_info >= (3, 10):  # noqa: UP036
    __import__("_smartpool_hook")

_here = os.path.dirname(os.path.abspath(__file__))
sys.path[:] = [entry for entry in sys.path if os.path.abspath(entry) != _here]

# This file hides the program's own sitecustomize, so import that one in its place. If there is
# none, the ImportError is the very one that Python expects and ignores.
_this_module = sys.modules.pop("sitecustomize")  # Kept alive until this file ends.
__import__("sitecustomize")
