"""Data set layouts against a plain reader of the same files."""

import gzip
import json

import numpy as np
import pytest
from pyarrow import feather

from benchmarks.timing import Method
from dal3d.data import open_dataset
from dal3d.data.label_files.lidar_text import read_lidar_boxes
from dal3d.data.layouts.nuscenes.tables import Tables
from tests.data.layouts.test_fashion_mnist import DEBIAN_COPY

# Each sample data set, and the pattern of the files that its frames come from.
DATA_SETS = {
    "semantic-kitti": "**/*.*",
    "kitti-objects-only": "**/*.*",
    "kitti-raw": "**/*.*",
    "kitti-tracking": "[tp]*/**/*.*",
    "astyx": "*/*.*",
    "argoverse2": "**/*.*",
}


@pytest.mark.parametrize("name", DATA_SETS)
def test_read_data_set(compare, sample_data, name):
    """Open a data set, and read each frame's scan, labels, pose and time."""
    directory = sample_data / name
    fields = ["boxes", "point_labels", "pose", "time"] + ["points"] * (name != "kitti-tracking")

    def read_frames(count=None):
        for frame in open_dataset(directory)[:count]:
            for field in fields:
                getattr(frame, field)

    def read_files():
        return sum(len(path.read_bytes()) for path in directory.glob(DATA_SETS[name]))

    methods = {
        "dal3d": Method(read_frames, warm_up=lambda: read_frames(1)),
        "the bytes alone": read_files,
    }
    compare(f"read {name}, {len(open_dataset(directory)):,} frames", methods, 1)


@pytest.mark.skipif(not DEBIAN_COPY.is_dir(), reason="needs Debian's dataset-fashion-mnist")
def test_read_fashion_mnist(compare):
    def read_frames():
        return [(frame.image, frame.label) for frame in open_dataset(DEBIAN_COPY, split="test")]

    def decompress_files():
        return [gzip.decompress(path.read_bytes()) for path in DEBIAN_COPY.glob("t10k*")]

    compare(
        "read 10,000 images", {"dal3d": read_frames, "gzip": decompress_files}, 1, warm_up=False
    )


@pytest.mark.parametrize("reader", ["dal3d", "peer"])
def test_nuscenes_tables(benchmark, sample_data, reader):
    """The peer is `json.loads` of each table, which is how the devkit starts."""
    benchmark.group = "nuScenes v1.0-mini: keyframes, poses and boxes"
    directory = sample_data / "nuscenes/v1.0-mini"

    def read_tables():
        tables = Tables(directory)
        return tables.annotations, tables.scenes_without_poses

    def read_json():
        return [json.loads(path.read_bytes()) for path in directory.iterdir()]

    assert benchmark.pedantic(read_tables if reader == "dal3d" else read_json, rounds=5)


@pytest.mark.parametrize("reader", ["dal3d", "peer"])
def test_argoverse_sweep(benchmark, sample_data, reader):
    benchmark.group = "an Argoverse 2 sweep"
    frame = open_dataset(sample_data / "argoverse2")[0]

    def read_feather():
        table = feather.read_table(frame.path)
        return np.stack([column.to_numpy() for column in table.columns[:4]], 1, dtype=np.float32)

    assert len(benchmark(read_feather if reader == "peer" else lambda: frame.points)) == 99_229


@pytest.mark.parametrize("reader", ["dal3d", "peer"])
def test_openpcdet_labels(benchmark, sample_data, reader):
    benchmark.group = "546 label files in OpenPCDet's custom layout"
    paths = sorted(sample_data.glob("astyx/labels/*.txt"))

    def read_unchecked(path):
        return np.array([line.split()[:7] for line in path.read_text().splitlines()], np.float32)

    read = read_lidar_boxes if reader == "dal3d" else read_unchecked
    assert benchmark(lambda: sum(len(read(path)) for path in paths)) == 3159
