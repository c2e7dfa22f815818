"""One test per private torch name, so that a torch release that drops one fails here."""

import pytest
import torch
from torch import nn
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.data import DataLoader

from dal3d.scoring import torch_compat

ATEN = torch.ops.aten


class OperatorNameTensor(torch.Tensor):
    """A tensor subclass on which every operator returns the bytes of that operator's name."""

    __torch_function__ = torch_compat.DISABLED_TORCH_FUNCTION

    @classmethod
    def __torch_dispatch__(cls, op, types, args=(), kwargs=None):
        return torch.tensor(list(op.name().encode()))


def make_storageless(template):
    return torch_compat.make_storageless_tensor(
        OperatorNameTensor, template, template.device, "no data"
    )


def test_version_counts_writes_through_views():
    tensor = torch.zeros(4)
    version = torch_compat.get_version(tensor)
    tensor.add(1)
    assert torch_compat.get_version(tensor) == version
    tensor[:2].add_(1)
    assert torch_compat.get_version(tensor) > version


def test_attention_copy_shows_its_calls_to_function_mode():
    class CallRecorder(TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            calls.append(func)
            return func(*args, **(kwargs or {}))

    calls, x, weight = [], torch.ones(3, 1, 4), torch.ones(12, 4)
    with CallRecorder():
        options = weight, None, None, None, False, 0.5, weight[:4], None
        torch_compat.run_multi_head_attention(x, x, x, 4, 2, *options)
    assert nn.functional.dropout in calls


def test_storage_id_is_shared_only_by_views():
    tensor = torch.zeros(4)
    storage_id, copy = torch_compat.get_storage_id(tensor), tensor.clone()
    assert torch_compat.get_storage_id(tensor[2:]) == storage_id
    assert torch_compat.get_storage_id(copy) != storage_id


def test_storageless_tensor_copies_metadata():
    tensor = make_storageless(torch.zeros(3, 4, dtype=torch.float16)[1:].T)
    assert (type(tensor), tensor.shape, tensor.dtype) == (OperatorNameTensor, (4, 2), torch.float16)
    assert (tensor.stride(), tensor.storage_offset()) == ((1, 4), 4)


def test_disabled_torch_function_leaves_results_unwrapped():
    result = make_storageless(torch.zeros(3)).sin()
    assert type(result) is torch.Tensor
    assert bytes(result.tolist()) == b"aten::sin"


def test_storageless_tensor_rejects_native_access_without_message_hook(monkeypatch):
    monkeypatch.delattr(torch._C, "_set_storage_data_ptr_access_error_msg", raising=False)
    with pytest.raises(RuntimeError, match="data pointer"):
        make_storageless(torch.zeros(3)).data_ptr()


@pytest.mark.skipif(torch.version.cuda is None, reason="older CPU-only builds lack the hook")
def test_storageless_tensor_rejects_native_access_with_message():
    with pytest.raises(RuntimeError, match="no data"):
        make_storageless(torch.zeros(3)).data_ptr()


@pytest.mark.parametrize(
    ("op", "expected"),
    [
        (ATEN.add.Tensor, []),
        (ATEN.view.default, []),
        (ATEN.add_.Tensor, [(0, "self")]),
        (ATEN.add.out, [(3, "out")]),
    ],
)
def test_mutated_arguments_follow_schema(op, expected):
    assert torch_compat.list_mutated_arguments(op) == expected


@pytest.mark.parametrize(
    ("op", "expected"),
    [(ATEN.mul.Tensor, True), (ATEN.linear.default, True), (ATEN.histogram.bin_ct, False)],
)
def test_batching_rule_is_detected(op, expected):
    assert torch_compat.has_batching_rule(op) == expected


def test_reshape_of_strided_tensor_calls_unsafe_view():
    tensor, operators = torch.zeros(3, 4).T, []

    class OperatorRecorder(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            operators.append(op)
            return op(*args, **(kwargs or {}))

    with OperatorRecorder():
        tensor.reshape(12)
    assert operators == [ATEN.clone.default, torch_compat.UNSAFE_VIEW]


def test_call_interceptor_wraps_hooks_until_removed():
    module = nn.Identity()
    module.register_forward_hook(lambda module, args, output: output + 1)
    torch_compat.add_call_interceptor(module, lambda call, x: call(x) * 10)
    assert module(1) == 20
    torch_compat.remove_call_interceptor(module)
    assert module(1) == 2


def test_batch_norm_variants_are_detected():
    variants = nn.BatchNorm1d(2), nn.BatchNorm3d(2), nn.SyncBatchNorm(2)
    assert all(map(torch_compat.is_batch_norm, variants))
    assert not any(map(torch_compat.is_batch_norm, (nn.LayerNorm(2), nn.InstanceNorm1d(2))))


def test_dropout_variants_are_detected():
    variants = nn.Dropout(), nn.Dropout2d(), nn.AlphaDropout(), nn.FeatureAlphaDropout()
    assert all(map(torch_compat.is_dropout, variants))
    assert not torch_compat.is_dropout(nn.Identity())


def test_compiled_module_is_detected_and_unwrapped():
    module = nn.Linear(2, 2)
    compiled = torch.compile(module, backend="eager")
    assert torch_compat.is_compiler_loaded()
    assert torch_compat.get_uncompiled_module(compiled) is module
    assert torch_compat.get_uncompiled_module(module) is None
    assert dict(compiled.named_children()) == {torch_compat.COMPILED_MODULE_KEY: module}


def test_compile_decorator_keeps_backend_and_enables_freezing():
    freezing_flags = []

    def record_flag(graph, inputs):
        freezing_flags.append(torch._inductor.config.freezing)
        return graph

    module = nn.Linear(2, 2)
    assert torch_compat.find_compile_decorator(module) is None
    decorator = torch_compat.find_compile_decorator(torch.compile(module, backend=record_flag))
    with torch_compat.enable_freezing():
        decorator(lambda x: x + 1)(torch.ones(1))
    assert freezing_flags == [True]


def test_trace_holds_constants_and_rejects_dynamic_shapes():
    weight, x = torch.tensor([2.0, 3.0]), torch.ones(2)
    assert torch_compat.trace_operators(weight.mul, [x])([x * 2]).tolist() == [4, 6]
    with pytest.raises(RuntimeError):
        torch_compat.trace_operators(lambda t: t if t.nonzero().shape == (2, 1) else -t, [x])


def test_operator_argument_is_found_by_name():
    get_argument, op = torch_compat.get_operator_argument, ATEN.cat.default
    assert [get_argument(op, "dim", *call) for call in ((([], 2), {}), (([],), {}))] == [2, 0]
    assert get_argument(torch_compat.TO_COPY, "dtype", [None], {"dtype": 1}) == 1
    assert get_argument(op, "size", [], {}) is None


def test_own_and_global_forward_hooks_are_detected():
    module = nn.Identity()
    assert not torch_compat.has_forward_hooks(module)
    for register in (
        module.register_forward_hook,
        module.register_forward_pre_hook,
        nn.modules.module.register_module_forward_hook,
    ):
        with register(print):
            assert torch_compat.has_forward_hooks(module)


def test_sampler_is_read_from_loader_and_iterator():
    loader = DataLoader(range(4), batch_size=2, shuffle=True)
    assert torch_compat.get_sampler(loader) is loader.sampler
    assert torch_compat.get_sampler(iter(loader)) is loader.batch_sampler
    assert torch_compat.get_sampler([]) is None


def test_cpu_bfloat16_query_returns_bool():
    assert isinstance(torch_compat.has_cpu_bfloat16(), bool)
