"""The drive, timestamp and pose of each frame of a pool."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor
from torch.utils import data

from dal3d.data import Frame, FrameDataset
from dal3d.data.recordings.frame import ScanMessage


@dataclass(frozen=True)
class FrameMetadata:
    """The fields of `Scores` with these names, with an entry for each of N frames."""

    drives: list[str] | None = None
    times: Tensor | None = None  # float64 [N], in seconds.
    poses: Tensor | None = None  # float64 [N, 4, 4], in metres.

    @classmethod
    def from_values(cls, drives: Any, times: Any, poses: Any) -> Self:
        """Convert `drives`, `times` and `poses` from lists, arrays or tensors.

        An unknown time or pose is None or NaN.
        """
        if isinstance(drives, str):
            raise TypeError(f"drives must name each frame's drive, got the string {drives!r}")
        if drives is not None:
            drives = list(map(str, drives.tolist() if hasattr(drives, "tolist") else drives))
        times, poses = _convert_column("times", times, ()), _convert_column("poses", poses, (4, 4))
        return cls(drives, times, poses)

    @classmethod
    def from_frames(cls, frames: Iterable[Frame], *, skip: bool = False) -> Self:
        """Read the metadata of `frames`. With `skip`, an unreadable time or pose is unknown."""
        return cls.from_values(*MetadataReader(frames, skip=skip).read_columns())

    def override_with(self, other: Self) -> Self:
        """Return a copy that has each field of `other` that is not None."""
        return type(self)(**vars(self) | {k: v for k, v in vars(other).items() if v is not None})

    def validate_length(self, frame_count: int) -> None:
        """Raise unless each field that is set has `frame_count` entries."""
        for name, entries in vars(self).items():
            if entries is not None and len(entries) != frame_count:
                raise ValueError(f"{name} has {len(entries)} entries for {frame_count} frames")

    def take(self, rows: Tensor) -> Self:
        """Return the entries at the indices `rows`."""
        max_row = int(rows.max()) if len(rows) else -1
        if any(entries is not None and len(entries) <= max_row for entries in vars(self).values()):
            raise ValueError(f"the pool has {max_row + 1} frames, more than drives, times or poses")
        return type(self)(
            None if self.drives is None else [self.drives[row] for row in rows.tolist()],
            None if self.times is None else self.times[rows],
            None if self.poses is None else self.poses[rows],
        )


class MetadataReader:
    """Reads the times and poses of `frames`; with `skip`, an unreadable one is unknown.

    Those of scan files are read at once, so that a bad pose file fails early. A recording has them
    in the compressed chunks of its scans, so they wait until `read_rows` is called beside those.
    """

    def __init__(self, frames: Iterable[Frame], *, skip: bool) -> None:
        self._skip = skip
        self._drives: list[str] = []
        self._rows: list[tuple[Any, Any]] = []
        self._pending: dict[int, Frame] = {}
        for position, frame in enumerate(frames):
            self._drives.append(frame.drive)
            if isinstance(getattr(frame, "scan_ref", None), ScanMessage):
                self._pending[position] = frame
            self._rows.append((None, None) if position in self._pending else self._read_row(frame))

    def read_rows(self, positions: Iterable[int]) -> None:
        """Read the frames at `positions` that are not read yet."""
        for position in positions:
            if (frame := self._pending.get(position)) is not None:
                self._rows[position] = self._read_row(frame)
                self._pending.pop(position, None)

    def read_columns(
        self, positions: Iterable[int] | None = None
    ) -> tuple[list[str] | None, list[Any], list[Any]]:
        """Read `positions`, by default all, and return every frame's drive, time and pose."""
        self.read_rows(list(self._pending) if positions is None else positions)
        times, poses = [row[0] for row in self._rows], [row[1] for row in self._rows]
        return self._drives if any(self._drives) else None, times, poses

    def _read_row(self, frame: Frame) -> tuple[Any, Any]:
        pose = self._read_property(frame, "pose")
        return self._read_property(frame, "time"), None if pose is None else pose.numpy()

    def _read_property(self, frame: Frame, name: str) -> Any:
        try:
            return getattr(frame, name)
        except (OSError, ValueError):
            if not self._skip:
                raise
            return None


def get_source_frames(source: Any) -> Iterable[Frame] | None:
    """Return the frames of `source` if it is a `FrameDataset` or is composed of them, else None.

    A dataset that maps frames to samples names them as `source_frames`.
    """
    if isinstance(source, data.Subset):
        frames = get_source_frames(source.dataset)
        if frames is not None:
            indexable = frames if isinstance(frames, FrameDataset) else list(frames)
            return (indexable[int(index)] for index in source.indices)
    if isinstance(source, data.ConcatDataset):
        parts = [get_source_frames(part) for part in source.datasets]
        return None if any(p is None for p in parts) else [f for p in parts for f in p or ()]
    return source if isinstance(source, FrameDataset) else getattr(source, "source_frames", None)


def _convert_column(name: str, entries: Any, shape: tuple[int, ...]) -> Tensor | None:
    """Convert `entries` to float64 [N, *shape], with NaN for None; None if all are None."""
    if entries is None:
        return None
    if isinstance(entries, Tensor):
        values = entries.detach().to("cpu", torch.float64)
    elif all(entry is None for entry in entries):
        return None
    else:
        unknown = np.full(shape, math.nan)
        try:
            values = torch.from_numpy(np.array([unknown if e is None else e for e in entries], "d"))
        except ValueError as error:
            raise ValueError(f"{name} must be numbers, {['N', *shape]}: {error}") from None
    if values.ndim == 0 or values.shape[1:] != shape:
        raise ValueError(f"{name} must be {['N', *shape]}, got {list(values.shape)}")
    return values
