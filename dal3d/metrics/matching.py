"""Greedy matching of objects and detections, for all frames and score thresholds at once."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from dal3d.data.scan import Array


@dataclass(frozen=True)
class OverlapPairs:
    """Overlapping objects and detections. `truth` and `detection` index across all frames."""

    frame: Array
    truth: Array
    detection: Array
    overlap: Array

    def __getitem__(self, selection: Array) -> "OverlapPairs":
        return OverlapPairs(*(column[selection] for column in vars(self).values()))


def find_overlapping_pairs(
    truths: Sequence[Array],
    detections: Sequence[Array],
    overlap: Callable[[Array, Array], Any],
    threshold: float,
) -> OverlapPairs:
    """Find each frame's pairs of `truths` and `detections` with an overlap above `threshold`.

    `overlap` maps one frame's objects [N, D] and detections [M, D] to [N, M].
    """
    empty_indices = np.zeros(0, np.intp)
    parts: list[tuple[Array, ...]] = [(empty_indices, empty_indices, empty_indices, np.zeros(0))]
    first_truth = first_detection = 0
    for frame, (truth, detected) in enumerate(zip(truths, detections, strict=True)):
        if len(truth) and len(detected):
            overlaps = np.asarray(overlap(truth, detected))
            n, m = np.nonzero(overlaps > threshold)
            parts.append(
                (np.full(len(n), frame), n + first_truth, m + first_detection, overlaps[n, m])
            )
        first_truth += len(truth)
        first_detection += len(detected)
    return OverlapPairs(*map(np.concatenate, zip(*parts, strict=True)))


def match_greedily(frame: Array, query: Array, candidate: Array, is_available: Array) -> Array:
    """Match each frame's queries in order, each to its first candidate that is still available.

    The pairs (`query[p]`, `candidate[p]`) are sorted by `frame`, then query, then preference.
    `is_available` is bool [trials, candidates]. Returns bool [trials, pairs]: the matched pairs.
    """
    is_matched = np.zeros((len(is_available), len(query)), bool)
    if len(query) == 0:
        return is_matched
    is_available = is_available.copy()
    starts_query = np.diff(query, prepend=-1) != 0
    query_rank = starts_query.cumsum()
    query_rank -= query_rank[np.searchsorted(frame, frame)]
    # Frames share no candidates, so the k-th queries of all frames are matched together.
    order = query_rank.argsort(kind="stable")
    for pairs in np.split(order, np.bincount(query_rank).cumsum()[:-1]):
        available_pairs = np.where(is_available[:, candidate[pairs]], pairs, len(query))
        choice = np.minimum.reduceat(available_pairs, np.flatnonzero(starts_query[pairs]), axis=1)
        trial, query_index = np.nonzero(choice < len(query))
        is_matched[trial, choice[trial, query_index]] = True
        is_available[trial, candidate[choice[trial, query_index]]] = False
    return is_matched
