"""Plan names, models and operators shared by the execution plan tests."""

import ctypes

import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

from tests.scoring.helpers import (
    FrameCounter,
    FunctionModel,
)

LINEAR_HEAD = "linear head"
TAPE = "tape"
PREFIX_CACHE = "modules before dropout once"
PLAIN = "plain passes"


class OperatorCounter(TorchDispatchMode):
    def __init__(self, op):
        super().__init__()
        self.op, self.count = op, 0

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        self.count += op is self.op
        return op(*args, **(kwargs or {}))


@torch.library.custom_op("dal3d_tests::multiply_by_two", mutates_args=())
def multiply_by_two(x: torch.Tensor) -> torch.Tensor:
    return x * 2


def copy_by_pointer(x, out=None):
    x = x.contiguous()
    out = torch.empty(x.shape) if out is None else out
    ctypes.memmove(out.data_ptr(), x.data_ptr(), x.nbytes)
    return out


def modify_after_use(net, h):
    y = net.a(net.drop(h)) + h
    h.mul_(3)
    return y + h


def make_model_with_body(body):
    return FunctionModel(
        lambda net, x: net.last(body(net, net.trunk(x).tanh())),
        trunk=FrameCounter(nn.Linear(6, 8)),
        once=FrameCounter(nn.Linear(8, 8)),
        a=nn.Linear(8, 8),
        drop=nn.Dropout(0.4),
        last=nn.Linear(8, 3),
    )
