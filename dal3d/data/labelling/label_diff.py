"""Comparison of returned labels with pre-labels, to find the frames that nobody edited."""

import math
from collections.abc import Iterator, Sequence

import numpy as np
import torch

from dal3d.data.boxes import Boxes
from dal3d.data.labelling.manifest import ImportedLabels, ManifestEntry, hash_label_pairs
from dal3d.data.labelling.tools import TOOLS

# Metres and radians. CVAT and KITTI writers keep two decimals, and in KITTI's format the height of
# a centre is the sum of two rounded numbers.
_TOLERANCE = 0.011


def untouched(returned: Sequence[ImportedLabels]) -> set[ImportedLabels]:
    """Return the frames of `returned` that show no edit by an annotator.

    These equal their pre-labels, up to rounding, order and ids, or are empty because the tool saves
    frames that nobody opened; only the user can confirm that such a frame has no objects. Deleting
    every pre-label counts as an edit if the tool is known to have loaded the pre-labels.
    """
    batches_with_prelabels = {
        (frame.batch.name, frame.tool)
        for frame in returned
        if TOOLS[frame.tool].loads_prelabels
        or (frame.boxes and any(_match_boxes(frame.boxes, _get_prelabels(frame.entry))))
    }

    def is_untouched(frame: ImportedLabels) -> bool:
        if frame.label_pairs is not None:
            return hash_label_pairs(frame.label_pairs) == frame.entry.labels_sha256
        if frame.boxes:
            return are_boxes_close(frame.boxes, _get_prelabels(frame.entry))
        if frame.entry.box_names:
            return (frame.batch.name, frame.tool) not in batches_with_prelabels
        return TOOLS[frame.tool].saves_unopened_frames

    return set(filter(is_untouched, returned))


def are_boxes_close(first: Boxes, second: Boxes) -> bool:
    """Test whether `first` and `second` match in any order, within 0.011 m and 0.011 rad."""
    if sorted(first.names) != sorted(second.names):
        return False
    return all(_match_boxes(first, second)) and all(_match_boxes(second, first))


def _get_prelabels(entry: ManifestEntry) -> Boxes:
    return Boxes(torch.tensor(entry.box_values).reshape(-1, 7), entry.box_names)


def _match_boxes(boxes: Boxes, candidates: Boxes) -> Iterator[bool]:
    """Yield, for each of `boxes`, whether one of `candidates` has its class and geometry."""
    values, names = candidates.values.numpy(force=True), np.array(candidates.names, str)
    for name, box in zip(boxes.names, boxes.values.numpy(force=True), strict=True):
        indices = np.flatnonzero(np.abs(values[:, 0] - box[0]) <= _TOLERANCE)
        differences = values[indices[names[indices] == name]] - box
        differences[:, 6] = (differences[:, 6] + math.pi) % math.tau - math.pi
        yield bool((np.abs(differences) <= _TOLERANCE).all(axis=1).any())
