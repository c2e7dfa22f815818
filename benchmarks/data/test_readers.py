"""Each reader against a peer library, and against the floor of a page-cache read."""

import os
from functools import partial

import numpy as np
import pytest

from dal3d.data import SENSORS, open_dataset, read_points
from tests.data.data_fixtures import encode_pcd, encode_ply, to_records, write_file, write_las

REAL_FILES = [
    "kitti-untouched.bin",
    "nuscenes.pcd.bin",
    "binary-xyzi.pcd",
    "binary-padded-fields.pcd",
    "compressed-organised.pcd",
    "compressed-no-intensity.pcd",
    "ouster-rellis.ply",
]
# The real KITTI scan, converted to other formats.
GENERATED_FILES = {
    "small.bin": lambda path, points: write_file(path, points[:1000]),
    "tenfold.bin": lambda path, points: write_file(path, np.tile(points, (10, 1))),
    "kitti.npy": np.save,
    "kitti.las": write_las,
    "kitti.laz": write_las,
    "ascii.pcd": lambda path, points: write_file(path, encode_pcd(to_records(points), "ascii")),
    "ascii.ply": lambda path, points: write_file(path, encode_ply(to_records(points), "ascii")),
}


def read_bytes(path):
    return np.fromfile(path, np.uint8)


def get_peer_reader(path):
    """Return a peer library's reader of `path` as float32 [N, 4], without dal3d's checks."""
    match path.suffix:
        case ".bin":
            column_count = 5 if ".pcd" in path.name else 4
            return lambda: np.ascontiguousarray(
                np.fromfile(path, "f4").reshape(-1, column_count)[:, :4]
            )
        case ".npy":
            return partial(np.load, path)
        case ".pcd":
            if "padded" in path.name:
                pytest.skip("pypcd4 cannot read padding fields")
            load = pytest.importorskip("pypcd4").PointCloud.from_path
            return lambda: load(path).numpy().astype(np.float32, copy=False)
        case ".ply":
            load = pytest.importorskip("trimesh").load
            return lambda: stack_fields(load(path).metadata["_ply_raw"]["vertex"]["data"])
        case _:
            load = pytest.importorskip("laspy").read
            return lambda: stack_fields(load(path))


def stack_fields(fields):
    columns = [np.ravel(fields[name]) for name in ("x", "y", "z", "intensity")]
    return np.stack(columns, axis=1, dtype=np.float32)


@pytest.fixture(scope="module", params=[*REAL_FILES, *GENERATED_FILES])
def path(request, sample_data, tmp_path_factory):
    if request.param in REAL_FILES:
        return sample_data / "formats" / request.param
    generated_path = tmp_path_factory.mktemp("formats") / request.param
    GENERATED_FILES[request.param](
        generated_path, read_points(sample_data / "formats" / REAL_FILES[0]).numpy()
    )
    return generated_path


@pytest.mark.parametrize("reader", ["dal3d", "peer", "floor"])
def test_read_points(benchmark, path, reader):
    benchmark.group = f"read {path.name}"
    readers = {"dal3d": read_points, "floor": read_bytes}
    read = get_peer_reader(path) if reader == "peer" else partial(readers[reader], path)
    assert len(read())
    benchmark(read)


@pytest.mark.parametrize("reader", ["dal3d", "peer", "floor"])
def test_point_labels(benchmark, sample_data, reader):
    benchmark.group = "read point labels"
    frame = open_dataset(sample_data / "semantic-kitti")["08/000000"]
    path = frame.path.parents[1] / "labels/000000.label"
    table = np.arange(360)
    read = {
        "dal3d": lambda: frame.point_labels,
        "peer": lambda: table[np.fromfile(path, np.uint32) & 0xFFFF],
        "floor": lambda: read_bytes(path),
    }
    assert len(benchmark(read[reader]))


@pytest.mark.parametrize("operation", ["check", "read"])
def test_sensor_check(benchmark, sample_data, operation):
    benchmark.group = "check a scan's sensor"
    path = sample_data / "formats" / REAL_FILES[0]
    check = partial(SENSORS["kitti"].check, read_points(path))
    benchmark(check if operation == "check" else partial(read_points, path))


def test_open_dataset(compare, tmp_path):
    """List 100,000 empty scans in 20 drives, whose unpadded names need a natural sort."""
    for drive in range(20):
        first = write_file(tmp_path / f"drive{drive}" / "0.bin", b"")
        for index in range(1, 5000):
            os.link(first, first.with_stem(str(index)))
    methods = {
        "dal3d": lambda: open_dataset(tmp_path),
        "rglob": lambda: sorted(tmp_path.rglob("*.bin")),
        "listdir": lambda: [os.listdir(drive) for drive in tmp_path.iterdir()],  # noqa: PTH208
    }
    compare("open 100,000 frames", methods, warm_up=False)
