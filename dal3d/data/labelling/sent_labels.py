"""What an annotator was sent of one scan. Comparing a return with it finds the person's work."""

import base64
import zlib
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
import torch
from torch import Tensor

from dal3d.data.annotation import Annotation, LabelOrigin
from dal3d.data.region import Region, compute_region_mask
from dal3d.data.scan import Array

# Distant regions stay blank, since a few points show no class. With SemanticKITTI's labels, that is
# a third of randomly picked regions, and up to a tenth of a scan's sent points.
_MAX_BLANK_SHARE = 0.2


@dataclass(frozen=True, eq=False)
class SentLabels:
    """The content of an exported point label file.

    prelabels: the labels that it showed. They are 0 outside the regions.
    region_indices: int32 [N], each point's index among the sent regions, or -1. A whole scan is
        one region.
    """

    prelabels: Annotation
    region_indices: Tensor

    def encode(self) -> str:
        """Compress both fields into the text of `ManifestEntry.sent`."""
        packed_labels = to_label_pairs(self.prelabels).view("<i4")[:, 0]
        content = np.stack([packed_labels, self.region_indices.numpy()], dtype="<i4")
        return base64.b64encode(zlib.compress(content, level=1)).decode()

    @classmethod
    def decode(cls, text: str, point_count: int) -> Self:
        """Invert `encode`. An empty `text` is a whole scan of `point_count` blank points."""
        content = zlib.decompress(base64.b64decode(text)) if text else bytes(8 * point_count)
        packed_labels, indices = np.frombuffer(content, "<i4").reshape(2, point_count).copy()
        label_pairs = packed_labels.view("<u2").reshape(-1, 2)
        return cls(from_label_pairs(label_pairs, LabelOrigin.PRELABEL), torch.from_numpy(indices))

    def find_finished_regions(self, returned: Annotation) -> list[int]:
        """Return the indices of the regions in which `returned` gives any point a class.

        If those hold all but `_MAX_BLANK_SHARE` of the sent points, the others are finished too.
        """
        sent_indices = self.region_indices[is_inside := self.region_indices >= 0]
        indices = sent_indices[find_classified_points(returned)[is_inside]].unique()
        blank_count = len(sent_indices) - int(torch.isin(sent_indices, indices).count_nonzero())
        is_complete = blank_count <= _MAX_BLANK_SHARE * len(sent_indices)
        return list((sent_indices.unique() if is_complete else indices).tolist())

    def compute_mask(self, indices: Sequence[int]) -> Tensor:
        """Return which points are in the regions `indices`, as bool [N]."""
        return torch.from_numpy(np.isin(self.region_indices.numpy(), indices))

    def count_region_labels(self, labels: Annotation, region_count: int) -> list[tuple[int, int]]:
        """Return each region's number of points, and of classes other than 0 in `labels`."""
        is_inside = self.region_indices >= 0
        indices, classes = self.region_indices[is_inside].long(), _get_columns(labels)[0][is_inside]
        segments = (indices << 16 | classes)[classes > 0].unique() >> 16
        counts = (rows.bincount(minlength=region_count).tolist() for rows in (indices, segments))
        return list(zip(*counts, strict=True))

    def extract_work(self, returned: Annotation, indices: Sequence[int]) -> Annotation:
        """Restrict `returned` to the regions `indices`, and the points that got a new class."""
        is_changed = find_differences(returned, self.prelabels) & find_classified_points(returned)
        return returned.restrict(self.compute_mask(indices) | is_changed)


def compute_region_indices(regions: Sequence[Region], points: Tensor) -> Tensor:
    """Return the index in `regions` of each of `points` [N, 2 or more], or -1, as int32 [N]."""
    indices = torch.full([len(points)], -1, dtype=torch.int32)
    rows = compute_region_mask(regions, points).nonzero()[:, 0]
    inner_points = points[rows, :2]
    for index, region in enumerate(regions):
        indices[rows[region.contains(inner_points)]] = index
    return indices


def from_label_pairs(label_pairs: Array, origin: LabelOrigin = LabelOrigin.PERSON) -> Annotation:
    """Convert uint16 [N, 2] `label_pairs`, each a class index and an instance id."""
    classes, instances = label_pairs[:, 0].astype(np.int16), label_pairs[:, 1].astype(np.int32)
    origins = torch.full([len(label_pairs)], origin, dtype=torch.uint8)
    return Annotation(origins, torch.from_numpy(classes), torch.from_numpy(instances))


def to_label_pairs(annotation: Annotation) -> Array:
    """Return the class indices and instance ids of `annotation`, as uint16 [N, 2]."""
    columns = [column.numpy() for column in _get_columns(annotation)]
    return np.stack(columns, axis=1, dtype="<u2", casting="unsafe")


def find_classified_points(annotation: Annotation) -> Tensor:
    """Return the points whose class is not 0, which means unlabelled, as bool [N]."""
    return _get_columns(annotation)[0] > 0


def find_differences(first: Annotation, second: Annotation) -> Tensor:
    """Return the points whose class or instance differs between `first` and `second`."""
    classes, instances = map(torch.ne, _get_columns(first), _get_columns(second))
    return classes | instances


def _get_columns(annotation: Annotation) -> tuple[Tensor, Tensor]:
    if annotation.classes is None or annotation.instances is None:
        raise TypeError("expected an annotation with point labels, got boxes")
    return annotation.classes, annotation.instances
