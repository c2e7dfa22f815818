"""Evaluation on held-out frames, and the metric and target levels that learning curves use."""

import json
import math
import zlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal, Self

import torch
from safetensors.numpy import load, save

from dal3d.common.config import validate_choice
from dal3d.common.hashing import compute_digest
from dal3d.common.progress import make_progress_bar
from dal3d.data import Frame
from dal3d.learners import Learner, Model
from dal3d.learners.folding import fold_batch_norm
from dal3d.loop.storage.writer import Store
from dal3d.metrics import Evaluation

# Frame ids where labels are fixed (a study), or each id's label version (a campaign).
type EvaluationSet = list[str] | dict[str, str]

# The `frame` of the row of `frame_statistics` that holds a study model's `OutcomeCounts`.
OUTCOMES_KEY = "outcomes"
_DRIVE_COUNTS = range(3, 101)  # For other counts, the jackknife omits hash buckets instead.
_BUCKET_COUNT = 32
# Metrics that weight all classes equally, in order of preference.
_PREFERRED_METRICS = ("miou_present", "ap_0.5", "balanced_accuracy")


def compute_evaluation_digest(evaluation_set: EvaluationSet) -> str:
    return compute_digest([json.dumps(evaluation_set)])


def evaluate_checkpoint(
    store: Store,
    model_key: str,
    evaluation_set: EvaluationSet,
    load_frames: Callable[[Model], Sequence[Frame]],
    device: torch.device,
) -> dict[str, Any]:
    """Return the metrics of the model `model_key` on `evaluation_set`, cached in `store`.

    `load_frames(model)` returns that set's labelled frames; it is called only on a cache miss.
    """
    if not evaluation_set:
        return {}
    digest = compute_evaluation_digest(evaluation_set)
    if (metrics := store.get_cached_metrics(model_key, digest)) is None:
        (model,) = store.models([model_key], device)
        frames, statistics = load_frames(model), dict[str, bytes]()
        if isinstance(evaluation_set, dict) and type(model.learner).evaluate is Learner.evaluate:
            cached = store.get_frame_statistics(model_key)
            metrics, statistics = _evaluate_incrementally(model, frames, evaluation_set, cached)
        else:
            metrics = model.evaluate(frames)
            if isinstance(evaluation_set, list) and isinstance(metrics, Evaluation):
                clusters = _assign_clusters(evaluation_set, store.get_frame_drives())
                statistics[OUTCOMES_KEY] = metrics.count_outcomes(clusters).to_bytes()
        with store.transaction():
            store.cache_frame_statistics(model_key, statistics)
            store.cache_metrics(model_key, digest, metrics)
    return metrics


def _assign_clusters(ids: list[str], frame_drives: Mapping[str, str]) -> list[str]:
    """Return the drive of each of `ids`, or else a bucket of drives or of independent frames."""
    drives, drive_count = [frame_drives[i] for i in ids], len(set(frame_drives.values()))
    if drive_count in _DRIVE_COUNTS:
        return drives
    keys = ids if drive_count < _DRIVE_COUNTS.start else drives
    return [str(zlib.crc32(key.encode()) % _BUCKET_COUNT) for key in keys]


@torch.inference_mode()
def _evaluate_incrementally(
    model: Model, frames: Sequence[Frame], versions: dict[str, str], cached: dict[str, bytes]
) -> tuple[dict[str, Any], dict[str, bytes]]:
    """Return the metrics of `model`, and its statistics on the `frames` that `cached` lacks."""
    keys = [f"{versions[frame.id]} {frame.id}" for frame in frames]
    network = fold_batch_norm(model.network)
    missing = {key: frame for key, frame in zip(keys, frames, strict=True) if key not in cached}
    computed = {}
    results = model.learner.iter_statistics(network, list(missing.values()))
    bar = make_progress_bar(
        results, "evaluating", total=len(missing), leave=False, unit="frame", disable=None
    )
    for key, tensors in zip(missing, bar, strict=True):
        computed[key] = save(
            {name: t.contiguous().numpy(force=True) for name, t in tensors.items()}
        )
    statistics = (load(cached.get(key) or computed[key]) for key in keys)
    tensors_by_frame = [{k: torch.from_numpy(v) for k, v in s.items()} for s in statistics]
    return model.learner.compute_metrics(tensors_by_frame, frames), computed


@dataclass(frozen=True)
class TargetLevel:
    """A metric value to reach: `share` times the full model's value, plus `offset`."""

    name: str
    share: float
    offset: float


@dataclass(frozen=True, kw_only=True)
class MetricConfig:
    """The `[measure]` table of a study.

    metric: a key of the learner's `evaluate`, or a per-class one such as "iou.car".
    lower_is_better: by default, true if `metric` ends in "mse" or "loss".
    on: the held-out part to evaluate on.
    points, shares, levels: target levels, as hundredths under the full model's value, multiples
        of it, and absolute values. The default is 2 points and 1 point.
    full: whether to train a model on the entire pool, which `points` and `shares` require.
    against: strategies that the others are compared with, besides random. By default, the first
        that selects by even spacing.
    """

    metric: str | None = None
    lower_is_better: bool | None = None
    on: Literal["test", "validation"] = "test"
    points: tuple[float, ...] = ()
    shares: tuple[float, ...] = ()
    levels: tuple[float, ...] = ()
    full: bool = True
    against: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        if not self.full and (self.points or self.shares):
            raise ValueError("points and shares refer to the full model, so they need full = true")
        if any(not 0 < share < 10 for share in self.shares):
            raise ValueError(f"shares must be in (0, 10), such as 0.95, got {list(self.shares)}")

    @property
    def sign(self) -> int:
        """1 if higher is better, otherwise -1."""
        is_error = (self.metric or "").endswith(("mse", "loss"))
        return -1 if (is_error if self.lower_is_better is None else self.lower_is_better) else 1

    def resolve_name(self, metrics: Mapping[str, Any]) -> str:
        """Return the name of the configured or default metric among `metrics`."""
        flat = flatten_metrics(metrics)
        if not flat:
            raise ValueError("the rounds have no metrics, as no frames were held out")
        name = self.metric or next(filter(flat.__contains__, _PREFERRED_METRICS), next(iter(flat)))
        validate_choice("metric", name, flat)
        return name

    def with_resolved_name(self, metrics: Mapping[str, Any]) -> Self:
        """Return a copy whose `metric`, on which `sign` depends, is resolved from `metrics`."""
        return replace(self, metric=self.resolve_name(metrics))

    def get_value(self, metrics: Mapping[str, Any]) -> float:
        name = self.resolve_name(metrics)
        if not math.isfinite(value := flatten_metrics(metrics)[name]):
            raise ValueError(f"the held-out frames give no {name}; choose another metric or split")
        return value

    def get_levels(self) -> list[TargetLevel]:
        is_explicit = self.points or self.shares or self.levels or not self.full
        side = "under" if self.sign > 0 else "over"
        return [
            *(
                TargetLevel(f"{n:g} point{'s' * (n != 1)} {side} full", 1, -self.sign * n / 100)
                for n in (self.points if is_explicit else (2, 1))
            ),
            *(TargetLevel(f"{100 * share:g}% of full", share, 0) for share in self.shares),
            *(TargetLevel(f"{level:g}", 0, level) for level in self.levels),
        ]


def flatten_metrics(metrics: Mapping[str, Any]) -> dict[str, float]:
    """Flatten `metrics` to numbers by name; per-class values get keys such as "iou.car"."""
    flat: dict[str, float] = {}
    for name, value in metrics.items():
        if isinstance(value, Mapping):
            flat |= {f"{name}.{class_name}": float(number) for class_name, number in value.items()}
        else:
            flat[name] = float(value)
    return flat
