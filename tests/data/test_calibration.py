import pytest
import torch

from dal3d.data import read_calibration
from tests.data.data_fixtures import CALIBRATION, P2, TEXT_VARIANTS, TO_CAMERA, write_file

CALIBRATION_VARIANTS = [
    CALIBRATION,
    f"P2: {P2}\nR_rect 1 0 0 0 1 0 0 0 1\nTr_velo_cam {TO_CAMERA}\n",
    f"Tr:{TO_CAMERA}\ncalib_time: 09-Jan-2012 13:57:47\nP2 : {P2}\n",
]


@pytest.mark.parametrize("transform_text", TEXT_VARIANTS.values(), ids=TEXT_VARIANTS)
@pytest.mark.parametrize("text", CALIBRATION_VARIANTS, ids=["object", "tracking", "odometry"])
def test_calibration_projects_point(tmp_path, text, transform_text):
    calibration = read_calibration(write_file(tmp_path / "calib.txt", transform_text(text)))
    u, v, depth = calibration.lidar_to_image @ torch.tensor([11.0, 1, -2, 1]).double()
    assert (u / depth, v / depth, depth) == (530, 320, 10)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (CALIBRATION.replace("R0_rect", "R"), "R0_rect or R_rect"),
        (CALIBRATION[:-4], "line 3: expected 12 number"),
        (CALIBRATION.replace("600", "600,5"), "line 1.*600,5"),
        (CALIBRATION.replace("600", "nan"), "finite"),
        (CALIBRATION.replace(TO_CAMERA, "0 " * 12), "rotation"),
        (CALIBRATION + "P2:" + " 1" * 12, "lines 1 and 4 disagree"),
        (CALIBRATION.encode("utf-16"), "UTF-8"),
    ],
)
def test_calibration_rejects_invalid_file(tmp_path, text, message):
    with pytest.raises(ValueError, match=rf"calib\.txt.*{message}"):
        read_calibration(write_file(tmp_path / "calib.txt", text))


def test_equal_files_give_independent_tensors(tmp_path):
    first, second = (read_calibration(write_file(tmp_path / name, CALIBRATION)) for name in "ab")
    first.lidar_to_camera.zero_()
    assert second.lidar_to_camera.any()
