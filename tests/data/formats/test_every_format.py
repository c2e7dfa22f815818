"""Behaviour common to all formats."""

import re

import numpy as np
import pytest
import torch

from dal3d.data import Frame, read_points, read_scan
from tests.data.data_fixtures import (
    encode_pcd,
    encode_ply,
    make_scan,
    to_records,
    write_file,
    write_las,
)

UTM = np.array([456_789.123, 5_429_876.543, 312.5, 0])
FORMATS = [
    "ascii.pcd",
    "binary.pcd",
    "binary_compressed.pcd",
    "ascii.ply",
    "binary_little_endian.ply",
    "binary_big_endian.ply",
    "scan.las",
    "scan.laz",
    "scan.npy",
]


def write_scan(path, points):
    match path.suffix:
        case ".pcd":
            write_file(path, encode_pcd(to_records(points, points.dtype), path.stem))
        case ".ply":
            write_file(path, encode_ply(to_records(points, points.dtype), path.stem))
        case ".las" | ".laz":
            write_las(path, points)
        case ".npy":
            np.save(path, points)
        case ".bin":
            write_file(path, points)
    return path


@pytest.fixture
def points():
    """Points in millimetres with integer intensity, which every format represents exactly."""
    values = make_scan(intensity=255).astype(np.float64).round(3)
    values[:, 3] = values[:, 3].round()
    return values


@pytest.mark.parametrize("name", [*FORMATS, "scan.bin"])
@pytest.mark.parametrize("count", [0, 1, 500])
def test_round_trip_preserves_order(tmp_path, points, name, count):
    points = points[:count].astype(np.float32)
    actual = read_scan(str(write_scan(tmp_path / name, points)))
    assert actual.points.dtype == torch.float32
    assert actual.points.is_contiguous()
    assert actual.points.shape == (count, 4)
    np.testing.assert_allclose(actual.points, points, atol=1e-5 if ".la" in name else 0, rtol=0)
    assert not actual.origin.any()


@pytest.mark.parametrize("name", FORMATS)
def test_world_coordinates_keep_precision(tmp_path, points, name):
    frame = Frame("a", "", write_scan(tmp_path / name, points + UTM))
    assert frame.origin.dtype == torch.float64
    assert np.abs(frame.origin.numpy() - UTM[:3]).max() < 3
    world = frame.points[:, :3].double() + frame.origin
    np.testing.assert_allclose(world, (points + UTM)[:, :3], atol=1e-5, rtol=0)


@pytest.mark.parametrize("missing", [0, np.nan])
def test_origin_ignores_missing_returns(tmp_path, points, missing):
    organised = np.full((200_000, 4), missing, np.float64)
    organised[1:4] = points[:3] + UTM
    actual = read_scan(write_scan(tmp_path / "scan.npy", organised))
    np.testing.assert_array_equal(actual.points[4:], organised[4:])
    world = actual.points[1:4, :3] + actual.origin
    np.testing.assert_allclose(world, organised[1:4, :3], atol=1e-5, rtol=0)


def test_origin_ignores_millimetres_and_outliers(tmp_path, points):
    millimetres = points[points[:, 0] > 8] * 1000
    points[0, 0] = 1e9
    for values in (millimetres, points):
        assert not read_scan(write_scan(tmp_path / "scan.npy", values)).origin.any()


@pytest.mark.parametrize("name", [*FORMATS, "scan.bin"])
def test_truncation_error_names_path(tmp_path, points, name):
    path = write_scan(tmp_path / name, points.astype(np.float32))
    content = path.read_bytes()
    for length in (3, 50, 101, 250, len(content) // 2 + 1, len(content) - 90):
        write_file(path, content[:length])
        with pytest.raises(ValueError, match=re.escape(str(path))):
            read_points(path)


@pytest.mark.parametrize("name", FORMATS)
@pytest.mark.filterwarnings("ignore")
def test_corrupt_header_error_names_path(tmp_path, points, name):
    path = write_scan(tmp_path / name, points[:20].astype(np.float32))
    content = path.read_bytes()
    rng = np.random.default_rng(0)
    messages = []
    for offset in range(min(len(content), 360)):
        write_file(path, content[:offset] + rng.bytes(1) + content[offset + 1 :])
        try:
            assert read_points(path).shape[1] == 4
        except ValueError as error:
            messages.append(str(error))
    assert messages
    assert all(message.startswith(str(path)) for message in messages)


def test_suffix_selects_format(tmp_path):
    assert len(read_points(write_file(tmp_path / "SCAN.BIN", make_scan(7)))) == 7
    with pytest.raises(ValueError, match=r"scan\.e57.*\.pcd"):
        read_points(write_file(tmp_path / "scan.e57", b""))
    with pytest.raises(FileNotFoundError, match=r"absent\.bin"):
        read_points(tmp_path / "absent.bin")


@pytest.mark.parametrize(
    ("name", "count", "finite_count", "max_intensity"),
    [
        ("kitti-untouched.bin", 123_790, 123_790, 0.99),
        ("nuscenes.pcd.bin", 34_688, 34_688, 255),
        ("ouster-rellis.bin", 131_072, 131_072, 754 / 65535),
        ("ouster-rellis.ply", 131_072, 131_072, 754),
        ("binary-xyzi.pcd", 69_088, 69_088, 215),
        ("compressed-organised.pcd", 118_784, 77_295, 255),
        ("compressed-no-intensity.pcd", 112_586, 112_586, 0),
        ("ascii.pcd", 213, 213, 0),
        ("binary-padded-fields.pcd", 68_242, 68_242, 255),
    ],
)
def test_real_file_statistics(sample_data, name, count, finite_count, max_intensity):
    points = read_points(sample_data / "formats" / name)
    valid = points[points.isfinite().all(dim=1)]
    assert (len(points), len(valid)) == (count, finite_count)
    assert valid[:, 3].max() == pytest.approx(max_intensity)
    assert 1 < valid[:, :3].norm(dim=1).max() < 400


def test_real_scan_matches_across_formats(sample_data):
    bin_points, ply_points = (
        read_points(path) for path in sorted(sample_data.glob("formats/ouster*"))
    )
    assert torch.equal(bin_points[:, :3], ply_points[:, :3])
    assert (bin_points[:, :3] == 0).all(dim=1).sum() == 53_364
