"""The time of a new process, beside that of Python and of importing torch."""

import subprocess
import sys
from functools import partial

import pytest

from benchmarks.timing import Method


def run_python(*arguments):
    return subprocess.check_output([sys.executable, *arguments])


def time_after_torch(line):
    """Time `line` inside the process, since torch's import time varies by more than it takes."""
    program = f"import time, torch; t = time.time(); {line}; print(time.time() - t)"
    return float(run_python("-c", program))


def test_start_up(compare):
    line = "from dal3d import score_pool, select"
    methods = {
        "dal3d --help": partial(run_python, "-m", "dal3d.cli", "--help"),
        "Python": partial(run_python, "-c", "pass"),
        f"after torch, {line}": Method(partial(time_after_torch, line), returns_seconds=True),
    }
    compare("start-up", methods, warm_up=False)


@pytest.mark.parametrize("options", [[], ["--regions"]], ids=["frames", "regions"])
def test_demo(compare, tmp_path, options):
    command = ["demo", *options]
    methods = {
        "dal3d demo": partial(run_python, "-m", "dal3d.cli", *command, f"--out={tmp_path}/demo"),
        "import torch": partial(run_python, "-c", "import torch"),
    }
    compare(" ".join(command), methods, 1, warm_up=False)
