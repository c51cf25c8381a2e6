"""Run code in a process of its own, where a crash or a hang fails only its test."""

import subprocess
import sys
import textwrap

import pytest

DEADLINE = 120
linux_only = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
_PRELUDE = """
import os, sys, nopal
def status(name):
    with open("/proc/self/status") as lines:
        return next(int(line.split()[1]) for line in lines if line.startswith(name + ":"))
"""


def python(code, *arguments):
    """The code's output. It may use os, sys, nopal, and status(field of /proc/self/status)."""
    command = [sys.executable, "-c", _PRELUDE + textwrap.dedent(code), *map(str, arguments)]
    done = subprocess.run(command, capture_output=True, text=True, timeout=DEADLINE)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout
