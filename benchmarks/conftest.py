"""Fixtures for the benchmarks, and the table of ratios that ends a run.

A group is one comparison. Its first method with "dal3d" in the name is compared with the others.
Short calls use `timed`, one benchmark for each method; long ones use `compare`, one for the group.
"""

import os
import statistics
from collections import defaultdict
from pathlib import Path

import numpy as np
import pytest
import torch

from benchmarks.scans import simulated_scan
from benchmarks.timing import Method

GPU_CALLS = 10  # queued back to back in each timed round, so that the final wait is shared


@pytest.fixture(scope="session")
def sample_data():
    if "DAL3D_SAMPLE_DATA" not in os.environ:
        pytest.skip("set DAL3D_SAMPLE_DATA to the directory of real sample scans")
    return Path(os.environ["DAL3D_SAMPLE_DATA"])


@pytest.fixture(scope="session")
def scan():
    """A 124k-point scan on the CPU: a real KITTI one with the sample data, else a simulated one."""
    if "DAL3D_SAMPLE_DATA" not in os.environ:
        return simulated_scan()
    path = Path(os.environ["DAL3D_SAMPLE_DATA"], "formats", "kitti-untouched.bin")
    return torch.from_numpy(np.fromfile(path, np.float32).reshape(-1, 4))


@pytest.fixture(params=["cpu", "cuda"])
def device(request):
    if request.param == "cuda" and not torch.cuda.is_available():
        pytest.skip("needs a GPU")
    return torch.device(request.param)


@pytest.fixture
def timed(benchmark):
    """timed(function, *args, group=None, device="cpu") warms up, times, and returns the result."""

    def run(function, *args, group=None, device="cpu"):
        benchmark.group = group or benchmark.group
        result = function(*args)
        if torch.device(device).type != "cuda":
            benchmark(function, *args)
            return result

        def queue_calls():
            for _ in range(GPU_CALLS):
                function(*args)
            torch.cuda.synchronize()

        queue_calls()
        benchmark.extra_info["calls"] = GPU_CALLS
        benchmark(queue_calls)
        return result

    return run


@pytest.fixture
def compare(benchmark):
    """compare(group, methods) times each callable or `Method` in the dict `methods`, in turn.

    The measurements are in `extra_info["methods"]`. With `memory`, they include the rise of the
    process's peak memory. Without `warm_up`, only each `Method.warm_up` precedes the `rounds`.
    """

    def run(group, methods, rounds=3, *, memory=False, warm_up=True):
        methods = {name: m if isinstance(m, Method) else Method(m) for name, m in methods.items()}
        for method in methods.values():
            if method.warm_up:
                method.warm_up()
            elif warm_up:
                method.measure()
        benchmark.group = group
        benchmark.extra_info["methods"] = measurements = {name: [] for name in methods}

        def run_round():
            for name, method in methods.items():
                measurements[name].append(method.measure(memory))

        benchmark.pedantic(run_round, rounds=rounds)

    return run


def get_medians(entry):
    """Return the median measurement of each method of the benchmark `entry`."""
    if "methods" not in entry.extra_info:
        seconds = entry.stats.median / entry.extra_info.get("calls", 1)
        return {entry.name.removeprefix("test_"): {"seconds": seconds}}
    return {
        name: {key: statistics.median(row[key] for row in rows) for key in rows[0]}
        for name, rows in entry.extra_info["methods"].items()
    }


@pytest.hookimpl(trylast=True)
def pytest_terminal_summary(terminalreporter, config):
    groups = defaultdict(dict)
    for entry in config._benchmarksession.benchmarks:
        if entry.group and entry.stats.data:
            groups[entry.group] |= get_medians(entry)
    if groups:
        terminalreporter.section("median time of one call or item, and as a multiple of dal3d's")
    for group, methods in groups.items():
        reference = methods[min(methods, key=lambda name: "dal3d" not in name)]["seconds"]
        terminalreporter.line(group)
        for name, median in methods.items():
            seconds = median["seconds"]
            memory = f" (+{median['megabytes']:.0f} MiB)" if "megabytes" in median else ""
            terminalreporter.line(
                f"  {seconds * 1e3:11.4f} ms {seconds / reference:8.2f}x  {name}{memory}"
            )
