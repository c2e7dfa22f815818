"""The in-memory scan, and its construction from a file's fields."""

from __future__ import annotations

import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from dal3d.data.limits import check_point_count

type Array = NDArray[Any]

FIELDS = ("x", "y", "z", "intensity")
_XYZI_RECORD = {name: (np.dtype(np.float32), 4 * index) for index, name in enumerate(FIELDS)}

# Beyond this, float32 resolution is a millimetre or coarser.
MAX_LOCAL_COORDINATE = 8192.0
_INTENSITY_NAMES = (
    "intensity",
    "intensities",
    "scalar_intensity",
    "i",
    "reflectance",
    "reflectivity",
    "remission",
)
# Otherwise the intensity is the first field whose name matches the earliest of these.
_INTENSITY_PATTERNS = (
    "intens",
    "reflect|remiss|(^|[^a-z])refl?$",
    "signal",
    "amplitude|strength|energy|rssi|(^|[^a-z])(i|amp)$",
)
_RING_NAMES = ("ring", "channel", "line", "laser_number", "laser_id", "laser", "beam", "row")
_TIME_NAMES = ("time", "t", "offset_time", "offset_ns", "timestamp", "time_stamp", "time_offset")
_MAX_SCAN_SECONDS = 5.0
_MAX_TIME = 1e20  # Above any epoch in nanoseconds.


@dataclass(frozen=True, eq=False)
class Scan:
    """The points of one file or message.

    points: float32 [N, 4]: x, y, z, intensity.
    origin: float64 [3]; the file's coordinates are xyz + `origin`.
    extras: the other per-point fields [N], by the file's names and in its dtypes. They are views
        of the file's data, so they cost nothing until read, and must not be modified.
    """

    points: torch.Tensor
    origin: torch.Tensor
    extras: Mapping[str, Array] = field(default_factory=dict)

    @property
    def ring(self) -> torch.Tensor | None:
        """int64 [N]: each point's laser, if an extra such as `ring` or `channel` holds it."""
        if (column := self._find_extra(_RING_NAMES)) is None:
            return None
        return torch.from_numpy(np.nan_to_num(column, nan=-1).astype(np.int64))

    @property
    def time(self) -> torch.Tensor | None:
        """float32 [N]: seconds since the earliest point, if an extra such as `t` holds the time.

        Files state no unit: it is the largest of s, ms, us and ns in which the scan lasts at most
        5 seconds.
        """
        if (column := self._find_extra(_TIME_NAMES)) is None:
            return None
        values = column.astype(np.float64)
        # A missing return may have a time of 0 among absolute times.
        xyz = self.points.numpy()[:, :3]
        is_valid = (np.abs(values) < _MAX_TIME) & np.isfinite(xyz).all(axis=1) & xyz.any(axis=1)
        seconds = np.where(is_valid, values - values.min(where=is_valid, initial=_MAX_TIME), 0)
        duration = seconds.max(initial=0)
        unit = next(
            (unit for unit in (1, 1e-3, 1e-6) if duration * unit <= _MAX_SCAN_SECONDS), 1e-9
        )
        return torch.from_numpy((seconds * unit).astype(np.float32))

    def stack_columns(self, *names: str) -> torch.Tensor:
        """Return float32 [N, len(`names`)] of x, y, z, intensity, ring, time or any of `extras`."""
        stacked = np.empty((len(self.points), len(names)), np.float32)
        for index, name in enumerate(names):
            if name in FIELDS:
                stacked[:, index] = self.points.numpy()[:, FIELDS.index(name)]
            elif name in ("ring", "time") and (column := getattr(self, name)) is not None:
                stacked[:, index] = column.numpy()
            elif name in self.extras:
                stacked[:, index] = self.extras[name]
            else:
                available = ", ".join([*FIELDS, *self.extras])
                raise ValueError(f"the scan has no column {name!r}; its columns are {available}")
        return torch.from_numpy(stacked)

    def _find_extra(self, names: Sequence[str]) -> Array | None:
        # CloudCompare prefixes the fields of a PLY file.
        extras = {key.lower().removeprefix("scalar_"): value for key, value in self.extras.items()}
        return next((extras[name] for name in names if name in extras), None)

    @classmethod
    def from_rows(
        cls, rows: Array, viewpoint: Array | None = None, extra_names: Sequence[str] = ()
    ) -> Scan:
        """Build a scan from `rows` [N, 3 or more]; float32 [N, 4] is used without a copy.

        `extra_names` names the columns after the fourth; by default `column_4`, `column_5`, ...
        """
        check_point_count(len(rows))
        names = extra_names or [f"column_{index}" for index in range(4, rows.shape[1])]
        extras = dict(zip(names, rows.T[4:], strict=True))
        is_packed = rows.shape[1] >= 4 and rows.dtype == np.float32 and rows.strides[1] == 4
        if is_packed and _is_near_zero(rows[:, :3]):
            if rows.shape[1] > 4 or not rows.flags.carray:
                # NumPy copies one 16-byte item a point much faster than four floats.
                rows = rows[:, :4].view(np.complex128).copy().view(np.float32)
            return cls(torch.from_numpy(rows), torch.from_numpy(np.zeros(3)), extras)
        return cls.from_fields(dict(zip(FIELDS, rows.T, strict=False)) | extras, viewpoint)

    @classmethod
    def from_records(cls, records: Array, viewpoint: Array | None = None) -> Scan:
        """Build a scan from `records`, a contiguous structured array [N]."""
        fields: Mapping[str, object] = records.dtype.fields or {}
        if len(records) and all(
            fields.get(name) == layout for name, layout in _XYZI_RECORD.items()
        ):
            rows = np.ndarray((len(records), 4), np.float32, records, 0, (records.itemsize, 4))
            scan = cls.from_rows(rows, viewpoint)
            extras = _select_extras({name: records[name] for name in fields}, FIELDS)
            return cls(scan.points, scan.origin, extras)
        return cls.from_fields({name: records[name] for name in fields}, viewpoint)

    @classmethod
    def from_fields(cls, fields: Mapping[str, Array], viewpoint: Array | None = None) -> Scan:
        """Build a scan from `fields`: named [N] columns of any real dtype.

        `viewpoint` is the sensor position [3], a candidate for the origin of world coordinates.
        """
        check_field_names(list(fields))
        lowercase = {name.lower(): column for name, column in fields.items()}
        xyz = lowercase["x"], lowercase["y"], lowercase["z"]
        intensity_name = _find_intensity_name(lowercase)
        intensity = [lowercase[intensity_name]] if intensity_name else []
        for name, column in zip(FIELDS, (*xyz, *intensity), strict=False):
            if column.ndim != 1 or column.dtype.kind not in "fiu":
                actual = f"{column.dtype} {list(column.shape)}"
                raise ValueError(f"expected {name} to be one real number per point, got {actual}")
        check_point_count(len(xyz[0]))
        points = np.empty((len(xyz[0]), 4), np.float32)
        with np.errstate(over="ignore", invalid="ignore"):
            origin = _estimate_origin(*xyz, viewpoint)
            for axis, column in enumerate(xyz):
                points[:, axis] = column - origin[axis] if origin[axis] else column
            points[:, 3] = intensity[0] if intensity else 0
            if origin.any():
                points[(xyz[0] == 0) & (xyz[1] == 0) & (xyz[2] == 0), :3] = 0  # missing returns
        extras = _select_extras(fields, ("x", "y", "z", intensity_name))
        return cls(torch.from_numpy(points), torch.from_numpy(origin), extras)


def _find_intensity_name(fields: Mapping[str, Array]) -> str | None:
    """Return the key of the intensity in `fields`, whose names are lowercase."""
    if name := next((name for name in _INTENSITY_NAMES if name in fields), None):
        return name
    names = _select_extras(fields, ())
    matches = (
        name for pattern in _INTENSITY_PATTERNS for name in names if re.search(pattern, name)
    )
    return next(matches, None)


def _select_extras(fields: Mapping[str, Array], excluded: Sequence[str | None]) -> dict[str, Array]:
    """Return the `fields` with one real number per point, except the lowercase names `excluded`."""
    return {
        name: column
        for name, column in fields.items()
        if name.lower() not in excluded and column.ndim == 1 and column.dtype.kind in "fiu"
    }


def check_field_names(names: Sequence[str]) -> None:
    """Require x, y and z in `names`, and no duplicate of a field that is read."""
    lowercase = [name.lower() for name in names]
    if not {*lowercase} >= {"x", "y", "z"}:
        raise ValueError(f"expected the fields x, y and z, got {', '.join(names) or 'none'}")
    for name in ("x", "y", "z", *_INTENSITY_NAMES):
        if lowercase.count(name) > 1:
            raise ValueError(f"expected one field named {name}, got {', '.join(names)}")


def make_record_dtype(fields: Sequence[tuple[str, np.dtype[Any], int]], size: int) -> np.dtype[Any]:
    """Return a dtype of `size` bytes from (name, dtype, offset) `fields`; the last name wins."""
    names, formats, offsets = zip(*{field[0]: field for field in fields}.values(), strict=True)
    return np.dtype({"names": names, "formats": formats, "offsets": offsets, "itemsize": size})


def subsample_rows(rows: Array, count: int) -> Array:
    """Return about `count` of `rows`, at a stride that does not alias with beams or fields."""
    stride = max(len(rows) // count, 1)
    while math.gcd(stride, 2 * 3 * 5 * 7) > 1:
        stride -= 1
    return rows[::stride]


def _is_near_zero(values: Array) -> bool:
    """Test whether a sample of `values` is small. Zeros are inconclusive: missing returns."""
    magnitudes = np.abs(subsample_rows(values, 64))
    has_large = np.count_nonzero(magnitudes >= MAX_LOCAL_COORDINATE)
    return not has_large and bool(np.count_nonzero(magnitudes > 0))


def _estimate_origin(x: Array, y: Array, z: Array, viewpoint: Array | None = None) -> Array:
    """Return a point near `x`, `y`, `z` if they are world coordinates; otherwise zero."""
    if all(map(_is_near_zero, (x, y, z))):
        return np.zeros(3)
    # Missing returns are NaN or zero, and a sparse sample may contain nothing else.
    for stride in (len(x) // 1024 | 1, 1):
        sample = np.stack([x[::stride], y[::stride], z[::stride]], axis=1, dtype=np.float64)
        sample = sample[np.isfinite(sample).all(axis=1) & sample.any(axis=1)]
        if len(sample):
            break
    else:
        return np.zeros(3)
    # Returns cluster around the sensor, so their median is near it. The spread separates world
    # coordinates from a scan in millimetres.
    centre: Array = np.median(sample, axis=0)
    spread = np.median(np.abs(sample - centre))
    if np.abs(centre).max() < max(MAX_LOCAL_COORDINATE, 20 * spread):
        return np.zeros(3)
    if viewpoint is not None and np.abs(viewpoint - centre).max() < MAX_LOCAL_COORDINATE / 8:
        return viewpoint
    return centre.round()
