"""Install the project from a wheel and from a git URL, and use each away from the checkout."""

import subprocess
import sys
import tempfile
import venv
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
USE = """
import sys
from importlib.resources import files
from sqlalchemy import create_engine
from sqla_smartpool import SmartPool

assert files("sqla_smartpool").is_relative_to(sys.prefix)
assert (files("sqla_smartpool") / "py.typed").is_file()
engine = create_engine("sqlite:///check.db", poolclass=SmartPool)
with engine.connect() as connection:
    assert connection.exec_driver_sql("SELECT 1").scalar() == 1
assert engine.pool.checkedin() == 1
"""


def install_and_use(source):
    with tempfile.TemporaryDirectory() as directory:
        venv.create(directory, symlinks=True, with_pip=True)
        python = Path(directory, "bin", "python")
        subprocess.run([python, "-m", "pip", "install", "-q", source], check=True)
        subprocess.run([python, "-I", "-c", USE], cwd=directory, check=True)
    print(f"Works from {source}")


with tempfile.TemporaryDirectory() as dist:
    subprocess.run([sys.executable, "-m", "build", "--outdir", dist, ROOT], check=True)
    (wheel,) = Path(dist).glob("*.whl")
    install_and_use(wheel)
install_and_use(f"git+{ROOT.as_uri()}")
