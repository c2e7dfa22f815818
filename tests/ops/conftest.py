"""`backend` runs a test on each instruction set, on the host harness and on a GPU."""

import os
from types import SimpleNamespace

import pytest
import torch

from dal3d.ops import _native, overlap
from tests import harness

INSTRUCTION_SETS = dict(_native.core.instruction_sets())
# The other orders only find races, which the run without sanitizers does as well.
ORDERS = ["shuffled"] if os.environ.get("DAL3D_SANITIZE") else harness.ORDERS
BACKENDS = [*INSTRUCTION_SETS, "wide_avx2", *(f"harness-{order}" for order in ORDERS), "cuda"]


@pytest.fixture(params=BACKENDS)
def backend(request, monkeypatch):
    """Select the back end of `request` and yield its device. Outputs are poisoned and guarded."""
    name = request.param
    if name == "cuda":
        if not torch.cuda.is_available():
            pytest.skip("needs a GPU")
    elif name in INSTRUCTION_SETS:
        monkeypatch.setattr(_native, "ISA", INSTRUCTION_SETS[name])
    else:
        use_harness(name, monkeypatch)
    memory = harness.GuardedMemory()
    # Sanitizers find more in allocations of the exact size.
    if "DAL3D_SANITIZE" not in os.environ:
        monkeypatch.setattr(_native, "allocate", memory.allocate)
    yield torch.device("cuda" if name == "cuda" else "cpu")
    memory.check()


def use_harness(name, monkeypatch):
    module, library = harness.load()
    if name == "wide_avx2":
        if not module.instruction_sets():
            pytest.skip("needs AVX2")
        monkeypatch.setattr(_native, "core", module)
        monkeypatch.setattr(_native, "ISA", dict(module.instruction_sets())[name])
        return

    def run_on_fibers(kernel, fields, isa, thread_count, allocate):
        module.run_gpu(kernel, fields, 0, 0, allocate)

    library.harness_set_order(harness.ORDERS.index(name.removeprefix("harness-")))
    monkeypatch.setattr(_native, "core", SimpleNamespace(run_cpu=run_on_fibers))
    monkeypatch.setattr(overlap, "_SORTED_BY_KERNEL", None)


@pytest.fixture(autouse=True)
def seed_torch():
    torch.manual_seed(0)
