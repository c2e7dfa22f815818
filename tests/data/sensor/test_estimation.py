from types import SimpleNamespace

import numpy as np
import pytest
import torch

from dal3d.data import SENSORS, Sensor, SensorMismatchError, open_dataset, read_points
from tests.data.data_fixtures import make_scan

HDL_32E = np.linspace(10.67, -30.67, 32)


def make_frames(*scans):
    return [SimpleNamespace(points=torch.as_tensor(scan).float()) for scan in scans]


def simulate_beams(elevations, height=1.5, azimuth_range=(-180, 180), position=(0, 0, 0)):
    """Return one point per beam and column, on the ground or on obstacles 6 to 40 m away."""
    rng = np.random.default_rng(0)
    azimuths = np.linspace(*azimuth_range, 1025)[:-1] + np.ptp(azimuth_range) / 2048
    pitch, yaw = (np.radians(angles).ravel() for angles in np.meshgrid(elevations, azimuths))
    ground_range = height / np.tan(np.maximum(-pitch, 1e-6))
    horizontal = np.minimum(rng.uniform(6, 40, len(pitch)), ground_range)
    xyz = horizontal[:, None] * np.stack([np.cos(yaw), np.sin(yaw), np.tan(pitch)], axis=1)
    return torch.tensor(np.c_[xyz + position, rng.integers(1, 256, len(xyz))]).float()


def compute_retained_fraction(sensor, points, width):
    has_return = points[:, :3].isfinite().all(1) & points[:, :3].any(1)
    return float((sensor.project(points, width).index >= 0).sum() / has_return.sum())


def test_from_frames_recovers_non_uniform_beams():
    pandar = SENSORS["pandar64"]
    points = simulate_beams(pandar.elevations)
    sensor = Sensor.from_frames(make_frames(points))
    assert sensor.elevations == pytest.approx(pandar.elevations, abs=0.011)
    assert (sensor.intensity_scale, sensor.azimuth_range) == (255, None)
    assert sensor.mounting_height == pytest.approx(1.5, abs=0.02)
    assert compute_retained_fraction(sensor, points, 1024) == 1


def test_pandar64_preset_retains_nominal_beams():
    degrees = [15, 11, 8, 5, 3, *np.linspace(2, -6, 49), *range(-7, -15, -1), -19, -25]
    assert compute_retained_fraction(SENSORS["pandar64"], simulate_beams(degrees), 1024) == 1


def test_from_frames_finds_steep_beams_of_low_sensor():
    elevations = np.linspace(45, -45, 32)
    sensor = Sensor.from_frames(make_frames(simulate_beams(elevations, height=0.5)))
    assert sensor.elevations == pytest.approx(elevations, abs=0.02)


@pytest.mark.parametrize("azimuth_range", [(-60, 60), (150, 250)])
def test_from_frames_finds_sector(azimuth_range):
    sensor = Sensor.from_frames(make_frames(simulate_beams(HDL_32E, 1.5, azimuth_range)))
    assert sensor.azimuth_range == azimuth_range
    surround = simulate_beams(HDL_32E)
    sensor.check(surround, projected=False)
    with pytest.raises(SensorMismatchError, match="outside the azimuth range"):
        sensor.check(surround)


def test_from_frames_finds_position_in_vehicle_coordinates():
    points = simulate_beams(HDL_32E, 1.8, position=(1.2, 0, 1.8))
    points[0] = 0
    sensor = Sensor.from_frames(make_frames(points))
    assert sensor.position == pytest.approx((1.2, 0, 1.8), abs=0.1)
    assert sensor.elevations == pytest.approx(HDL_32E, abs=0.2)
    assert sensor.project(points).pixel[0] == -1


@pytest.mark.parametrize(
    ("maximum", "expected"),
    [(0, None), (1, 1), (100, 255), (3000, 4096), (0.01, 1 / 64), (-30, 32)],
)
def test_from_frames_finds_intensity_scale(maximum, expected):
    points = torch.from_numpy(make_scan(2000) * np.float32([1, 1, 1, maximum]))
    sensor = Sensor.from_frames(make_frames(points))
    assert sensor.intensity_scale == expected
    sensor.check(points)


@pytest.mark.parametrize(
    ("scans", "message"),
    [
        ([], "at least 100 finite points"),
        ([np.full((500, 4), np.nan)], "at least 100 finite points"),
        ([make_scan() * [1000, 1000, 1000, 1]], "not in metres"),
    ],
)
def test_from_frames_rejects_unusable_scans(scans, message):
    with pytest.raises(ValueError, match=message):
        Sensor.from_frames(make_frames(*scans))


@pytest.mark.parametrize(
    "points",
    [simulate_beams([0.0]), np.ones((500, 4)), np.tile([0, 0, 9, 1], (500, 1)), make_scan() / 100],
    ids=["planar", "one point", "zenith", "near"],
)
def test_from_frames_accepts_degenerate_scans(points):
    (frame,) = make_frames(points)
    sensor = Sensor.from_frames([frame])
    sensor.check(frame.points)
    assert (sensor.project(frame.points).pixel >= 0).all()


def test_sensor_repr_matches_format_version_1():
    expected = "Sensor(name='kitti', beams=64, fov_up=3.0, fov_down=-25.0, intensity_scale=1.0)"
    assert repr(SENSORS["kitti"]) == expected


def open_sample(sample_data, name):
    path = sample_data / name
    if path.is_file():
        return make_frames(read_points(path))
    frames = open_dataset(path)
    return frames[:: len(frames) // 12 + 1]


@pytest.mark.parametrize(
    ("name", "elevations", "tolerance"),
    [
        ("formats/nuscenes.pcd.bin", HDL_32E, 0.3),
        ("formats/binary-xyzi.pcd", HDL_32E, 0.02),
        ("recordings/velodyne-camera", HDL_32E, 0.02),
        ("astyx", np.linspace(15, -15, 16), 0.05),
        ("recordings/ouster-ros1", np.linspace(16.6, -16.6, 64), 0.3),
        ("formats/ouster-rellis.bin", np.linspace(16.6, -16.6, 64), 0.5),
    ],
)
def test_real_beams_match_specification(sample_data, name, elevations, tolerance):
    sensor = Sensor.from_frames(open_sample(sample_data, name))
    assert sensor.elevations == pytest.approx(elevations, abs=tolerance)


@pytest.mark.parametrize("name", ["recordings/velodyne-camera", "formats/binary-xyzi.pcd"])
def test_real_scan_in_vehicle_coordinates_gives_offset(sample_data, name):
    points = open_sample(sample_data, name)[0].points
    points = points[points[:, :3].any(1)] + torch.tensor([1.2, 0.1, 1.9, 0])
    sensor = Sensor.from_frames(make_frames(points))
    assert sensor.position == pytest.approx((1.2, 0.1, 1.9), abs=0.1)
    assert sensor.beams == 32


def test_real_beam_count_matches_ring_field(sample_data):
    frames = open_dataset(sample_data / "recordings/husky")
    assert Sensor.from_frames(frames).beams == frames[0].scan.ring.max() + 1 == 32


def test_real_mountings_match_calibration(sample_data):
    nuscenes = Sensor.from_frames(open_sample(sample_data, "formats/nuscenes.pcd.bin"))
    assert nuscenes.mounting_height == pytest.approx(1.84, abs=0.05)
    argoverse = Sensor.from_frames(open_sample(sample_data, "argoverse2"))
    assert argoverse.position == pytest.approx((1.35, 0, 1.58), abs=0.12)
    assert Sensor.from_frames(open_sample(sample_data, "semantic-kitti")) == SENSORS["kitti"]


@pytest.mark.parametrize(
    "name",
    [
        "formats/binary-padded-fields.pcd",
        "formats/compressed-organised.pcd",
        "formats/nuscenes.pcd.bin",
        "argoverse2",
        "astyx",
        "kitti-object",
        "openpcdet-custom",
        "recordings/husky",
        "recordings/livox",
    ],
)
def test_real_range_images_use_every_row_and_column(sample_data, name):
    frames = open_sample(sample_data, name)
    sensor = Sensor.from_frames(frames)
    is_used = torch.stack([sensor.project(frame.points, 256).index >= 0 for frame in frames]).any(0)
    assert is_used.any(1).all()
    assert is_used.any(0).float().mean() > 0.98
    assert compute_retained_fraction(sensor, frames[0].points, 2048) > 0.75
