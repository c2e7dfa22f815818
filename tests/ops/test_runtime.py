"""Behaviour common to all kernels: threads, forks, streams, torch.compile and CPU-only builds."""

import multiprocessing
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
import torch

from dal3d import ops
from dal3d.ops import _native
from dal3d.ops._internal import memory

BOUNDS = [-40.0, -30.0, -20.0, 40.0, 30.0, 20.0]


def make_inputs(device="cpu"):
    head = ops.LinearHead(torch.randn(5, 8, 3, 3).to(device), None, torch.rand(4, 8) > 0.2, 1.25)
    tensors = torch.randn(4, 2, 8, 40, 70), 20 * torch.randn(50_000, 4)
    return head, *(tensor.to(device) for tensor in tensors)


def run_all_operators(head, outputs, points):
    stream = ops.PassStream()
    stream.add(outputs)
    index = ops.find_regions(points, 20.0).index
    sums = ops.reduce_regions(index, 70, points[:, 3], index % 3, 3, points)
    return [
        *(index, sums.counts, sums.scores, sums.histogram, sums.features),
        ops.uncertainty(outputs, aggregate="class_mean"),
        stream.cells().scores,
        ops.total_variance(outputs.flatten(3).transpose(2, 3), angles=(6,)),
        head.cells(outputs[0]).scores,
        ops.spherical_projection(points).image,
        ops.spherical_projection([points, points[:999]]).index,
        ops.voxel_downsample(points, 5.0).points,
        ops.voxelize(points, 2.0, BOUNDS, 3, 9000).voxels,
        ops.bev_encode(points, BOUNDS, 0.2),
        ops.bev_encode([points, points.flip(0)], BOUNDS, 0.5, downsample=2.0),
    ]


def assert_equal(actual, expected):
    torch.testing.assert_close(actual, expected, atol=0, rtol=0)


@pytest.fixture
def set_threads():
    previous_count = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(previous_count)


def test_results_independent_of_thread_count(set_threads):
    inputs = make_inputs()
    set_threads(1)
    expected = run_all_operators(*inputs)
    for thread_count in (2, 3, 9):
        set_threads(thread_count)
        assert_equal(run_all_operators(*inputs), expected)


def test_concurrent_python_threads_agree(device):
    inputs = make_inputs(device)
    with ThreadPoolExecutor(3) as pool:
        results = list(pool.map(lambda _: run_all_operators(*inputs), range(6)))
    for result in results:
        assert_equal(result, run_all_operators(*inputs))


FORK_SCRIPT = """
import os, torch, dal3d
torch.set_num_threads(2)
points = torch.randn(100_000, 4)
points.exp()  # starts OpenMP's threads before the extension is even loaded
if os.fork() == 0:
    os._exit(0 if len(dal3d.ops.spherical_projection(points).pixel) == 100_000 else 1)
raise SystemExit(os.wait()[1] != 0)
"""


@pytest.mark.skipif("fork" not in multiprocessing.get_all_start_methods(), reason="needs fork")
def test_forked_child_does_not_hang():
    assert subprocess.run([sys.executable, "-c", FORK_SCRIPT], timeout=120).returncode == 0


def test_operators_under_torch_compile(device):
    inputs = make_inputs(device)
    compiled = torch.compile(run_all_operators, fullgraph=True, backend="aot_eager")
    with torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True):  # for torch 2.6
        assert_equal(compiled(*inputs), run_all_operators(*inputs))


def test_opcheck(device):
    head, outputs, points = make_inputs(device)
    cells = ops.score_cells(outputs)
    state = torch.zeros(2 * 10 * 40 * 70, device=device)
    calls = {
        "uncertainty": (outputs, 0, 0, 0, None, cells.scores > 0.3),
        "accumulate": (outputs, 0, 0, 0, state),
        "aggregate": (cells.scores, cells.labels, None, 8, 3, True),
        "variance": (outputs[..., 0, :7], 64, None),
        "head": (outputs[0], [], head._weights, head._bias, head._keep, 5, 3, 4, 0, 0, None, None),
        "projection": ([points, points[:9]], 8, 32, 3.0, -25.0, [], []),
        "centroids": ([points, points[:9]], [5.0] * 3, BOUNDS, 4),
        "voxelize": ([points, points[:9]], [5.0] * 3, BOUNDS[:3], [16, 12, 8], 4, 3, 999),
        "find_regions": (points[:, :2], 20.0, None, None),
        "reduce_regions": (cells.labels, 8, cells.scores, cells.labels, 8, outputs[0], 0, None),
        "bev": ([points, points[:9]], BOUNDS, [5.0] * 3, [16, 12, 8], [2.0] * 3),
    }
    for name, arguments in calls.items():
        report = torch.library.opcheck(getattr(torch.ops.dal3d, name), arguments)
        assert set(report.values()) == {"SUCCESS"}


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_cuda_kernels_use_current_stream():
    head, outputs, points = make_inputs("cuda")
    expected = run_all_operators(head, outputs, points)
    delayed_inputs = [torch.zeros_like(outputs), torch.zeros_like(points)]
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(200_000_000)
        actual = run_all_operators(
            head, delayed_inputs[0].copy_(outputs), delayed_inputs[1].copy_(points)
        )
    torch.cuda.synchronize()
    assert_equal(actual, expected)


def test_cpu_only_build_error_names_fix(monkeypatch):
    monkeypatch.setattr(_native, "core", SimpleNamespace(cuda_build=None))
    with pytest.raises(RuntimeError, match="DAL3D_CUDA=ON pip install"):
        _native.launch("uncertainty", torch.device("cuda", 0))


@pytest.mark.parametrize(
    ("membership", "limit_file"),
    [("0::/job/step", "job/memory.max"), ("4:memory:/docker/1f", "memory/memory.limit_in_bytes")],
)
def test_size_guard_respects_cgroup_limit(tmp_path, monkeypatch, membership, limit_file):
    contents = {
        "cgroup": f"5:cpu,cpuacct:/\n{membership}",
        "job/step/memory.max": "max",
        limit_file: str(2**29),
    }
    for name, text in contents.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    monkeypatch.setattr(memory, "_CGROUP_LIST", tmp_path / "cgroup")
    monkeypatch.setattr(memory, "_CGROUP_ROOT", tmp_path)
    with pytest.raises(ValueError, match=r"would take 0.8 GiB, but cpu has 0.5 GiB"):
        ops.bev_encode(torch.zeros(1, 4), BOUNDS, 0.0125)


def test_package_import_does_not_load_torch():
    code = "import sys, dal3d; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
