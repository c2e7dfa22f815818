import pytest

from dal3d.data import open_dataset

TIME = 1_673_400_471  # 2023-01-11 01:27:51 UTC


def read_times(directory, names):
    for name in names:
        (directory / name).touch()
    return [frame.time for frame in open_dataset(directory)]


@pytest.mark.parametrize(
    "pattern",
    [
        "1673400471.{}.pcd",
        "1673400471{}00.pcd",
        "1673400471{}00000.bin",
        "cloud_1673400471{}00000000.ply",
        "1673400471_{}00000000.pcd",
        "frame000104-1673400471_{}00.ply",
        "n015-2018-07-24-11-22-45+0800__LIDAR_TOP__1673400471{}00000.pcd.bin",
        "lidar.1673400471.{}00000.pcd",
        "2023-01-11-01-27-51-{}00.pcd",
        "20230111_012751.{}.pcd",
        "2023-01-11T01:27:51.{}Z.pcd",
    ],
)
def test_filename_stamp_is_frame_time(pattern, tmp_path):
    times = read_times(tmp_path, map(pattern.format, (1, 2, 3)))
    assert times == pytest.approx([TIME + 0.1, TIME + 0.2, TIME + 0.3], abs=1e-6, rel=0)


@pytest.mark.parametrize(
    "pattern",
    [
        "000000000{}.bin",
        "100000000{}.bin",
        "1673400471_00{}.pcd",
        "1673400471_frame{}.pcd",
        "2023-01-11-01-27-51_00000{}.pcd",
        "2023-41-11-01-27-5{}.pcd",
    ],
)
def test_counter_is_no_frame_time(pattern, tmp_path):
    assert read_times(tmp_path, map(pattern.format, (1, 2, 3))) == [None] * 3
