"""What the loop needs of a model, whoever trained it: `Trainer` and `Scorer`."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any, Protocol

from torch import Tensor, nn

from dal3d.data import Boxes, Frame
from dal3d.data.frame_sequence import FrameSequence
from dal3d.learners import Model, score_frames
from dal3d.learners.datasets import Lazy
from dal3d.scoring import Scores, score_pool


class Scorer(ABC):
    """A trained model. Only `score` is required.

    Attributes:
        class_names: The model's classes, for the reasons of picks.
        min_confidence: Boxes from `predict` with a lower score are no pre-labels.
        is_precomputed: Whether scoring costs nothing, so that `candidates` does not apply.
    """

    class_names: Sequence[str] = ()
    min_confidence = 0.5
    is_precomputed = False

    @abstractmethod
    def score(self, frames: FrameSequence, options: Mapping[str, Any]) -> Scores:
        """Score unlabelled `frames` under their ids. A frame that is omitted is not picked.

        `options` are the arguments of `score_pool` that the strategy sets, and the batch's `seed`,
        `budget` and `select`.
        If they include `region_size`, the result must have a row for each column of that size.
        """

    def predict(self, frame: Frame) -> Boxes | Tensor | None:
        """Return scored boxes in the LiDAR frame, or each point's index in the campaign's classes.

        They become pre-labels. Boxes on test frames also give the learning curve.
        """
        return None

    def evaluate(self, frames: FrameSequence) -> Mapping[str, Any]:
        """Return further metrics on the labelled test `frames`: numbers, or dicts of them."""
        return {}


class Trainer(Protocol):
    """Trains a model outside dal3d."""

    def fit(self, frames: FrameSequence) -> Scorer:
        """Train on the labelled `frames`, which include no test frame."""
        ...


class CheckpointScorer(Scorer):
    """Scores with `models` that a `Learner` trained: one, or an ensemble."""

    def __init__(self, models: Sequence[Model]) -> None:
        self.models, self.class_names = models, models[0].learner.class_names

    def score(self, frames: FrameSequence, options: Mapping[str, Any]) -> Scores:
        return score_frames(self.models, frames, shard=False, **options)


class ModuleScorer(Scorer):
    """Scores with any `model` that `score_pool` takes; `options` override the strategy's.

    preprocess: converts a frame to one sample of the model's input; by default its points.
    make_pool: instead, converts frames to any pool that yields them in order, such as a DataLoader.
    """

    def __init__(
        self,
        model: nn.Module | Sequence[nn.Module],
        preprocess: Callable[[Frame], Any] | None = None,
        *,
        make_pool: Callable[[FrameSequence], Any] | None = None,
        **options: Any,
    ) -> None:
        if preprocess and make_pool:
            raise ValueError("pass preprocess or make_pool, not both")
        self._model, self._options = model, options
        self._make_pool = make_pool or (lambda frames: Lazy(preprocess or _read_points, frames))

    def score(self, frames: FrameSequence, options: Mapping[str, Any]) -> Scores:
        options = {**options, **self._options, "ids": frames.ids, "shard": False}
        scores = score_pool(self._model, self._make_pool(frames), **options)
        return replace(scores, drives=None, times=None, poses=None)


def validate_scored_ids(scorer: Scorer, scores: Scores, ids: Sequence[str]) -> None:
    """Raise ValueError if `scores`, from `scorer`, has a frame that is not among `ids`."""
    if unknown_ids := set(scores.get_frame_scores().ids).difference(ids):
        raise ValueError(
            f"{type(scorer).__name__}.score must return the ids of its frames, such as "
            f"{ids[0]!r}, got {unknown_ids.pop()!r}; pass ids=frames.ids to score_pool"
        )


def _read_points(frame: Frame) -> Tensor:
    return frame.points
