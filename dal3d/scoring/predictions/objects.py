"""Estimate, for each object that a detector reports or nearly reports, that it is an error.

The coefficients are logistic regressions on the even sequences of KITTI tracking, rounded. Their
inputs have no unit, so that they carry over to other detectors; see docs/predictions.md.
"""

import math
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from dal3d.data.scan import Array
from dal3d.scoring.predictions import tracking
from dal3d.scoring.predictions.boxes import PredictedBoxes
from dal3d.scoring.predictions.timeline import Timeline
from dal3d.scoring.predictions.tracks import link_predictions

_ABSENT_MARGIN = -0.5  # The margin of an object in a frame that has no box for it.
_MARGIN_RANGE = (-1.5, 2.0)
_MIN_LINKED_FRACTION = 0.5  # Of a sequence's strong boxes; below it, tracks mean nothing.
_MIN_TESTED_BOX_COUNT = 50
_RELIABLE_STEP_SECONDS = 0.27  # Tracks count less, in proportion, between frames further apart.
_MAX_ACCELERATION = 8.0  # m/s^2
_SIZE_OFFSET = 0.5  # Metres, added to sizes: those of small objects vary more in proportion.


@dataclass(frozen=True)
class Objects:
    """M objects, sorted by frame: the predicted boxes, and the gaps in their tracks. All are [M].

    Attributes:
        rows: The frame's index.
        positions: [M, 2], in the coordinates of the predictions.
        classes: The class index.
        confidences: The box's confidence; 0 in a gap.
        is_reported: Whether that reaches `min_confidence`. An error is then a false positive, and
            otherwise a false negative.
        prior: The probability of an error, from the confidence alone.
        log_odds: The log odds of an error, from the confidence and the track.
        changes: [M, 3], as `_measure_changes` defines them.
    """

    rows: Array
    positions: Array
    classes: Array
    confidences: Array
    is_reported: Array
    prior: Array
    log_odds: Array
    changes: Array

    def compute_existence(self) -> Array:
        """Return the probability [M] that each object exists."""
        return sigmoid(np.where(self.is_reported, -self.log_odds, self.log_odds))

    def take(self, indices: Array) -> Self:
        return replace(self, **{name: column[indices] for name, column in vars(self).items()})

    def concatenate(self, other: Self) -> Self:
        """Append `other`; the result is no longer sorted by frame."""
        pairs = zip(vars(self).values(), vars(other).values(), strict=True)
        return type(self)(*map(np.concatenate, pairs))


def sigmoid(log_odds: Array) -> Array:
    return np.asarray(1 / (1 + np.exp(-log_odds)))


def find_objects(
    predictions: PredictedBoxes, timeline: Timeline, min_confidence: float
) -> tuple[Objects, Array]:
    """Return the objects in `predictions`, and whether each frame is in a tracked sequence [N].

    `predictions` is in the order of `timeline`.
    """
    rows, times = predictions.box_rows, timeline.times
    is_reported = predictions.confidences >= np.float32(min_confidence)
    margins = _compute_margins(predictions, is_reported, min_confidence)
    previous, positions = link_predictions(predictions, timeline, is_reported)
    is_strong = is_reported & (margins >= 0.5 * min(1, margins.max(initial=0)))
    is_tracked = _find_tracked_frames(timeline, rows, previous, is_strong)
    previous[~is_tracked[rows]] = -1
    changes = _measure_changes(predictions, positions, times[rows], previous, is_reported)

    sources, is_box, rows, previous, positions = tracking.fill_gaps(
        len(times), rows, previous, predictions.values[:, :2].astype(np.float32, order="C")
    )
    margins = np.where(is_box, margins[sources], np.float32(_ABSENT_MARGIN))
    is_reported = is_box & is_reported[sources]

    # The track's weighted means over the neighbouring frames, with or without a box.
    previous_frames = np.where(timeline.is_first, -1, np.arange(len(times)) - 1)
    weights = tracking.sum_neighbours(np.ones(len(times), np.float32), times, previous_frames)
    weights = np.maximum(weights, 1e-9)[rows]
    presence = tracking.sum_neighbours(is_box.astype(np.float32), times[rows], previous) / weights
    support = tracking.sum_neighbours(margins - _ABSENT_MARGIN, times[rows], previous) / weights
    support += _ABSENT_MARGIN

    prior_log_odds = np.where(is_reported, 0.5 - 4.1 * margins, 2.5 * margins - 2.0)
    track_log_odds = np.where(
        is_reported,
        1.4 - 2.0 * margins - 1.3 * support - 2.9 * presence,
        is_box * (0.45 + 0.6 * margins) + 3.4 * support + 2.2 * presence - 3.0,
    )
    reliability = is_tracked * (_RELIABLE_STEP_SECONDS / timeline.compute_mean_steps()).clip(max=1)
    track_log_odds -= prior_log_odds
    track_log_odds *= reliability.astype(np.float32)[rows]
    objects = Objects(
        rows,
        positions,
        predictions.classes[sources],
        predictions.confidences[sources] * is_box,
        is_reported,
        sigmoid(prior_log_odds) * is_box,
        prior_log_odds + track_log_odds,
        changes[sources] * is_box[:, None],
    )
    return objects, is_tracked


def _compute_margins(
    predictions: PredictedBoxes, is_reported: Array, min_confidence: float
) -> Array:
    """Return each box's logit [K], scaled to 0 at `min_confidence` and 1 at the reported median."""
    confidences = predictions.confidences.clip(1e-6, 1 - 1e-6)
    margins = np.log(confidences / (1 - confidences))
    margins -= math.log(min_confidence / (1 - min_confidence))
    if is_reported.any():
        margins /= max(1.0, float(np.median(margins[is_reported])))
    return np.asarray(margins.clip(*_MARGIN_RANGE))


def _measure_changes(
    predictions: PredictedBoxes, positions: Array, times: Array, previous: Array, is_reported: Array
) -> Array:
    """Compare each reported box with its reported neighbours in its track; the inputs are [K].

    Returns [K, 3]: the metres from the interpolated position that acceleration does not explain,
    the mean absolute log ratio of the size that changes most, and the mean class change.
    """
    changes = np.zeros((len(previous), 3), np.float32)
    later = np.flatnonzero((previous >= 0) & is_reported & is_reported[previous])
    middle = previous[later]
    log_sizes = np.log(predictions.values[:, 3:6] + _SIZE_OFFSET).T
    changes[later, 1] = np.max([abs(size[later] - size[middle]) for size in log_sizes], axis=0) / 2
    changes[later, 2] = (predictions.classes[later] != predictions.classes[middle]) / 2
    changes[middle] += changes[later]

    later = later[previous[middle] >= 0]
    middle = previous[later]
    earlier = previous[middle]
    before, after = times[middle] - times[earlier], times[later] - times[middle]
    residuals = [
        axis[middle] - (after * axis[earlier] + before * axis[later]) / (before + after)
        for axis in positions.T
    ]
    changes[middle, 0] = (np.hypot(*residuals) - _MAX_ACCELERATION * before * after / 2).clip(0)
    return changes


def _find_tracked_frames(
    timeline: Timeline, rows: Array, previous: Array, is_strong: Array
) -> Array:
    """Return whether each frame's sequence has several frames, whose boxes do form tracks [N].

    They do not in shuffled frames, or at too low a frame rate. Only the boxes of `is_strong` [K]
    are tested, since false positives are rarely linked.
    """
    sequences = timeline.is_first.cumsum() - 1
    lengths = np.bincount(sequences)
    is_tested = is_strong & ~timeline.is_first[rows]
    is_linked = (previous >= 0) & (rows[previous] == rows - 1)
    box_sequences = sequences[rows[is_tested]]
    counts = np.bincount(box_sequences, minlength=len(lengths))
    linked_counts = np.bincount(box_sequences, is_linked[is_tested], len(lengths))
    is_tracked = linked_counts >= _MIN_LINKED_FRACTION * np.maximum(counts, 1)
    if not timeline.is_assumed:
        is_tracked |= counts < _MIN_TESTED_BOX_COUNT
    return np.asarray((is_tracked & (lengths > 1))[sequences])
