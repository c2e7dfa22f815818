"""Input over a limit in docs/limits.md must raise ValueError in bounded time and memory."""

import gzip
import os
import resource
import struct
import sys
import time
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pytest
import torch

from dal3d import ops
from dal3d.data import limits, open_dataset, read_calibration, read_points
from dal3d.data.label_files.tracklets import read_tracklets
from dal3d.metrics import read_curves
from tests.data.data_fixtures import write_file
from tests.fuzz import scans

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="caps memory as Linux does")


@contextmanager
def expect_fast_rejection(message):
    """Expect a ValueError matching `message` within 1 s of thread time and 64 MiB of memory."""
    original_limits = resource.getrlimit(resource.RLIMIT_AS)
    used = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
    resource.setrlimit(resource.RLIMIT_AS, (used + (64 << 20), original_limits[1]))
    start_time = time.thread_time()
    try:
        with pytest.raises(ValueError, match=message):
            yield
    finally:
        resource.setrlimit(resource.RLIMIT_AS, original_limits)
    assert time.thread_time() - start_time < 1


def create_sparse_file(path, size):
    """Create a sparse file of `size` bytes at `path`."""
    os.truncate(write_file(path, b""), size)
    return path


@pytest.mark.parametrize("suffix", ["pcd", "ply", "npy", "las", "laz"])
@pytest.mark.parametrize("count", [10**8, 10**9])
def test_header_point_count_limit(tmp_path, suffix, count):
    for number in range(12):
        content = scans.make_valid_file(suffix, number)[1]
        read_points(write_file(tmp_path / f"valid.{suffix}", content))  # loads the libraries
        path = write_file(
            tmp_path / f"scan.{suffix}", scans.set_point_count(suffix, content, count)
        )
        with expect_fast_rejection("truncated|up to 250,000,000 points"):
            read_points(path)


@pytest.mark.parametrize(
    ("name", "size", "read", "message"),
    [
        ("a.bin", 16 * (limits.MAX_POINTS + 1), read_points, "up to 250,000,000 points"),
        ("a.npy", limits.MAX_SCAN_BYTES + 1, read_points, "up to 8,192 MiB"),
        ("a.pcd", 1 << 30, read_points, "within 65536 bytes"),
        ("a.ply", 1 << 30, read_points, "within 65536 bytes"),
        ("a.txt", limits.MAX_TEXT_BYTES + 1, read_calibration, "up to 256 MiB"),
        ("a.csv", limits.MAX_TEXT_BYTES + 1, read_curves, "up to 256 MiB"),
        ("a.xml", limits.MAX_TEXT_BYTES + 1, lambda path: read_tracklets(path, 0), "256 MiB"),
    ],
)
def test_file_size_limit(tmp_path, name, size, read, message):
    path = create_sparse_file(tmp_path / name, size)
    with expect_fast_rejection(message):
        read(path)


def test_oversized_point_labels_rejected(tmp_path):
    write_file(tmp_path / "velodyne/0.bin", np.ones((3, 4), np.float32))
    create_sparse_file(tmp_path / "labels/0.label", 1 << 32)
    with expect_fast_rejection("expected 12 bytes"):
        _ = open_dataset(tmp_path)[0].point_labels


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
def test_nested_xml_entities_rejected(tmp_path, encoding):
    nested = "".join(f'<!ENTITY e{n + 1} "{f"&e{n};" * 10}">' for n in range(10))
    text = f'<!DOCTYPE a [<!ENTITY e0 "ha">{nested}]><a><tracklets>&e10;</tracklets></a>'
    path = write_file(tmp_path / "a.xml", text.encode(encoding))
    with expect_fast_rejection("entities|UTF-8"):
        read_tracklets(path, 0)


@pytest.mark.parametrize("shape", [(10**9, 28, 28), (10**7, 10, 10), (10**7, 0, 0)])
def test_idx_image_count_limit(tmp_path, shape):
    write_file(
        tmp_path / "t10k-images-idx3-ubyte.gz", gzip.compress(struct.pack(">4I", 0x803, *shape))
    )
    with expect_fast_rejection("limits|truncated"):
        open_dataset(tmp_path)


def make_rows(count, columns):
    return torch.ones(1, columns).expand(count, columns)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: ops.spherical_projection(make_rows(2**31, 4)), "up to 2,147,483,647 points"),
        (lambda: ops.spherical_projection(make_rows(1, 4), 4097), "1 to 4,096"),
        (lambda: ops.voxelize(make_rows(1, 4), 1e-6, (0, 0, 0, 9, 9, 9), 1, 1), "8,388,608 cells"),
        (
            lambda: ops.bev_encode(make_rows(1, 4), (0, 0, 0, 99, 99, 9), 1e-3),
            "2,147,483,647 cells",
        ),
        (lambda: ops.bev_encode(make_rows(1, 4), (0, 0, 0, 99, 99, 9), 0.01, 10**6), "would take"),
        (lambda: ops.box_iou(make_rows(2**24 + 1, 7), make_rows(1, 7)), "up to 16,777,216 boxes"),
        (
            lambda: ops.frustum_crop(make_rows(1, 4), make_rows(3, 4), make_rows(10**6, 4), 4096),
            "would take",
        ),
        (
            lambda: ops.nms(make_rows(2**20 + 1, 7), make_rows(2**20 + 1, 1)[:, 0], 0.5),
            "up to 1,048,576 boxes",
        ),
        (lambda: ops.Cells(make_rows(1, 1), make_rows(1, 1), 2**31).histogram(), "1 to 16,777,216"),
    ],
)
def test_ops_size_limits(call, message):
    with expect_fast_rejection(message):
        call()
