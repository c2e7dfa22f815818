"""Fault injection: the harness must detect each fault, or its passing tests prove nothing."""

import ctypes

import pytest
import torch

from tests import harness

NONE, NO_BARRIER, DIVERGENT_BARRIER, PAST_OUTPUT, PAST_SHARED = range(5)
INPUT = torch.arange(64.0)


@pytest.fixture(params=harness.ORDERS)
def run_reverse_kernel(request):
    _, library = harness.load()
    library.harness_set_order(harness.ORDERS.index(request.param))
    library.harness_reverse.restype = ctypes.c_char_p

    def run(fault):
        memory = harness.GuardedMemory()
        out = memory.allocate((64,), torch.float32, "cpu")
        pointers = [ctypes.c_void_p(tensor.data_ptr()) for tensor in (INPUT, out)]
        if message := library.harness_reverse(*pointers, fault):
            raise RuntimeError(message.decode())
        memory.check()
        return out

    return run


def test_correct_kernel_passes(run_reverse_kernel):
    assert torch.equal(run_reverse_kernel(NONE), INPUT.flip(0))


def test_missing_barrier_reads_poison(run_reverse_kernel):
    assert run_reverse_kernel(NO_BARRIER).isnan().any()


def test_divergent_barrier_raises_and_harness_recovers(run_reverse_kernel):
    with pytest.raises(RuntimeError, match="missed a barrier"):
        run_reverse_kernel(DIVERGENT_BARRIER)
    assert torch.equal(run_reverse_kernel(NONE), INPUT.flip(0))


def test_output_overflow_is_detected(run_reverse_kernel):
    with pytest.raises(AssertionError, match="out of bounds"):
        run_reverse_kernel(PAST_OUTPUT)


def test_shared_memory_overflow_is_detected(run_reverse_kernel):
    with pytest.raises(RuntimeError, match="past the end of shared memory"):
        run_reverse_kernel(PAST_SHARED)
