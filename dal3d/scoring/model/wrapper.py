"""Call a user's model in eval mode with temporary hooks, and restore its state afterwards."""

import difflib
import functools
import inspect
import re
import traceback
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from dal3d.scoring import torch_compat
from dal3d.scoring.model.added_dropout import AddedDropout, OriginGetter, find_channel_axis
from dal3d.scoring.model.pooling import average_over_cells
from dal3d.scoring.model.provenance import LayerOrigin
from dal3d.scoring.model.pytree import describe_tree, list_tensors, map_tensors

# Patterns for the parameter names of `forward`.
_LABEL_NAME = re.compile(r"labels?|targets?|gt_.*")
_POSSIBLE_LABEL_NAME = re.compile(r"ys?|y_.*|gt|tgt|.*truth|.*_(labels?|targets?)")
_INTEGER_INPUT_NAME = re.compile(r"coor|ind|idx|batch|offset|ptr|len|num|count|size|shape|mask|pos")

type CallFunction = Callable[[nn.Module, Any], Any]
type EmbeddingRecorder = Callable[[Tensor, int], None]

# For each model, the `outputs` and `call` options with which each named module runs only once.
_validated_options: WeakKeyDictionary[nn.Module, set[tuple[Any, ...]]] = WeakKeyDictionary()


class _StopForward(BaseException):
    """Ends a forward pass early. Not an Exception, which the model might catch."""


class ModelWrapper:
    """A model with the `call`, `outputs`, `dropout` and `embedding` options of `score_pool`."""

    def __init__(
        self,
        model: nn.Module,
        call: CallFunction | None = None,
        outputs: str | Sequence[str] | None = None,
        dropout: Mapping[str, float] | None = None,
        embedding: str | None = None,
    ) -> None:
        if not isinstance(model, nn.Module):
            raise TypeError(
                f"model must be an nn.Module or a list of them, got {describe_tree(model)}"
            )
        self.model = unwrap_model(model)
        self.modules = {
            _normalise_module_name(name): module
            for name, module in self.model.named_modules(remove_duplicate=False)
        }
        self._state = [*self.model.parameters(), *self.model.buffers()]
        self.device = self._state[0].device if self._state else None
        self.compile_decorator = torch_compat.find_compile_decorator(model)
        self.has_user_hooks = any(map(torch_compat.has_forward_hooks, self.modules.values()))
        self.call = call or _make_default_call(self.model)
        self._has_single_output = isinstance(outputs, str)
        self._output_names = [outputs] if isinstance(outputs, str) else list(outputs or ())
        self._dropout_rates, self._embedding_name = dict(dropout or {}), embedding
        for option, names in (
            ("outputs", self._output_names),
            ("dropout", self._dropout_rates),
            ("embedding", [embedding] if embedding else []),
        ):
            for name in names:
                self._validate_module_name(option, name)
        for name, p in self._dropout_rates.items():
            if not 0 < p < 1:
                raise ValueError(f"dropout[{name!r}] must be between 0 and 1, got {p}")
        self._captured: dict[str, Any] = {}
        self._call_counts: Counter[str] = Counter()  # Of the modules that the options name.
        self._outputs_key = *self._output_names, getattr(self.call, "__code__", type(self.call))
        self._embedding_origin: LayerOrigin | None = None
        self.embedding: Tensor | None = None  # [B, K], from the named module in the latest pass.

    def get_weight_storage_ids(self) -> set[int]:
        """Return the storage ids of the dense, initialised parameters and buffers."""
        dense = [t for t in self._state if t.layout == torch.strided and not is_lazy(t)]
        return set(map(torch_compat.get_storage_id, dense))

    def get_constant_ids(self) -> set[int]:
        """Return the ids of the buffers and of other tensors in the modules' attributes."""
        values = [value for module in self.model.modules() for value in vars(module).values()]
        items = [item for value in values if type(value) in (list, tuple) for item in value[:64]]
        return {id(t) for t in (*self._state, *values, *items) if isinstance(t, Tensor)}

    def list_sparse_modules(self) -> list[nn.Module]:
        """Return the modules of spconv."""
        modules = list(self.model.modules())
        classes = {
            cls
            for cls in set(map(type, modules))
            if any(base.__module__.startswith("spconv.") for base in cls.__mro__)
        }
        return [module for module in modules if type(module) in classes]

    def uses_batch_statistics(self) -> bool:
        """Return whether a BatchNorm uses the batch's statistics even in eval mode."""
        return any(
            torch_compat.is_batch_norm(module) and module.running_mean is None
            for module in self.modules.values()
        )

    def list_skippable_modules(self) -> list[nn.Module]:
        """Return the modules that contain none of those named in `outputs` or `embedding`."""
        names = [*self._output_names, *([self._embedding_name] if self._embedding_name else [])]
        hooked = {self.modules[name] for name in names}
        return [module for module in self.model.modules() if hooked.isdisjoint(module.modules())]

    @contextmanager
    def enter_eval_mode(
        self, get_origin: OriginGetter, record_embedding: EmbeddingRecorder = lambda *_: None
    ) -> Iterator[None]:
        """Put the model in eval mode with the options' hooks, and undo both on exit.

        `get_origin` tells features from coordinates, and gives their channel axis.
        `record_embedding` receives the output of the module in `embedding`, with that axis.
        """
        with ExitStack() as stack:
            for module in self.model.modules():
                stack.callback(vars(module).__setitem__, "training", module.training)
                vars(module)["training"] = False
            if torch_compat.is_compiler_loaded():  # A compiled graph has its dropout built in.
                stack.enter_context(torch.compiler.set_stance("force_eager"))
            sparse_modules = self.list_sparse_modules()
            if sparse_modules and (self.device is None or self.device.type == "cpu"):
                # With more threads, spconv's CPU convolution silently gives wrong results.
                stack.callback(torch.set_num_threads, torch.get_num_threads())
                torch.set_num_threads(1)
            for module in sparse_modules:
                if getattr(module, "conv1x1", None) is False:
                    stack.enter_context(module.register_forward_pre_hook(_read_sparse_features))
            hooks: list[tuple[str, Callable[..., Any]]] = []
            for name, p in self._dropout_rates.items():
                added = AddedDropout(name, p, get_origin)
                register = self.modules[name].register_forward_pre_hook
                stack.enter_context(register(added.record_inputs, with_kwargs=True))
                hooks.append((name, added.drop_output))
            if self._embedding_name:
                capture = functools.partial(self._capture_embedding, get_origin, record_embedding)
                hooks.append((self._embedding_name, capture))
            for name in self._output_names:
                hooks.append((name, functools.partial(self._capture_output, name)))
            counters = {name: functools.partial(self._count_call, name) for name, _ in hooks}
            for name, hook in (*counters.items(), *hooks):
                stack.enter_context(self.modules[name].register_forward_hook(hook))
            yield

    def __call__(self, batch: Any) -> Any:
        """Run the model on `batch`; return its output, or that of the modules in `outputs`."""
        self.embedding = None
        captured = self._captured = {}
        try:
            output = self.call(self.model, batch)
        except _StopForward:
            return captured[self._output_names[0]] if self._has_single_output else captured
        finally:
            self._captured = {}
        if self._output_names:
            missing = [name for name in self._output_names if name not in captured]
            raise ValueError(f"outputs names {missing}, which the model's forward did not call")
        return output

    def run_whole_model(self, batch: Any) -> None:
        """Run the model on `batch` past the modules in `outputs`; raise if one is called again."""
        self._captured = dict.fromkeys(self._output_names)
        scored_counts, self._call_counts = self._call_counts, Counter()
        with suppress(Exception):  # Post-processing, such as NMS, may need an absent operator.
            self.call(self.model, batch)
        self._captured = {}
        counts, self._call_counts = self._call_counts, scored_counts
        for name in self._output_names:
            if counts[name] > 1:
                raise ValueError(
                    f"outputs names {name!r}, which the model calls {counts[name]} times, "
                    "as with a head shared by several levels; name the module that returns all "
                    "its results, and join them in read"
                )
        _validated_options.setdefault(self.model, set()).add(self._outputs_key)

    def validate_outputs(self, batch: Any) -> None:
        """Check with `batch` that each module in `outputs` runs once, unless that is known."""
        if self._output_names and self._outputs_key not in _validated_options.get(self.model, ()):
            self.run_whole_model(map_tensors(Tensor.clone, batch))

    def reject_uncalled_modules(self) -> None:
        """Raise if no pass has called a module that `dropout` or `embedding` names."""
        for name in (*self._dropout_rates, self._embedding_name):
            if name and not self._call_counts[name]:
                option = "dropout" if name in self._dropout_rates else "embedding"
                raise ValueError(
                    f"{option} names {name!r}, which the model did not call before its scored "
                    "output; name a module that it calls, such as an item of a ModuleList"
                )

    def _count_call(self, name: str, *_: Any) -> None:
        self._call_counts[name] += 1

    def _capture_output(self, name: str, module: nn.Module, args: Any, output: Any) -> None:
        if name not in self._captured:
            is_last = len(self._captured) + 1 == len(set(self._output_names))
            may_change = isinstance(output, Tensor) and not is_last
            self._captured[name] = output.clone() if may_change else output
            if is_last:
                raise _StopForward

    def _capture_embedding(
        self,
        get_origin: OriginGetter,
        record: EmbeddingRecorder,
        module: nn.Module,
        args: Any,
        output: Any,
    ) -> None:
        features = getattr(output, "features", output)
        if not isinstance(features, Tensor) or features.ndim < 2:
            raise ValueError(
                f"embedding must name a module that returns a tensor [B, K, ...]; "
                f"{self._embedding_name!r} returned {describe_tree(output)}"
            )
        self._embedding_origin = get_origin(features) or self._embedding_origin
        channel_axis = find_channel_axis(module, self._embedding_origin)
        self.embedding = average_over_cells(features, channel_axis)
        record(features, channel_axis)

    def _validate_module_name(self, option: str, name: str) -> None:
        if name not in self.modules:
            matches = difflib.get_close_matches(str(name), self.modules, n=3)
            hint = f"did you mean one of {matches}?" if matches else "see model.named_modules()"
            raise ValueError(f"{option} names {name!r}, which is no module of the model; {hint}")


def is_raised_by_model(error: BaseException) -> bool:
    """Return whether `error` came from the forward pass, and not from reading its output."""
    frames = traceback.walk_tb(error.__traceback__)
    return any(frame.f_code is ModelWrapper.__call__.__code__ for frame, _ in frames)


def get_model_input(batch: Any) -> Any:
    """Return the input of an (input, label) `batch`, or any other batch unchanged."""
    return batch[0] if isinstance(batch, tuple) else batch


def _read_sparse_features(module: nn.Module, args: Any) -> None:
    """Make a tape fail on `args[0]` here and not in spconv, which prints every exception."""
    args[0].features.data_ptr()


def unwrap_model(model: nn.Module) -> nn.Module:
    """Strip DDP and torch.compile from `model`. DDP's forward would wait for the other ranks."""
    while True:
        if isinstance(model, nn.parallel.DistributedDataParallel | nn.DataParallel):
            model = model.module
        elif (inner := torch_compat.get_uncompiled_module(model)) is not None:
            model = inner
        else:
            return model


def _normalise_module_name(name: str) -> str:
    return ".".join(part for part in name.split(".") if part != torch_compat.COMPILED_MODULE_KEY)


def _make_default_call(model: nn.Module) -> CallFunction:
    """Infer from the signature of `model.forward` how to pass it a batch without its labels."""
    if getattr(model.forward, "__qualname__", "").startswith("LightningModule."):  # Inherited.
        return lambda module, batch: module.predict_step(batch, 0)  # type: ignore[operator]
    parameters = (
        inspect.signature(model.forward).parameters if inspect.ismethod(model.forward) else {}
    )
    required = [
        name
        for name, parameter in parameters.items()
        if parameter.default is parameter.empty
        and parameter.kind is parameter.POSITIONAL_OR_KEYWORD
    ]
    if labels := [name for name in required if _LABEL_NAME.fullmatch(name)]:
        raise ValueError(
            f"the model's forward requires {labels}, and labels never reach the model; "
            "say how to call it, as in call=lambda model, batch: model(batch[0], None)"
        )
    by_keyword = required not in ([], ["batch"])  # A key "batch" holds each point's frame index.

    def call_model(module: nn.Module, batch: Any) -> Any:
        inputs = get_model_input(batch)
        if isinstance(inputs, Mapping) and by_keyword and all(name in inputs for name in required):
            names = [n for n in parameters if n in inputs and not _LABEL_NAME.fullmatch(n)]
            labels = [
                n for n in names if _POSSIBLE_LABEL_NAME.fullmatch(n) and _has_integers(inputs[n])
            ]
            if ambiguous := [name for name in labels if name in required]:
                raise _make_label_error(ambiguous[0])
            return module(**{name: inputs[name] for name in names if name not in labels})
        for fields in (inputs, batch):
            if isinstance(fields, tuple | list) and 1 < len(required) <= len(fields):
                if fields is batch:
                    _reject_labels(required, batch)
                return module(*fields[: len(required)])
        return module(inputs)

    return call_model


def _reject_labels(required: list[str], batch: Sequence[Any]) -> None:
    """Raise if a field of `batch` that fills a `required` parameter may be a label.

    Labels usually come last, so the last field needs only a label's name or dtype, not both.
    """
    for index, name in enumerate(required[1:], 1):
        indicators = (
            bool(_POSSIBLE_LABEL_NAME.fullmatch(name)) and "z" not in required,
            _has_integers(batch[index]) and not _INTEGER_INPUT_NAME.search(name),
        )
        if any(indicators) if index == len(batch) - 1 else all(indicators):
            raise _make_label_error(name)


def _has_integers(field: Any) -> bool:
    return any(not t.is_floating_point() and t.dtype != torch.bool for t in list_tensors(field))


def _make_label_error(name: str) -> ValueError:
    return ValueError(
        f"the model's forward requires {name!r}, and the batch's value for it may be a label, "
        "which must not reach the model; say how to call it, as in call=lambda model, batch: "
        "model(batch[0], None), or model(*batch) if all are inputs"
    )
