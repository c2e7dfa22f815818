import importlib
import json
import math
import re
import sys
from contextlib import nullcontext
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch

from dal3d.common.atomic_io import create_temporary_path
from dal3d.data import SENSORS, open_dataset, read_kitti_boxes, simulate
from dal3d.data.kitti_text import format_labels
from dal3d.data.layouts.semantic_kitti import RAW_IDS
from tests.kills import KILLED, Fork

pytest.importorskip("numba")

from dal3d.data.simulation import api, ray_casting, shapes
from dal3d.data.simulation.camera import select_visible_boxes
from dal3d.data.simulation.drive import SimulatedDrive
from dal3d.data.simulation.route import SCAN_RATE_HZ, Route
from dal3d.data.simulation.traffic import add_traffic

SETTINGS = {"seed": 3, "stride": 7, "stopped": 0.013, "width": 512}
SMALL_SETTINGS = {"drives": 1, "frames": 2, "width": 32}
CLASS_BY_RAW_ID = {ids[0]: name for name, ids in RAW_IDS.items()}


@pytest.fixture(scope="module")
def semantic_dataset(tmp_path_factory):
    return simulate(tmp_path_factory.mktemp("segmented"), 4, 3, **SETTINGS)


@pytest.fixture(scope="module")
def object_dataset(tmp_path_factory):
    return simulate(tmp_path_factory.mktemp("boxed"), 4, 3, layout="kitti-object", **SETTINGS)


def read_tree(directory):
    return {p.relative_to(directory): p.is_file() and p.read_bytes() for p in directory.rglob("*")}


def to_box_frame(points, box):
    flat = (points[:, 0] - box[0] + 1j * (points[:, 1] - box[1])) * np.exp(-1j * box[6])
    return np.stack([flat.real, flat.imag, points[:, 2] - box[2]], axis=1)


def cast_shapes(rows, slopes, columns=90):
    """Cast rays at `rows` of (primitive, x, y, heading, length, width, bottom, top, free_path)."""
    table = np.zeros(len(rows), shapes.SHAPE_DTYPE)
    names = ("primitive", "x", "y", "heading", "length", "width", "bottom", "top", "free_path")
    for name, values in zip(names, zip(*rows, strict=True), strict=False):
        table[name] = values
    angles = np.arange(columns) * math.tau / columns
    slopes = np.tile(np.float32(slopes), (columns, 1))
    depths, shape_indices = np.full_like(slopes, 80), np.full(slopes.shape, -1, np.int32)
    azimuths = np.stack([np.cos(angles), np.sin(angles)], axis=1)
    return (
        depths,
        shape_indices,
        ray_casting.cast_rays(table, azimuths, slopes, np.ones_like(slopes), depths, shape_indices),
    )


@pytest.mark.parametrize("primitive", [shapes.BOX, shapes.CYLINDER, shapes.ELLIPSOID])
@pytest.mark.parametrize(
    ("x", "y", "heading"), [(5, 0.2, 0), (4, 1.5, 0), (-5, 0.1, 0.7), (1, -3, 2), (0.3, 0.2, 1)]
)
def test_cast_rays_matches_ray_marching(primitive, x, y, heading):
    slopes, steps = np.linspace(-0.4, 0.05, 10), np.arange(0, 9, 0.01)
    depths, shape_indices, _ = cast_shapes([(primitive, x, y, heading, 4, 2, -1.7, -0.2)], slopes)
    flat = np.exp(1j * np.arange(90) * math.tau / 90)[:, None, None] * steps
    flat, up = np.broadcast_arrays(flat, slopes[:, None] * steps)
    samples = np.stack([flat.real, flat.imag, up], axis=-1).reshape(-1, 3)
    a, b, c = (to_box_frame(samples, [x, y, -0.95, 0, 0, 0, heading]) / [2, 1, 0.75]).T ** 2
    size = [np.maximum(np.maximum(a, b), c), np.maximum(a + b, c), a + b + c][primitive]
    inside = (size <= 1).reshape(flat.shape)
    hit = inside.any(axis=2)
    assert hit.any()
    np.testing.assert_allclose(depths[hit], steps[inside.argmax(axis=2)][hit], atol=0.011)
    assert (shape_indices[~hit] == 0).sum() <= 2  # grazes that fall between two steps


def test_cast_rays_nearest_hit_with_penetration():
    wall, leaves = (shapes.BOX, 10, 0, 0, 2, 2, -1, 1, 0), (shapes.BOX, 5, 0, 0, 2, 2, -1, 1)
    for rows, depth in [
        ([wall, (*leaves, 0.5)], 4.5),
        ([(*leaves, 0.5), wall], 4.5),
        ([wall, (*leaves, 3)], 9),
    ]:
        assert cast_shapes(rows, [0.01])[0][0, 0] == pytest.approx(depth)


def test_outline_measures_occlusion_without_blocking():
    screen = (shapes.BOX, 5, 2, 0, 0.1, 4, -1, 1, 0)
    _, shape_indices, occluded_fractions = cast_shapes(
        [screen, (shapes.BOX, 10, 0, 0, 1, 4, -1, 1, math.inf)], [0.01], 2000
    )
    assert occluded_fractions[1] == pytest.approx(0.5, abs=0.02)
    assert shape_indices.max() == 0


def test_semantic_kitti_round_trips(semantic_dataset):
    assert semantic_dataset.ids[3:6] == ["01/000000", "01/000001", "01/000002"]
    drive = SimulatedDrive(3, 1, 15, 0.013, 512)
    for frame, tick in zip(semantic_dataset[3:6], (0, 7, 14), strict=True):
        scan = drive.render_scan(tick)
        np.testing.assert_array_equal(frame.points, scan.points)
        np.testing.assert_array_equal(frame.point_instances, scan.labels >> 16)
        names = [semantic_dataset.class_names[label] for label in frame.point_labels.tolist()]
        assert names == [CLASS_BY_RAW_ID[raw] for raw in (scan.labels & 0xFFFF).tolist()]
        np.testing.assert_allclose(frame.pose, drive.compute_pose(tick), rtol=0, atol=1e-12)
        assert frame.time == tick / 10
        SENSORS["kitti"].check(frame.points, frame.id)
    np.testing.assert_allclose(semantic_dataset[3].pose, np.eye(4), atol=1e-12)


def test_kitti_object_round_trips_with_same_scans(object_dataset, semantic_dataset):
    assert object_dataset.drives == semantic_dataset.drives
    drives, count = [SimulatedDrive(3, index, 15, 0.013, 512) for index in range(4)], 0
    for frame, semantic_frame in zip(object_dataset, semantic_dataset, strict=True):
        assert torch.equal(frame.points, semantic_frame.points)
        assert frame.time == semantic_frame.time
        expected, actual = (
            drives[int(frame.drive)].render_scan(round(frame.time * 10)).boxes,
            frame.boxes,
        )
        assert actual.names == expected.names
        for field in ("values", "truncation", "occlusion", "image_boxes", "dont_care"):
            assert torch.equal(getattr(actual, field), getattr(expected, field)), field
        count += len(actual)
    assert count > 10


def test_splits_hold_out_complete_drives(object_dataset):
    root = object_dataset[0].path.parents[2]
    assert open_dataset(root, split="train").drives == ["00"] * 3 + ["01"] * 3 + ["02"] * 3
    assert open_dataset(root, split="val").drives == ["03"] * 3


def test_rotated_box_uses_kitti_convention(tmp_path, object_dataset):
    values = np.array([[20.27, -3, -1, 4.5, 1.75, 1.5, 0.5], [-20, 0, -1, 4, 2, 1, 0]])
    boxes = select_visible_boxes(values, ["Van", "Car"], np.array([0.3, 0]), np.array([50, 50]))
    (line,) = format_labels(boxes)
    words, rotation = line.split(), -0.5 - math.pi / 2
    assert words[:4] == ["Van", "0.00", "1", f"{rotation - math.atan(3 / 20):.2f}"]
    expected = [1.5, 1.75, 4.5, 3, 1.67, 20, rotation]
    assert [float(word) for word in words[8:]] == pytest.approx(expected)
    (tmp_path / "box.txt").write_text(line)
    actual = read_kitti_boxes(tmp_path / "box.txt", object_dataset[0].calibration)
    assert torch.equal(actual.values, torch.tensor(values[:1], dtype=torch.float32))


def test_boxes_enclose_instance_points(object_dataset, semantic_dataset):
    checked_count = 0
    for frame, semantic_frame in zip(object_dataset, semantic_dataset, strict=True):
        points, instances, boxes = (
            frame.points.numpy(),
            semantic_frame.point_instances.numpy(),
            frame.boxes,
        )
        for box, image_box, truncation in zip(
            boxes.values.numpy(), boxes.image_boxes.numpy(), boxes.truncation, strict=True
        ):
            if np.hypot(*box[:2]) > 40:
                continue
            local = abs(to_box_frame(points, box)) - box[3:6] / 2
            is_instance = (
                instances == np.bincount(instances[(local < 0.03).all(axis=1)])[1:].argmax() + 1
            )
            # Boxes stand upright in the LiDAR's frame, which tilts by up to 1.4 degrees.
            assert local[is_instance].max() < 0.05 + 0.0125 * box[3]
            if truncation == 0:
                pixels = np.c_[points[is_instance, :3], np.ones(is_instance.sum())]
                pixels = pixels @ frame.calibration.lidar_to_image.numpy().T
                middle = np.median(pixels[:, :2] / pixels[:, 2:], axis=0)
                assert (image_box[:2] - 2 < middle).all()
                assert (middle < image_box[2:] + 2).all()
            checked_count += 1
    assert checked_count > 5


def test_poses_align_static_objects():
    drive = SimulatedDrive(0, 1, 200, 0, 2112)
    tick = max(
        range(0, 190, 10),
        key=lambda t: abs(drive.compute_pose(t + 10) - drive.compute_pose(t))[0, 1],
    )
    poles, roads = [], []
    for scan_tick in (tick, tick + 10):
        scan, pose = drive.render_scan(scan_tick), drive.compute_pose(scan_tick)
        world = scan.points[:, :3] @ pose[:3, :3].T + pose[:3, 3]
        roads.append(world[scan.labels == RAW_IDS["road"][0]])
        poles.append(world[scan.labels == RAW_IDS["pole"][0], :2])
    plane = np.linalg.lstsq(roads[0], np.ones(len(roads[0])))[0]
    assert abs(roads[1] @ plane - 1).max() / np.linalg.norm(plane) < 0.08
    assert np.linalg.norm((drive.compute_pose(tick + 10) - drive.compute_pose(tick))[:3, 3]) > 4
    assert np.median(np.linalg.norm(poles[0][:, None] - poles[1], axis=2).min(axis=1)) < 0.15


def test_stop_produces_near_duplicate_scans():
    drive = SimulatedDrive(0, 0, 300, 0.5, 512)
    speeds = drive.route.speeds[Route.start_tick :][:300]
    tick = np.flatnonzero(speeds[:-1] + speeds[1:] == 0)[0]
    np.testing.assert_array_equal(drive.compute_pose(tick), drive.compute_pose(tick + 1))

    def get_occupied_voxels(tick):
        return set(map(tuple, np.floor(drive.render_scan(tick).points[:, :3] / 0.5).tolist()))

    def compute_overlap(tick):
        return len(get_occupied_voxels(tick) & get_occupied_voxels(tick + 1)) / len(
            get_occupied_voxels(tick)
        )

    assert compute_overlap(tick) > max(0.7, compute_overlap(speeds[:-1].argmax()) + 0.1)
    assert not np.array_equal(
        drive.render_scan(tick).points[:100], drive.render_scan(tick + 1).points[:100]
    )


@pytest.mark.parametrize(("stopped", "hours"), [(0, 1), (0.013, 8), (0.3, 1)])
def test_route_matches_requested_stop_fraction(stopped, hours):
    routes = [
        Route(np.random.default_rng(seed), 3600 * SCAN_RATE_HZ, stopped) for seed in range(hours)
    ]
    speeds = np.stack([route.speeds[: 3600 * SCAN_RATE_HZ] for route in routes])
    assert (speeds == 0).mean() == pytest.approx(stopped, rel=0.35 if stopped < 0.1 else 0.15)
    assert stopped > 0.1 or 8 < np.median(speeds) < 10.5
    assert abs(np.diff(speeds)).max() * SCAN_RATE_HZ < 3.01


def test_traffic_timing_aperiodic():
    traffic = shapes.ShapeBuilder(np.random.default_rng(0))
    add_traffic(traffic, Route(np.random.default_rng(0), 3600 * SCAN_RATE_HZ, 0))
    ticks = np.unique(traffic.to_array()["passing_time"]) * SCAN_RATE_HZ
    assert (
        max(abs(np.exp(1j * math.tau * ticks / period).mean()) for period in range(2, 101)) < 0.25
    )


def test_statistics_approximate_real_data():
    scans = [SimulatedDrive(0, index, 1, 0.013, 528).render_scan(0) for index in range(30)]
    assert np.mean([4 * len(scan.points) for scan in scans]) == pytest.approx(124_000, rel=0.02)
    assert 3 < np.mean([len(scan.boxes) for scan in scans]) < 7
    counts = np.bincount(np.concatenate([scan.labels & 0xFFFF for scan in scans]), minlength=100)
    percentages = {name: 100 * counts[raw] / counts.sum() for raw, name in CLASS_BY_RAW_ID.items()}
    real = {"road": 29, "vegetation": 19, "terrain": 16, "sidewalk": 14, "building": 7, "fence": 4}
    assert {name: percentages[name] for name in real} == pytest.approx(real, abs=5)
    assert all(0 < percentages[name] < 0.6 for name in ("person", "bicyclist", "bicycle"))


def test_scan_depends_only_on_seed_drive_time(tmp_path, semantic_dataset):
    threads = torch.get_num_threads()
    torch.set_num_threads(threads % 3 + 1)
    try:
        longer = simulate(tmp_path / "longer", 2, 30, **SETTINGS | {"stride": 14})
    finally:
        torch.set_num_threads(threads)
    for name in ("points", "point_labels", "point_instances", "pose"):
        assert torch.equal(getattr(longer["01/000001"], name), getattr(semantic_dataset[5], name))
    other = simulate(tmp_path / "other", 1, 1, **SETTINGS | {"seed": 4})
    assert not any(torch.equal(other[0].points, frame.points) for frame in semantic_dataset)


@pytest.mark.parametrize("name", ["notes.txt", ".hidden", "simulation.json", "sequences/00/a.bin"])
def test_simulate_preserves_existing_files(tmp_path, name):
    (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
    (tmp_path / name).write_bytes(b"\xffmine")
    before = read_tree(tmp_path)
    with pytest.raises(FileExistsError, match="new or empty directory"):
        simulate(tmp_path, **SMALL_SETTINGS)
    with pytest.raises(NotADirectoryError, match="got a file"):
        simulate(tmp_path / name, **SMALL_SETTINGS)
    assert read_tree(tmp_path) == before


def test_simulate_reopens_only_identical_complete_output(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    first = simulate(".", **SMALL_SETTINGS)
    (tmp_path / "picks.txt").write_text("00/000001")
    before = read_tree(tmp_path)
    monkeypatch.delattr(SimulatedDrive, "render_scan")
    assert simulate(tmp_path, **SMALL_SETTINGS).ids == first.ids
    with pytest.raises(FileExistsError, match="another simulation"):
        simulate(tmp_path, seed=1, **SMALL_SETTINGS)
    assert read_tree(tmp_path) == before

    (tmp_path / "sequences/00/labels/000001.label").unlink()
    with pytest.raises(FileExistsError, match="added or removed"):
        simulate(tmp_path, **SMALL_SETTINGS)
    settings_path = tmp_path / "simulation.json"
    settings_path.write_text(json.dumps(json.loads(settings_path.read_text()) | {"version": 99}))
    with pytest.raises(FileExistsError, match="another simulation"):
        simulate(tmp_path, **SMALL_SETTINGS)


def test_simulate_cleans_up_after_interrupt(tmp_path, monkeypatch):
    def interrupt(self, tick):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(SimulatedDrive, "render_scan", interrupt)
        with pytest.raises(KeyboardInterrupt):
            simulate(tmp_path, **SMALL_SETTINGS)
    assert not read_tree(tmp_path)


def test_simulate_removes_staging_after_kill(tmp_path):
    simulate(complete := tmp_path / "whole", **SMALL_SETTINGS)
    killed = tmp_path / "killed"
    assert Fork(lambda: simulate(killed, **SMALL_SETTINGS), step=2).status() == KILLED
    assert [path.name[0] for path in killed.iterdir()] == ["."]
    simulate(killed, **SMALL_SETTINGS)
    assert read_tree(killed) == read_tree(complete)


@pytest.mark.parametrize("seed", [0, 1])
def test_simulate_race_opens_only_matching_output(tmp_path, monkeypatch, seed):
    def build_after_competitor(settings, index):
        monkeypatch.undo()
        simulate(tmp_path / "both", seed=seed, **SMALL_SETTINGS)
        return api.build_drive(settings, index)

    simulate(tmp_path / "alone", seed=seed, **SMALL_SETTINGS)
    monkeypatch.setattr(api, "build_drive", build_after_competitor)
    with pytest.raises(FileExistsError, match="another simulation") if seed else nullcontext():
        assert len(simulate(tmp_path / "both", **SMALL_SETTINGS)) == 2
    assert read_tree(tmp_path / "both") == read_tree(tmp_path / "alone")


def test_simulate_waits_for_concurrent_commit(tmp_path, monkeypatch):
    ids = simulate(tmp_path, **SMALL_SETTINGS).ids
    with create_temporary_path(tmp_path / "simulating") as other:
        other.mkdir()
        last = (settings_path := tmp_path / "simulation.json").rename(other / settings_path.name)
        monkeypatch.setattr("time.sleep", lambda _: last.rename(settings_path))
        assert simulate(tmp_path, **SMALL_SETTINGS).ids == ids


def test_simulate_rejects_insufficient_disk_space(tmp_path):
    with pytest.raises(OSError, match="GB is free"):
        simulate(tmp_path, 10_000, 36_000, width=16_384)


@pytest.mark.parametrize(
    ("name", "value", "error"),
    [
        ("drives", 0, ValueError),
        ("frames", 2.5, TypeError),
        ("seed", -1, ValueError),
        ("seed", None, TypeError),
        ("stride", 1000, ValueError),
        ("width", True, TypeError),
        ("stopped", 5, ValueError),
        ("stopped", math.nan, ValueError),
        ("stopped", "0.1", TypeError),
        ("layout", "nuscenes", ValueError),
    ],
)
def test_simulate_rejects_invalid_settings(tmp_path, name, value, error):
    with pytest.raises(error, match=f"{name} must"):
        simulate(tmp_path / "new", **{name: value})
    assert not read_tree(tmp_path)


def test_data_import_skips_numba(monkeypatch):
    monkeypatch.setattr("dal3d.data", sys.modules["dal3d.data"])
    with mock.patch.dict(sys.modules, numba=None):
        for name in [name for name in sys.modules if name.startswith("dal3d.data")]:
            del sys.modules[name]
        assert importlib.import_module("dal3d.data").simulate is not simulate


def test_documented_example_runs(tmp_path, monkeypatch):
    page = (Path(__file__).parents[2] / "docs" / "simulator.md").read_text("utf-8")
    monkeypatch.chdir(tmp_path)
    names = {}
    exec(re.search(r"```python\n(.*?)```", page, re.DOTALL)[1], names)
    assert len(names["frames"]) == len(names["objects"]) == 10
