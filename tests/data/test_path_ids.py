import pytest

from dal3d.data.path_ids import resolve_path_ids


@pytest.mark.parametrize(
    ("path", "frame_id"),
    [
        ("points/000045.npy", "000045"),
        ("000045.npy", "000045"),
        ("lidar/points/000045.npy", "lidar/000045"),
        ("dataset/sequences/08/velodyne/000003.bin", "08/000003"),
        ("2011_09_26/drive_sync/velodyne_points/data/0012.bin", "drive_sync/0012"),
        ("training/points/000045.npy", "training/000045"),
        ("training/velodyne/0001/000042.bin", "0001/000042"),
        ("Rellis-3D/00000/os1_cloud_node_kitti_bin/000123.bin", "00000/000123"),
        ("os1_cloud_node_kitti_bin/000123.bin", "00000/000123"),
    ],
)
def test_scan_path_resolves_to_id(path, frame_id):
    assert resolve_path_ids([path, frame_id], [frame_id]) == {path: frame_id}


def test_known_ids_and_other_directories_are_not_resolved():
    assert resolve_path_ids(["a.bin", "day2/points/5.npy", 3], ["a.bin", "a", "day1/5"]) == {}


def test_nuscenes_scan_path_is_an_error():
    with pytest.raises(ValueError, match="expected a nuScenes id such as 'scene-0061/ca9a'"):
        resolve_path_ids(["samples/LIDAR_TOP/n015__LIDAR_TOP__15.pcd.bin"], ["scene-0061/ca9a"])
