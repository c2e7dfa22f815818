import numpy as np
import pytest

from dal3d.data import read_points
from tests.data.data_fixtures import make_scan, to_records

POINTS = make_scan(600)


@pytest.mark.parametrize(
    "array",
    [
        np.asfortranarray(POINTS),
        POINTS.astype(">f8"),
        POINTS.reshape(6, 100, 4),
        np.hstack([POINTS, POINTS]),
        to_records(POINTS),
    ],
    ids=["fortran", "big-endian", "organised", "extra columns", "records"],
)
def test_npy_reads_array_layouts(tmp_path, array):
    np.save(tmp_path / "a.npy", array)
    points = read_points(tmp_path / "a.npy")
    np.testing.assert_array_equal(points, POINTS)
    points += 1
    np.testing.assert_array_equal(read_points(tmp_path / "a.npy"), POINTS)


@pytest.mark.parametrize(
    ("array", "message"),
    [
        (POINTS.T, r"points\.T"),
        (POINTS.ravel(), r"got \[2400\]"),
        (POINTS.astype(complex), "real numbers"),
        (np.array([{"x": 1}]), "Object arrays"),
    ],
)
def test_npy_rejects_invalid_arrays(tmp_path, array, message):
    np.save(tmp_path / "a.npy", array)
    with pytest.raises(ValueError, match=message):
        read_points(tmp_path / "a.npy")


@pytest.mark.parametrize("declared_count", [10**9, 10**15, 10**30])
def test_npy_rejects_excessive_shape(tmp_path, declared_count):
    with (tmp_path / "a.npy").open("wb") as file:
        header = {"descr": "<f4", "fortran_order": False, "shape": (declared_count, 4)}
        np.lib.format.write_array_header_1_0(file, header)
        file.write(POINTS.tobytes())
    with pytest.raises(ValueError, match=r"a\.npy.*truncated"):
        read_points(tmp_path / "a.npy")


def test_npy_rejects_second_array(tmp_path):
    with (tmp_path / "a.npy").open("wb") as file:
        np.save(file, np.ones((5, 4)))
        np.save(file, np.ones((5, 4)))
    with pytest.raises(ValueError, match="save one array"):
        read_points(tmp_path / "a.npy")


@pytest.mark.parametrize("dtype", ["U3", "c8", "3f4"])
def test_npy_rejects_non_real_fields(tmp_path, dtype):
    np.save(tmp_path / "a.npy", np.ones(5, [("x", dtype), ("y", "f4"), ("z", "f4")]))
    with pytest.raises(ValueError, match="x to be one real number"):
        read_points(tmp_path / "a.npy")
