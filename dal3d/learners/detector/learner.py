"""The detector's learner: settings, training examples, loss, prediction and metrics."""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, ClassVar, Self, cast

import numpy as np
import torch
from torch import Tensor, nn

from dal3d import ops
from dal3d.common.config import validate_ranges
from dal3d.data import Boxes, Frame, Sensor
from dal3d.data.object_frames import ObjectFrame
from dal3d.data.sensor.description import AUTO_SENSOR
from dal3d.learners.base import Loss, get_device
from dal3d.learners.checkpoint import load_checkpoint
from dal3d.learners.class_mapping import build_class_indices, validate_class_mapping
from dal3d.learners.detector import geometry
from dal3d.learners.detector.evaluation import compute_detection_metrics
from dal3d.learners.detector.losses import compute_proposal_loss, compute_refinement_loss
from dal3d.learners.detector.network import DetectorOutput, TwoStageDetector
from dal3d.learners.detector.region import FRONT_COVERAGE, Bounds, Region, infer_coverage
from dal3d.learners.detector.windows import TargetBoxes, WindowDataset
from dal3d.learners.scan_learner import ScanLearner
from dal3d.metrics import Evaluation
from dal3d.scoring import Prediction

_NMS_IOU = 0.1  # As in `score_pool`: objects do not overlap in bird's-eye view.
_MIN_EVALUATION_CONFIDENCE = 0.01  # Where the precision-recall curve ends.
# The settings that a frozen backbone and RPN were trained with, and therefore override.
_FIRST_STAGE_SETTINGS = ("sensor", "resolution", "slices", "voxel", "channels", "stride")
_SETTING_RANGES = {
    "field_of_view": (10, 360),
    "resolution": (0.02, 2),
    "voxel": (0.01, 2),
    "slices": (1, 64),
    "proposals": (1, 4096),
    "training_proposals": (1, 4096),
    "hidden": (2, 8192),
    "drop_rate": (0.01, 0.9),
    "window": (16, 4096),
    "augmentation": (0, 4),
    "min_confidence": (0, 1),
}


@dataclass(frozen=True, kw_only=True)
class BevDetector(ScanLearner):
    """Detects oriented 3D boxes in a scan. Class 0 is the background."""

    presets: ClassVar[Mapping[str, Mapping[str, Any]]] = {
        "small": {
            "steps": 1400,
            "plateau_size": 4000,
            "min_steps": 200,
            "batch_size": 16,
            "optimizer": "muon",
            "learning_rate": 0.015,
            "weight_decay": 0.1,
            "period": 100,
        },
        "paper": {
            "classes": {"vehicle": ("Car", "Van", "Truck")},
            "resolution": 0.1,
            "slices": 5,
            "voxel": 0.1,
            "channels": (64, 128, 256),
            "stride": 4,
            "proposals": 300,
            "training_proposals": 300,
            "hidden": 512,
            "drop_rate": 0.5,
            "corners": True,
            "window": None,
            "steps": 100_000,
            "epochs": 80,
            "min_steps": 5000,
            "batch_size": 4,
        },
    }
    version_1_settings: ClassVar[Mapping[str, Any]] = {
        "plateau_size": None,
        "min_steps": 1,
        "optimizer": "adam",
        "learning_rate": 6e-3,
    }
    scoring_batch: ClassVar[int] = 4

    sensor: Sensor = AUTO_SENSOR
    # Classes to predict, each a list of label names; the rest are background. Empty keeps all.
    classes: dict[str, tuple[str, ...]] = field(default_factory=dict)
    # The labelled region, in metres and in degrees about the x axis. None infers it from the
    # training boxes.
    bounds: Bounds | None = None
    field_of_view: float | None = None
    resolution: float = 0.4
    slices: int = 6
    voxel: float = 0.2  # The voxel size for downsampling, in metres.
    channels: tuple[int, int, int] = (16, 32, 48)
    stride: int = 2  # Input map cells per cell of the up-sampled feature map, along each axis.
    proposals: int = 32
    training_proposals: int = 6  # Per window.
    hidden: int = 96
    drop_rate: float = 0.1
    corners: bool = False  # Whether the head regresses 8 corners instead of centre, size and yaw.
    window: int | None = 24  # Train on squares of this many cells; None takes full maps.
    augmentation: float = 1.0  # Scales rotation, scaling and z shift; 0 disables mirroring too.
    min_confidence: float = 0.3  # The threshold of `predict`.
    # The path of a checkpoint whose backbone and RPN are loaded and not trained.
    frozen: str | None = None

    def __post_init__(self) -> None:
        validate_ranges(self, **_SETTING_RANGES)
        if self.stride not in (2, 4):
            raise ValueError(f"stride must be 2 or 4, got {self.stride}")
        if not all(1 <= width <= 2048 for width in self.channels):
            raise ValueError(f"channels must each be from 1 to 2048, got {list(self.channels)}")
        if self.bounds is not None:
            x, y, z = np.subtract(self.bounds[3:], self.bounds[:3])
            if not (z > 0 and min(x, y) >= 16 * self.resolution):
                raise ValueError(
                    "bounds must be xmin, ymin, zmin, xmax, ymax, zmax, and at least 16 cells "
                    f"of {self.resolution:g} m each way, got {list(self.bounds)}"
                )
        build_class_indices(self.classes, 1)

    @property
    def class_names(self) -> tuple[str, ...]:
        return "background", *(self.classes or self.label_names)

    def network(self) -> nn.Module:
        network = TwoStageDetector(
            self._region,
            len(self.class_names),
            channels=self.channels,
            stride=self.stride,
            proposal_count=self.proposals,
            hidden=self.hidden,
            drop_rate=self.drop_rate,
            corners=self.corners,
        )
        network.get_first_stage().requires_grad_(self.frozen is None)
        if weights := vars(self).get("_frozen_weights"):
            network.get_first_stage().load_state_dict(weights)
        return network.to(memory_format=torch.channels_last)

    def load(self, frame: Frame) -> Tensor:
        return self._region.load_points(frame)

    def preprocess(self, scans: Sequence[Tensor]) -> Tensor:
        return self._region.encode_scans(scans)

    def read(self, output: DetectorOutput, batch: Tensor) -> Prediction:
        return Prediction(
            logits=output.logits,
            kind="logits",
            boxes=output.boxes,
            mask=output.proposals.valid,
            embedding=output.embedding,
            rois=output.proposals.boxes,
            class_axis=-1,
            background=0,
        )

    def interface(self) -> dict[str, Any]:
        return {"class_names": self.class_names, "region": self._region}

    def fitted(self, frames: Sequence[Frame]) -> Self:
        """Infer label names, bounds and field of view from `frames`, and load `frozen`."""
        learner = super().fitted(frames)
        labels = [_require_boxes(frame) for frame in frames]
        label_names = learner._merge_label_names(labels)
        if learner.label_names:  # Otherwise a valid label name may not have occurred yet.
            validate_class_mapping(self.classes, label_names)
        learner = replace(learner, label_names=label_names)
        if self.frozen is not None:
            return learner._load_frozen_stage(self.frozen)
        bounds, view = infer_coverage(torch.cat([boxes.values for boxes in labels]), learner.sensor)
        return replace(
            learner, bounds=self.bounds or bounds, field_of_view=self.field_of_view or view
        )

    def fit_sensor(self, frames: Sequence[Frame], *, verbose: bool = False) -> Self:
        # A frozen stage brings its own sensor.
        return self if self.frozen else super().fit_sensor(frames, verbose=verbose)

    def examples(self, frames: Sequence[Frame]) -> WindowDataset:
        targets = [self._load_targets(frame) for frame in frames]
        heights = torch.cat([target.boxes[:, 2] for target in targets])
        bounds = self._region.bounds
        if not len(heights):
            raise ValueError(
                f"the {len(frames)} frames hold no box of the classes {list(self.class_names[1:])} "
                f"within the bounds {list(bounds)}; label more frames, or set classes or bounds"
            )
        if not bounds[2] < (median_z := float(heights.median())) < bounds[5]:
            raise ValueError(
                f"the boxes lie at about z = {median_z:.1f} m, but the map covers {bounds[2]:g} to "
                f"{bounds[5]:g} m; set bounds to start about a metre below the ground"
            )
        side = self.window and self.window * self.resolution
        return WindowDataset(frames, targets, self._region, side, self.augmentation)

    def loss(self, network: nn.Module, batch: tuple[Tensor, ...]) -> Loss:
        maps, poses, boxes, classes = batch
        output = network(maps, poses, self.training_proposals)
        value = compute_refinement_loss(output, boxes, classes)
        if self.frozen is None:
            value = value + compute_proposal_loss(
                output.proposals, boxes, self.resolution * self.stride
            )
        return Loss(value)

    def predict(self, network: nn.Module, frame: Frame) -> Boxes:
        """Return the boxes of `frame`, with class `names`, by descending confidence `scores`."""
        return self.detect(network, frame, self.min_confidence)[0]

    def detect(
        self, network: nn.Module, frame: Frame, min_confidence: float
    ) -> tuple[Boxes, Tensor]:
        """Return the boxes of `frame` that reach `min_confidence`, and their proposal indices."""
        scans = [self.load(frame).to(get_device(network))]
        (detections,) = self._detect_batch(network, [frame], scans, min_confidence)
        return detections

    def _detect_batch(
        self,
        network: nn.Module,
        frames: Sequence[Frame],
        scans: list[Tensor],
        min_confidence: float,
    ) -> Iterator[tuple[Boxes, Tensor]]:
        if self.has_custom_input:
            output = network(torch.stack([*map(self.input, frames)]).to(get_device(network)))
        else:
            output = network(self.preprocess(scans))
        # The few proposals are filtered on the CPU, which synchronises with a GPU only here.
        fields = output.boxes, output.logits, output.direction_logits, output.proposals.valid
        for frame, *proposals in zip(
            frames, *(tensor.detach().cpu() for tensor in fields), strict=True
        ):
            yield self._filter_proposals(frame, min_confidence, *proposals)

    def _filter_proposals(
        self,
        frame: Frame,
        min_confidence: float,
        boxes: Tensor,
        logits: Tensor,
        direction_logits: Tensor,
        valid: Tensor,
    ) -> tuple[Boxes, Tensor]:
        if not (boxes[valid].sum() + logits[valid].sum()).isfinite():
            raise ValueError(f"frame {frame.id}: the network's output is not finite")
        scores, classes = logits.softmax(-1)[:, 1:].max(-1)
        candidates = valid & (scores >= min_confidence) & self._region.compute_inside_mask(boxes)
        kept = ops.nms(boxes, scores.where(candidates, -math.inf), _NMS_IOU)
        is_reversed = direction_logits > 0
        boxes[:, 6] = geometry.wrap_angle(boxes[:, 6] + math.pi * is_reversed, math.tau)
        names = tuple(self.class_names[1 + index] for index in classes[kept].tolist())
        return Boxes(boxes[kept], names, scores=scores[kept]), kept

    def iter_statistics(
        self, network: nn.Module, frames: Sequence[Frame]
    ) -> Iterator[dict[str, Tensor]]:
        for batch, scans in self.iter_evaluation_batches(self.load, network, frames):
            for boxes, _ in self._detect_batch(network, batch, scans, _MIN_EVALUATION_CONFIDENCE):
                classes = [self.class_names.index(name) for name in boxes.names]
                yield {
                    "values": boxes.values,
                    "scores": cast(Tensor, boxes.scores),
                    "classes": torch.tensor(classes, dtype=torch.int64),
                }

    def compute_metrics(
        self, statistics: Sequence[dict[str, Tensor]], frames: Sequence[Frame]
    ) -> dict[str, Any]:
        """Compute BEV and 3D AP, per class and averaged over the classes present in `frames`.

        Every box within bounds counts, however occluded. If `classes` is empty, so do label names
        absent from training; otherwise a model would benefit from lacking a class.
        """
        evaluator = replace(self, label_names=self._merge_label_names(map(_require_boxes, frames)))
        targets = [evaluator._load_targets(frame) for frame in frames]
        present_classes = torch.cat([target.classes for target in targets]).unique().tolist()
        if not present_classes:
            raise ValueError(f"the {len(frames)} frames hold no box of the model's classes")
        names, model_names = evaluator.class_names, self.class_names
        labels = [Boxes(t.boxes, tuple(names[i] for i in t.classes.tolist())) for t in targets]
        detections = [
            Boxes(
                s["values"],
                tuple(model_names[i] for i in s["classes"].tolist()),
                scores=s["scores"],
            )
            for s in statistics
        ]
        metrics = compute_detection_metrics(labels, detections, [names[i] for i in present_classes])
        metrics = {k: v for k, v in metrics.items() if len(names) > 2 or not isinstance(v, dict)}
        return Evaluation.from_boxes(metrics, labels, detections)

    @cached_property
    def _region(self) -> Region:
        bounds, view = self.bounds or FRONT_COVERAGE[0], self.field_of_view or FRONT_COVERAGE[1]
        return Region(self.sensor, bounds, view, self.resolution, self.slices, self.voxel)

    @cached_property
    def _class_indices(self) -> dict[str, int]:
        return build_class_indices(self.classes or {name: (name,) for name in self.label_names}, 1)

    def _merge_label_names(self, labels: Iterable[Boxes]) -> tuple[str, ...]:
        names = {name.casefold(): name for name in self.label_names}
        for name in sorted({name for boxes in labels for name in boxes.names}):
            names.setdefault(name.casefold(), name)
        return tuple(names.values())

    def _load_targets(self, frame: Frame) -> TargetBoxes:
        boxes = _require_boxes(frame)
        indices = [self._class_indices.get(name.casefold(), 0) for name in boxes.names]
        classes = torch.tensor(indices, dtype=torch.int64)
        kept = (
            (classes > 0)
            & self._region.compute_inside_mask(boxes.values)
            & (boxes.values[:, 3:6] > 0).all(1)
        )
        return TargetBoxes(boxes.values[kept], classes[kept])

    def _load_frozen_stage(self, path: str) -> Self:
        model = load_checkpoint(path, "cpu")
        source = model.learner
        if not isinstance(source, BevDetector):
            raise ValueError(f"frozen must be a bev_detector's checkpoint, and {path} is not")
        learner = replace(
            self,
            bounds=self.bounds or source.bounds,
            field_of_view=self.field_of_view or source.field_of_view,
            **{name: getattr(source, name) for name in _FIRST_STAGE_SETTINGS},
        )
        # Not a field: the new checkpoint holds these weights itself, and loads without the old one.
        vars(learner)["_frozen_weights"] = (
            cast(TwoStageDetector, model.network).get_first_stage().state_dict()
        )
        return learner


def _require_boxes(frame: Frame) -> Boxes:
    if isinstance(frame, ObjectFrame):
        raise ValueError(
            "a detector needs whole frames: with single objects, which are for frustum, "
            "it would take a scan's other objects for background"
        )
    if (boxes := frame.boxes) is None:
        raise ValueError(f"{frame.scan_ref} has no labelled boxes, which a detector needs")
    return boxes
