"""The interface that a learner implements for `train` and `score_frames`."""

import sys
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar, NamedTuple, Self

import torch
from numpy.random import Generator
from torch import Tensor, nn
from torch.utils.data import default_collate

from dal3d.common.progress import make_progress_bar
from dal3d.data import SENSORS, Frame, Sensor
from dal3d.data.sensor.description import (
    AUTO_SENSOR,
    estimate_sensor,
    has_enough_points,
    is_within_kitti,
    sample_scans,
)
from dal3d.learners.config import Recipe
from dal3d.learners.datasets import BatchDataset, Lazy

_MIN_GPU_BATCH_SIZE = 16


class Loss(NamedTuple):
    """A batch's scalar loss `value`, and optional counts `tally` for `Learner.training_metric`."""

    value: Tensor
    tally: Tensor | None = None


@dataclass(frozen=True, kw_only=True)
class Learner(ABC):
    """A model's architecture, preprocessing, loss and metrics, without its weights.

    A subclass is a frozen dataclass too. Its fields are its settings: presets and users set them,
    and checkpoints store them, so they hold numbers, strings, and tuples, dicts and dataclasses of
    those. A field's default must never change its meaning, as older checkpoints rely on it.
    """

    # Settings by preset name; the first is the default. The recipe's fields are named directly.
    presets: ClassVar[Mapping[str, Mapping[str, Any]]] = {"small": {}}
    # The default preset's values in format version 1, where they differ from the current ones.
    version_1_settings: ClassVar[Mapping[str, Any]] = {}
    scoring_batch: ClassVar[int] = 1  # The default `batch_size` of `score_frames` on a CPU.

    recipe: Recipe = field(default_factory=Recipe)
    label_names: tuple[str, ...] = ()  # The data set's classes; taken from it when left empty.

    @abstractmethod
    def network(self) -> nn.Module:
        """Build a new network, initialised from torch's global generator."""

    @abstractmethod
    def input(self, frame: Frame) -> Any:
        """Compute the network's input for `frame`, without reading its labels."""

    @abstractmethod
    def examples(self, frames: Sequence[Frame]) -> Sequence[Any] | BatchDataset:
        """Return the training examples of labelled `frames`, any number per frame; see `Lazy`."""

    @abstractmethod
    def loss(self, network: nn.Module, batch: Any) -> Loss:
        """Compute the loss of `network` on a collated `batch`, which is on the same device."""

    @property
    def class_names(self) -> tuple[str, ...]:
        """The classes that the network predicts."""
        return self.label_names

    def fitted(self, frames: Sequence[Frame]) -> Self:
        """Return a copy with settings estimated from training `frames`, such as class weights."""
        label_names = self.label_names or getattr(frames, "class_names", ())
        return replace(self.fit_sensor(frames), label_names=label_names)

    def fit_sensor(self, frames: Sequence[Frame], *, verbose: bool = False) -> Self:
        """Return a copy whose `sensor` is estimated from `frames`, if that setting is "auto".

        Otherwise return `self`. No label is read. `verbose` prints the estimate to stderr.
        """
        if getattr(self, "sensor", None) != AUTO_SENSOR:
            return self
        samples = sample_scans(frames)
        sensor = SENSORS["kitti"]  # It accepts any scan that is too small for an estimate.
        if has_enough_points(samples):
            sensor = self._adapt_sensor(estimate_sensor(samples), frames)
        if verbose:
            print(f"Sensor, from the scans: {sensor.describe()}.", file=sys.stderr)
        return replace(self, sensor=sensor)  # type: ignore[call-arg]

    def _adapt_sensor(self, estimate: Sensor, frames: Sequence[Frame]) -> Sensor:
        """Return the sensor to train with, given the `estimate` from `frames`."""
        # Without range images, any part of a KITTI scan gives the input that the preset gives.
        return SENSORS["kitti"] if is_within_kitti(estimate) else estimate

    def load_examples(
        self, frames: Sequence[Frame], device: torch.device
    ) -> Sequence[Any] | BatchDataset:
        """Return `examples(frames)`. A subclass may preprocess them on `device`."""
        return self.examples(frames)

    def fit_prior(self, examples: Any) -> Self:
        """Return a copy with the class frequencies of `examples`. Fine-tuning calls it too."""
        return self

    def augment(self, example: Any, rng: Generator, examples: Sequence[Any]) -> Any:
        """Return a random variant of `example`, which is one of `examples`.

        All randomness must come from `rng`. Several threads may call this concurrently.
        """
        return example

    def collate(self, examples: list[Any]) -> Any:
        """Stack augmented `examples` into the batch that `loss` receives."""
        return default_collate(examples)

    def training_metric(self, tally: Tensor) -> tuple[str, float]:
        """Compute the name and value of the metric that early stopping maximises.

        `tally` is the sum of `Loss.tally` over one period's batches and all ranks. If `loss`
        returns no tally, early stopping monitors the loss and this is never called.
        """
        raise NotImplementedError(
            f"{type(self).__name__}.loss returns a tally, so it must implement training_metric"
        )

    # Resume fingerprints hash the bytecode, names and docstring of every `read` method: editing one
    # invalidates users' partial scores.
    def read(self, output: Any, batch: Any) -> Any:
        """The `read` argument of `score_pool`; by default the output is taken as logits."""
        return output

    def build_pool(self, frames: Sequence[Frame]) -> Sequence[Any]:
        """Return the pool that `score_frames` loads: the `input` of each of `frames`."""
        return Lazy(self.input, frames)

    def read_regions(self, output: Any, batch: Any) -> Any:
        """Like `read`, for a call with `region_size`: the `Prediction` must have `points`."""
        return self.read(output, batch)

    def choose_batch_size(self, device: torch.device) -> int:
        """Return the default number of frames per batch of scoring and evaluation on `device`."""
        return max(self.scoring_batch, _MIN_GPU_BATCH_SIZE if device.type == "cuda" else 1)

    def interface(self) -> dict[str, Any]:
        """Return the settings that must be equal across an ensemble, which shares one input."""
        return {"learner": type(self).__name__, "class_names": self.class_names}

    def predict(self, network: nn.Module, frame: Frame) -> Any:
        """Return the labels that `network` predicts for `frame`."""
        raise ValueError(f"{type(self).__name__} has no predict method")

    def evaluate(self, network: nn.Module, frames: Sequence[Frame]) -> dict[str, Any]:
        """Compute metrics of `network` on labelled `frames`: numbers, or dicts of them by class."""
        statistics = self.iter_statistics(network, frames)
        bar = make_progress_bar(
            statistics, "evaluating", total=len(frames), leave=False, unit="frame", disable=None
        )
        return self.compute_metrics(list(bar), frames)

    def iter_statistics(
        self, network: nn.Module, frames: Sequence[Frame]
    ) -> Iterator[dict[str, Tensor]]:
        """Yield each frame's part of `evaluate`. A campaign caches them as its test set grows."""
        raise ValueError(f"{type(self).__name__} has no evaluate method")

    def compute_metrics(
        self, statistics: Sequence[dict[str, Tensor]], frames: Sequence[Frame]
    ) -> dict[str, Any]:
        """Combine the `statistics` of each of `frames` into the result of `evaluate`."""
        raise NotImplementedError(f"{type(self).__name__} must implement compute_metrics")


def is_overridden(learner: Learner, method_name: str) -> bool:
    """Return whether a subclass outside this package defines `method_name` of `learner`."""
    owner = next(cls for cls in type(learner).__mro__ if method_name in vars(cls))
    return not owner.__module__.startswith("dal3d.learners.")


def get_device(network: nn.Module) -> torch.device:
    return next(network.parameters()).device
