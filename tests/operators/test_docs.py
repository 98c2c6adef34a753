"""The manual's examples run, and its tables match the code."""

import dataclasses
import re
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest

from sqla_smartpool import PoolStats
from sqla_smartpool.core.slot import Reason
from sqla_smartpool.options import NEVER, Options

ROOT = Path(__file__).parents[2]
PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")])
# recipes.md and metrics.md need a host or an SDK around them, and have tests of their own.
RUNNABLE = ["README.md", "options.md", "from-queuepool.md", "monitoring.md", "many-processes.md"]
RUNNABLE += ["sessions.md"]


def page(name):
    return next(path for path in PAGES if path.name == name).read_text()


def examples_in(name):
    examples = re.findall(r"```python\n(.*?)```", page(name), re.DOTALL)
    assert examples
    return examples


@pytest.mark.parametrize("name", RUNNABLE)
def test_examples_run(db, name, tmp_path, monkeypatch):
    monkeypatch.setattr(
        "sqla_smartpool.hostlimit.lockfile.default_directory", lambda: tmp_path / "locks"
    )
    for example in examples_in(name):
        names = {"url": db.url().render_as_string(hide_password=False)}
        exec(example, names)
        if "engine" in names:
            assert names["engine"].pool.close()


def test_examples_pass_a_type_checker(tmp_path):
    for name in [*RUNNABLE, "asyncio.md"]:
        for number, example in enumerate(examples_in(name)):
            program = f"async def example(url: str) -> None:\n{textwrap.indent(example, '    ')}"
            (tmp_path / f"{Path(name).stem.replace('-', '_')}_{number}.py").write_text(program)
    command = [sys.executable, "-m", "mypy", "--strict", "--follow-imports=silent", tmp_path]

    checked = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=False)

    assert checked.returncode == 0, checked.stdout + checked.stderr


def test_the_options_table_matches_the_code():
    documented = dict(re.findall(r"^\| `(\w+)` \| (\S+) \| ", page("options.md"), re.MULTILINE))
    assert documented == {
        option.name: str(None if option.default == NEVER else option.default)
        for option in dataclasses.fields(Options)
    }


def test_every_statistic_and_reason_for_a_close_is_explained():
    names = {reason.value for reason in Reason} | {f.name for f in dataclasses.fields(PoolStats)}
    assert {name for name in names if f"`{name}`" not in page("monitoring.md")} == set()


@pytest.mark.parametrize("path", PAGES, ids=lambda path: path.name)
def test_links_lead_somewhere(path):
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", path.read_text()):
        linked = path.parent / target if target else path
        assert linked.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", linked.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings]
