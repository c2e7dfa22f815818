"""Imported labels. Each version is one immutable, content-addressed file."""

import hashlib
import zipfile
import zlib
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from dal3d.common.atomic_io import write_atomically
from dal3d.common.hashing import compute_digest
from dal3d.data import AnnotatedFrame, Annotation, Boxes, Frame, LabelOrigin, Scan
from dal3d.data.file_cache import cache_by_file_version
from dal3d.data.labelling import ManifestEntry
from dal3d.data.labelling.sent_labels import from_label_pairs, to_label_pairs
from dal3d.data.labelling.tools.base import Tool
from dal3d.data.scan import Array


def compute_version(annotation: Annotation) -> str:
    if (boxes := annotation.boxes) is not None:
        return compute_digest([*boxes.names, *_get_tensors(boxes).values()])
    arrays = _to_point_arrays(annotation)
    arrays["pairs"] = arrays["pairs"].view(np.int16)
    return compute_digest(map(torch.from_numpy, arrays.values()))


def compute_fingerprints(frames: Sequence[Frame]) -> list[str]:
    with ThreadPoolExecutor(torch.get_num_threads()) as executor:
        return list(executor.map(lambda frame: frame.scan_ref.compute_fingerprint(), frames))


def get_labels_path(campaign_directory: Path, version: str) -> Path:
    return campaign_directory / "labels" / f"{version}.npz"


def save_annotation(annotation: Annotation, path: Path) -> None:
    arrays: dict[str, Any]
    if (boxes := annotation.boxes) is None:
        arrays = _to_point_arrays(annotation)
    else:
        arrays = {name: tensor.numpy() for name, tensor in _get_tensors(boxes).items()}
        arrays["names"] = np.array(boxes.names, str)
    with write_atomically(path) as temporary_path, temporary_path.open("wb") as file:
        np.savez_compressed(file, **arrays)


def load_arrays(path: Path) -> dict[str, Array]:
    try:
        with np.load(path, allow_pickle=False) as file:
            return dict(file)
    except (ValueError, EOFError, zipfile.BadZipFile, zlib.error) as error:
        raise ValueError(f"{path}: the label file is corrupt; restore it") from error


@cache_by_file_version  # Every round is evaluated on the same test labels.
def load_annotation(path: Path) -> Annotation:
    """Read the label file `path`. The result is shared, and must not be modified."""
    arrays = load_arrays(path)
    if "pairs" not in arrays:
        values, names = arrays.pop("values"), tuple(arrays.pop("names").tolist())
        return Annotation.from_boxes(Boxes.from_arrays(values, names, **arrays))
    annotation = from_label_pairs(arrays["pairs"])
    if "origins" in arrays:
        return replace(annotation, origins=torch.from_numpy(arrays["origins"]))
    return annotation


def _to_point_arrays(annotation: Annotation) -> dict[str, Array]:
    """Return "pairs", and "origins" unless a person labelled all points, as in format version 1."""
    arrays = {"pairs": to_label_pairs(annotation)}
    if annotation.count_points(LabelOrigin.PERSON) < len(annotation.origins):
        arrays["origins"] = annotation.origins.numpy()
    return arrays


def _get_tensors(boxes: Boxes) -> dict[str, Tensor]:
    return {name: value for name, value in vars(boxes).items() if isinstance(value, Tensor)}


def make_changed_scan_error(frame: Frame) -> ValueError:
    return ValueError(
        f"{frame.scan_ref}: is not the scan that was labelled, as its content has changed; restore "
        f"it (were the files renumbered?), or reject the frame {frame.id!r}"
    )


def is_exported_scan(frame: Frame, entry: ManifestEntry, tool: Tool) -> bool:
    """Return whether the scan of `frame` is the one that `tool` exported as `entry`."""
    scan = frame.scan
    points = scan.points.numpy()
    # Format version 1 exported zeros for an intensity field whose name it did not know.
    without_intensity = np.pad(points[:, :3], ((0, 0), (0, 1)))
    digests = (hashlib.sha256(tool.encode_scan(p)).hexdigest() for p in (points, without_intensity))
    return tuple(scan.origin.tolist()) == entry.origin and entry.sha256 in digests


@dataclass(frozen=True, kw_only=True)
class LabelledFrame(AnnotatedFrame):
    """A frame with stored labels. Every read of the scan checks that it has `fingerprint`."""

    fingerprint: str

    @property
    def scan(self) -> Scan:
        self.verify_scan()
        return super().scan

    def verify_scan(self) -> None:
        if self.fingerprint != self.scan_ref.compute_fingerprint():
            raise make_changed_scan_error(self)


@dataclass(frozen=True)
class AnnotationFile:
    """Loads the annotation at `path` when called. Unlike a partial, it compares by value."""

    path: Path

    def __call__(self) -> Annotation:
        return load_annotation(self.path)
