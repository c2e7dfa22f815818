"""Headerless float32 files, as in KITTI (four floats per point) and nuScenes (five)."""

import re
from pathlib import Path

import numpy as np
import torch

from dal3d.data.formats.binary import read_remaining_bytes
from dal3d.data.limits import check_point_count
from dal3d.data.scan import MAX_LOCAL_COORDINATE, Array, Scan, subsample_rows

_COLUMN_COUNTS = np.arange(3, 17)
_COLUMN_OFFSETS = np.cumsum(_COLUMN_COUNTS) - _COLUMN_COUNTS
_CHUNK_SIZE, _CHUNK_COUNT = 480, 4  # The sample from which the column count is inferred.
_MIN_BLOCK_ROWS = 32
_BIN_COUNT = 16
_MIN_HISTOGRAM_FLOATS, _MAX_HISTOGRAM_FLOATS = 16 * _BIN_COUNT, 1 << 14
# A slot is one column of one column count.
_SLOT_COUNTS = _COLUMN_COUNTS.repeat(_COLUMN_COUNTS)
_SLOT_OFFSETS = _COLUMN_OFFSETS.repeat(_COLUMN_COUNTS)
_SLOT_COLUMNS = np.arange(len(_SLOT_COUNTS)) - _SLOT_OFFSETS
_COLUMN_ONE_HOT = (np.arange(_CHUNK_SIZE)[:, None] % _SLOT_COUNTS == _SLOT_COLUMNS).astype("f4")
_MAX_PLAUSIBLE_VALUE = 1e12
# Text, such as a PCD header or a Git LFS pointer, gives floats of plausible magnitude.
_match_other_format = re.compile(rb"\x93NUMPY|(\xef\xbb\xbf)?[\t\n\r -~]{64}").match
# [7, 252]: whether a sampled row's index is each residue modulo 4, then modulo 3, as mean weights.
_RESIDUE_WEIGHTS = np.vstack([np.tile(np.eye(k, dtype=np.float32), 252 // k) * k for k in (4, 3)])


def read(path: Path, columns: int | None = None) -> Scan:
    """Read the scan at `path`. If `columns` is None, verify the default against the values."""
    if columns is not None and (not isinstance(columns, int | np.integer) or columns < 3):
        raise ValueError(f"columns must be an integer of 3 or more, got {columns!r}")
    column_count = get_column_count(path, columns)
    check_point_count(path.stat().st_size // (4 * column_count))
    with path.open("rb") as file:
        data = read_remaining_bytes(file)
    if _match_other_format(data.data):
        raise ValueError(
            f"expected bare float32 values, but it starts with {data[:16].tobytes()!r}; "
            "if it is a scan in another format, give it that format's suffix"
        )
    floats = data[: len(data) // 4 * 4].view("<f4")
    if columns is None and len(floats) >= 16:
        if not (magnitude := _measure_plausible_scan(floats, column_count)):
            _check_values(floats, column_count)
        elif column_count == 4 and magnitude < MAX_LOCAL_COORDINATE and len(data) % 16 == 0:
            return Scan(torch.from_numpy(floats.reshape(-1, 4)), torch.from_numpy(np.zeros(3)))
    if len(data) % (4 * column_count):
        raise ValueError(
            f"{len(data)} bytes is not a whole number of points of {column_count} floats; "
            "the file is truncated, or not a scan"
        )
    is_nuscenes = column_count == 5 == get_column_count(path, None)
    extra_names = ["ring"] if is_nuscenes else []
    return Scan.from_rows(floats.reshape(-1, column_count), extra_names=extra_names)


def get_column_count(path: Path, columns: int | None) -> int:
    """Return the floats per point: `columns`, or else the default for the suffix of `path`."""
    return int(columns or (5 if path.name.lower().endswith(".pcd.bin") else 4))


def _measure_plausible_scan(floats: Array, column_count: int) -> float | None:
    """Return the largest magnitude in a sample of `floats`, or None if they need `_check_values`.

    With a wrong `column_count`, y and intensity mix signs or, if the true count is a multiple of
    it, every second, third or fourth row has other magnitudes.
    """
    row_count = _RESIDUE_WEIGHTS.shape[1]
    rows = _sample_rows(floats, column_count, row_count)[:row_count, :4].copy()
    magnitudes = np.abs(rows)
    if len(rows) < row_count or not (maximum := magnitudes.max()) < _MAX_PLAUSIBLE_VALUE:
        return None
    # After the read has evicted the CPU's caches, lists cost less than further NumPy calls.
    _, negative_ys, _, negative_intensities = _RESIDUE_WEIGHTS.dot(rows < 0).T.tolist()
    is_uniform = all(
        3 * min(sums) >= max(sums) for sums in _RESIDUE_WEIGHTS.dot(magnitudes).T.tolist()
    )
    is_plausible = is_uniform and min(negative_ys) >= 24 and not any(negative_intensities)
    return float(maximum) if is_plausible else None


def _sample_rows(floats: Array, column_count: int, row_count: int) -> Array:
    rows = floats[: len(floats) // column_count * column_count].reshape(-1, column_count)
    return subsample_rows(rows, row_count)


def _zero_missing(values: Array) -> Array:
    """Replace NaN, infinity and the largest float in `values`, which mark missing returns."""
    with np.errstate(invalid="ignore"):
        return np.where(np.abs(values) < 3e38, values, 0)


def _check_values(floats: Array, column_count: int) -> None:
    """Reject `floats` if a sample suggests another dtype or another `column_count`."""
    inferred = _infer_column_count(floats, column_count)
    # Later columns may hold time stamps.
    xyz = _zero_missing(_sample_rows(floats, inferred, 256)[:, :3])
    if np.count_nonzero(np.abs(xyz) > _MAX_PLAUSIBLE_VALUE) > xyz.size / 25:
        raise ValueError(
            f"expected little-endian float32 values, but many are over {_MAX_PLAUSIBLE_VALUE:g}; "
            "if the points are float64, save them with astype('float32'), or as .npy"
        )
    if inferred != column_count:
        raise ValueError(
            f"expected {column_count} floats per point, but the values repeat in groups of "
            f"{inferred}; if each group starts x, y, z{', intensity' * (inferred > 3)}, "
            f"pass columns={inferred}" + (" or end the name in .pcd.bin" if inferred == 5 else "")
        )


def _infer_column_count(floats: Array, expected: int) -> int:
    """Return the floats per point: `expected`, unless `floats` strongly indicates another count."""
    if expected == 4 and (padded_count := _find_padded_size(floats)):
        return padded_count
    # Interleaved beams or returns make the period several points long.
    count = period = _find_point_size(floats, _find_period(floats, expected))
    for multiple in range(2 * count, _COLUMN_COUNTS[-1] + 1, count):
        if multiple % period == 0 and not _are_blocks_points(floats, period, multiple):
            period = multiple
    if period == expected:
        return 3 if _is_xyz_sequence(floats, expected) else _compare_histograms(floats, expected)
    return count if period == count else _find_point_size(floats, period)


def _find_padded_size(floats: Array) -> int | None:
    """Return 8, 12 or 16 if `floats` are points padded to that size with zeros, as PCL's are.

    Read as four floats, the padding would pass for missing returns.
    """
    for count in 16, 12, 8:
        if len(floats) % count == 0 and len(floats) >= count * _MIN_BLOCK_ROWS:
            blocks = floats.reshape(-1, count // 4, 4)
            # The first float of a later block may be the intensity. Most scans fail on the sample.
            if all(
                (part[:, 1:, 1:3] == 0).all() and (part[:, 0, 1:3] != 0).any()
                for part in (subsample_rows(blocks, 64), blocks)
            ):
                return count
    return None


def _find_point_size(floats: Array, period: int) -> int:
    """Return the smallest divisor of `period` whose blocks of `floats` are all points."""
    divisors = (count for count in range(3, period + 1) if period % count == 0)
    return next(count for count in divisors if _are_blocks_points(floats, count, period))


def _is_xyz_sequence(floats: Array, expected: int) -> bool:
    """Test whether values of `floats` three apart are much closer than those `expected` apart.

    Indoors, x, y and z have similar distributions, but consecutive points are still neighbours.
    """
    rows = np.arcsinh(_zero_missing(_sample_rows(floats, 2 * expected, 256)))
    near, far = (np.abs(rows[:, lag:] - rows[:, :-lag]).sum() for lag in (3, expected))
    return bool(len(rows) >= _MIN_BLOCK_ROWS and (rows[:, 3] < 0).any() and 2 * near < far)


def _compare_histograms(floats: Array, expected: int) -> int:
    """Return a column count whose columns' histograms differ far more than those of `expected`.

    If there is none, return `expected`. In a shuffled cloud, x, y and z may have equal means and
    spreads, but walls and the ground give each its own peaks.
    """
    counts = [count for count in (3, 5, 6, 7) if len(floats) % count == 0 and count % expected]
    if not counts or len(floats) < _MIN_HISTOGRAM_FLOATS:
        return expected
    values = _zero_missing(floats[:_MAX_HISTOGRAM_FLOATS])
    bins = np.sort(values).searchsorted(values) * _BIN_COUNT // len(values)

    def compute_chi_square(count: int) -> float:
        """Return Pearson's statistic for `count` columns, less the most that chance explains."""
        cells = np.arange(len(bins)) % count * _BIN_COUNT + bins
        table = np.bincount(cells, minlength=count * _BIN_COUNT).reshape(count, -1)
        means = table.mean(axis=0)
        degrees = (count - 1) * (_BIN_COUNT - 1)
        chance = degrees + 7 * np.sqrt(2 * degrees)  # Exceeded with a probability under 1e-6.
        return float(((table - means) ** 2 / means.clip(min=1e-9)).sum() - chance)

    statistic, count = max((compute_chi_square(count), count) for count in counts)
    return count if statistic > 2 * max(compute_chi_square(expected), 0) else expected


def _find_period(floats: Array, expected: int) -> int:
    """Return the column count that explains most of the variance of `floats`, or else `expected`.

    The file size is ambiguous, since a quarter of five-float files also divide by four. With the
    true count the columns differ (z is low, intensity is positive), while with a wrong one each is
    the same mix of fields.
    """
    chunk_size = min(len(floats) // _CHUNK_COUNT, _CHUNK_SIZE)
    size = chunk_size * _CHUNK_COUNT
    starts = np.arange(_CHUNK_COUNT)[:, None] * (len(floats) // _CHUNK_COUNT)
    # Clipping keeps a column of time stamps from outweighing the others.
    values = np.arcsinh(_zero_missing(floats[starts + np.arange(chunk_size)]).clip(-1e4, 1e4))
    one_hot = _COLUMN_ONE_HOT[:chunk_size]
    # From a column within each chunk to that within the file.
    columns = (_SLOT_OFFSETS + (_SLOT_COLUMNS + starts) % _SLOT_COUNTS).ravel()
    counts = np.bincount(columns, np.tile(one_hot.sum(axis=0), _CHUNK_COUNT)).clip(min=1)
    explained, total = np.zeros(len(_COLUMN_COUNTS)), 0.0
    for feature in (values, np.abs(values)):
        centred = feature - feature.mean()
        sums = np.bincount(columns, (centred @ one_hot).ravel())
        explained += np.add.reduceat(sums**2 / counts, _COLUMN_OFFSETS)
        total += float(np.vdot(centred, centred))
    noise = (total - explained) / (size - _COLUMN_COUNTS).clip(min=1)
    # Six columns explain all that three do, and more noise: prefer the narrower.
    gains = explained - noise * _COLUMN_COUNTS
    best = int(np.argmax(gains >= 0.9 * gains.max()))
    period = int(_COLUMN_COUNTS[best])
    threshold = 1.25 * explained[expected - _COLUMN_COUNTS[0]] + max(60, 8 * period) * noise[best]
    return period if explained[best] > threshold + 1e-3 and size > 2 * period else expected


def _are_blocks_points(floats: Array, count: int, period: int) -> bool:
    """Test whether each block of `count` in a row of `period` floats starts with an x and a y.

    Such a block has the azimuth of the first, as in firing order, or else a similar distribution.
    """
    if count == period:
        return True
    rows = _zero_missing(_sample_rows(floats, period, 256)).astype(np.float64)
    blocks = rows[:, ::count] + 1j * rows[:, 1::count]
    first = blocks[:, 0]
    if np.count_nonzero((blocks == 0) & (np.abs(rows[:, 2::count]) > 1e4)) > len(rows) / 2:
        return False  # Time stamps.
    for block in blocks.T[1:]:
        is_valid = (first != 0) & (block != 0)
        if (row_count := np.count_nonzero(is_valid)) < _MIN_BLOCK_ROWS:
            continue  # Missing returns.
        pair = np.stack([first[is_valid], block[is_valid]])
        if np.mean(np.abs(np.angle(pair[0] / pair[1])) < 0.2) > 0.6:
            continue
        if np.abs(pair[1]).max() < 1.001 and np.mean(np.abs(pair[0]) > 1.5) > 0.25:
            return False  # Unit normals.
        scale_ratio = np.ptp(np.log(np.abs(pair)).mean(axis=1))
        sign_difference = np.ptp((np.stack([pair.real, pair.imag]) < 0).mean(axis=2), axis=1).max()
        if scale_ratio > np.log(6) or sign_difference > 0.1 + 2.5 / np.sqrt(row_count):
            return False
    return True
