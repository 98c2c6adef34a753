"""Windows and macOS, as far as Linux can pretend."""

import subprocess
import sys

import pytest

from tests.drivers import bare_platform


@pytest.mark.parametrize("platform", ["win32", "darwin"])
def test_it_pools_without_fork_poll_file_locks_or_the_boot_clock(db, platform):
    url = db.url().render_as_string(hide_password=False)
    command = [sys.executable, "-I", bare_platform.__file__, platform, url]

    program = subprocess.run(command, capture_output=True, text=True, timeout=60)

    assert (program.stderr, program.stdout) == ("", "pooled\n")
