"""The LiDAR that a model expects, and validation of scans against it."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, fields, replace
from typing import TYPE_CHECKING, Any

import numpy as np
import torch

from dal3d import ops
from dal3d.data.scan import Array, subsample_rows
from dal3d.data.sensor import estimation
from dal3d.ops.projection import validate_azimuth_range, validate_elevations

if TYPE_CHECKING:
    from dal3d.data.frame import Frame

ESTIMATED_NAME = "estimated"
KITTI_MOUNTING_HEIGHT = 1.73

_SAMPLE_SIZE = 2048
_MIN_POINTS = 100
_FOV_TOLERANCE_DEGREES = 2.0
_MAX_OUTLIER_FRACTION = 0.05
# An estimate covers only the angles that returned points in its frames. A model that reads no range
# image loses no point outside them.
_MAX_UNPROJECTED_OUTLIER_FRACTION = 0.5
_MAX_MEDIAN_RANGE = 150
_ESTIMATION_FRAME_COUNT = 32
_ESTIMATION_POINT_COUNT = 400_000  # Over all frames.
_VERSION_1_FIELDS = ("name", "beams", "fov_up", "fov_down", "intensity_scale")


class SensorMismatchError(ValueError):
    """A scan is from another sensor, or in other units or coordinates."""


@dataclass(frozen=True, repr=False)
class Sensor:
    """A LiDAR, and the grid of its range images. Angles are degrees, and lengths metres.

    beams: the number of rows.
    fov_up, fov_down: the vertical field of view, above the horizon.
    intensity_scale: the stored intensity that is normalised to 1; None ignores intensity.
    elevations: each row's angle; if empty, the rows divide the field of view evenly.
    azimuth_range: the (min, max) of atan2(y, x) that the columns cover; None is the full circle.
    position: the sensor's x, y and z in the scans' coordinates.
    mounting_height: the sensor's height above the ground; None if unknown.
    """

    name: str
    beams: int
    fov_up: float
    fov_down: float
    intensity_scale: float | None = 1.0
    elevations: tuple[float, ...] = ()
    azimuth_range: tuple[float, float] | None = None
    position: tuple[float, float, float] = (0.0, 0.0, 0.0)
    mounting_height: float | None = None

    def __post_init__(self) -> None:
        if not isinstance(self.beams, int) or self.beams < 1:
            raise ValueError(f"beams must be a positive integer, got {self.beams!r}")
        for name in ("fov_up", "fov_down", "intensity_scale"):
            value = getattr(self, name)
            if not isinstance(value, int | float) and (name, value) != ("intensity_scale", None):
                raise TypeError(f"{name} must be an int or a float, got {value!r}")
        if not -90 <= self.fov_down < self.fov_up <= 90:
            raise ValueError(
                f"expected -90 <= fov_down < fov_up <= 90 degrees, got fov_down={self.fov_down} "
                f"and fov_up={self.fov_up}; angles below the horizon are negative"
            )
        if self.intensity_scale is not None and not 0 < self.intensity_scale < math.inf:
            raise ValueError(
                f"intensity_scale must be positive, such as 1 or 255, got {self.intensity_scale}"
            )
        for name in ("elevations", "azimuth_range", "position"):  # Lists would not be hashable.
            if (values := getattr(self, name)) is not None:
                object.__setattr__(self, name, tuple(map(float, values)))
        if len(self.elevations) not in (0, self.beams):
            raise ValueError(
                f"elevations must have beams={self.beams} angles, got {len(self.elevations)}"
            )
        validate_elevations(self.elevations)
        if self.azimuth_range is not None:
            validate_azimuth_range(self.azimuth_range)
        if len(self.position) != 3 or not all(map(math.isfinite, self.position)):
            raise ValueError(f"position must be a finite x, y and z, got {list(self.position)}")
        if self.mounting_height is not None and not 0 <= self.mounting_height < math.inf:
            raise ValueError(f"mounting_height must be 0 or more, got {self.mounting_height}")

    def __repr__(self) -> str:
        return f"Sensor({', '.join(f'{key}={value!r}' for key, value in self.to_dict().items())})"

    def to_dict(self) -> dict[str, Any]:
        """Return the fields, without those after `intensity_scale` that have their default.

        Resumable runs compare this and the `repr` with stored ones, which may lack those fields.
        """
        return {
            field.name: getattr(self, field.name)
            for field in fields(self)
            if field.name in _VERSION_1_FIELDS or getattr(self, field.name) != field.default
        }

    def describe(self) -> str:
        """Return a one-line summary for users."""
        parts = [f"{self.beams} rows from {self.fov_down:g} to {self.fov_up:g} degrees"]
        if self.azimuth_range:
            parts.append("azimuth {:g} to {:g} degrees".format(*self.azimuth_range))
        else:
            parts.append("full circle")
        if any(self.position):
            parts.append("at x={:g}, y={:g}, z={:g} m".format(*self.position))
        if self.mounting_height is not None:
            parts.append(f"{self.mounting_height:g} m above the ground")
        scale = self.intensity_scale
        parts.append(f"intensity 0 to {scale:g}" if scale else "no intensity")
        return f"{self.name} ({', '.join(parts)})"

    @staticmethod
    def preset(name: str) -> Sensor:
        """Return the sensor `name` from `SENSORS`, ignoring case, spaces and hyphens."""
        for sensor in (*SENSORS.values(), AUTO_SENSOR):
            if _normalize_name(sensor.name) == _normalize_name(name):
                return sensor
        raise ValueError(f"sensor must be one of {', '.join(SENSORS)}, or auto, got {name!r}")

    @staticmethod
    def from_frames(frames: Sequence[Frame]) -> Sensor:
        """Estimate the sensor from up to 32 evenly spaced `frames`, reading only their points."""
        return estimate_sensor(sample_scans(frames))

    def project(self, points: torch.Tensor, width: int = 1024) -> ops.RangeImage[torch.Tensor]:
        """Project `points` [N, 3 or more] onto this sensor's grid of `width` columns.

        The image's range, x, y and z are relative to `position`.
        """
        if any(self.position):
            shifted = points.clone()
            # A missing return must stay at the origin.
            shifted[:, :3] -= points.new_tensor(self.position) * points[:, :3].any(1, keepdim=True)
            points = shifted
        grid = self.beams, width, self.fov_up, self.fov_down
        return ops.spherical_projection(
            points, *grid, elevations=self.elevations or None, azimuth_range=self.azimuth_range
        )

    def normalize(self, points: torch.Tensor) -> torch.Tensor:
        """Return `points` [N, 4] with intensity from 0 to 1. The result may alias the input."""
        if self.intensity_scale == 1:
            return points
        scaled = points.clone()
        scaled[:, 3] = points[:, 3] / self.intensity_scale if self.intensity_scale else 0
        return scaled

    def check(
        self, points: torch.Tensor, name: str = "the scan", *, projected: bool = True
    ) -> None:
        """Raise `SensorMismatchError` if the unnormalised `points` [N, 4] do not fit.

        `name` identifies the scan in the message. `projected` is whether the points go into a range
        image, which needs all of them inside the field of view.
        """
        if points.ndim != 2 or points.shape[1] < 4:
            raise ValueError(f"points must be [N, 4 or more], got {list(points.shape)}")
        sample = _sample_returns(points, _SAMPLE_SIZE)
        if sample.shape[1] < _MIN_POINTS or not (
            causes := self._find_mismatches(sample, projected)
        ):
            return
        suggestion = "No preset fits it"
        if candidates := [
            sensor for sensor in SENSORS.values() if not sensor._find_mismatches(sample)
        ]:
            low, high = _compute_angle_range(estimation.compute_elevations(sample[:3]))
            best = min(
                candidates,
                key=lambda sensor: abs(sensor.fov_down - low) + abs(sensor.fov_up - high),
            )
            suggestion = f"The closest preset is {best.name!r}"
        raise SensorMismatchError(
            f"{name} does not fit the sensor {self.name!r}: {'; '.join(causes)}. {suggestion}. "
            "Use a model trained for the scan's sensor, or convert the scans."
        )

    def _find_mismatches(self, sample: Array, projected: bool = True) -> list[str]:
        """Return the reasons why `sample` [4, N] does not fit this sensor."""
        xyz = sample[:3] - np.array(self.position)[:, None]
        is_strict = projected or self.name != ESTIMATED_NAME
        max_fraction = _MAX_OUTLIER_FRACTION if is_strict else _MAX_UNPROJECTED_OUTLIER_FRACTION
        ranges = np.sqrt(np.einsum("ij,ij->j", xyz, xyz))
        causes = (
            _find_unit_mismatch(ranges) or self._find_elevation_mismatch(xyz, ranges, max_fraction),
            self._find_azimuth_mismatch(xyz) if projected else None,
            self._find_intensity_mismatch(sample[3]),
        )
        return [cause for cause in causes if cause]

    def _find_elevation_mismatch(
        self, xyz: Array, ranges: Array, max_fraction: float
    ) -> str | None:
        # This runs for every scan, so it compares heights and computes no angle.
        min_sine = math.sin(math.radians(max(self.fov_down - _FOV_TOLERANCE_DEGREES, -90)))
        max_sine = math.sin(math.radians(min(self.fov_up + _FOV_TOLERANCE_DEGREES, 90)))
        is_far = ranges > estimation.MIN_RANGE
        is_outside = is_far & ((xyz[2] < min_sine * ranges) | (xyz[2] > max_sine * ranges))
        far_count, outside_count = np.count_nonzero(is_far), np.count_nonzero(is_outside)
        if far_count < _MIN_POINTS or (fraction := outside_count / far_count) <= max_fraction:
            return None
        low, high = _compute_angle_range(estimation.compute_elevations(xyz))
        return (
            f"its points lie from {low:.0f} to {high:.0f} degrees above the horizon, "
            f"{fraction:.0%} of them outside the field of view of {self.fov_down:g} to "
            f"{self.fov_up:g} (the sensor must be at the origin, with z up)"
        )

    def _find_azimuth_mismatch(self, xyz: Array) -> str | None:
        if self.azimuth_range is None:
            return None
        low, high = self.azimuth_range
        is_outside = (np.degrees(np.arctan2(xyz[1], xyz[0])) - low) % 360 > high - low
        is_outside &= np.hypot(xyz[0], xyz[1]) > estimation.MIN_NEAR_RANGE
        if (fraction := is_outside.mean()) <= _MAX_OUTLIER_FRACTION:
            return None
        return f"{fraction:.0%} of its points are outside the azimuth range of {low:g} to {high:g}"

    def _find_intensity_mismatch(self, intensity: Array) -> str | None:
        if self.intensity_scale is None:
            return None
        if not intensity.any():
            return "it has no intensity, which only a sensor with intensity_scale=None allows"
        max_intensity = np.abs(intensity).max()
        too_high = np.mean(intensity > 1.5 * self.intensity_scale) > _MAX_OUTLIER_FRACTION
        if too_high or max_intensity <= self.intensity_scale / 200:
            return (
                f"its intensity reaches {max_intensity:.3g}, "
                f"on a scale of 0 to {self.intensity_scale:g}"
            )
        return None


def sample_scans(frames: Sequence[Frame]) -> list[tuple[Array, int]]:
    """Return a sample [4, N] of the returns, and their count, for evenly spaced `frames`.

    A scan that cannot be read is skipped, unless all are: it is reported when it is used.
    """
    frame_count = min(len(frames), _ESTIMATION_FRAME_COUNT)
    samples, errors = [], []
    for index in np.linspace(0, len(frames) - 1, frame_count, dtype=int).tolist():
        try:
            points = frames[index].points
        except (ValueError, OSError) as error:
            errors.append(error)
            continue
        sample_size = _ESTIMATION_POINT_COUNT // frame_count
        sample = _sample_returns(points, sample_size)
        sampled_count = max(len(subsample_rows(np.empty((len(points), 0)), sample_size)), 1)
        samples.append((sample, sample.shape[1] * len(points) // sampled_count))
    if errors and not samples:
        raise errors[0]
    return samples


def has_enough_points(samples: list[tuple[Array, int]]) -> bool:
    """Test whether `samples`, from `sample_scans`, are large enough for `estimate_sensor`."""
    return sum(sample.shape[1] for sample, _ in samples) >= _MIN_POINTS


def estimate_sensor(samples: list[tuple[Array, int]]) -> Sensor:
    """Estimate the sensor of `samples`, from `sample_scans`."""
    if not has_enough_points(samples):
        raise ValueError(
            f"frames must have at least {_MIN_POINTS} finite points to estimate a sensor from; "
            "pass more frames, or name the sensor"
        )
    points = np.hstack([sample for sample, _ in samples])
    if cause := _find_unit_mismatch(np.linalg.norm(points[:3], axis=0)):
        raise SensorMismatchError(f"cannot estimate a sensor from the frames' sample: {cause}")
    position, beams = np.zeros((3, 1)), estimation.estimate_beams(points[:3])
    ground_z = estimation.estimate_ground_z([sample[:3] for sample, _ in samples])
    # A vehicle's coordinates have their origin near the ground.
    if beams is None and (ground_z is None or ground_z > -1):
        position = estimation.estimate_position(points[:3])[:, None]
        beams = estimation.estimate_beams(points[:3] - position)
        ground_z = estimation.estimate_ground_z([sample[:3] - position for sample, _ in samples])
    xyz = points[:3] - position
    azimuth_range = estimation.estimate_azimuth_range(xyz)
    has_beams = beams is not None
    angles = estimation.compute_elevations(xyz)
    if len(angles) < _MIN_POINTS:
        angles = estimation.compute_elevations(xyz, 0)
    if beams is None:
        point_count = max(count for _, count in samples)
        beams = estimation.estimate_rows(angles, _choose_row_count(point_count, azimuth_range))
    low, high = np.percentile(angles, [0.1, 99.9])
    fov_up = max(round(float(max(beams[0], high)), 1), -89.9)
    fov_down = round(float(min(beams[-1], low, fov_up - 0.1)), 1)
    x, y, z = position.ravel().round(2) + 0  # The sum removes negative zeros.
    sensor = Sensor(
        ESTIMATED_NAME,
        len(beams),
        fov_up,
        fov_down,
        estimation.estimate_intensity_scale(points[3]),
        tuple(beams.round(2)),
        azimuth_range,
        (x, y, z),
        None if ground_z is None else round(-ground_z, 2),
    )
    # The HDL-64E's beams overlap, and its customary grid keeps models of KITTI interchangeable.
    kitti = SENSORS["kitti"]
    has_kitti_grid = (
        not has_beams
        and azimuth_range is None
        and max(abs(sensor.fov_up - kitti.fov_up), abs(sensor.fov_down - kitti.fov_down))
        <= _FOV_TOLERANCE_DEGREES
    )
    return kitti if has_kitti_grid and is_within_kitti(sensor) else sensor


def is_within_kitti(sensor: Sensor) -> bool:
    """Test whether `sensor` has KITTI's intensity scale and height, and no angle beyond KITTI's."""
    kitti, height = SENSORS["kitti"], sensor.mounting_height
    return (
        (sensor.intensity_scale, sensor.position) == (kitti.intensity_scale, kitti.position)
        and sensor.fov_up <= kitti.fov_up + _FOV_TOLERANCE_DEGREES
        and sensor.fov_down >= kitti.fov_down - _FOV_TOLERANCE_DEGREES
        and (height is None or abs(height - KITTI_MOUNTING_HEIGHT) < 0.5)
    )


def _choose_row_count(point_count: int, azimuth_range: tuple[float, float] | None) -> int:
    """Return the rows for scans of `point_count`: a spinning beam has up to about 2,000 points."""
    low, high = azimuth_range or (0, 360)
    row_count = 2 ** math.ceil(math.log2(max(point_count * 360 / (high - low) / 2200, 16)))
    return int(min(row_count, 128 if point_count > 150_000 else 64))


def _sample_returns(points: torch.Tensor, count: int) -> Array:
    """Return float64 [4, N]: about `count` of `points`, less the missing returns among them."""
    rows = subsample_rows(points[:, :4].float().numpy(force=True), count)
    sample = np.ascontiguousarray(rows.T, np.float64)
    is_return = np.isfinite(sample).all(axis=0) & (sample[:3] != 0).any(axis=0)
    return sample if is_return.all() else sample.compress(is_return, axis=1)


def _find_unit_mismatch(ranges: Array) -> str | None:
    if 2 * np.count_nonzero(ranges <= _MAX_MEDIAN_RANGE) >= len(ranges):
        return None
    return (
        f"half of its points are over {np.median(ranges):.0f} from the origin, so it is not in "
        "metres or not centred on the sensor"
    )


def _compute_angle_range(angles: Array) -> Array:
    return np.percentile(angles, [0.5, 99.5]) if len(angles) else np.zeros(2)


def _normalize_name(name: str) -> str:
    return "".join(filter(str.isalnum, name.lower()))


# Hesai's default calibration.
# fmt: off
_PANDAR64_ELEVATIONS = (
    14.882, 11.032, 8.059, 5.057, 3.04, 2.028, 1.86, 1.688, 1.522, 1.351, 1.184,
    1.013, 0.846, 0.675, 0.508, 0.337, 0.169, 0.0, -0.169, -0.337, -0.508, -0.675,
    -0.845, -1.013, -1.184, -1.351, -1.522, -1.688, -1.86, -2.028, -2.198, -2.365, -2.536,
    -2.7, -2.873, -3.04, -3.21, -3.375, -3.548, -3.712, -3.884, -4.05, -4.221, -4.385,
    -4.558, -4.72, -4.892, -5.057, -5.229, -5.391, -5.565, -5.726, -5.898, -6.061, -7.063,
    -8.059, -9.06, -9.885, -11.032, -12.006, -12.974, -13.93, -18.889, -24.897,
)
# fmt: on

SENSORS = {
    sensor.name: sensor
    for sensor in (
        Sensor("kitti", 64, 3.0, -25.0, 1.0),
        Sensor("nuscenes", 32, 10.67, -30.67, 255.0),
        Sensor("hdl-32e", 32, 10.67, -30.67, 255.0),
        Sensor("hdl-64e", 64, 3.0, -25.0, 255.0),
        Sensor("vlp-16", 16, 15.0, -15.0, 255.0),
        Sensor("pandar64", 64, 15.0, -25.0, 255.0, _PANDAR64_ELEVATIONS),
        # Ouster's signal has 16 bits, but rarely exceeds 1024; RELLIS-3D stores it over 65535.
        Sensor("os1-64", 64, 17.0, -16.5, 1024.0),
        Sensor("rellis", 64, 17.0, -16.5, 1024 / 65535),
        # Rev 7 spans 42.4 degrees, and each unit is offset by up to a degree.
        Sensor("os1-rev7-32", 32, 21.9, -21.9, 1024.0),
        Sensor("os1-rev7-64", 64, 21.5, -21.5, 1024.0),
        Sensor("os1-rev7-128", 128, 21.4, -21.4, 1024.0),
    )
}
# A learner's default, which training replaces by an estimate. Until then it acts as KITTI's.
AUTO_SENSOR = replace(SENSORS["kitti"], name="auto")
