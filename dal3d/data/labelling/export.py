"""Export of frames and pre-labels to a directory that an annotation tool opens."""

import hashlib
import re
import secrets
from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch

from dal3d.common.atomic_io import create_directory_atomically
from dal3d.common.paths import PathLike, create_parent_directories
from dal3d.data.annotation import Annotation, LabelOrigin
from dal3d.data.boxes import Boxes
from dal3d.data.frame import Frame
from dal3d.data.labelling.class_names import ClassNames
from dal3d.data.labelling.manifest import Batch, ManifestEntry, hash_label_pairs
from dal3d.data.labelling.sent_labels import (
    SentLabels,
    compute_region_indices,
    from_label_pairs,
    to_label_pairs,
)
from dal3d.data.labelling.tools import get_tool_class, validate_region_support
from dal3d.data.labelling.tools.base import Labels, Tool
from dal3d.data.labelling.validation import validate_boxes
from dal3d.data.region import Region
from dal3d.data.scan import Array

type Prelabels = Annotation | Boxes | torch.Tensor | Array | None

MAX_FRAMES = 100_000
# No dots, at which point_labeler truncates a name; lower case, for case-insensitive file systems.
_BATCH_NAME = re.compile(r"[a-z0-9][a-z0-9-]{0,63}")
# Metres. CVAT rounds a shorter side to 0.
_MIN_SIDE = 0.01


def write_batch(
    tool: str,
    output_directory: PathLike,
    frames: Sequence[Frame],
    class_names: Sequence[str],
    prelabels: Iterable[Prelabels] | None = None,
    *,
    name: str | None = None,
    clips: Iterable[Sequence[str]] = (),
    regions: Iterable[Region | str] = (),
) -> Batch:
    """Export `frames` for `tool`, a key of `TOOLS`; return the manifest that `read_return` needs.

    output_directory: new or empty. It is created atomically, by one rename. A killed process
        leaves only a hidden directory beside it, which the next call removes.
    class_names: for point labels, the first is the class of unlabelled points, such as "ignored".
    prelabels: one item per frame, consumed lazily: `Boxes` in the coordinates of `frame.points`,
        or each point's index into `class_names` [N], or an `Annotation`, or None.
    name: the prefix of each file name, of lower-case letters, digits and hyphens; random by
        default. It must be unique among batches. Equal names and frames give equal file names.
    clips: the frame ids of each clip, which are adjacent in `frames` and in time order. Tracks are
        exported and imported within a clip, and nowhere else.
    regions: the columns to label, or their ids. The rest of their scans is marked as surroundings.
        A frame with no region is labelled whole.
    """
    name = f"batch-{secrets.token_hex(4)}" if name is None else name
    if not _BATCH_NAME.fullmatch(name):
        raise ValueError(f"name must be up to 64 of a-z, 0-9 and '-', like round-3; got {name!r}")
    if not 0 < len(frames) <= MAX_FRAMES:
        raise ValueError(f"frames must contain 1 to {MAX_FRAMES:,} frames, got {len(frames):,}")
    writer = get_tool_class(tool)(ClassNames(class_names))
    prelabel_iterator = iter([None] * len(frames) if prelabels is None else prelabels)
    clip_indices = _index_clips([frame.id for frame in frames], clips)
    regions_by_frame = _group_regions(tool, [frame.id for frame in frames], regions)
    entries: dict[str, ManifestEntry] = {}
    with create_directory_atomically(output_directory) as root:
        for index, (frame, labels) in enumerate(zip(frames, prelabel_iterator, strict=False)):
            if frame.id in entries:
                raise ValueError(f"frames must have distinct ids, got {frame.id!r} twice")
            prefix, clip = f"{name}_{index:06}", clip_indices.get(frame.id)
            entries[frame.id] = _export_frame(
                writer, root, prefix, frame, labels, clip, regions_by_frame[frame.id]
            )
        if len(entries) < len(frames) or any(True for _ in prelabel_iterator):
            raise ValueError(
                f"prelabels must have an item, or None, for each of the {len(frames)} frames, "
                f"got {len(entries) if len(entries) < len(frames) else 'more'}"
            )
        writer.write_shared_files(root)
    return Batch(tool, name, writer.classes.names, tuple(entries.values()))


def _index_clips(frame_ids: list[str], clips: Iterable[Sequence[str]]) -> dict[str, int]:
    """Map each frame id in `clips` to its clip's index, checking its order against `frame_ids`."""
    positions = {frame_id: position for position, frame_id in enumerate(frame_ids)}
    clip_indices: dict[str, int] = {}
    for index, clip in enumerate(map(list, clips)):
        start = positions.get(clip[0], 0) if clip else 0
        if frame_ids[start : start + len(clip)] != clip or clip_indices.keys() & clip:
            raise ValueError(f"clips must be disjoint runs of adjacent frames, got {clip[:8]}")
        clip_indices |= dict.fromkeys(clip, index)
    return clip_indices


def _group_regions(
    tool: str, frame_ids: list[str], regions: Iterable[Region | str]
) -> dict[str, list[Region]]:
    """Return the distinct `regions` of each of `frame_ids`, checking that `tool` can take them."""
    groups: dict[str, list[Region]] = {frame_id: [] for frame_id in frame_ids}
    for region in dict.fromkeys(Region.parse_id(r) if isinstance(r, str) else r for r in regions):
        validate_region_support(tool)
        if region.size is None or region.frame_id not in groups:
            raise ValueError(
                f"regions must be columns of frames, such as '{frame_ids[0]}@2m:3:-4', "
                f"got {region.id!r}"
            )
        groups[str(region.frame_id)].append(region)
    return groups


def _export_frame(
    writer: Tool,
    root: Path,
    prefix: str,
    frame: Frame,
    prelabels: Prelabels,
    clip: int | None,
    regions: list[Region],
) -> ManifestEntry:
    scan = frame.scan
    points = scan.points.numpy()
    try:
        labels = _convert_prelabels(writer, prelabels, len(points))
    except (TypeError, ValueError) as error:
        raise type(error)(f"prelabels of {frame.id}: {error}") from error
    content = writer.encode_scan(points)
    if isinstance(labels, np.ndarray):
        # Nobody can check the pre-label of a hidden point, so it must not return as a label.
        labels[writer.find_hidden_points(content)] = 0
    checksum = hashlib.sha256(content).hexdigest()
    # The checksum ties a label file to its scan, even if two batches have the same name.
    name = f"{prefix}_{checksum[:8]}"
    scan_file = writer.scan_file.format(name)
    create_parent_directories(root / scan_file).write_bytes(content)
    origin = tuple(scan.origin.tolist())
    entry = ManifestEntry(frame.id, name, scan_file, checksum, len(points), origin, clip=clip)
    if isinstance(labels, Boxes):
        values = tuple(map(tuple, labels.values.tolist()))
        entry = replace(entry, box_names=labels.names, box_values=values)
    elif labels is not None or regions:
        labels = np.zeros((len(points), 2), "<u2") if labels is None else labels
        indices, sent_pairs = torch.zeros(len(points), dtype=torch.int32), labels
        if regions:
            indices = compute_region_indices(regions, scan.points)
            is_outside = (indices < 0).numpy()
            sent_pairs = labels * ~is_outside[:, None]
            labels = writer.mark_surroundings(labels, is_outside)
        entry = replace(
            entry,
            labels_sha256=hash_label_pairs(sent_pairs),
            regions=tuple(region.id for region in regions),
            sent=SentLabels(from_label_pairs(sent_pairs, LabelOrigin.PRELABEL), indices).encode(),
        )
    return writer.write_frame(root, entry, frame, labels)


def _convert_prelabels(writer: Tool, prelabels: Prelabels, point_count: int) -> Labels | None:
    if prelabels is None:
        return None
    if isinstance(prelabels, Annotation):
        values = prelabels.classes if prelabels.boxes is None else prelabels.boxes
        labels = _convert_prelabels(writer, values, point_count)
        return labels if isinstance(labels, Boxes) else to_label_pairs(prelabels)
    if isinstance(prelabels, Boxes) and writer.labels == "boxes":
        return _convert_boxes(prelabels, writer.classes)
    if isinstance(prelabels, torch.Tensor | np.ndarray) and writer.labels == "points":
        indices = prelabels.numpy(force=True) if isinstance(prelabels, torch.Tensor) else prelabels
        return _convert_class_indices(indices, point_count, len(writer.classes.names))
    expected = "Boxes" if writer.labels == "boxes" else "a tensor of class indices"
    raise TypeError(
        f"this tool labels {writer.labels}: expected {expected}, got {type(prelabels).__name__}"
    )


def _convert_boxes(boxes: Boxes, classes: ClassNames) -> Boxes:
    if boxes.values.shape != (len(boxes), 7):
        raise ValueError(f"expected values of [{len(boxes)}, 7], got {list(boxes.values.shape)}")
    values, scores = boxes.values.detach().to("cpu", torch.float32, copy=True), boxes.scores
    sides = values[:, 3:6]
    sides[(sides >= 0) & (sides < _MIN_SIDE)] = _MIN_SIDE
    if scores is not None and not (scores.shape == (len(boxes),) and scores.isfinite().all()):
        raise ValueError(f"expected {len(boxes)} finite scores, got {scores}")
    tracks = None if boxes.tracks is None else boxes.tracks.cpu()
    if tracks is not None and tracks.shape != (len(boxes),):
        raise ValueError(f"expected {len(boxes)} track ids, got {list(tracks.shape)}")
    return validate_boxes(Boxes(values, boxes.names, scores=scores, tracks=tracks), classes)


def _convert_class_indices(indices: Array, point_count: int, class_count: int) -> Array:
    if indices.dtype.kind not in "iu" or indices.shape != (point_count,):
        actual = f"{indices.dtype} {list(indices.shape)}"
        raise ValueError(f"expected an integer for each of {point_count} points, got {actual}")
    if indices.min(initial=0) < 0 or indices.max(initial=0) >= class_count:
        actual = f"{indices.min()} to {indices.max()}"
        raise ValueError(f"expected indices into class_names, 0 to {class_count - 1}, got {actual}")
    label_pairs = np.zeros((point_count, 2), "<u2")
    label_pairs[:, 0] = indices
    return label_pairs
