"""The recipes pass a user's type checker."""

import re
import subprocess
import sys

from tests.frameworks.recipes import PAGE


def test_the_python_examples_pass_mypy(tmp_path):
    examples = re.findall(r"```python\n(.*?)```", PAGE.read_text(), re.DOTALL)
    for number, code in enumerate(examples):
        if "import SmartPool" not in code:  # It uses the reader's own engine.
            code = f"from sqlalchemy import Engine\nengine: Engine\n{code}"
        (tmp_path / f"example_{number}.py").write_text(code)
    command = [sys.executable, "-m", "mypy", "--check-untyped-defs", "."]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
