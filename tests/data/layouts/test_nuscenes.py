import json
import math
import pickle
import shutil

import numpy as np
import pytest
import torch

from dal3d.data import open_dataset
from dal3d.data.layouts.nuscenes import records
from dal3d.data.layouts.nuscenes.listing import VALIDATION_SCENES
from tests.data.data_fixtures import write_file
from tests.data.layouts.layout_fixtures import (
    count_points_in_boxes,
    make_nuscenes_tables,
    write_nuscenes,
)

IDS = [f"{scene}/{scene}_{step}" for scene in ("scene-0061", "scene-0103") for step in (1, 3)]


@pytest.fixture
def root(tmp_path):
    return write_nuscenes(tmp_path / "nuscenes")


def add_lidarseg(root, content=bytes([1, 0, 3, *[2] * 7])):
    rows = [{"sample_data_token": "scene-0061LIDAR_TOP1", "filename": "lidarseg/v1.0-mini/a.bin"}]
    write_file(root / "v1.0-mini/lidarseg.json", json.dumps(rows))
    write_file(root / rows[0]["filename"], content)


def test_frames_are_lidar_keyframes_at_any_level(root):
    for directory in ("", "v1.0-mini", "samples", "samples/LIDAR_TOP"):
        frames = pickle.loads(pickle.dumps(open_dataset(root / directory)))
        assert frames.ids == IDS
    assert frames.drives == ["scene-0061"] * 2 + ["scene-0103"] * 2
    assert frames[1].time - frames[0].time == 0.5
    assert open_dataset(root.parent).ids == [f"nuscenes/{frame_id}" for frame_id in IDS]


def test_boxes_are_in_lidar_coordinates(root):
    frames = open_dataset(root)
    assert frames[0].pose[:3, 3].tolist() == [100, 51, 2]
    expected = [9, -20, -1, 4.2, 1.8, 1.5, -math.pi / 2]
    assert frames[0].boxes.values.tolist() == [pytest.approx(expected, abs=1e-5)]
    assert frames[0].boxes.names == frames.class_names == ("car",)
    assert len(frames[1].boxes) == 0
    assert [frame.labelled for frame in frames] == [True, True, False, False]
    assert frames[2].boxes is frames[0].point_labels is None


def test_sweeps_are_aligned_by_pose(root):
    add_lidarseg(root)
    frames, single_frames = open_dataset(root, sweeps=3), open_dataset(root)
    scan = frames[1].scan
    assert len(scan.points) == 10 + 9 + 9
    assert torch.equal(scan.points[:10], single_frames[1].points)
    np.testing.assert_allclose(scan.points[[0, 10, 19], :3], [(7, -20, -1)] * 3, atol=1e-5)
    assert scan.extras["time_lag"][[0, 10, 19]].tolist() == [0, 0.25, 0.5]
    assert frames[0].point_labels.tolist() == single_frames[0].point_labels.tolist() + [0] * 9
    fingerprints = {each[1].scan_ref.compute_fingerprint() for each in (frames, single_frames)}
    assert len(fingerprints) == 2
    shutil.rmtree(root / "sweeps")
    with pytest.raises(FileNotFoundError, match="sweeps=3"):
        _ = frames[1].points
    with pytest.raises(ValueError, match="from 1 to 100, got 0"):
        open_dataset(root, sweeps=0)


def test_lidarseg_uses_benchmark_classes(root):
    add_lidarseg(root)
    frames = open_dataset(root)
    names = [frames.class_names[label] for label in frames[0].point_labels[:4]]
    assert (names, len(frames.class_names)) == (["car", "ignored", "ignored", "terrain"], 17)
    text = "labels_16: {0: noise, 1: object, 2: ground}\nlearning_map: {0: 0, 1: 1, 2: 2, 3: 1}"
    frames = open_dataset(root, classes=write_file(root.parent / "map.yaml", text))
    assert frames.class_names == ("ignored", "object", "ground")
    assert frames[0].point_labels[:4].tolist() == [1, 0, 1, 2]
    add_lidarseg(root, bytes(9))
    with pytest.raises(ValueError, match=r"a\.bin: expected 10 bytes.*got 9"):
        _ = frames[0].point_labels


def test_absent_scans_are_skipped(root):
    (root / "samples/LIDAR_TOP/scene-0061_1.pcd.bin").unlink()
    assert open_dataset(root).ids == IDS[1:]
    shutil.rmtree(root / "samples")
    assert open_dataset(root, require_scans=False).ids == IDS
    with pytest.raises(ValueError, match="none of the scans"):
        open_dataset(root)


def test_versions_share_scenes_and_have_splits(root):
    assert open_dataset(root, split="val").ids == IDS[2:]
    write_nuscenes(root, version="v1.0-trainval")
    assert open_dataset(root).ids == IDS
    assert open_dataset(root, split="train").ids == IDS[:2]
    assert len(VALIDATION_SCENES) == 150


def test_root_without_tables_lists_only_lidar(root):
    add_lidarseg(root)
    shutil.rmtree(root / "v1.0-mini")
    frames = open_dataset(root)
    assert (len(frames), set(frames.drives)) == (4, {"samples/LIDAR_TOP"})
    with pytest.raises(ValueError, match="lidarseg"):
        _ = frames[0].labelled


def test_constant_poses_count_as_none(tmp_path):
    tables = make_nuscenes_tables()
    for row in tables["ego_pose"][:4]:
        row["translation"] = [0, 0, 0]
    frames = open_dataset(write_nuscenes(tmp_path, tables))
    assert [frame.pose is None for frame in frames] == [True, True, False, False]


@pytest.mark.parametrize(
    ("table", "row", "field", "value", "message"),
    [
        ("sample_data", 3, "filename", "../other.bin", "below the data set's root"),
        ("sample_data", 3, "sample_token", "x", r"sample\.json: lacks the token 'x'"),
        ("sample_data", 3, "timestamp", None, r"sample_data\.json: .*timestamp"),
        ("ego_pose", 1, "rotation", [0, 0, 0, 0], r"ego_pose\.json: expected unit quaternions"),
        ("sample_annotation", 0, "size", [1, -1, 1], r"sample_annotation\.json: .*sizes"),
    ],
)
def test_invalid_tables_are_rejected(tmp_path, table, row, field, value, message):
    tables = make_nuscenes_tables()
    tables[table][row][field] = value
    with pytest.raises(ValueError, match=message):
        _ = open_dataset(write_nuscenes(tmp_path, tables))[0].boxes


@pytest.mark.parametrize("chunk_bytes", [40, 100, 300])
def test_chunks_split_only_between_rows(tmp_path, monkeypatch, chunk_bytes):
    monkeypatch.setattr(records, "CHUNK_BYTES", chunk_bytes)
    rows = [
        {
            "token": str(index),
            "name": "}, {" * (index % 5 == 0),
            "nested": [{}, {}] * (index % 7 == 0),
        }
        for index in range(50)
    ]
    path = write_file(tmp_path / "scene.json", "\ufeff" + json.dumps(rows))
    chunks = list(records.read_chunks(path, records.Scene))
    assert len(chunks) > 2
    actual = [(row.token, row.name) for chunk in chunks for row in chunk]
    assert actual == [(row["token"], row["name"]) for row in rows]
    with pytest.raises(ValueError, match="truncated"):
        list(records.read_chunks(write_file(path, json.dumps(rows)[:-1]), records.Scene))


def test_real_boxes_reproduce_published_counts(sample_data):
    root = sample_data / "nuscenes"
    (frame,) = open_dataset(root)
    annotations = json.loads((root / "v1.0-mini/sample_annotation.json").read_text())
    expected = [
        row["num_lidar_pts"] for row in annotations if row["sample_token"] == frame.sample_token
    ]
    assert len(expected) == 69
    assert count_points_in_boxes(frame) == expected
    frames = open_dataset(root, require_scans=False)
    assert (len(frames), sum(len(each.boxes) for each in frames)) == (404, 18_538)


def test_real_cameras_face_their_direction(sample_data):
    cameras = {camera.name: camera for camera in open_dataset(sample_data / "nuscenes")[0].cameras}
    assert [camera.size for camera in cameras.values()] == [(1600, 900)] * 6
    # The LiDAR's y axis points forwards.
    for name, y in ("CAM_FRONT", 50), ("CAM_BACK", -50):
        point = cameras[name].lidar_to_camera @ torch.tensor([0, y, 0, 1.0]).double()
        pixel = cameras[name].intrinsics @ point[:3]
        assert (pixel[:2] / pixel[2]).tolist() == pytest.approx([800, 450], abs=80)
        assert pixel[2] > 45
