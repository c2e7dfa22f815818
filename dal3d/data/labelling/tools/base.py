"""The interface that each annotation tool's format implements."""

from abc import ABC, abstractmethod
from pathlib import Path
from typing import ClassVar, Literal

import numpy as np

from dal3d.data.boxes import Boxes
from dal3d.data.frame import Frame
from dal3d.data.labelling.class_names import ClassNames
from dal3d.data.labelling.manifest import ManifestEntry
from dal3d.data.scan import Array

# Boxes, or label pairs: uint16 [N, 2], each point's class index and instance id.
type Labels = Boxes | Array


class Tool(ABC):
    """The writer and reader of one batch. The constructor rejects `classes` that it cannot store.

    labels: the kind of label that the tool edits.
    scan_file, label_file: a frame's paths in the batch, with {} for its name.
    auxiliary_directories: directories whose files are named like label files, but have no labels.
    saves_unopened_frames: whether the tool writes an empty label file for frames nobody opened.
    loads_prelabels: whether the tool always shows the pre-labels, with no separate upload.
    supports_regions: whether the tool implements `mark_surroundings`.
    """

    labels: ClassVar[Literal["boxes", "points"]]
    scan_file: ClassVar[str]
    label_file: ClassVar[str]
    auxiliary_directories: ClassVar[frozenset[str]] = frozenset()
    saves_unopened_frames: ClassVar[bool] = True
    loads_prelabels: ClassVar[bool] = True
    supports_regions: ClassVar[bool] = False

    def __init__(self, classes: ClassNames) -> None:
        self.classes = classes

    @abstractmethod
    def encode_scan(self, points: Array) -> bytes:
        """Encode float32 [N, 4] `points`, which may contain NaN, as the content of a scan file."""

    def find_hidden_points(self, scan_content: bytes) -> Array:
        """Find the indices of the points in the encoded `scan_content` that the tool hides."""
        return np.empty(0, np.intp)

    def mark_surroundings(self, label_pairs: Array, is_outside: Array) -> Array:
        """Copy `label_pairs`, marking the points `is_outside` [N] as not to be labelled.

        `write_frame` receives the result, and `read_labels` returns marked points as class 0.
        """
        raise NotImplementedError

    @abstractmethod
    def write_frame(
        self, root: Path, entry: ManifestEntry, frame: Frame, labels: Labels | None
    ) -> ManifestEntry:
        """Write the pre-labels `labels` and any other files of `frame` under `root`.

        Return `entry`, with any further fields that `read_labels` needs.
        """

    @abstractmethod
    def write_shared_files(self, root: Path) -> None:
        """Write the files that all frames share under `root`, after the last frame."""

    @abstractmethod
    def read_labels(self, path: Path, entry: ManifestEntry) -> Labels | None:
        """Read the label file `path` of `entry`; None for a placeholder. Errors name `path`."""
