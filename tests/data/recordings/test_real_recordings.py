import numpy as np
import pytest
from rosbags.highlevel import AnyReader

from dal3d.data import open_dataset
from dal3d.data.recordings.transforms import to_matrix
from tests.data.recordings.recording_fixtures import load_typestore

# The topic, and the counts of clouds, of points in the first, and of its returns.
RECORDINGS = {
    "ouster-ros1/test.bag": ("/os1_cloud_node/points", 2, 131_072, 45_716),
    "ouster-ros2-sqlite": ("/os1_cloud_node/points", 2, 131_072, 45_716),
    "ouster-ros2-mcap": ("/os1_cloud_node/points", 2, 131_072, 45_716),
    "livox": ("/livox/lidar", 15, 24_000, 20_813),
    "husky/husky_benches_fragment.mcap": ("/a200_0812/ouster/points", 60, 17_788, 17_788),
    "velodyne-camera/demo-shuffled.bag": ("/velodyne_points", 1, 39_747, 39_747),
}


@pytest.fixture
def recordings(sample_data):
    return sample_data / "recordings"


@pytest.mark.parametrize("name", RECORDINGS)
def test_frames_match_rosbags(name, recordings):
    topic, *counts = RECORDINGS[name]
    frames = open_dataset(recordings / name)
    first = frames[0].points
    assert [len(frames), len(first), int(first[:, :3].any(dim=1).sum())] == counts
    with AnyReader([recordings / name], default_typestore=load_typestore("cdr")) as reader:
        messages = reader.messages([each for each in reader.connections if each.topic == topic])
        for frame, (connection, _, data) in zip(frames, messages, strict=True):
            cloud = reader.deserialize(data, connection.msgtype)
            floats = cloud.data.reshape(-1, cloud.point_step)[:, :16].copy().view(np.float32)
            np.testing.assert_array_equal(frame.points[:, :3], floats[:, :3])
            stamp = cloud.header.stamp
            assert frame.time == pytest.approx(stamp.sec + stamp.nanosec / 1e9, abs=1e-6)


def test_raw_packets_are_reported(recordings):
    with pytest.raises(ValueError, match=r"raw packets \(/velodyne_packets"):
        open_dataset(recordings / "packets-only")


def test_husky_poses_follow_reference(recordings):
    rows = np.loadtxt(recordings / "husky/husky_benches_fragment_gt.tum")
    reference = np.array([to_matrix(row[1:]) for row in rows])
    poses = np.stack([frame.pose for frame in open_dataset(recordings / "husky")])
    # The odometry is planar, and the LiDAR is mounted 0.56 m up, facing backwards.
    np.testing.assert_allclose(poses[:, 2, 3], 0.563, atol=0.002)
    actual, expected = ((np.linalg.inv(each[0]) @ each)[:, :2, 3] for each in (poses, reference))
    assert np.linalg.norm(expected[-1]) > 1.5
    assert np.median(np.linalg.norm(actual + expected, axis=1)) < 0.05


def test_only_camera_images_are_cameras(recordings):
    frame = open_dataset(recordings / "velodyne-camera")[0]
    assert [(camera.name, camera.size) for camera in frame.cameras] == [("image_raw", (1400, 512))]
    assert frame.cameras[0].read_image().startswith(b"\x89PNG")
    assert frame.pose is None  # Its odometry names no child frame, and /tf only mounts the radar.
    assert open_dataset(recordings / "ouster-ros1")[0].cameras == ()
