"""`Prediction`, and the conversion of a model's output to one."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

import torch
from torch import Tensor

from dal3d.ops import KINDS
from dal3d.scoring.model.pytree import describe_tree

_INFERRED_FIELDS = ("logits", "boxes", "embedding", "mask", "frame", "rois")
_TENSOR_FIELDS = (*_INFERRED_FIELDS, "classes", "points", "regions")
_RAGGED_FIELDS = ("logits", "boxes", "mask", "rois", "classes", "points", "regions")


@dataclass(frozen=True, kw_only=True)
class Prediction:
    """The output of one pass over a batch of B frames.

    A cell is one unit of the output: a pixel, point, voxel, anchor or ROI. All fields use the
    same one of three layouts:

    - batched: logits [B, C, *cells], boxes [B, *cells, D], mask [B, *cells];
    - rows: logits [R, C], boxes [R, D], mask [R], with `frame` [R];
    - ragged: lists of B tensors, each holding one frame's rows.

    Attributes:
        logits: Class outputs, of the type `kind`.
        boxes: Regression outputs. NMS needs x, y, z, length, width, height, yaw first.
        mask: True for the cells to score.
        frame: For each row, the index of its frame in the batch.
        embedding: [B, K], [B, K, *cells] or [R, K]; averaged over each frame or region.
        points: Each cell's x, y, z in metres, shaped like `boxes`, for `region_size`. They are in
            the coordinates of the scan as it is annotated, before any normalisation.
        regions: Each cell's region index within its frame, shaped like `mask`; negative for none.
            The scores then have a row for each region.
        rois: The proposals, to check that all passes score the same ones.
        classes: Each cell's class index, shaped like `mask`, where `logits` does not tell it,
            as when they hold only a confidence.
        class_count: The number of classes; by default that of `class_names`. If `logits` has a
            multiple of it, they are anchors x classes, and each anchor is a cell.
        kind: As in `score_pool`, whose `kind` must agree if it is set too.
        class_axis: 1, or -1 for logits [B, *cells, C]. By default -1 if the last layer's
            channels are the last axis and it does not map an earlier layer's cells, else 1.
        angles: The columns of `boxes` that hold radians. By default, column 6 of 7 or 9.
        background: The index of the background class, if the softmax has one.
    """

    logits: Any = None
    boxes: Any = None
    mask: Any = None
    frame: Any = None
    embedding: Any = None
    rois: Any = None
    classes: Any = None
    points: Any = None
    regions: Any = None
    class_count: int | None = None
    kind: str | None = None
    class_axis: Any = None
    angles: Sequence[int] | None = None
    background: int | None = None
    _ragged_length: int | None = None  # The length of the ragged lists before concatenation.
    _has_activation: bool | None = None  # Whether a sigmoid or softmax ran last; None if unknown.
    _layer_width: int = 0  # The output channels of the layer that gave `logits`; 0 if unknown.

    def __post_init__(self) -> None:
        if self.class_axis not in (1, -1, None):
            raise ValueError(f"class_axis must be 1 or -1, got {self.class_axis}")
        if self.kind not in (*KINDS, None):
            raise ValueError(f"kind must be one of {KINDS}, got {self.kind!r}")
        if self.class_count is not None and self.class_count < 1:
            raise ValueError(f"class_count must be at least 1, got {self.class_count}")

    @property
    def channel_count(self) -> int:
        """The length of the class axis of `logits`."""
        return int(self.logits.shape[self.class_axis or 1]) if self.logits.ndim > 1 else 1

    def replace_tensors(self, tensors: Mapping[str, Tensor]) -> Self:
        """Return a copy with the fields in `tensors`; much faster than `dataclasses.replace`."""
        copy = object.__new__(type(self))
        vars(copy).update(vars(self), **tensors)
        return copy

    def get_tensors(self) -> dict[str, Tensor]:
        """Return the tensor fields that are set, by name."""
        return {name: t for name in _TENSOR_FIELDS if (t := getattr(self, name)) is not None}


def interpret_output(output: Any, infer_class_axis: Callable[[Tensor, bool], int]) -> Prediction:
    """Convert `output` to a Prediction, with ragged lists concatenated into rows.

    `infer_class_axis(logits, is_prediction)` is called for logits with three or more axes and no
    `class_axis`. `is_prediction` says whether `output` is a Prediction.
    """
    is_prediction = isinstance(output, Prediction)
    prediction = _concatenate_ragged(output if is_prediction else _infer_fields(output))
    logits, class_axis = prediction.logits, prediction.class_axis
    if logits is not None and not logits.is_floating_point():
        raise ValueError(
            f"logits must be floating-point, got {logits.dtype}; if the model returns classes, "
            "name the layer before its argmax with outputs='module.name'"
        )
    if class_axis is None and logits is not None and logits.ndim > 2:
        class_axis = infer_class_axis(logits, is_prediction)
    return dataclasses.replace(prediction, class_axis=class_axis or 1)


def make_frame_indices(row_counts: Sequence[int], device: torch.device) -> Tensor:
    """Return each row's frame index [R] on `device`, given each frame's `row_counts`."""
    counts = torch.tensor(row_counts, device=device)
    return torch.repeat_interleave(counts, output_size=sum(row_counts))


def _infer_fields(output: Any) -> Prediction:
    if isinstance(output, Tensor) or (isinstance(output, list) and _are_tensors(output)):
        return Prediction(logits=output)
    if hasattr(output, "replace_feature"):  # spconv's SparseConvTensor
        return Prediction(logits=output.features, frame=output.indices[:, 0])
    if isinstance(output, list) and output and isinstance(output[0], Mapping):  # A dict per frame.
        output = {key: [frame[key] for frame in output] for key in output[0]}
    values = (
        output
        if isinstance(output, Mapping)
        else {name: getattr(output, name, None) for name in _TENSOR_FIELDS}
    )
    fields: dict[str, Any] = {
        name: values[name] for name in _INFERRED_FIELDS if values.get(name) is not None
    }
    if "logits" in fields or "boxes" in fields:
        return Prediction(**fields)
    if isinstance(output, Mapping) and len(output) == 1:
        return _infer_fields(*output.values())
    if isinstance(output, tuple) and output and isinstance(output[0], Tensor):
        return Prediction(logits=output[0])
    raise ValueError(
        f"cannot tell where the logits are in the model's output, {describe_tree(output)}; "
        "pass read=lambda output, batch: Prediction(logits=...), or outputs='name.of.a.module'"
    )


def _concatenate_ragged(prediction: Prediction) -> Prediction:
    changes: dict[str, Any] = {}
    for name, value in prediction.get_tensors().items():
        if name in _RAGGED_FIELDS and isinstance(value, list | tuple) and _are_tensors(value):
            if name == "logits" and value[0].ndim > 2:
                raise ValueError(
                    f"a list of logits must hold each frame's [N, C], got {describe_tree(value)}; "
                    "to score one of several heads, pass read=lambda out, _: out[0]"
                )
            changes[name], changes["_ragged_length"] = torch.cat(value), len(value)
            changes["frame"] = make_frame_indices(list(map(len, value)), changes[name].device)
        elif not isinstance(value, Tensor):
            raise TypeError(f"Prediction.{name} must be a tensor, got {describe_tree(value)}")
    return dataclasses.replace(prediction, **changes) if changes else prediction


def _are_tensors(items: Sequence[Any]) -> bool:
    return bool(items) and all(isinstance(item, Tensor) for item in items)
