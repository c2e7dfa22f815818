"""`Scores`, the result of `score_pool`, and functions that combine several."""

import math
import warnings
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Self

import torch
import torch.nn.functional as F
from torch import Tensor

from dal3d.common.paths import PathLike
from dal3d.data.region import Region
from dal3d.scoring.frame_ids import FrameId, validate_unique_ids
from dal3d.scoring.results.csv_format import is_csv_path, read_csv, write_csv
from dal3d.scoring.results.frame_metadata import FrameMetadata
from dal3d.scoring.results.region_ids import RegionIds
from dal3d.scoring.results.safetensors_format import (
    RegionTable,
    read_safetensors,
    write_safetensors,
)

# The tensors that have a row for each id, and their remaining axes.
_COLUMN_AXES = {
    "values": (),
    "positions": (),
    "embedding": ("K",),
    "histogram": ("C",),
    "box_count": (),
    "box_histogram": ("C",),
    "class_scores": ("C",),
    "detections": ("K", 9),
    "probabilities": ("T", "C"),
    "times": (),
    "poses": (4, 4),
    "pass_counts": (),
    "point_counts": (),
}


@dataclass(frozen=True, eq=False, repr=False)
class Scores:
    """The N scored frames, in pool order. All tensors are on the CPU.

    Region scores have a row for each of N regions instead, sorted by frame and grid cell. They have
    `values`, `components`, `histogram` (int16, or int32 if a count needs it), `embedding` (float16,
    at most 16 wide) and `point_counts`; all that describes whole frames is in `frames`.

    Attributes:
        ids: Frame names where the pool has them, else positions. For regions, `RegionIds`.
        values: [N]; higher means annotate first.
        positions: [N]; each frame's index in the pool.
        components: Each score that `values` combines, unscaled, [N].
        embedding: [N, K].
        histogram: [N, C]; the number of valid cells predicted as each class.
        box_count: [N]; the number of confident boxes after NMS.
        box_histogram: [N, C]; those boxes by class, each split by its probabilities.
        class_scores: [N, C]; the first score, summed over the cells of each predicted class. A
            detector's cells are split by their probabilities.
        probabilities: [N, T, C]; a classifier's prediction in each pass.
        drives: Each frame's recording. Times and poses are comparable only within one.
        times: float64 [N], in seconds; NaN where unknown.
        poses: float64 [N, 4, 4], from the sensor to the drive's coordinate frame, in metres; NaN
            where unknown.
        maps: For each frame, the score of each cell.
        reasons: For each frame, text that explains its score.
        detections: [N, K, 9], for score="temporal": each box after NMS, its confidence and its
            class index, padded with zeros.
        class_names: The names of the C classes.
        input_digests: With `out`, a checksum of each frame as loaded, compared when resuming.
        failed: The reason for each skipped frame, by id. These are not among the N.
        plan: The execution plan that shared computation between passes, and any added dropout.
        settings: The options that the scores depend on.
        pass_counts: [N]; the number of passes that each row's scores come from.
        point_counts: [N]; the number of points in each region.
        frames: For region scores, the scores and metadata of the frames; else None.
    """

    ids: Sequence[FrameId]
    values: Tensor
    positions: Tensor | None = None
    components: dict[str, Tensor] = field(default_factory=dict)
    embedding: Tensor | None = None
    histogram: Tensor | None = None
    box_count: Tensor | None = None
    box_histogram: Tensor | None = None
    class_scores: Tensor | None = None
    probabilities: Tensor | None = None
    drives: list[str] | None = None
    times: Tensor | None = None
    poses: Tensor | None = None
    maps: list[Tensor] | None = None
    failed: dict[FrameId, str] = field(default_factory=dict)
    plan: str = ""
    settings: dict[str, Any] = field(default_factory=dict)
    reasons: list[str] | None = None
    class_names: list[str] | None = None
    detections: Tensor | None = None
    input_digests: list[int | None] | None = None
    pass_counts: Tensor | None = None
    point_counts: Tensor | None = None
    frames: "Scores | None" = None

    def __post_init__(self) -> None:
        if (regions := self.regions) is None:
            vars(self)["frames"] = None
        elif self.frames is None:
            vars(self)["frames"] = Scores(regions.frame_ids, torch.zeros(len(regions.frame_ids)))
        elif list(self.frames.ids) != list(regions.frame_ids):
            raise ValueError("frames.ids must equal ids.frame_ids, the frames of the regions")
        metadata = FrameMetadata.from_values(self.drives, self.times, self.poses)
        metadata.validate_length(len(self.ids))
        vars(self).update(vars(metadata))
        if self.reasons is not None and len(self.reasons) != len(self.ids):
            raise ValueError(f"reasons has {len(self.reasons)} entries for {len(self.ids)} frames")
        vars(self)["components"] = {name: _detach_to_cpu(t) for name, t in self.components.items()}
        for name, axes in _COLUMN_AXES.items():
            if (column := getattr(self, name)) is None:
                continue
            column = vars(self)[name] = _detach_to_cpu(column)
            if column.ndim != 1 + len(axes) or len(column) != len(self.ids):
                shape = ", ".join(map(str, (len(self.ids), *axes)))
                raise ValueError(
                    f"{name} must be [{shape}], one for each id, got {list(column.shape)}"
                )

    def __len__(self) -> int:
        return len(self.ids)

    def __repr__(self) -> str:
        rows = f"{len(self.get_frame_scores())} frames"
        rows = rows if self.frames is None else f"{len(self)} regions of {rows}"
        return f"Scores({rows}, {len(self.failed)} failed, plan={self.plan!r})"

    @property
    def regions(self) -> RegionIds | None:
        """`ids` if the rows are regions, else None."""
        return self.ids if isinstance(self.ids, RegionIds) else None

    def get_region(self, region_id: FrameId) -> Region:
        """Return the region `region_id`, one of `ids`."""
        if (regions := self.regions) is None:
            raise ValueError("these are scores of whole frames; pass region_size to score_pool")
        return regions.get_region(regions.index(region_id))

    def get_frame_scores(self) -> "Scores":
        """Return `frames` for region scores, else these scores."""
        return self if self.frames is None else self.frames

    def attach_regions(self, columns: dict[str, Tensor], size: float | None) -> "Scores":
        """Return scores of these frames' regions, whose `columns` include those of `RegionIds`."""
        ids = RegionIds(self.ids, columns["frame_indices"], columns["cells"], size)
        return self.from_columns(ids, columns, frames=self, **self._get_shared_fields())

    def _get_shared_fields(self) -> dict[str, Any]:
        """Return the attributes that do not depend on the rows."""
        fields = {name: getattr(self, name) for name in ("class_names", "plan", "settings")}
        return fields | {"failed": dict(self.failed)}

    def _get_region_columns(self) -> dict[str, Tensor]:
        """Return the argument of `attach_regions`."""
        regions = self.regions
        assert regions is not None
        return self.to_columns() | {"frame_indices": regions.frame_indices, "cells": regions.cells}

    def to_columns(self) -> dict[str, Tensor]:
        """Return every tensor that has a row for each id; components as "components/NAME"."""
        columns = {name: t for name in _COLUMN_AXES if (t := getattr(self, name)) is not None}
        return columns | {f"components/{name}": t for name, t in self.components.items()}

    @classmethod
    def from_columns(
        cls, ids: Sequence[FrameId], columns: dict[str, Tensor], **fields: Any
    ) -> Self:
        """Build scores from `ids`, `columns` as `to_columns` returns them, and other `fields`."""
        components = {
            name.removeprefix("components/"): column
            for name, column in columns.items()
            if name.startswith("components/")
        }
        tensors: dict[str, Any] = {name: columns[name] for name in _COLUMN_AXES if name in columns}
        return cls(ids, components=components, **tensors, **fields)

    def take(self, rows: Sequence[int] | Tensor) -> Self:
        """Return the rows at the indices `rows`, in that order. Regions keep all `frames`."""
        index = torch.as_tensor(rows, dtype=torch.int64, device="cpu")
        columns = {name: column[index] for name, column in self.to_columns().items()}
        if (regions := self.regions) is not None:
            ids = regions.take(index)
            return self.from_columns(ids, columns, frames=self.frames, **self._get_shared_fields())
        row_list = index.tolist()
        return self.from_columns(
            [self.ids[row] for row in row_list],
            columns,
            drives=self.drives and [self.drives[row] for row in row_list],
            maps=self.maps and [self.maps[row] for row in row_list],
            reasons=self.reasons and [self.reasons[row] for row in row_list],
            input_digests=self.input_digests and [self.input_digests[row] for row in row_list],
            **self._get_shared_fields(),
        )

    def take_frames(self, rows: Sequence[int] | Tensor) -> "Scores":
        """Return the frames at the distinct indices `rows`, in that order, with their regions."""
        index = torch.as_tensor(rows, dtype=torch.int64, device="cpu")
        frames = self.get_frame_scores()
        if torch.equal(index, torch.arange(len(frames))):
            return self
        if (regions := self.regions) is None:
            return self.take(index)
        new_indices = torch.full((len(frames),), -1, dtype=torch.int32)
        new_indices[index] = torch.arange(len(index), dtype=torch.int32)
        frame_indices, order = new_indices[regions.frame_indices].sort(stable=True)
        start = int((frame_indices < 0).sum())
        columns = {name: t[order[start:]] for name, t in self._get_region_columns().items()}
        columns["frame_indices"] = frame_indices[start:]
        frames = replace(frames.take(index), **self._get_shared_fields())
        return frames.attach_regions(columns, regions.size)

    def save(self, path: PathLike) -> None:
        """Write all attributes to `path` as safetensors, or call `to_csv` for a .csv `path`."""
        if is_csv_path(path):
            return self.to_csv(path)
        frames = self.get_frame_scores()
        columns = frames.to_columns()
        fields: dict[str, Any] = {
            "ids": list(frames.ids),
            "drives": frames.drives,
            "reasons": frames.reasons,
            "class_names": self.class_names,
            "input_digests": frames.input_digests,
            "failed": list(self.failed.items()),
            "plan": self.plan,
            "settings": self.settings,
        }
        regions = self.regions
        table = None if regions is None else RegionTable(self._get_region_columns(), regions.size)
        write_safetensors(path, columns, fields, frames.maps, table)

    @staticmethod
    def load(path: PathLike) -> "Scores":
        """Read what `save` wrote to `path`. A CSV file has no embeddings, classes or rotations."""
        read_file = read_csv if is_csv_path(path) else read_safetensors
        scores = read_file(path, _create_scores)
        validate_unique_ids(scores.get_frame_scores().ids, path)
        return scores

    def to_csv(self, path: PathLike) -> None:
        """Write the rows to `path`, in order, then the skipped frames' errors."""
        columns = {"score": self.values} | (self.components if len(self.components) > 1 else {})
        if self.box_count is not None:
            columns["box_count"] = self.box_count
        if self.point_counts is not None:
            columns["point_count"] = self.point_counts
        if self.pass_counts is not None and self.pass_counts.diff().any():
            columns["pass_count"] = self.pass_counts
        frames, frame_columns = self.get_frame_scores(), {}
        if frames.times is not None:
            frame_columns["time"] = frames.times
        if frames.poses is not None:
            frame_columns |= dict(zip("xyz", frames.poses[:, :3, 3].T, strict=True))
        texts = {"drive": frames.drives, "reason": frames.reasons}
        write_csv(path, self.ids, columns, frame_columns, texts, self.failed)


def _create_scores(
    ids: list[FrameId], columns: dict[str, Tensor], regions: RegionTable | None, **fields: Any
) -> Scores:
    frames = Scores.from_columns(ids, columns, **fields)
    return frames if regions is None else frames.attach_regions(*regions)


def _detach_to_cpu(column: Any) -> Tensor:
    return torch.as_tensor(column, device="cpu").detach()


def join_plans(plans: Sequence[str]) -> str:
    """Join the distinct entries of `plans`, each a value of `Scores.plan`."""
    return "; ".join(dict.fromkeys(entry for plan in plans for entry in plan.split("; ") if entry))


def merge_scores(parts: Sequence[Scores]) -> Scores:
    """Concatenate `parts` of one pool, and sort the frames by position.

    Of frames with the same position, the first in `parts` is kept.
    """
    in_order = sorted(parts, key=lambda part: get_frame_positions(part)[:1].tolist())
    positions = [get_frame_positions(part) for part in in_order]
    if not parts or bool((torch.cat(positions).diff() > 0).all()):
        return _concatenate_parts(in_order)
    scores = _concatenate_parts(parts)
    ordered, order = get_frame_positions(scores).sort(stable=True)
    return scores.take_frames(order[ordered.diff(prepend=ordered[:1] - 1) > 0])


def get_frame_positions(scores: Scores) -> Tensor:
    """Return the pool positions of the frames of `scores`, which come from `score_pool`."""
    positions = scores.get_frame_scores().positions
    assert positions is not None
    return positions


def concatenate_scores(parts: Sequence[Scores]) -> Scores:
    """Concatenate `parts`, keeping the columns that all have.

    Drives, times and poses are always kept, and are unknown for the parts that lack them. A frame
    whose regions are in several parts is listed once in `frames`.
    """
    scores = _concatenate_parts(parts)
    if (regions := scores.regions) is None:
        return scores
    first_rows: dict[FrameId, int] = {}
    rows = [first_rows.setdefault(frame_id, row) for row, frame_id in enumerate(regions.frame_ids)]
    unique_rows, new_indices = torch.tensor(rows).unique(return_inverse=True)
    columns = scores._get_region_columns() | {"frame_indices": new_indices[regions.frame_indices]}
    return scores.get_frame_scores().take(unique_rows).attach_regions(columns, regions.size)


def _concatenate_parts(parts: Sequence[Scores]) -> Scores:
    scored_parts = [part for part in parts if len(part.get_frame_scores())]
    if all(part.regions is None for part in scored_parts):
        return _concatenate_frames(parts)
    sizes = {"frames" if part.regions is None else part.regions.size for part in scored_parts}
    if len(sizes) > 1:
        raise ValueError(f"scores must have one region size, got {sorted(map(str, sizes))}")
    tables, frame_count = [], 0
    for part in scored_parts:
        tables.append(part._get_region_columns())
        tables[-1]["frame_indices"] = tables[-1]["frame_indices"] + frame_count
        frame_count += len(part.get_frame_scores())
    frames = [replace(part.get_frame_scores(), **part._get_shared_fields()) for part in parts]
    regions = scored_parts[0].regions
    assert regions is not None
    return _concatenate_frames(frames).attach_regions(concatenate_columns(tables), regions.size)


def _concatenate_frames(parts: Sequence[Scores]) -> Scores:
    failed = {frame_id: reason for part in parts for frame_id, reason in part.failed.items()}
    plan = join_plans([part.plan for part in parts])
    parts = [part for part in parts if len(part)]
    if not parts:
        return Scores([], torch.empty(0), torch.empty(0, dtype=torch.int64), failed=failed)
    if len(parts) == 1:
        return replace(parts[0], failed=failed, plan=plan)
    tables = [part.to_columns() for part in parts]
    for name, axes in (("times", ()), ("poses", (4, 4))):
        if any(name in table for table in tables):
            for part, table in zip(parts, tables, strict=True):
                unknown = torch.tensor(math.nan, dtype=torch.float64).expand(len(part), *axes)
                table.setdefault(name, unknown)
    drives = [drive for part in parts for drive in part.drives or [""] * len(part)]
    digests = [digest for part in parts for digest in part.input_digests or [None] * len(part)]
    reasons = [reason for part in parts for reason in part.reasons or [""] * len(part)]
    return Scores.from_columns(
        [frame_id for part in parts for frame_id in part.ids],
        concatenate_columns(tables),
        drives=drives if any(drives) else None,
        maps=[cells for part in parts for cells in part.maps or ()] or None,
        input_digests=digests if any(part.input_digests for part in parts) else None,
        reasons=reasons if any(reasons) else None,
        class_names=next((part.class_names for part in parts if part.class_names), None),
        failed=failed,
        plan=plan,
        settings=parts[0].settings,
    )


def concatenate_columns(tables: Sequence[dict[str, Tensor]]) -> dict[str, Tensor]:
    """Concatenate the columns that all `tables` have; only an embedding's shape may differ.

    A column of width 0 is filled with zeros to the width of the others.
    """
    columns = {}
    tables = [table for table in tables if len(next(iter(table.values())))] or tables[:1]
    for name in tables[0]:
        parts = [table[name] for table in tables if name in table]
        if name == "detections":
            width = max(part.shape[1] for part in parts)
            parts = [F.pad(part, (0, 0, 0, width - part.shape[1])) for part in parts]
        shapes = {part.shape[1:] for part in parts if part.numel()} or {parts[0].shape[1:]}
        if len(shapes) > 1:
            problem = f"{name} has several shapes, {sorted(map(list, shapes))}"
            if name != "embedding":
                raise ValueError(f"{problem}; all frames must have the same classes and passes")
            # The default embedding is a by-product, whose width may follow a scan's length.
            warnings.warn(
                f"{problem}, so none is stored; pass embedding='module.name', or embedding=False",
                stacklevel=2,
            )
        elif len(parts) == len(tables):
            (shape,) = shapes
            parts = [p if p.numel() else p.new_zeros(len(p), *shape) for p in parts]
            columns[name] = torch.cat(parts) if len(parts) > 1 else parts[0]
    return columns
