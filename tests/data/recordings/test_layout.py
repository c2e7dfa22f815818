import shutil

import numpy as np
import pytest

from dal3d.data import open_dataset
from tests.data.data_fixtures import write_file
from tests.data.recordings.recording_fixtures import (
    Message,
    compute_expected_pose,
    make_cloud,
    make_clouds,
    make_drive,
    make_points,
    write_recording,
)

PACKETS = [Message("/packets", "velodyne_msgs/msg/VelodyneScan", 0, {})]
RADAR_POINTS = np.ones(9, [(name, "f4") for name in ("x", "y", "z", "RCS")])


@pytest.mark.parametrize(
    "radar",
    [
        make_cloud(0, make_points(9), "/Radar/front"),
        make_cloud(0, make_points(9), "/front", "radar_link"),
        make_cloud(0, RADAR_POINTS, "/front"),
    ],
    ids=["topic", "frame", "field"],
)
def test_radar_is_never_taken_for_lidar(radar, tmp_path):
    assert len(open_dataset(write_recording(tmp_path / "a.bag", [radar, *make_clouds(3)]))) == 3
    with pytest.raises(ValueError, match=f"only radar point clouds: {radar.topic}"):
        open_dataset(write_recording(tmp_path / "b.bag", [radar]))
    assert len(open_dataset(tmp_path / "b.bag", topic=radar.topic)) == 1


def test_several_lidar_topics_need_topic(tmp_path):
    write_recording(
        tmp_path / "a.bag", [*make_clouds(2, topic="/top"), *make_clouds(3, topic="/b")]
    )
    with pytest.raises(ValueError, match=r"a\.bag: has 2 LiDAR topics: /b, /top; .* --topic"):
        open_dataset(tmp_path)
    with pytest.raises(ValueError, match="topic must be one of /b, /top, got '/rear'"):
        open_dataset(tmp_path, topic="/rear")
    assert [len(open_dataset(tmp_path, topic=topic)) for topic in ("/b", "top")] == [3, 2]


def test_raw_packets_are_an_error_alone_and_a_warning_in_a_tree(tmp_path):
    write_recording(tmp_path / "packets.bag", PACKETS)
    with pytest.raises(ValueError, match=r"packets\.bag: has raw packets \(/packets"):
        open_dataset(tmp_path)
    write_recording(tmp_path / "points.bag", [*PACKETS, *make_clouds(2)])
    with pytest.warns(UserWarning, match=r"skipping .*packets\.bag: has raw packets"):
        assert len(open_dataset(tmp_path)) == 2


def test_tree_has_one_drive_per_recording(tmp_path):
    for name in "day/run_10.bag", "day/run_9.bag", "day/sqlite", "top.mcap":
        write_recording(tmp_path / name, make_clouds(1))
    frames = open_dataset(tmp_path)
    assert dict(zip(frames.ids, frames.drives, strict=True)) == {
        "top.mcap/000000": "top.mcap",
        "day/run_9.bag/000000": "day/run_9.bag",
        "day/run_10.bag/000000": "day/run_10.bag",
        "day/sqlite/sqlite.db3/000000": "day/sqlite",
    }


def test_recording_and_extracted_scans_are_never_both_listed(tmp_path):
    write_recording(tmp_path / "a.bag", make_clouds(2))
    write_file(tmp_path / "slam/map.bin", make_points(0))
    message_ids = ["a.bag/000000", "a.bag/000001"]
    with pytest.warns(UserWarning, match="skipping scan files .*slam"):
        assert open_dataset(tmp_path).ids == message_ids
    scan_ids = ["scans/0.bin", "scans/1.bin", "slam/map.bin"]
    for index in range(2):
        write_file(tmp_path / scan_ids[index], make_points(index))
    with pytest.warns(UserWarning, match=r"skipping recordings .*a\.bag"):
        assert open_dataset(tmp_path).ids == scan_ids
    assert open_dataset(tmp_path, recordings=False).ids == scan_ids
    for options in {"topic": "/points"}, {"recordings": True}:
        with pytest.warns(UserWarning, match="skipping scan files"):
            assert open_dataset(tmp_path, **options).ids == message_ids
    with pytest.raises(ValueError, match="omit topic"):
        open_dataset(tmp_path / "scans", topic="/points")


@pytest.mark.parametrize(
    "pattern",
    [
        "run_{0}.mcap",
        "run_2024-05-01-10-00-{0:02}_{0}.bag",
        "2024-05-01-10-00-{0:02}.bag",
        "{0}_run_2026_05_01-10_00_{0:02}.mcap",
    ],
)
def test_split_recording_is_one_drive(pattern, tmp_path):
    paths = [tmp_path / pattern.format(part) for part in (9, 10, 11)]
    for part, path in enumerate(paths):
        write_recording(path, make_drive(4, start_index=4 * part))
    frames = open_dataset(tmp_path)
    assert frames.drives == [paths[0].name] * 12
    for index, frame in enumerate(frames):
        np.testing.assert_allclose(frame.pose, compute_expected_pose(index / 10), atol=1e-6)
    paths[0].unlink()
    assert open_dataset(tmp_path).ids == frames.ids[4:]


@pytest.mark.parametrize("pattern", ["run_{0}.mcap", "{0}_run_2026_05_01-10_00_{0:02}.mcap"])
def test_numbered_files_with_time_gap_are_one_drive_only_in_ros2_bag(pattern, tmp_path):
    names = [pattern.format(part) for part in range(2)]
    for part, name in enumerate(names):
        write_recording(tmp_path / name, make_drive(2, start_index=100 * part)[-2:])
    assert set(open_dataset(tmp_path).drives) == set(names)
    (tmp_path / "metadata.yaml").write_text("rosbag2_bagfile_information:\n")
    assert set(open_dataset(tmp_path).drives) == {"run"}


def test_fingerprint_depends_only_on_points(tmp_path):
    points = make_points(0, 10_000)
    changed = np.vstack([points[:-1], points[:1]])
    path = write_recording(tmp_path / "a.bag", [make_cloud(0, points), make_cloud(1, changed)])
    shutil.copy(path, tmp_path / "b.bag")
    write_recording(tmp_path / "c.mcap", [make_cloud(0, points), make_cloud(1, changed)])
    fingerprints = [frame.scan_ref.compute_fingerprint() for frame in open_dataset(tmp_path)]
    assert fingerprints == fingerprints[:2] * 3
    assert fingerprints[0] != fingerprints[1]


def test_proposals_are_named_by_message_index(tmp_path):
    path = write_recording(tmp_path / "a.bag", make_clouds(2))
    write_file(tmp_path / "boxes/000001.txt", b"Car 0 0 0 1 2 30 40 1 1 1 0 0 0 0 0.9\n")
    frame = open_dataset(path, proposals=tmp_path / "boxes")[1]
    assert frame.image_boxes.tolist() == [[1, 2, 30, 40]]
