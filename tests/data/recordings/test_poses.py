import numpy as np
import pytest

from dal3d.data import open_dataset
from tests.data.recordings.recording_fixtures import (
    compute_expected_pose,
    make_clouds,
    make_drive,
    make_header,
    make_odometry,
    make_static_transform,
    make_transform,
    write_recording,
)

TIMES = (np.arange(25) / 50 - 0.007).tolist()


@pytest.fixture
def read_poses(tmp_path):
    return lambda messages: [
        frame.pose for frame in open_dataset(write_recording(tmp_path / "a.mcap", messages))
    ]


def assert_drive_poses(poses, offset_y=0):
    expected = np.array([compute_expected_pose(index / 10) for index in range(len(poses))])
    expected[:, 1, 3] += offset_y
    np.testing.assert_allclose(np.stack(poses), expected, atol=1e-6)


def make_motion(times=TIMES, parent="odom", child="base_link", make=make_transform, **options):
    return [make(time, parent, child, x=10 * time, yaw=time, **options) for time in times]


def make_mounted_clouds(count=5):
    return [make_static_transform("base_link", "lidar", x=1, z=2), *make_clouds(count)]


def test_odometry_is_combined_with_mounting(read_poses):
    assert_drive_poses(read_poses(make_drive(5, make_odometry)))


def test_odometry_of_sibling_frame_is_used(read_poses):
    odometry = make_motion(child="imu", make=make_odometry, z=0.5)
    mounting = make_static_transform("base_link", "imu", z=0.5)
    assert_drive_poses(read_poses([*make_mounted_clouds(), mounting, *odometry]))


def test_odometry_of_other_vehicle_is_ignored(read_poses):
    other = make_motion(child="other_link", make=make_odometry, y=9, topic="/a/odom")
    assert_drive_poses(read_poses([*make_drive(5, make_odometry), *other]))


def test_filtered_odometry_is_preferred(read_poses):
    filtered = make_motion(make=make_odometry, y=9, topic="/odometry/filtered")
    assert_drive_poses(read_poses([*make_drive(5, make_odometry), *filtered]), offset_y=9)


def test_tf_is_preferred_to_odometry(read_poses):
    assert_drive_poses(read_poses([*make_drive(5), *make_motion(make=make_odometry, y=9)]))


def test_tf_chain_reaches_map(read_poses):
    corrections = [make_transform(time, "/map", "/odom", y=7) for time in (0.01, 1)]
    assert_drive_poses(read_poses([*make_drive(5), *corrections]), offset_y=7)


def test_late_map_frame_does_not_move_world(read_poses):
    corrections = [make_transform(time / 10, "map", "odom", y=7) for time in range(20, 31)]
    assert_drive_poses(read_poses([*make_drive(30), *corrections]))


def test_tf_root_of_any_name_is_world(read_poses):
    assert_drive_poses(read_poses([*make_mounted_clouds(), *make_motion(parent="site")]))


def test_lidar_odometry_frame_is_world(read_poses):
    poses = read_poses([*make_clouds(5), *make_motion(parent="camera_init", child="lidar")])
    assert [float(pose[0, 3]) for pose in poses] == pytest.approx(range(5), abs=1e-6)


def test_mounting_on_tf_is_held(read_poses):
    mountings = [make_transform(time, "base_link", "lidar", x=1, z=2) for time in (-1.5, -0.5)]
    assert_drive_poses(read_poses([*make_clouds(5), *mountings, *make_motion()]))


def test_other_robot_namespace_is_ignored(read_poses):
    assert_drive_poses(read_poses([*make_drive(5), *make_motion(y=9, topic="/other/tf")]))


def test_sensor_clock_uses_log_time(read_poses):
    messages = make_mounted_clouds()
    for index, cloud in enumerate(messages[1:]):
        cloud.time, cloud.fields["header"] = index / 10, make_header(index / 10 - 1e6, "lidar")
    assert_drive_poses(read_poses([*messages, *make_motion()]))


def test_pose_is_unknown_outside_motion(read_poses):
    poses = read_poses([*make_mounted_clouds(30), *make_motion([t + 1.5 for t in TIMES])])
    known = [index for index, pose in enumerate(poses) if pose is not None]
    assert known == list(range(13, 23))  # Up to 0.25 s are extrapolated.
    for index in known:
        np.testing.assert_allclose(poses[index], compute_expected_pose(index / 10), atol=1e-6)


def test_rotation_takes_shorter_arc(read_poses):
    motion = [make_transform(t, "odom", "lidar", yaw=yaw) for t, yaw in ((-0.1, 3.1), (0.1, -3.1))]
    (pose,) = read_poses([*make_clouds(1), *motion])
    np.testing.assert_allclose(pose, np.diag([-1, -1, 1, 1]), atol=1e-9)


@pytest.mark.parametrize(
    "transforms",
    [
        [make_static_transform("map", "base_link"), make_static_transform("base_link", "lidar")],
        [make_transform(time, "base_link", "lidar", x=1) for time in TIMES],
        [make_transform(time, "os_sensor", "lidar", x=1) for time in TIMES],
        make_motion(make=make_odometry),
        [make_transform(time, "odom", "lidar", x=np.nan) for time in TIMES],
        [make_static_transform("a", "lidar"), make_static_transform("lidar", "a")],
    ],
    ids=["static map", "vehicle mounting", "sensor mounting", "no mounting", "nan", "cycle"],
)
def test_pose_is_unknown_without_motion(transforms, read_poses):
    assert read_poses([*make_clouds(3), *transforms]) == [None] * 3
