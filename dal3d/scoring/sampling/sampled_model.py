"""Run single passes of a model under Monte Carlo dropout, or of an ensemble's members."""

import dataclasses
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from dal3d.scoring.model.prediction import Prediction, interpret_output
from dal3d.scoring.model.provenance import LayerOrigin
from dal3d.scoring.model.pytree import describe_tree, map_tensors
from dal3d.scoring.model.wrapper import CallFunction, ModelWrapper
from dal3d.scoring.sampling.dropout_mode import DropoutMode
from dal3d.scoring.sampling.tape import Tape
from dal3d.scoring.sampling.training_guards import enable_guarded_dropout

type ReadFunction = Callable[[Any, Any], Any]


class SampledModel:
    """A model, or a list of them, whose pass `index` is deterministic for a given `seed`.

    The arguments are those of `score_pool`, and `cell_features` requests that field of
    `PassOutputs`. Run passes inside `enter_sampling_mode`.
    """

    def __init__(
        self,
        model: nn.Module | Sequence[nn.Module],
        passes: int,
        seed: int,
        *,
        call: CallFunction | None = None,
        read: ReadFunction | None = None,
        outputs: str | Sequence[str] | None = None,
        dropout: Mapping[str, float] | None = None,
        embedding: str | bool = False,
        cell_features: bool = False,
    ) -> None:
        self.is_ensemble = isinstance(model, list | tuple) or type(model) is nn.ModuleList
        members: list[Any] = list(model) if self.is_ensemble else [model]  # type: ignore[arg-type]
        if not members:
            raise ValueError("model is an empty list; an ensemble needs at least one member")
        if self.is_ensemble and dropout:
            raise ValueError("an ensemble is scored with dropout off; leave out dropout=")
        for name, value, minimum in (("passes", passes, 1), ("seed", seed, 0)):
            if not hasattr(value, "__index__") or value < minimum:
                raise ValueError(f"{name} must be an integer of at least {minimum}, got {value!r}")
        embedding_name = embedding if isinstance(embedding, str) else None
        self.wrappers = [ModelWrapper(m, call, outputs, dropout, embedding_name) for m in members]
        devices = {wrapper.device for wrapper in self.wrappers} - {None}
        if len(devices) > 1:
            raise ValueError(f"an ensemble must be on one device, got {sorted(map(str, devices))}")
        self.device = next(iter(devices), None)
        self.pass_count = len(members) if self.is_ensemble else int(passes)
        self.seed = int(seed)
        self.varying_fields: set[str] = set()  # Prediction fields seen to differ between passes.
        self.generators = [torch.default_generator]
        if self.device and self.device.type == "cuda":
            self.generators.append(torch.cuda.default_generators[self.device.index])
        self.mode = DropoutMode(
            {id(m): name for wrapper in self.wrappers for name, m in wrapper.modules.items()},
            1 if self.is_ensemble else self.pass_count,
            self.seed,
            captures_features=embedding is True,
            keeps_cell_features=cell_features,
            added_names=set(dropout or ()),
            constant_ids={i for wrapper in self.wrappers for i in wrapper.get_constant_ids()},
        )
        self.read, self._needs_embedding = read, bool(embedding)
        self._class_axis, self._is_squeezed = 1, False  # Inferred in each batch's first pass.

    @property
    def max_activation_bytes(self) -> int:
        """The size of the latest batch's largest layer output."""
        return self.mode.max_activation_bytes

    def get_buffers(self) -> list[Tensor]:
        """Return the buffers of all members."""
        return [buffer for wrapper in self.wrappers for buffer in wrapper.model.buffers()]

    @contextmanager
    def enter_sampling_mode(self) -> Iterator[None]:
        """Enter eval mode without gradients; restore the models and torch's generators on exit."""
        with ExitStack() as stack:
            for generator in self.generators:
                stack.callback(generator.set_state, generator.get_state())
            for wrapper in {id(wrapper.model): wrapper for wrapper in self.wrappers}.values():
                stack.enter_context(
                    wrapper.enter_eval_mode(self._get_origin, self._record_embedding)
                )
                for module in wrapper.list_sparse_modules():
                    stack.enter_context(module.register_forward_hook(self._register_voxels))
            if self.pass_count > 1 and not self.is_ensemble:
                stack.enter_context(enable_guarded_dropout(self.wrappers[0].model.modules()))
            stack.enter_context(torch.inference_mode(False))  # It would hide in-place writes.
            stack.enter_context(torch.no_grad())
            yield

    def run_pass(self, batch: Any, index: int, tape: Tape | None = None) -> Any:
        """Run pass `index` on a copy of `batch`, and return its output after `read`.

        Raises:
            LayoutChangedError, SingleFrameRequiredError: See `SiteLayouts.verify_layouts`.
        """
        batch = map_tensors(Tensor.clone, batch)
        # Any other random draw, such as a sample of points, is the same in all passes.
        for generator in self.generators:
            generator.manual_seed(self.seed % 2**64)
        self.mode.start_pass(index, tape, batch)
        with self.mode:
            output = self._get_wrapper(index)(batch)
            if self.read:
                output = self.read(output, batch)
        self.mode.verify_masks(output, is_stacked=_is_stacked(output))
        return output

    def predict_pass(self, batch: Any, index: int, tape: Tape | None = None) -> Prediction:
        """Return the prediction of pass `index` for `batch`, recording on `tape` if given."""
        output = self.run_pass(batch, index, tape)
        with self.mode:
            return self._read_prediction(output, self._get_wrapper(index))

    def compute_features(self) -> dict[str, Tensor]:
        """Return those of `PassOutputs.features` and `cell_features` that the tracked pass has."""
        collector = self.mode.features
        fields = {
            "features": collector.compute_features(),
            "cell_features": collector.cell_features,
        }
        return {name: tensor for name, tensor in fields.items() if tensor is not None}

    def _record_embedding(self, features: Tensor, axis: int) -> None:
        if self.mode.is_tracking:
            self.mode.features.record_embedding(features, axis)

    def _get_wrapper(self, index: int) -> ModelWrapper:
        return self.wrappers[index if self.is_ensemble else 0]

    def _register_voxels(self, module: nn.Module, args: Any, output: Any) -> None:
        """Record the frame of each row of the sparse tensors that spconv's `module` has handled."""
        for sparse in (*args[:1], output):
            if self.mode.is_tracking and hasattr(type(sparse), "replace_feature"):
                self.mode.axes.register_rows(sparse.features, sparse.indices[:, 0])

    def _read_prediction(self, output: Any, wrapper: ModelWrapper) -> Prediction:
        prediction = interpret_output(output, self._infer_class_axis)
        changes: dict[str, Any] = {}
        if self.mode.is_tracking:
            changes = self._inspect_logits(output, prediction)
        if self._is_squeezed:
            changes |= {"logits": prediction.logits[None], "class_axis": 1}
        if wrapper.embedding is not None or not self._needs_embedding:
            changes["embedding"] = wrapper.embedding
        if prediction.rois is None:
            changes["rois"] = self.mode.roi_tracker.find_roi_indices(prediction)
        return dataclasses.replace(prediction, **changes)

    def _inspect_logits(self, output: Any, prediction: Prediction) -> dict[str, Any]:
        """Check the logits of a tracked pass, and return the fields that describe their layer."""
        provenance, logits = self.mode.provenance, prediction.logits
        self._is_squeezed = False
        if (origin := provenance.get_origin(logits)) is None:
            return {}
        if type(output) is tuple and provenance.is_hidden_layer_output(output[0]):
            raise ValueError(
                f"cannot tell where the logits are in the model's output, {describe_tree(output)}, "
                "because its first item comes from a hidden layer; pass "
                "read=lambda output, batch: output[1], with the index of the logits"
            )
        # A model that calls `squeeze()` returns [C, *cells] for a batch of one frame.
        if self.mode.axes.frame_count == 1 and prediction.get_tensors().keys() == {"logits"}:
            has_classes_first = logits.shape[:1] == (origin.width,) and origin.width > 1
            is_rows = logits.ndim == 2 and (origin.axis or logits.shape[1] == origin.width)
            self._is_squeezed = has_classes_first and not is_rows
        return {"_has_activation": origin.has_activation, "_layer_width": origin.width}

    def _get_origin(self, tensor: Tensor) -> LayerOrigin | None:
        return self.mode.provenance.get_origin(tensor) if self.mode.is_tracking else None

    def _infer_class_axis(self, logits: Tensor, is_prediction: bool) -> int:
        if self.mode.is_tracking and is_prediction:  # Its documented layout has the classes first.
            origin = self._get_origin(logits)
            is_last = origin and (origin.axis, origin.width) == (-1, logits.shape[-1])
            self._class_axis = -1 if origin and is_last and not origin.maps_cells else 1
        elif self.mode.is_tracking:
            self._class_axis = self.mode.provenance.infer_class_axis(logits)
        return self._class_axis


def _is_stacked(output: Any) -> bool:
    """Return whether `output` is neither rows with their frames nor a list of frames."""
    if isinstance(output, Prediction):
        return output.frame is None and not isinstance(output.logits, list)
    return not isinstance(output, list)
