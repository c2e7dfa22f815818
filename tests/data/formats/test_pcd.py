import struct

import numpy as np
import pytest

from dal3d.data import read_points, read_scan
from tests.data.data_fixtures import TEXT_VARIANTS, encode_pcd, make_scan, to_records, write_file

ENCODINGS = ["ascii", "binary", "binary_compressed"]


@pytest.mark.parametrize("encoding", ENCODINGS)
def test_pcd_finds_fields_by_name(tmp_path, encoding):
    rows = np.array(
        [(7, 200, 3.0, 2.0, 1.0), (8, 100, 6.0, 5.0, 4.0)],
        [("ring", "u2"), ("Intensity", "u1"), ("z", "f8"), ("y", "f4"), ("x", "f4")],
    )
    path = write_file(tmp_path / "a.pcd", encode_pcd(rows, encoding, COUNT=None, POINTS=None))
    assert read_points(path).tolist() == [[1, 2, 3, 200], [4, 5, 6, 100]]


def test_pcd_skips_padding(tmp_path):
    header = "FIELDS x y z _ _ intensity\nSIZE 4 4 4 1 1 4\nTYPE F F F U U F\nCOUNT 1 1 1 4 0 1\n"
    body = struct.pack("<10f", 1, 2, 3, 99, 4, 5, 6, 7, 99, 8) + bytes(4000)
    path = write_file(tmp_path / "a.pcd", f"{header}POINTS 2\nDATA binary\n".encode() + body)
    assert read_points(path).tolist() == [[1, 2, 3, 4], [5, 6, 7, 8]]


@pytest.mark.parametrize("transform_text", TEXT_VARIANTS.values(), ids=TEXT_VARIANTS)
def test_pcd_accepts_text_variants(tmp_path, transform_text):
    text = encode_pcd(to_records(make_scan(5)), "ascii").decode()
    np.testing.assert_array_equal(
        read_points(write_file(tmp_path / "a.pcd", transform_text(text))), make_scan(5)
    )


def test_pcd_viewpoint_sets_origin(tmp_path):
    sensor = [456_000.25, 5_400_000.5, 101.75]
    rows = to_records(make_scan() + np.array([*sensor, 0]), "f8")
    viewpoint = "{} {} {} 1 0 0 0".format(*sensor)
    actual = read_scan(
        write_file(tmp_path / "a.pcd", encode_pcd(rows, "binary", VIEWPOINT=viewpoint))
    )
    assert actual.origin.tolist() == sensor
    np.testing.assert_allclose(actual.points, make_scan(), atol=1e-6)


@pytest.mark.parametrize("encoding", ENCODINGS)
@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"POINTS": 10**8}, "100000000 points"),
        ({"POINTS": 10**30}, "up to 250,000,000 points"),
        ({"POINTS": 9}, "9 points"),
        ({"POINTS": 0}, "0 points"),
        ({"POINTS": -1}, "POINTS"),
        ({"FIELDS": "x y z _", "COUNT": f"1 1 1 {10**12}"}, "a point must have"),
        ({"COUNT": "1 1 1 2"}, "intensity must have a COUNT of 1"),
        ({"FIELDS": "x y z x"}, "one field named x"),
        ({"SIZE": "4 4 4 3"}, "SIZE 3"),
        ({"TYPE": "F F F"}, "equally long"),
        ({"FIELDS": "a b c d"}, "x, y and z"),
        ({"DATA": "zip"}, "DATA must be"),
    ],
)
def test_pcd_rejects_invalid_header(tmp_path, encoding, overrides, message):
    with pytest.raises(ValueError, match=message):
        read_points(
            write_file(
                tmp_path / "a.pcd", encode_pcd(to_records(make_scan(10)), encoding, **overrides)
            )
        )


def test_pcd_rejects_excessive_compression_ratio(tmp_path):
    header = encode_pcd(to_records(make_scan(0)), "binary", DATA="binary_compressed", POINTS=10**8)
    pytest.importorskip("lzf")
    with pytest.raises(ValueError, match="cannot be decompressed"):
        read_points(write_file(tmp_path / "a.pcd", header + struct.pack("<III", 4, 16 * 10**8, 1)))


@pytest.mark.parametrize(
    "name",
    ["ascii", "binary-xyzi", "compressed-organised", "compressed-no-intensity"],
)
def test_real_files_match_pypcd4(sample_data, name):
    path = sample_data / "formats" / f"{name}.pcd"
    cloud = pytest.importorskip("pypcd4").PointCloud.from_path(path)
    fields = [field for field in ("x", "y", "z", "intensity") if field in cloud.fields]
    expected = cloud.numpy(fields).astype(np.float32)
    np.testing.assert_array_equal(read_points(path)[:, : len(fields)], expected)
