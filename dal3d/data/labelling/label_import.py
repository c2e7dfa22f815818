"""Import of a return: the label files that an annotation tool saved for exported batches."""

import os
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path

from dal3d.common.paths import PathLike
from dal3d.data.boxes import Boxes
from dal3d.data.label_files.cvat_kitti_raw import (
    FRAME_LIST_FILE,
    TRACKLET_FILE,
    read_kitti_raw_export,
)
from dal3d.data.labelling.archive import ReturnedFile, extract_files, list_files
from dal3d.data.labelling.class_names import ClassNames
from dal3d.data.labelling.manifest import Batch, ImportedLabels, ManifestEntry
from dal3d.data.labelling.tools import get_tool_class
from dal3d.data.labelling.tools.base import Labels, Tool
from dal3d.data.labelling.validation import replace_error_message, validate_boxes
from dal3d.data.limits import MAX_TEXT_BYTES

MAX_LABEL_FILE_BYTES = 32 << 20
MAX_TOTAL_TEXT_BYTES = 2 << 30
_EXPORTED_NAME = re.compile(r"_\d{6}_[0-9a-f]{8}")
_METADATA_STEMS = {"readme", "notes", "classes", "_classes", "manifest", "meta"}
# Suffixes under which editors and spreadsheets save a converted copy of a label file.
_COPY_SUFFIXES = {".txt", ".rtf", ".csv", ".tsv", ".xls", ".xlsx", ".ods", ".numbers", ".docx"}


@dataclass(frozen=True)
class _ExportedFrame:
    batch: Batch
    entry: ManifestEntry
    tool: Tool


def read_return(
    path: PathLike,
    batches: Batch | Iterable[Batch],
    renames: Mapping[str, str] | None = None,
) -> list[ImportedLabels]:
    """Read the labels of each returned frame, in the order of `batches` and their frames.

    path: a zip, a label file, or a directory at any level above the label files. It is only read.
    batches: every batch that the return may belong to, of any tools. A frame that was exported in
        two of them can be returned for each; `ImportedLabels.batch` says which.
    renames: maps returned class names to the batch's, such as {"Bus": "Truck"}.

    CVAT's "Kitti Raw" export is accepted for any batch of boxes.
    A frame with no label file, or with a point label file of zeros, is omitted. Call `untouched`
    to find the frames that nobody edited. An invalid file, or a frame that is not in `batches`,
    raises a ValueError that names the file, so a return is read entirely or not at all. For a
    class name that is not in `batches`, that error is an UnknownClassError.
    """
    path = Path(path)
    frames = _index_frames([batches] if isinstance(batches, Batch) else batches, renames)
    files = list_files(path)
    label_files, required_files = _match_files(files, frames)
    kitti_raw_files = _find_kitti_raw_files(files)
    if not (label_files or kitti_raw_files):
        patterns = {frame.tool.label_file.format("NAME") for frame in frames.values()}
        raise ValueError(
            f"{path}: contains no label files; expected a directory or a zip with "
            f"{' or '.join(sorted(patterns))}, or CVAT's {TRACKLET_FILE} with its "
            f"{FRAME_LIST_FILE}. Check the format that the tool exported, and pass a zip by its "
            "own path"
        )
    text_bytes = sum(
        _check_file_size(file, frames[file.path.name.lower()]) for file in required_files
    ) + sum(_check_text_size(file, MAX_TEXT_BYTES) for file in kitti_raw_files)
    if text_bytes > MAX_TOTAL_TEXT_BYTES:
        raise ValueError(
            f"{path}: its label files exceed the limit of {MAX_TOTAL_TEXT_BYTES >> 30} GiB"
        )
    results: dict[str, ImportedLabels] = {}
    with extract_files(path, [*required_files, *kitti_raw_files]) as local_paths:
        for file_name, frame in frames.items():
            if file := label_files.get(file_name):
                labels = frame.tool.read_labels(local_paths[file], frame.entry)
                if labels is not None:
                    results[file_name] = _build_result(frame, frame.batch.tool, file, labels)
        for file in kitti_raw_files:
            if file.path.name == TRACKLET_FILE:
                _import_kitti_raw(file, local_paths[file], frames, results)
    return [results[file_name] for file_name in frames if file_name in results]


def _index_frames(
    batches: Iterable[Batch], renames: Mapping[str, str] | None
) -> dict[str, _ExportedFrame]:
    """Index the frames of `batches` by the names of their label files."""
    frames: dict[str, _ExportedFrame] = {}
    for batch in batches:
        tool = get_tool_class(batch.tool)(ClassNames(batch.class_names, renames))
        for entry in batch.frames:
            file_name = tool.label_file.format(entry.name).rpartition("/")[2]
            if frames.setdefault(file_name, _ExportedFrame(batch, entry, tool)).entry != entry:
                raise ValueError(f"batches must have distinct names, got {batch.name!r} twice")
    if not frames:
        raise ValueError("batches must contain an exported frame, got none")
    return frames


def _match_files(
    files: list[ReturnedFile], frames: dict[str, _ExportedFrame]
) -> tuple[dict[str, ReturnedFile], list[ReturnedFile]]:
    """Find the label files in `files`, keyed as `frames`, and all files needed to read them."""
    tools = {type(frame.tool) for frame in frames.values()}
    file_name_by_stem = {frame.entry.name: file_name for file_name, frame in frames.items()}
    label_files: dict[str, ReturnedFile] = {}
    required_files = []
    for file in files:
        if (file_name := file.path.name.lower()) not in frames:
            expected_name = file_name_by_stem.get(file_name.split(".")[0])
            if expected_name and any(_is_converted_copy(file, tool) for tool in tools):
                raise ValueError(
                    f"{file.path}: was saved as another file type; save it as plain text "
                    f"named {expected_name}, or remove it from the return"
                )
            if any(_is_label_file(file, tool) for tool in tools):
                raise ValueError(
                    f"{file.path}: unknown frame; expected an exported name, such as "
                    f"{next(reversed(frames))}. It was renamed, or is from another batch"
                )
            continue
        required_files.append(file)
        is_auxiliary = _is_auxiliary(file, type(frames[file_name].tool))
        if not is_auxiliary and label_files.setdefault(file_name, file) != file:
            raise ValueError(
                f"{file.path}: its frame is also in {label_files[file_name].path}; pass only one"
            )
    return label_files, required_files


def _find_kitti_raw_files(files: list[ReturnedFile]) -> list[ReturnedFile]:
    """Select the tracklet file and the frame list of each CVAT "Kitti Raw" export in `files`.

    A tracklet file with no frame list belongs to KITTI's own raw data, and is not a return.
    """
    names = TRACKLET_FILE, FRAME_LIST_FILE
    candidates = [file for file in files if file.path.name in names]
    paths = {file.path for file in candidates}
    return [file for file in candidates if paths.issuperset(map(file.path.with_name, names))]


def _import_kitti_raw(
    file: ReturnedFile,
    local_path: Path,
    frames: dict[str, _ExportedFrame],
    results: dict[str, ImportedLabels],
) -> None:
    """Add the frames of the tracklet `file` to `results`, which is keyed as `frames`."""
    file_name_by_stem = {frame.entry.name: file_name for file_name, frame in frames.items()}
    for name, boxes in read_kitti_raw_export(local_path).items():
        if (file_name := file_name_by_stem.get(name)) is None:
            raise ValueError(
                f"{file.path.with_name(FRAME_LIST_FILE)}: unknown frame {name[:80]!r}; expected "
                f"an exported name, such as {next(reversed(file_name_by_stem))}. It was renamed, "
                "or is from another batch"
            )
        if frames[file_name].tool.labels != "boxes":
            raise ValueError(f"{file.path}: has boxes, but {name} was exported for point labels")
        if file_name in results:
            raise ValueError(
                f"{file.path}: its frame {name} is also in {results[file_name].file}; pass only one"
            )
        results[file_name] = _build_result(frames[file_name], "cvat", file, boxes)


def _is_auxiliary(file: ReturnedFile, tool: type[Tool]) -> bool:
    """Test whether `file` is under a directory such as `calib`, and not in a label directory."""
    names = (name.lower() for name in file.directories)
    is_under_auxiliary = not tool.auxiliary_directories.isdisjoint(names)
    return is_under_auxiliary and not _is_in_label_directory(file, tool)


def _is_in_label_directory(file: ReturnedFile, tool: type[Tool]) -> bool:
    return file.directories[-1].lower() == tool.label_file.split("/")[-2]


def _is_converted_copy(file: ReturnedFile, tool: type[Tool]) -> bool:
    return file.path.suffix.lower() in _COPY_SUFFIXES and _is_in_label_directory(file, tool)


def _is_label_file(file: ReturnedFile, tool: type[Tool]) -> bool:
    """Test whether a `file` of unknown name has labels, which must not be skipped silently."""
    name, suffix = file.path.name.lower(), tool.label_file.partition("{}")[2]
    # A copy of NAME.pcd.json is named "NAME.pcd (1).json", so only the last suffix is compared.
    if Path(name).suffix != Path(f"name{suffix}").suffix or _is_auxiliary(file, tool):
        return False
    if _is_in_label_directory(file, tool):
        return name.partition(".")[0] not in _METADATA_STEMS
    return bool(_EXPORTED_NAME.search(name))


def _check_file_size(file: ReturnedFile, frame: _ExportedFrame) -> int:
    """Check the size of `file` before it is read or extracted; return its bytes of text."""
    size, point_count = file.size, frame.entry.points
    if frame.tool.labels == "points":
        if size != 4 * point_count:
            raise ValueError(
                f"{file.path}: wrong point count: expected {point_count} labels "
                f"({4 * point_count} bytes) for {frame.entry.id}, got {size / 4:.12g}; "
                "it is truncated, or its scan changed"
            )
        return 0
    return _check_text_size(file, MAX_LABEL_FILE_BYTES)


def _check_text_size(file: ReturnedFile, max_bytes: int) -> int:
    if (size := file.size) > max_bytes:
        raise ValueError(f"{file.path}: larger than the limit of {max_bytes >> 20} MiB")
    return size


def _build_result(
    frame: _ExportedFrame, tool: str, file: ReturnedFile, labels: Labels
) -> ImportedLabels:
    imported = ImportedLabels(frame.batch, frame.entry, tool, os.fspath(file.path))
    if not isinstance(labels, Boxes):
        return replace(imported, label_pairs=labels)
    try:
        boxes = validate_boxes(labels, frame.tool.classes)
    except ValueError as error:
        message = f"{file.path}: {error} (frame {frame.entry.id})"
        raise replace_error_message(error, message) from error
    tracks = None if frame.entry.clip is None else boxes.tracks
    return replace(imported, boxes=replace(boxes, scores=None, tracks=tracks))
