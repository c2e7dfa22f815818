import struct

import numpy as np
import pytest

from dal3d.data import read_points
from tests.data.data_fixtures import TEXT_VARIANTS, encode_ply, make_scan, to_records, write_file


@pytest.mark.parametrize(
    ("encoding", "camera"), [("ascii", b"0\n"), ("binary_little_endian", bytes(4))]
)
def test_ply_skips_pcl_elements(tmp_path, encoding, camera):
    extra_header = "element face 0\nelement camera 1\nproperty float view_px\n"
    path = write_file(
        tmp_path / "a.ply", encode_ply(to_records(make_scan(5)), encoding, extra_header) + camera
    )
    np.testing.assert_array_equal(read_points(path), make_scan(5))


def test_ply_skips_comments(tmp_path):
    content = encode_ply(to_records(make_scan(5)), "binary_big_endian")
    path = write_file(tmp_path / "a.ply", content.replace(b"format", b"comment \xe9 ascii\nformat"))
    np.testing.assert_array_equal(read_points(path), make_scan(5))


def test_ply_reads_cloudcompare_intensity(tmp_path):
    content = encode_ply(to_records(make_scan(5)), "binary_little_endian")
    path = write_file(tmp_path / "a.ply", content.replace(b"intensity", b"scalar_Intensity"))
    np.testing.assert_array_equal(read_points(path), make_scan(5))


@pytest.mark.parametrize("transform_text", TEXT_VARIANTS.values(), ids=TEXT_VARIANTS)
def test_ply_accepts_text_variants(tmp_path, transform_text):
    text = encode_ply(to_records(make_scan(5)), "ascii").decode()
    np.testing.assert_array_equal(
        read_points(write_file(tmp_path / "a.ply", transform_text(text))), make_scan(5)
    )


@pytest.mark.parametrize("encoding", ["ascii", "binary_little_endian"])
@pytest.mark.parametrize("declared_count", [b"100000000", b"4", b"-1"])
def test_ply_rejects_wrong_vertex_count(tmp_path, encoding, declared_count):
    content = encode_ply(to_records(make_scan(5)), encoding).replace(
        b"vertex 5", b"vertex " + declared_count
    )
    with pytest.raises(ValueError, match=r"a\.ply.*(header is wrong|vertex -1)"):
        read_points(write_file(tmp_path / "a.ply", content))


def test_ply_rejects_duplicate_element(tmp_path):
    content = encode_ply(to_records(make_scan(5)), "ascii", "element face 0\n" * 2)
    with pytest.raises(ValueError, match="none twice"):
        read_points(write_file(tmp_path / "a.ply", content))


def test_ply_rejects_empty_faces(tmp_path):
    extra_header = "element face 2\nproperty list uchar int vertex_indices\n"
    content = encode_ply(to_records(make_scan(5)), "binary_little_endian", extra_header) + bytes(2)
    with pytest.raises(ValueError, match="no corners"):
        read_points(write_file(tmp_path / "a.ply", content))


@pytest.mark.parametrize(
    ("encoding", "face"),
    [("ascii", b"3 0 1 2\n"), ("binary_big_endian", struct.pack(">B3i", 3, 0, 1, 2))],
)
def test_ply_reads_mesh_vertices_only(tmp_path, encoding, face):
    extra_header = "element face 2\nproperty list uchar int vertex_indices\n"
    content = encode_ply(to_records(make_scan(5)), encoding, extra_header) + 2 * face
    np.testing.assert_array_equal(
        read_points(write_file(tmp_path / "a.ply", content)), make_scan(5)
    )
    with pytest.raises(ValueError, match="header is wrong"):
        read_points(write_file(tmp_path / "a.ply", content.replace(b"vertex 5", b"vertex 6")))
