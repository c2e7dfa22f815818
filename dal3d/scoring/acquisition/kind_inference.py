"""Find whether a model's logits are those of a softmax or of a sigmoid."""

from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from dal3d.scoring.model.prediction import Prediction, interpret_output
from dal3d.scoring.model.pytree import copy_containers, list_tensors, map_tensors
from dal3d.scoring.model.wrapper import ModelWrapper

_KIND_BY_ACTIVATION = dict.fromkeys(("sigmoid", "sigmoid_", "special_expit"), "sigmoid") | (
    dict.fromkeys(("softmax", "log_softmax"), "logits")
)
_LAYER_PREFIXES = "conv", "linear"
# Heads that are trained with a focal loss start with biases of -2.19 or -4.6, and stay there.
_MAX_PRIOR_BIAS = -1.0
_KIND_HINT = (
    "pass kind='sigmoid' for independent classes, as in a heatmap or anchor head, or "
    "kind='logits' for a softmax"
)


class _ActivationTracker(TorchFunctionMode):
    """Follows source tensors to the first sigmoid or softmax that is applied to each."""

    def __init__(self) -> None:
        super().__init__()
        self._records: dict[int, tuple[Tensor, list[set[str]]]] = {}

    def add_source(self, tensor: Tensor) -> None:
        self._records[id(tensor)] = tensor, [set()]

    def get_kinds(self, tensor: Tensor) -> set[str]:
        """Return the kinds of all activations that the sources of `tensor` have reached."""
        return set().union(*self._records.get(id(tensor), (tensor, []))[1])

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        name = getattr(func, "__name__", "")
        records = [self._records.get(id(t)) for t in list_tensors([args, kwargs])]
        sources = {id(kinds): kinds for record in records if record for kinds in record[1]}
        if name in _KIND_BY_ACTIVATION:
            for kinds in sources.values():
                kinds.add(_KIND_BY_ACTIVATION[name])
        elif sources and not name.startswith(_LAYER_PREFIXES):
            for tensor in list_tensors(result):
                if tensor.is_floating_point():
                    self._records[id(tensor)] = tensor, list(sources.values())
        return result


def infer_kind(
    wrapper: ModelWrapper,
    batch: Any,
    prediction: Prediction,
    outputs: str | Sequence[str] | None,
    read: Any,
) -> str:
    """Return "sigmoid" or "logits" for `prediction`, or raise a ValueError that names `kind`.

    `outputs` and `read` are the arguments of `score_pool`. A model's own output is taken as
    softmax logits, as torch's losses take it, unless the model has a sigmoid head's biases.
    """
    if prediction.background is not None:
        return "logits"
    if outputs:
        kinds = _trace_activations(wrapper, batch, outputs, read)
        if len(kinds) == 1:
            return kinds.pop()
        is_classifier = prediction.logits.ndim == 2 and prediction.frame is None
        if kinds or not is_classifier:
            activations = "both a sigmoid and" if kinds else "neither a sigmoid nor"
            raise ValueError(
                f"cannot tell the kind of outputs={outputs!r}, since the model applies "
                f"{activations} a softmax to it; {_KIND_HINT}"
            )
    if name := _find_prior_bias(wrapper.modules, prediction):
        raise ValueError(
            f"cannot tell the kind of the model's output: all biases of {name!r} are below "
            f"{_MAX_PRIOR_BIAS:g}, as in a sigmoid head; {_KIND_HINT}"
        )
    return "logits"


def _trace_activations(
    wrapper: ModelWrapper, batch: Any, outputs: str | Sequence[str], read: Any
) -> set[str]:
    """Run the whole model once, and return the kinds of the activations that its logits reach."""
    tracker, captured = _ActivationTracker(), dict[str, Any]()
    batch = map_tensors(Tensor.clone, batch)

    def capture_output(name: str, output: Any) -> None:
        if name not in captured:
            captured[name] = copy_containers(output)
            for tensor in list_tensors(output):
                tracker.add_source(tensor)

    with ExitStack() as stack:
        for name in [outputs] if isinstance(outputs, str) else outputs:
            hook = wrapper.modules[name].register_forward_hook(
                lambda module, args, output, name=name: capture_output(name, output)
            )
            stack.enter_context(hook)
        stack.enter_context(tracker)
        wrapper.run_whole_model(batch)
        output = captured[outputs] if isinstance(outputs, str) else captured
        logits = interpret_output(read(output, batch) if read else output, lambda *_: 1).logits
    return tracker.get_kinds(logits)


def _find_prior_bias(modules: Mapping[str, nn.Module], prediction: Prediction) -> str | None:
    """Return the name of a layer that may give the logits and has only very negative biases."""
    for name, module in modules.items():
        weight, bias = getattr(module, "weight", None), getattr(module, "bias", None)
        if not (isinstance(weight, Tensor) and weight.ndim > 1 and isinstance(bias, Tensor)):
            continue
        has_width = prediction._layer_width in (0, bias.numel())
        has_width &= bias.numel() % prediction.channel_count == 0
        if has_width and torch.all(bias < _MAX_PRIOR_BIAS):
            return name or type(module).__name__
    return None
