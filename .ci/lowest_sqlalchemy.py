"""Install the lowest SQLAlchemy that the installed project allows."""

import re
import subprocess
import sys
from importlib.metadata import requires

(requirement,) = (r for r in requires("sqla-smartpool") if r.lower().startswith("sqlalchemy"))
lowest = re.search(r">=([\d.]+)", requirement)[1]
subprocess.run([sys.executable, "-m", "pip", "install", "-q", f"SQLAlchemy=={lowest}"], check=True)
