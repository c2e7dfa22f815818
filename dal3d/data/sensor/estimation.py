"""Estimation of a LiDAR's geometry and intensity scale from its points. Angles are in degrees."""

import math

import numpy as np

from dal3d.data.scan import Array, subsample_rows

# Nearer returns are mostly the vehicle, and the lasers' offsets distort their angles.
MIN_RANGE = 2.5
MIN_NEAR_RANGE = 0.5

_BIN_DEGREES = 0.01
_SMOOTHING_DEGREES = (0.25, 0.12, 0.05, 0.02)
_MIN_PEAK_RATIO = 3  # Of a beam's peak in the histogram to the minima on either side.
_MIN_BEAM_POINTS = 8
_MIN_BEAM_COUNT = 4
_MIN_ROW_SPAN = 4
_MAX_BEAM_HALF_WIDTH = 0.4
_MIN_FRACTION_ON_BEAMS = 0.8  # Points without beams give 0.5 or less.

_POSITION_SAMPLE_SIZE = 12000
# In metres: the x, y and z of a coarse search, and the steps that refine it along one axis.
_POSITION_GRID = np.mgrid[-1.6:3.3:0.4, 0:1, 0:3.5:0.05].reshape(3, -1).T
_POSITION_STEPS = np.arange(-25, 26) * 0.02
_MIN_POSITION_OFFSET = 0.4  # Metres; lasers lie up to 0.25 m from their housing's origin.

_AZIMUTH_BIN_DEGREES = 0.5
_MIN_AZIMUTH_GAP = 45  # A narrower gap may be an obstacle or open sky in these frames alone.

_GROUND_RADIUS = 12  # Metres; farther ground is displaced by slopes.
_GROUND_HALF_THICKNESS = 0.15
_MIN_GROUND_CELLS = 10  # Of one square metre.


def compute_elevations(xyz: Array, min_range: float = MIN_RANGE) -> Array:
    """Return the elevations of the points of `xyz` [3, N] that are beyond `min_range` metres."""
    distance = np.linalg.norm(xyz, axis=0)
    is_far = distance > min_range
    return np.asarray(np.degrees(np.arcsin((xyz[2][is_far] / distance[is_far]).clip(-1, 1))))


def estimate_beams(xyz: Array) -> Array | None:
    """Return the descending beam elevations of `xyz` [3, N], or None if it has no distinct ones."""
    beams = _find_beams(compute_elevations(xyz))
    near = compute_elevations(xyz, MIN_NEAR_RANGE)
    if beams is None:
        return None
    # The steepest beams of a low sensor all end on the ground within MIN_RANGE.
    steep_beams = _find_beams(near[near < beams[0] - (beams[1] - beams[0]) / 2], 1)
    return np.concatenate([[] if steep_beams is None else steep_beams, beams])[::-1]


def estimate_rows(elevations: Array, row_count: int) -> Array:
    """Return up to `row_count` descending elevations for a sensor without distinct beams.

    Three quarters of the rows follow the density of `elevations`, so that few points share a pixel.
    The rest are spread evenly, so that sparse angles keep some resolution.
    """
    low, high = np.percentile(elevations, [0.1, 99.9])
    angles = np.linspace(low, max(high, low + _MIN_ROW_SPAN), 4096)
    fractions = np.sort(elevations).searchsorted(angles) / len(elevations)
    fractions = 0.75 * fractions / fractions[-1] + np.linspace(0, 0.25, len(angles))
    rows = np.interp((np.arange(row_count) + 0.5) / row_count, fractions, angles)
    # A concentration of points at one angle must not give equal rows.
    offsets = np.arange(row_count) * 3 * _BIN_DEGREES
    rows = np.maximum.accumulate(rows - offsets) + offsets
    # A row between two sparse beams would stay empty.
    counts = np.bincount(((rows[:-1] + rows[1:]) / 2).searchsorted(elevations), minlength=row_count)
    return np.unique(rows[counts > 0].clip(max=90).round(2))[::-1]


def _find_beams(elevations: Array, min_count: int = _MIN_BEAM_COUNT) -> Array | None:
    """Return the ascending peaks of `elevations`, at the smoothing that explains most points."""
    counts = np.histogram(elevations, round(180 / _BIN_DEGREES), (-90, 90))[0]
    cumulative = np.concatenate([[0], counts.cumsum()])
    best_beams, best_count = None, _MIN_FRACTION_ON_BEAMS * len(elevations)
    for smoothing in _SMOOTHING_DEGREES:
        peaks = _find_peaks(counts, smoothing / _BIN_DEGREES)
        if len(peaks) < min_count:
            continue
        gaps = np.diff(peaks, prepend=-np.inf, append=np.inf)
        half_widths = np.minimum(gaps[:-1], gaps[1:]) / 4
        half_widths = half_widths.clip(max=_MAX_BEAM_HALF_WIDTH / _BIN_DEGREES).astype(int)
        bounds = np.stack([peaks - half_widths, peaks + half_widths + 1]).astype(np.intp)
        count = np.diff(cumulative[bounds.clip(0, len(counts))], axis=0).sum()
        if count > best_count:
            best_beams, best_count = (peaks + 0.5) * _BIN_DEGREES - 90, count
    return best_beams


def _find_peaks(counts: Array, sigma: float) -> Array:
    """Return the indices of the distinct maxima of `counts`, smoothed over `sigma` bins."""
    from scipy.signal import find_peaks

    # The kernel's maximum is 1, so a narrow peak's height is its point count.
    density = _smooth(counts, sigma) * sigma * math.sqrt(math.tau)
    # The ramp breaks ties, which would each count as the highest peak.
    log_density = np.log1p(density) + np.linspace(0, 1e-6, len(density))
    peaks, _ = find_peaks(
        log_density, height=math.log(_MIN_BEAM_POINTS), prominence=math.log(_MIN_PEAK_RATIO)
    )
    # A peak far below both of its neighbours is noise between two beams.
    heights = np.pad(density[peaks], 1)
    return np.asarray(peaks[50 * heights[1:-1] > np.minimum(heights[:-2], heights[2:])])


def _smooth(counts: Array, sigma: float) -> Array:
    kernel = np.exp(-0.5 * (np.arange(-round(4 * sigma), round(4 * sigma) + 1) / sigma) ** 2)
    return np.convolve(counts, kernel / kernel.sum(), "same")


def estimate_position(xyz: Array) -> Array:
    """Return the point [3] from which `xyz` [3, N] shows the sharpest beams, or zero.

    A vehicle's coordinates put the sensor metres from the origin, which blurs its beams.
    """
    sample = subsample_rows(xyz.T, _POSITION_SAMPLE_SIZE).T.astype(np.float32)
    sample = sample.compress(np.hypot(sample[0], sample[1]) > 2 * MIN_RANGE, axis=1)

    def find_sharpest(candidates: Array) -> Array:
        sharpness = [_compute_sharpness(sample - row[:, None]) for row in candidates.astype("f4")]
        return np.asarray(candidates[np.argmax(sharpness)])

    position = find_sharpest(_POSITION_GRID)
    for axis in (1, 0, 2, 1, 0, 2):
        position = find_sharpest(position + np.outer(_POSITION_STEPS, np.eye(3)[axis]))
    is_sharper = _compute_sharpness(sample - position[:, None]) > 1.5 * _compute_sharpness(sample)
    is_significant = is_sharper and np.abs(position).max() >= _MIN_POSITION_OFFSET
    return position if is_significant else np.zeros(3)


def _compute_sharpness(xyz: Array) -> float:
    """Return the mean log ratio of the elevations' histogram to its local mean."""
    x, y, z = xyz
    bins = (np.degrees(np.arctan2(z, np.sqrt(x * x + y * y))) + 90) * 10
    counts = np.bincount(bins.astype(np.intp), minlength=1801)
    # The square root limits the weight of one peak, such as the ground seen edge-on.
    weights = np.sqrt(counts)
    log_ratios = np.log((counts + 1) / (_smooth(counts, 6) + 1))
    return float(weights @ np.abs(log_ratios) / max(weights.sum(), 1))


def estimate_azimuth_range(xyz: Array) -> tuple[float, float] | None:
    """Return the (min, max) azimuth of `xyz` [3, N], or None for the full circle."""
    x, y, _ = xyz.compress(np.hypot(xyz[0], xyz[1]) > MIN_NEAR_RANGE, axis=1)
    if len(x) < xyz.shape[1] / 4:  # The remaining points do not show the range.
        return None
    bin_count = round(360 / _AZIMUTH_BIN_DEGREES)
    counts, edges = np.histogram(np.degrees(np.arctan2(y, x)), bin_count, (-180, 180))
    # Isolated returns, such as reflections, do not widen the range.
    starts = edges[:-1][counts > 1e-5 * len(x)]
    if not len(starts):
        return None
    gaps = np.diff(starts, prepend=starts[-1] - 360) - _AZIMUTH_BIN_DEGREES
    if gaps[widest := gaps.argmax()] < _MIN_AZIMUTH_GAP:
        return None
    return float(starts[widest]), float(starts[widest] + 360 - gaps[widest])


def estimate_ground_z(scans: list[Array]) -> float | None:
    """Return the z at the origin of a plane through the lowest points of `scans` [3, N].

    Return None if no plane below the origin contains a quarter of them.
    """
    side, minima = 2 * _GROUND_RADIUS, []
    for xyz in scans:
        distance = np.hypot(xyz[0], xyz[1])
        x, y, z = xyz.compress((distance > 1.5) & (distance < _GROUND_RADIUS), axis=1)
        cells = (x + _GROUND_RADIUS).astype(int) * side + (y + _GROUND_RADIUS).astype(int)
        lowest = np.full(side * side, np.inf)
        np.minimum.at(lowest, cells, z)
        indices = np.flatnonzero(z == lowest[cells])
        indices = indices[np.unique(cells[indices], return_index=True)[1]]
        minima.append(np.stack([x[indices], y[indices], z[indices]]))
    x, y, z = np.hstack(minima)
    if len(z) < _MIN_GROUND_CELLS:
        return None
    # Start level, at the commonest height, and refit to the inliers to follow a tilt.
    heights, design = np.sort(z), np.stack([np.ones_like(x), x, y], axis=1)
    counts = heights.searchsorted(heights + 2 * _GROUND_HALF_THICKNESS) - np.arange(len(z))
    plane = np.array([heights[counts.argmax() + counts.max() // 2], 0, 0])
    for _ in range(20):
        is_inlier = np.abs(design @ plane - z) < _GROUND_HALF_THICKNESS
        plane = np.linalg.lstsq(design[is_inlier], z[is_inlier])[0]
    return float(plane[0]) if is_inlier.mean() >= 0.25 and plane[0] < 0 else None


def estimate_intensity_scale(intensity: Array) -> float | None:
    """Return 1, 255, or else the power of two above 99% of `intensity`; None if all are 0."""
    magnitudes = np.abs(intensity[np.isfinite(intensity) & (intensity != 0)])
    if not len(magnitudes):
        return None
    high, maximum = np.percentile(magnitudes, 99), magnitudes.max()
    if high <= 1.5 and maximum > 0.2:
        return 1.0
    if 50 < maximum <= 255:
        return 255.0
    return float(2.0 ** math.ceil(math.log2(high)))
