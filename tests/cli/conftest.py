import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest

from dal3d.cli import main
from dal3d.data import open_dataset
from dal3d.learners import save_checkpoint, train
from tests.learners.scenes import make_tiny_learner, write_drive


@pytest.fixture(autouse=True)
def scratch(tmp_path, monkeypatch):
    """Make `tmp_path` the working directory, and set the environment for subprocesses."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).parents[2]))
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    # Disable `configure_allocator`, which would affect all later tests in this process.
    monkeypatch.setattr("dal3d.cli.allocator.platform", SimpleNamespace(libc_ver=lambda: ("", "")))


@pytest.fixture(scope="session")
def drives(tmp_path_factory):
    """Drive 00 has 4 frames with labels, and drive 08 has 5 without."""
    root = tmp_path_factory.mktemp("drives")
    write_drive(root, "00", 4)
    write_drive(root, "08", 5, labelled=False)
    return root


@pytest.fixture(scope="session")
def checkpoints(drives, tmp_path_factory):
    paths = [tmp_path_factory.mktemp("model") / "model.safetensors" for _ in range(2)]
    for seed, path in enumerate(paths):
        save_checkpoint(
            train(make_tiny_learner("squeezesegv2"), open_dataset(drives)[:4], seed=seed), path
        )
    return paths


@pytest.fixture
def run(capsys):
    """Return a function that runs a command, asserts success, and returns its captured output."""

    def run_command(*arguments):
        capsys.readouterr()
        status = main([*map(str, arguments)])
        output = capsys.readouterr()
        assert status == 0, output.err
        return output

    return run_command


@pytest.fixture
def refused(capsys):
    """Return a function that runs a command, asserts failure, and returns its error line."""

    def run_failing_command(*arguments):
        capsys.readouterr()
        assert main([*map(str, arguments)]) in (1, 2)
        output = capsys.readouterr()
        assert output.out == ""
        assert output.err.splitlines()[-1].startswith("error: ")
        return output.err.splitlines()[-1]

    return run_failing_command


@pytest.fixture
def torchrun():
    """Return a function that runs a command on two CPU ranks, and returns its stdout lines."""

    def run_distributed(*arguments):
        launcher = [sys.executable, "-m", "torch.distributed.run", "--standalone"]
        launcher += ["--local-addr=127.0.0.1", "--nproc-per-node=2", "-m", "dal3d.cli"]
        command = [*launcher, *map(str, arguments), "--device", "cpu"]
        process = subprocess.run(command, capture_output=True, text=True, timeout=300, check=False)
        assert process.returncode == 0, process.stderr
        return [line for line in process.stdout.splitlines() if not line.startswith("[Gloo]")]

    return run_distributed
