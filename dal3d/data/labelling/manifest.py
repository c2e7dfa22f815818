"""The manifest of an exported batch, and the labels imported for one of its frames."""

import dataclasses
import hashlib
import json
from dataclasses import dataclass, field
from typing import Any, Self

import torch

from dal3d.common.paths import check_format_version
from dal3d.data.annotation import Annotation
from dal3d.data.boxes import Boxes
from dal3d.data.labelling.sent_labels import SentLabels, from_label_pairs
from dal3d.data.scan import Array

FORMAT_VERSION = 2


@dataclass(frozen=True)
class ManifestEntry:
    """One frame of a batch. The field names are the keys of stored manifests.

    id: the frame's id.
    name: the stem of its files: the batch name, the frame's index and a prefix of `sha256`.
    scan: the POSIX path of the exported scan, relative to the batch directory.
    sha256: the digest of that file.
    points: the frame's point count.
    origin: the frame's origin; add it to a box centre to get the source file's coordinates.
    to_camera: for KITTI's format, the row-major [3, 4] LiDAR-to-camera transform of its labels.
    box_names, box_values: the classes [K] and values [K, 7] of box pre-labels.
    labels_sha256: the digest of point pre-labels.
    clip: the index of the frame's clip in the batch; None for a frame on its own.
    regions: the ids of the regions to label; none for a whole frame.
    sent: the encoded `SentLabels`; empty for boxes, and for a whole frame without pre-labels.
    """

    id: str
    name: str
    scan: str
    sha256: str
    points: int
    origin: tuple[float, ...]
    to_camera: tuple[float, ...] = ()
    box_names: tuple[str, ...] = ()
    box_values: tuple[tuple[float, ...], ...] = ()
    labels_sha256: str = ""
    clip: int | None = None
    regions: tuple[str, ...] = ()
    sent: str = field(default="", repr=False)

    def decode_sent_labels(self) -> SentLabels:
        return SentLabels.decode(self.sent, self.points)


@dataclass(frozen=True)
class Batch:
    """The manifest from `write_batch`. `read_return` needs it, but not the exported files."""

    tool: str
    name: str
    class_names: tuple[str, ...]
    frames: tuple[ManifestEntry, ...]

    def to_json(self) -> str:
        """Serialise the manifest, with its format version."""
        return json.dumps({"version": FORMAT_VERSION} | dataclasses.asdict(self))

    @classmethod
    def from_json(cls, text: str) -> Self:
        """Parse the `text` that `to_json` returned."""
        try:
            record = json.loads(text)
            check_format_version("the batch", record["version"], FORMAT_VERSION)
            entries = tuple(
                ManifestEntry(**{key: _convert_lists(value) for key, value in frame.items()})
                for frame in record["frames"]
            )
            return cls(record["tool"], record["name"], tuple(record["class_names"]), entries)
        except (KeyError, TypeError, AttributeError) as error:
            raise ValueError(f"text must be the output of Batch.to_json ({error!r})") from error


def hash_label_pairs(label_pairs: Array) -> str:
    """Compute the `labels_sha256` of a manifest entry from uint16 [N, 2] `label_pairs`."""
    return hashlib.sha256(label_pairs.tobytes()).hexdigest()


def _convert_lists(value: Any) -> Any:
    """Convert the nested lists in `value` to tuples."""
    return tuple(map(_convert_lists, value)) if isinstance(value, list) else value


@dataclass(frozen=True, eq=False)
class ImportedLabels:
    """One frame's returned labels, under the attribute names of `Frame`.

    tool: the tool that saved the labels; not `batch.tool` if CVAT exported another tool's batch.
    file: the label file's path, for messages; a zip member is appended to the zip's path.
    boxes: with the batch's canonical class names and no scores; empty for a frame with no objects.
        In a clip, `tracks` has the ids that link boxes within it, and -1 for a box without one.
    label_pairs: uint16 [N, 2], each point's class index and instance id.
    """

    batch: Batch = field(repr=False)
    entry: ManifestEntry
    tool: str
    file: str
    boxes: Boxes | None = None
    label_pairs: Array | None = None

    @property
    def id(self) -> str:
        return self.entry.id

    @property
    def annotation(self) -> Annotation:
        """The annotator's work, provided that the frame is not `untouched`.

        Of a scan that was sent for regions, it covers those that are finished, and the points
        that were labelled outside them.
        """
        if self.label_pairs is None:
            assert self.boxes is not None
            return Annotation.from_boxes(self.boxes)
        returned = from_label_pairs(self.label_pairs)
        if not self.entry.regions:
            return returned
        sent = self.entry.decode_sent_labels()
        return sent.extract_work(returned, sent.find_finished_regions(returned))

    @property
    def point_labels(self) -> torch.Tensor | None:
        """int64 [N] indices into `batch.class_names`; 0 if unlabelled, and -1 if not covered."""
        return self.annotation.point_labels

    @property
    def point_instances(self) -> torch.Tensor | None:
        """int64 [N] instance ids; 0 for no instance."""
        return self.annotation.point_instances
