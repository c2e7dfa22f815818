"""A `Scorer` over the files that an outside model left: saved scores and predictions."""

import re
import warnings
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import PurePosixPath
from typing import Any

from dal3d import scoring
from dal3d.common.hashing import compute_digest
from dal3d.common.paths import PathLike
from dal3d.data import Boxes, Frame
from dal3d.data.formats import FORMATS
from dal3d.data.frame_sequence import FrameSequence
from dal3d.data.labelling import ClassNames
from dal3d.loop.campaign.config import CampaignConfig
from dal3d.loop.scorers import Scorer
from dal3d.scoring import PredictedBoxes, Scores

_MAX_NAME_LENGTH = 100


@dataclass(frozen=True)
class PredictionFiles:
    """A detector's prediction files at `path`, as `read_predictions` reads them.

    other: a second detector's files; frames where the two disagree score higher.
    kind: "logits" if the scores are logits, or a list with one kind for each detector.
    min_confidence: the threshold of the boxes that are counted and become pre-labels.
    renames: maps a class of the detector to one of the campaign. Other classes are ignored.
    """

    path: PathLike
    other: PathLike | None = None
    kind: str | Sequence[str | None] | None = None
    min_confidence: float = 0.5
    renames: Mapping[str, str] = field(default_factory=dict)

    def __post_init__(self) -> None:
        if not 0 < self.min_confidence < 1:
            raise ValueError(f"min_confidence must be between 0 and 1, got {self.min_confidence}")


# Prediction files, or each frame's scored boxes by id.
type PredictionSource = PathLike | PredictionFiles | Mapping[str, Boxes]


def format_export_name(frame_id: str) -> str:
    """Return a file stem that identifies `frame_id`, and is the same in every export."""
    name = re.sub(r"[^A-Za-z0-9_]+", "_", frame_id)[-_MAX_NAME_LENGTH:]
    return name if name == frame_id else f"{name}-{compute_digest([frame_id])[:8]}"


def open_file_scorer(
    config: CampaignConfig,
    frames: FrameSequence,
    scores: Scores | PathLike | None,
    predictions: PredictionSource | None,
) -> Scorer | None:
    """Return a scorer over `scores` and `predictions`; None if there are neither."""
    if scores is None and predictions is None:
        return None
    if predictions is not None and config.labels != "boxes":
        raise ValueError(
            f"predictions hold boxes, but {config.tool} labels points; pass scores or frames"
        )
    return FileScorer(frames, config.class_names, scores, predictions)


def remove_scan_suffix(frame_id: str) -> str:
    suffix = PurePosixPath(frame_id).suffix if "." in frame_id else ""
    return frame_id.removesuffix(suffix) if suffix.lower() in FORMATS else frame_id


class FileScorer(Scorer):
    """Scores `frames` by `scores`, or else by `predictions`, which are in `class_names`."""

    is_precomputed = True

    def __init__(
        self,
        frames: FrameSequence,
        class_names: Sequence[str],
        scores: Scores | PathLike | None,
        predictions: PredictionSource | None,
    ) -> None:
        self._frames, self._predictions = frames.without_labels(), []
        self._saved_scores = None if scores is None else self._load_scores(scores)
        self._boxes: dict[str, Boxes] = {}
        if isinstance(predictions, Mapping):
            if not all(isinstance(boxes, Boxes) for boxes in predictions.values()):
                raise TypeError("predictions must map frame ids to Boxes, got other values")
            ids = self._resolve_known(predictions, "predictions")
            self._boxes = dict(zip(ids, predictions.values(), strict=True))
        elif (files := predictions) is not None:
            files = files if isinstance(files, PredictionFiles) else PredictionFiles(files)
            self.min_confidence = files.min_confidence
            classes = ClassNames(class_names, files.renames)
            paths = [path for path in (files.path, files.other) if path is not None]
            detectors = zip(paths, scoring.read_detectors(paths, files.kind), strict=True)
            self._predictions = [
                self._match_frames(_map_classes(boxes, classes, path), path)
                for path, boxes in detectors
            ]

    def score(self, frames: FrameSequence, options: Mapping[str, Any]) -> Scores:
        regions, region_size = self._scores.regions, options.get("region_size")
        if (regions is None) != (region_size is None) or (regions and regions.size != region_size):
            actual = "whole frames" if regions is None else f"region_size={regions.size}"
            raise ValueError(
                f"scores must have the campaign's region_size={region_size}, got {actual}; pass it "
                "to score_pool, or run `dal3d campaign set --region-size`"
            )
        rows = {frame_id: row for row, frame_id in enumerate(self._scores.get_frame_scores().ids)}
        scores = self._scores.take_frames([rows[i] for i in frames.ids if i in rows])
        reason = f"it has no {'prediction' if self._saved_scores is None else 'score'}"
        missing_ids = (frame_id for frame_id in frames.ids if frame_id not in rows)
        return replace(scores, failed={i: scores.failed.get(i, reason) for i in missing_ids})

    def predict(self, frame: Frame) -> Boxes | None:
        if not self._predictions or frame.id not in self._predictions[0]:
            return self._boxes.get(frame.id)
        return self._predictions[0].get_boxes(frame)

    @cached_property
    def _scores(self) -> Scores:
        if self._saved_scores is not None:
            return self._saved_scores
        if not self._predictions:
            raise ValueError("predictions as a dict do not rank frames; pass scores or frames too")
        # Frames outside the pool are included: neighbours in time are the evidence of errors.
        return scoring.score_predictions(self._predictions, self.min_confidence, data=self._frames)

    def _load_scores(self, source: Scores | PathLike) -> Scores:
        scores = source if isinstance(source, Scores) else Scores.load(source)
        frame_scores = scores.get_frame_scores()
        ids = self._resolve_known(frame_scores.ids, "scores")
        frame_scores = replace(frame_scores, ids=ids, drives=None, times=None, poses=None)
        if (regions := scores.regions) is None:
            return frame_scores
        return replace(scores, ids=replace(regions, frame_ids=ids), frames=frame_scores)

    def _resolve_known(self, names: Iterable[Any], argument: str) -> list[str]:
        ids = self._resolve_aliases(names)
        if not any(map(self._frames.__contains__, ids)):
            raise ValueError(
                f"{argument} must have the campaign's frame ids, such as {self._frames.ids[0]!r}, "
                f"got {ids[:1]}; run the model on the campaign's data directory, or pass ids= to "
                "score_pool"
            )
        scoring.validate_unique_ids(ids, argument)
        return ids

    def _match_frames(self, predictions: PredictedBoxes, path: PathLike) -> PredictedBoxes:
        ids = self._resolve_aliases(predictions.ids)
        scoring.validate_unique_ids(ids, path)
        return replace(predictions, ids=ids).match(self._frames.ids)

    def _resolve_aliases(self, names: Iterable[Any]) -> list[str]:
        return [name if name in self._frames else self._aliases.get(name, name) for name in names]

    @cached_property
    def _aliases(self) -> dict[str, str]:
        """Each id by its name in an export, or without its source, drive or file suffix."""
        aliases: dict[str, str] = {}
        ambiguous_names = set()
        for frame_id in self._frames.ids:
            stem = remove_scan_suffix(frame_id)
            names = {frame_id, stem}
            names |= {name.replace(":", "/", 1) for name in names}
            names |= {name.partition(":")[2] for name in names if ":" in name}
            names |= {stem.rpartition("/")[2], stem.replace("/", "_")}  # As frameworks name them.
            for name in (*names, format_export_name(frame_id)):
                if aliases.setdefault(name, frame_id) != frame_id:
                    ambiguous_names.add(name)
        return {name: i for name, i in aliases.items() if name not in ambiguous_names}


def _map_classes(
    predictions: PredictedBoxes, classes: ClassNames, path: PathLike
) -> PredictedBoxes:
    """Return those of `predictions`, read from `path`, that are of `classes`, in their spelling."""
    names = [classes.get_canonical_name(n) if n in classes else n for n in predictions.class_names]
    unknown_names = ", ".join(name for name in names if name not in classes)
    absent_names = ", ".join(name for name in classes.names if name not in names)
    if unknown_names and absent_names:  # One may be another's synonym.
        message = f"{path}: the campaign has no class {unknown_names}"
        message += f", and no box has class {absent_names}; map classes with --rename OLD=NEW"
        if not any(name in classes for name in names):
            raise ValueError(message)
        warnings.warn(f"{message}. Unmapped boxes are ignored", stacklevel=1)
    known_names = [name for name in classes.names if name in names]
    return replace(predictions, class_names=tuple(names)).rename_classes(known_names)
