import math
import re

import numpy as np
import pytest

from dal3d.metrics import kitti_ap, kitti_precision, plain_ap
from tests.data.data_fixtures import write_file
from tests.metrics.kitti_fixtures import format_kitti_line, write_kitti_frames

AP_ONE_FALSE_POSITIVE = pytest.approx(100 * 50 / 51)


def test_kitti_ap_matches_published_11_point_values(sample_data):
    results = sample_data / "kitti-results" / "a"
    ap = kitti_ap(sample_data / "kitti-object/training/label_2", results, 11)
    rows = re.findall(r"^(\w+) AP@[\d.]+: (.*)", (results / "expected.txt").read_text(), re.M)
    for view, (name, ap_text) in zip(np.repeat(["2d", "bev", "3d"], 3), rows, strict=True):
        expected = [*map(float, ap_text.split())]
        assert [*ap[name][view].values()] == pytest.approx(expected, abs=0.05)


def test_kitti_precision_matches_official_curves(sample_data):
    results = sample_data / "kitti-results" / "b"
    curves = kitti_precision(sample_data / "kitti-object/training/label_2", results)
    for name in ("Car", "Pedestrian", "Cyclist"):
        for view, suffix in (("2d", ""), ("bev", "_ground"), ("3d", "_3d")):
            expected = np.loadtxt(results / f"stats_{name.lower()}_detection{suffix}.txt")
            np.testing.assert_allclose([*curves[name][view].values()], expected, atol=1e-5)


@pytest.mark.parametrize(
    ("labels", "results", "expected_2d", "expected_3d"),
    [
        ([], [], 100, 100),
        ([], [format_kitti_line("Car", 0, 0.9)], AP_ONE_FALSE_POSITIVE, AP_ONE_FALSE_POSITIVE),
        ([], [format_kitti_line("Car", 0, 0.9, height=39)], 100, 100),
        ([format_kitti_line("Van", 0)], [format_kitti_line("car", 0, 0.9)], 100, 100),
        (
            [format_kitti_line("Truck", 0)],
            [format_kitti_line("Car", 0, 0.9)],
            AP_ONE_FALSE_POSITIVE,
            AP_ONE_FALSE_POSITIVE,
        ),
        ([format_kitti_line("Car", 0, occlusion=1)], [], 100, 100),
        (
            [format_kitti_line("DontCare", 0)],
            [format_kitti_line("Car", 0, 0.9)],
            100,
            AP_ONE_FALSE_POSITIVE,
        ),
        ([format_kitti_line("Car", slot) for slot in range(50)], [], 50, 50),
    ],
    ids=[
        "correct",
        "false positive",
        "small",
        "van",
        "truck",
        "too hard",
        "dont care",
        "half missed",
    ],
)
def test_kitti_ap_ignore_rules(labels, results, expected_2d, expected_3d, tmp_path):
    ap = kitti_ap(*write_kitti_frames(tmp_path, labels, results))
    assert (ap["Car"]["2d"]["easy"], ap["Car"]["3d"]["easy"]) == (expected_2d, expected_3d)
    assert math.isnan(ap["Cyclist"]["3d"]["easy"])


def test_kitti_ap_accepts_2d_results(tmp_path):
    line_2d = "Cyclist -1 -1 -10 0 100 80 150 -1 -1 -1 -1000 -1000 -1000 -10 0.9"
    ap = kitti_ap(*write_kitti_frames(tmp_path, [format_kitti_line("Cyclist", 0)], [line_2d]), 11)[
        "Cyclist"
    ]
    assert (ap["2d"]["easy"], ap["3d"]["easy"]) == (pytest.approx(100 / 11), 0)


def test_plain_ap_counts_all_objects(tmp_path):
    labels = [
        format_kitti_line("Car", 0, occlusion=3),
        format_kitti_line("Tram", 1),
        format_kitti_line("DontCare", 2),
    ]
    ap = plain_ap(*write_kitti_frames(tmp_path, labels), [0.7])
    assert ap == {"Car": {0.7: pytest.approx(50 / 51)}, "Tram": {0.7: 0}}


def test_kitti_ap_rejects_invalid_input(tmp_path):
    labels, results = write_kitti_frames(tmp_path, results=["", format_kitti_line("Car", 0, "0,9")])
    with pytest.raises(ValueError, match=r"000001\.txt, line 2"):
        kitti_ap(labels, results)
    with pytest.raises(ValueError, match="swapped"):
        kitti_ap(results, labels)
    with pytest.raises(ValueError, match="11 or 40"):
        kitti_ap(labels, results, 41)
    with pytest.raises(ValueError, match="no frames"):
        kitti_ap(labels, tmp_path)
    (results / "000001.txt").unlink()
    with pytest.raises(FileNotFoundError, match="needs an empty file"):
        kitti_ap(labels, results, frames=["000000", "000001"])


def write_perfect_detections(directory, object_count, label_suffixes=("",)):
    for index in range(object_count):
        line = f"Car 0 0 0 100 100 200 180 1.5 1.8 4.2 1 1.7 {15 + index} 0.3"
        suffix = label_suffixes[index % len(label_suffixes)]
        write_file(directory / f"labels/{index:06}.txt", f"{line}{suffix}\n")
        write_file(directory / f"results/{index:06}.txt", f"{line} {0.9 - index / 100}\n")
    return directory / "labels", directory / "results"


def test_kitti_ap_explains_few_objects(tmp_path, recwarn):
    assert kitti_ap(*write_perfect_detections(tmp_path, 5))["Car"]["3d"]["easy"] == pytest.approx(
        10
    )
    assert "Car has 5 easy, 5 moderate, 5 hard" in str(recwarn.pop(UserWarning).message)
    assert kitti_ap(*write_perfect_detections(tmp_path, 41))["Car"]["3d"]["easy"] == 100
    assert not recwarn


def test_labels_may_have_constant_score(tmp_path):
    directories = write_perfect_detections(tmp_path, 41, (" 1", " 1.00", ""))
    assert kitti_ap(*directories)["Car"]["3d"]["easy"] == 100
    with pytest.raises(ValueError, match=r"000001\.txt, line 1: has the score 0\.5.*swapped"):
        kitti_ap(*write_perfect_detections(tmp_path, 2, (" 1", " 0.5")))
