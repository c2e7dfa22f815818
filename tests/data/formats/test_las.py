import multiprocessing
import struct

import laspy
import numpy as np
import pytest
import torch

from dal3d.data import read_points, read_scan
from tests.data.data_fixtures import make_scan, write_file, write_las


@pytest.mark.parametrize("name", ["a.las", "a.laz"])
@pytest.mark.parametrize(
    ("offset", "value"),
    [(100, 10**9), (107, 10**8), (107, 0), (131, 0)],
    ids=["records", "too many points", "no points", "scale"],
)
def test_las_rejects_invalid_header(tmp_path, name, offset, value):
    content = bytearray(write_las(tmp_path / name, make_scan()).read_bytes())
    struct.pack_into("<Q" if offset == 131 else "<I", content, offset, value)
    with pytest.raises(ValueError, match=f"{name}.*(truncated|corrupt)"):
        read_points(write_file(tmp_path / name, content))


def test_laz_rejects_excessive_chunk_count(tmp_path):
    content = bytearray(write_las(tmp_path / "a.laz", make_scan()).read_bytes())
    (table,) = struct.unpack_from("<q", content, *struct.unpack_from("<I", content, 96))
    struct.pack_into("<I", content, table + 4, 2**32 - 1)
    with pytest.raises(ValueError, match="cannot hold 4294967295 chunks"):
        read_points(write_file(tmp_path / "a.laz", content))


@pytest.mark.parametrize("point_format", range(11))
@pytest.mark.parametrize("name", ["a.las", "a.laz"])
def test_point_formats_across_thread_counts(tmp_path, monkeypatch, name, point_format):
    points = make_scan(50_003 if point_format in (1, 6) else 3, intensity=255).round()  # two chunks
    cloud = laspy.LasData(laspy.LasHeader(point_format=point_format, version="1.4"))
    cloud.x, cloud.y, cloud.z = points[:, :3].T
    cloud.intensity = points[:, 3].astype(np.uint16)
    cloud.evlrs = laspy.vlrs.vlrlist.VLRList([laspy.VLR("after", 1, "the points", bytes(99))])
    cloud.write(tmp_path / name)
    for threads in (1, 2):
        monkeypatch.setattr(torch, "get_num_threads", lambda count=threads: count)
        np.testing.assert_array_equal(read_points(tmp_path / name), points)


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_laz_reads_after_fork(tmp_path, monkeypatch):
    monkeypatch.setattr(torch, "get_num_threads", lambda: 2)
    path = write_las(tmp_path / "a.laz", make_scan(50_003))
    read_points(path)
    worker = multiprocessing.get_context("fork").Process(target=read_points, args=[path])
    worker.start()
    worker.join(30)
    worker.kill()
    assert worker.exitcode == 0


def test_las_keeps_time_and_extra_dimensions(tmp_path):
    las = laspy.create(point_format=1)
    las.add_extra_dim(laspy.ExtraBytesParams("ring", "u1"))
    las.add_extra_dim(laspy.ExtraBytesParams("range", "u2", scales=[0.5], offsets=[1.0]))
    las.x = las.y = las.z = np.array([1.0, 2])
    las.gps_time, las.ring, las.range = [0.25, 0.5], [3, 4], np.array([1.5, 9])
    las.write(tmp_path / "a.las")
    scan = read_scan(tmp_path / "a.las")
    assert scan.stack_columns("gps_time", "ring", "range").tolist() == [[0.25, 3, 1.5], [0.5, 4, 9]]
