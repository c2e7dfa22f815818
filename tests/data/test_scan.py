import numpy as np
import pytest

from dal3d.data import Scan, read_scan

XYZ = {"x": np.array([5.0, 8, 11]), "y": np.array([1.0, -2, 3]), "z": np.array([-1.0, -1.5, 0])}
VALUES = np.array([12, 340, 87], np.uint16)


@pytest.mark.parametrize(
    "name",
    ["signal", "scalar_Reflectance", "Amplitude", "scalar_Intensity_#2", "calibrated_reflectivity"],
)
def test_intensity_is_read_from_alternative_field(name):
    scan = Scan.from_fields({**XYZ, "ambient": VALUES[::-1], name: VALUES})
    assert scan.points[:, 3].tolist() == [12, 340, 87]
    assert list(scan.extras) == ["ambient"]


def test_intensity_ignores_unrelated_fields():
    names = "ring", "time", "rgb", "range", "noise", "timestamp", "azimuth", "index"
    assert not Scan.from_fields(XYZ | dict.fromkeys(names, VALUES)).points[:, 3].any()


@pytest.mark.parametrize(
    ("name", "values"),
    [
        ("t", np.array([0, 50_000_000, 100_000_000], ">u4")),
        ("time", np.array([-0.1, -0.05, 0], "f4")),
        ("timestamp", 1.7e9 + np.array([0, 0.05, 0.1])),
        ("timestamp", 1.7e15 + np.array([0, 5e4, 1e5])),
        ("offset_time", np.array([0, 50, 100], "f4")),
    ],
)
def test_time_is_seconds_since_earliest_point(name, values):
    scan = Scan.from_fields({**XYZ, name: values})
    assert scan.time.tolist() == pytest.approx([0, 0.05, 0.1], abs=1e-6)
    assert scan.ring is None


def test_stack_columns_selects_by_name():
    records = np.zeros(3, [*((name, "f4") for name in (*XYZ, "intensity")), ("Channel", "u2")])
    records["x"], records["Channel"] = XYZ["x"], VALUES
    scan = Scan.from_records(records)
    assert scan.stack_columns("ring", "x").T.tolist() == [[12, 340, 87], [5, 8, 11]]
    with pytest.raises(ValueError, match=r"no column 'time'.*intensity, Channel"):
        scan.stack_columns("time")


def test_rows_keep_unnamed_columns():
    scan = Scan.from_rows(np.arange(1.0, 13).reshape(2, 6))
    assert scan.stack_columns("column_5", "column_4").tolist() == [[6, 5], [12, 11]]


def test_real_scans_have_ring_and_time(sample_data):
    assert read_scan(sample_data / "formats/nuscenes.pcd.bin").ring.unique().tolist() == [
        *range(32)
    ]
    ouster = read_scan(sample_data / "formats/ouster-rellis.ply")
    assert ouster.ring.max() == 63
    assert ouster.time.max() == pytest.approx(0.1, abs=0.001)
