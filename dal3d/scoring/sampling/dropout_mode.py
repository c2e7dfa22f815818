"""Intercept torch's dropout functions, so that a model in eval mode runs one dropout pass."""

import functools
import sys
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from types import FrameType
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from dal3d.scoring import torch_compat
from dal3d.scoring.model.added_dropout import add_dropout
from dal3d.scoring.model.provenance import ProvenanceTracker
from dal3d.scoring.model.pytree import list_tensors, map_tensors
from dal3d.scoring.model.roi_checks import ROI_SELECTION_FUNCTIONS, RoiIndexTracker
from dal3d.scoring.sampling import random_draws
from dal3d.scoring.sampling.axes.tracker import AxisTracker
from dal3d.scoring.sampling.builtin_dropout import COMPOSITE_FUNCTIONS, find_decomposition
from dal3d.scoring.sampling.features import FeatureCollector
from dal3d.scoring.sampling.fusion.head import LinearHeadFusion
from dal3d.scoring.sampling.masks import DropoutMask
from dal3d.scoring.sampling.sites import SingleFrameRequiredError, SiteLayouts
from dal3d.scoring.sampling.tape import Tape, TracedTensor, unwrap_recorded
from dal3d.scoring.sampling.tape.recording import MEMORY_ACCESS_METHODS
from dal3d.scoring.sampling.training_guards import DROPOUT_NAME, has_enabled_guard

_SELU_SATURATION = 1.7580993408473766  # Alpha dropout sets dropped units to minus this.


@dataclass(frozen=True)
class _DropoutVariant:
    channels: bool = False
    alpha: bool = False
    inplace: bool = False
    unbatched_ndim: int | None = None  # An input with this many axes has its channels first.


_DROPOUT_FUNCTIONS: dict[Callable[..., Tensor], _DropoutVariant] = {
    F.dropout: _DropoutVariant(),
    F.dropout1d: _DropoutVariant(channels=True, unbatched_ndim=2),
    F.dropout2d: _DropoutVariant(channels=True),
    F.dropout3d: _DropoutVariant(channels=True, unbatched_ndim=4),
    F.alpha_dropout: _DropoutVariant(alpha=True),
    F.feature_alpha_dropout: _DropoutVariant(channels=True, alpha=True),
} | {
    getattr(torch, f"{feature}{alpha}dropout{suffix}"): _DropoutVariant(
        bool(feature), bool(alpha), bool(suffix)
    )
    for feature in ("", "feature_")
    for alpha in ("", "alpha_")
    for suffix in ("", "_")
}
_LAYER_FUNCTIONS = {F.linear, F.conv1d, F.conv2d, F.conv3d}


class DropoutMode(TorchFunctionMode):
    """While entered, every dropout call applies the mask of the pass set by `start_pass`.

    Args:
        module_names: The name of each module, by id. The names seed the masks.
        pass_count: The number of passes. With 1, dropout is off.
        seed: The seed of the masks.
        captures_features: Whether to keep the features in `features`.
        keeps_cell_features: Whether to keep them before averaging too.
        added_names: The modules in the `dropout` option.
        constant_ids: The ids of the model's tensors other than parameters.
    """

    def __init__(
        self,
        module_names: dict[int, str],
        pass_count: int,
        seed: int,
        *,
        captures_features: bool,
        keeps_cell_features: bool,
        added_names: Collection[str],
        constant_ids: set[int],
    ) -> None:
        self._module_names, self._captures_features = module_names, captures_features
        self._added_names, self._constant_ids = added_names, constant_ids
        self._is_active, self.keeps_cell_features = pass_count > 1, keeps_cell_features
        # Each site caches the mask for its latest shape.
        self._masks: defaultdict[str, Callable[..., DropoutMask]] = defaultdict(
            lambda: functools.lru_cache(1)(
                functools.partial(DropoutMask, pass_count=pass_count, seed=seed)
            )
        )
        self.head_fusion = LinearHeadFusion()
        self._layouts = SiteLayouts()
        self.start_batch(1)
        self.start_pass(0)

    def start_batch(self, frame_count: int, row_frames: Tensor | None = None) -> None:
        """Start a batch of `frame_count` frames, with the frame of each row if concatenated."""
        self.frame_count, self.row_frames = frame_count, row_frames
        self._layouts.start_batch()
        self.restart_tracking()

    def restart_tracking(self) -> None:
        """Reset the state that a batch's first pass collects, and track the next pass."""
        self.max_activation_bytes = 0  # The largest layer output before any dropout.
        self.provenance = ProvenanceTracker()
        self.axes = AxisTracker(self.frame_count, self._constant_ids)
        self.features = FeatureCollector(
            self.axes, self.provenance, keeps_cells=self.keeps_cell_features
        )
        self._layouts.start_tracking()
        self._has_tracked_pass = False

    def start_pass(self, index: int, tape: Tape | None = None, batch: Any = None) -> None:
        """Select the masks of pass `index`, to run on `batch` and record on `tape`."""
        self.is_tracking = batch is not None and not self._has_tracked_pass
        if self.is_tracking:
            self._has_tracked_pass = True
            self.axes.register_batch(batch, self.row_frames)
        self.dropout_counts: Counter[str] = Counter()  # Calls per module in this pass.
        self.roi_tracker = RoiIndexTracker()  # Sees only indices that may differ between passes.
        self._pass_index, self._tape = index, tape
        self._exposed_storage_ids: set[int] = set()  # Code outside torch can write to these.
        self._overwritten: dict[int, tuple[Tensor, Tensor]] = {}  # (original, copy) by storage id.
        self.head_fusion.clear()

    def verify_masks(self, output: Any, *, is_stacked: bool) -> None:
        """Check the masks of a tracked pass, given its `output`; see `SiteLayouts.verify_layouts`.

        If `is_stacked`, a first axis of `output` that is as long as the batch indexes frames.
        """
        if self.is_tracking:
            self.axes.register_output(self.replace_overwritten(output), is_stacked=is_stacked)
            self._layouts.verify_layouts(self.axes)

    def __torch_function__(
        self,
        func: Any,
        types: Any,
        args: Sequence[Any] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        kwargs, tape = kwargs or {}, self._tape
        if self._overwritten:
            args, kwargs = self.replace_overwritten((args, kwargs))
        if func in COMPOSITE_FUNCTIONS and (decomposed := find_decomposition(func, args, kwargs)):
            with self:
                return decomposed()
        if func in _DROPOUT_FUNCTIONS:
            result = self._apply_dropout(_DROPOUT_FUNCTIONS[func], *args, **kwargs)
            if self.is_tracking:
                self.provenance.record_call(func, args, kwargs, result)
            return result
        if func in random_draws.RANDOM_FUNCTIONS:
            if func in random_draws.DRAW_FUNCTIONS and self._is_mask_draw(func):
                return self._draw_mask(func, args, kwargs)
            if self.frame_count > 1:
                site = f"{self._find_calling_module()[0]}#"
                raise SingleFrameRequiredError(site, f"call of {func.__name__}")
        if func in _LAYER_FUNCTIONS and len(args) > 1:
            head = None
            if tape and self.dropout_counts:
                head = self.head_fusion.defer_head(tape, func, args, kwargs)
            result = func(*args, **kwargs) if head is None else head
            if not self.dropout_counts:
                byte_count = result.numel() * result.element_size()
                self.max_activation_bytes = max(self.max_activation_bytes, byte_count)
            if self._captures_features and self.is_tracking:
                self.features.record_layer_input(args[0], -1 if func is F.linear else 1)
        else:
            if tape and tape.prefix and func.__name__ == "__set__":
                tape.prefix.abort_recording("an attribute of a tensor is set")
            if tape and self.dropout_counts:
                args = self._redirect_write(tape, func.__name__, args, kwargs)
            elif (
                tape and func.__name__ in MEMORY_ACCESS_METHODS and args[0].layout == torch.strided
            ):
                self._exposed_storage_ids.add(_get_storage_id(args[0]))
            result = func(*args, **kwargs)
            if func in ROI_SELECTION_FUNCTIONS and (self.dropout_counts or not self._is_active):
                self.roi_tracker.record_call(func, args, result)
        if self.is_tracking:
            self.provenance.record_call(func, args, kwargs, result)
            self.axes.record_call(func, args, kwargs, result)
        return result

    def replace_overwritten(self, tree: Any) -> Any:
        """Replace each untraced tensor of `tree` that was overwritten by its traced copy."""

        def replace_tensor(tensor: Tensor) -> Tensor:
            if isinstance(tensor, TracedTensor) or _get_storage_id(tensor) not in self._overwritten:
                return tensor
            original, copy = self._overwritten[_get_storage_id(tensor)]
            if tensor is not original and self._tape:
                self._tape.abort_recording(
                    "what dropout has touched is written into a view of a tensor"
                )
            return copy

        return map_tensors(replace_tensor, tree) if self._overwritten else tree

    def _redirect_write(
        self, tape: Tape, name: str, args: Sequence[Any], kwargs: dict[str, Any]
    ) -> Sequence[Any]:
        """Return `args`, with a traced copy as target if function `name` writes traced values."""
        is_write = name == "__setitem__" or (name.endswith("_") and not name.endswith("__"))
        if is_write or name in MEMORY_ACCESS_METHODS or kwargs.get("inplace"):
            tape.run_deferred()
        if not is_write and name != "__set__":
            return args
        has_traced = any(isinstance(t, TracedTensor) for t in list_tensors((args, kwargs)))
        if has_traced and name == "__set__":
            tape.abort_recording("an attribute of a tensor is set behind a dropout")
        if has_traced and isinstance(args[0], Tensor) and not isinstance(args[0], TracedTensor):
            copy = tape.record_copy(args[0])
            self.axes.record_alias(args[0], copy)
            return (self._record_overwrite(args[0], copy), *args[1:])
        return args

    def _record_overwrite(self, original: Tensor, copy: Tensor) -> Tensor:
        self._overwritten[_get_storage_id(original)] = original, copy
        return copy

    def _apply_dropout(
        self, variant: _DropoutVariant, input: Tensor, p: float = 0.5, *_: Any, **options: Any
    ) -> Tensor:
        if not 0 <= p <= 1:
            raise ValueError(f"a dropout probability must be between 0 and 1, got {p}")
        if p == 0:
            return input
        module_name = self._find_calling_module()[0]
        if self._captures_features and self.is_tracking:
            self.features.record_dropout_input(input, is_added=module_name in self._added_names)
        if not self._is_active:
            return input
        channel_ndim = (
            (1 if input.ndim == variant.unbatched_ndim else 2) if variant.channels else None
        )
        variance = (_SELU_SATURATION**2 * p + 1) * (1 - p) if variant.alpha else (1 - p) ** 2
        scale = variance**-0.5 if p < 1 else 0.0
        mask, factor = self._get_mask(module_name, input, channel_ndim, p, scale)
        tape = self._tape
        if variant.alpha:
            dropped = (input + _SELU_SATURATION) * factor - _SELU_SATURATION * scale * (1 - p)
        elif tape and not isinstance(input, TracedTensor):
            # Code outside torch, such as spconv's, may write to exposed storage undetected.
            is_exposed = _get_storage_id(input) in self._exposed_storage_ids
            features = input.clone() if is_exposed else input
            dropped = self.head_fusion.defer_dropout(tape, features, factor, mask)
        else:
            dropped = input * factor
        return self._finish_site(input, dropped, inplace=variant.inplace or options.get("inplace"))

    def _is_mask_draw(self, func: Any) -> bool:
        """Return whether this call of the random `func` belongs to a hand-written dropout."""
        if not self._is_active:
            return False
        _, frames = self._find_calling_module()
        module = frames and frames[-1].f_locals.get(frames[-1].f_code.co_varnames[0])
        names = [type(module).__name__, *(frame.f_code.co_name for frame in frames)]
        is_bernoulli = func in random_draws.BERNOULLI_FUNCTIONS
        return is_bernoulli or has_enabled_guard(module) or any(map(DROPOUT_NAME.search, names))

    def _draw_mask(self, func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Tensor:
        template = random_draws.make_draw_template(func, args, kwargs)
        if self.is_tracking:
            self.axes.discard_values(template)
        _, uniform = self._get_mask(self._find_calling_module()[0], template, None, None, 1.0)
        values = random_draws.convert_uniform(func, args, kwargs, template, uniform)
        return self._finish_site(template, values, inplace=func.__name__.endswith("_"))

    def _get_mask(
        self,
        module_name: str,
        input: Tensor,
        channel_ndim: int | None,
        p: float | None,
        scale: float,
    ) -> tuple[DropoutMask, Tensor]:
        """Return the mask of the next call by `module_name`, and its values in this pass."""
        site = f"{module_name}#{self.dropout_counts[module_name]}"
        self.dropout_counts[module_name] += 1
        if self.is_tracking:
            layout = self._layouts.predict_layout(site, input, channel_ndim, self.axes)
        else:
            layout = self._layouts.get_layout(site, input, channel_ndim, self.frame_count)
        dtype = torch.float32 if p is None else input.dtype
        mask = self._masks[site](site, layout, p, scale, dtype=dtype, device=input.device)
        if self._tape:
            return mask, self._tape.add_mask(mask)
        return mask, mask.get_factors(slice(self._pass_index, self._pass_index + 1))[0]

    def _finish_site(self, input: Tensor, result: Tensor, *, inplace: bool | None) -> Tensor:
        if inplace and self._tape and not isinstance(input, TracedTensor):
            result = self._record_overwrite(input, result)
        elif inplace:
            result = input.copy_(result)
        if self.is_tracking:
            self.axes.record_site(self.axes.get_axes(input), result)
        return result

    def _find_calling_module(self) -> tuple[str, list[FrameType]]:
        """Return the innermost module's name, and the stack from the model's call to its frame."""
        frames = []
        frame: FrameType | None = sys._getframe(2)
        while frame:
            code = frame.f_code
            if frame.f_globals is not globals():
                frames.append(frame)
            if code.co_name in ("forward", add_dropout.__name__) and code.co_argcount:
                name = self._module_names.get(id(frame.f_locals.get(code.co_varnames[0])))
                if name is not None:
                    return name, frames
            frame = frame.f_back
        return "", []


def _get_storage_id(tensor: Tensor) -> int:
    return torch_compat.get_storage_id(unwrap_recorded(tensor))
