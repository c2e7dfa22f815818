"""Reading and scoring prediction files of each format, beside a parser that checks nothing."""

import dataclasses
import io
import os
from functools import partial

import msgspec
import pytest
import torch
from pyarrow import csv

import dal3d
from benchmarks.timing import Method
from dal3d.data import open_dataset
from dal3d.scoring import read_predictions
from dal3d.scoring.predictions.writer import write_predictions


def parse_text(content):
    options = csv.ReadOptions(autogenerate_column_names=True), csv.ParseOptions(delimiter=" ")
    return csv.read_csv(io.BytesIO(content), *options)


def read_file(directory, name):
    with open(f"{directory}/{name}", "rb", buffering=0) as file:  # noqa: PTH123
        return file.read()


def make_methods(directory, parse=parse_text):
    def parse_files():
        """Parse each directory's files in one call, which loses their boundaries."""
        tree = os.walk(directory, followlinks=True)
        contents = (b"".join(read_file(root, name) for name in names) for root, _, names in tree)
        return [parse(content) for content in contents if content]

    return {
        "dal3d read_predictions": partial(read_predictions, directory),
        "score_predictions": partial(dal3d.score_predictions, directory),
        "parsing alone": parse_files,
    }


@pytest.mark.parametrize("copy_count", [1, 125])
def test_kitti_tracking(compare, sample_data, tmp_path, copy_count):
    """PV-RCNN's real results for 8,008 frames, and for a million by repeating them."""
    source = sample_data / "kitti-tracking/results/pvrcnn"
    for index in range(copy_count):
        (tmp_path / str(index)).symlink_to(source)
    methods = {
        name: Method(run, warm_up=make_methods(source)[name])
        for name, run in make_methods(tmp_path).items()
    }
    rounds = 5 if copy_count == 1 else 1
    compare(f"kitti-tracking, {8008 * copy_count:,} frames", methods, rounds, memory=True)


def test_kitti_objects(compare, sample_data):
    compare("kitti, 3,769 files", make_methods(sample_data / "kitti-results/a/data"))


@pytest.mark.parametrize("format_name", ["lidar", "nuscenes"])
def test_nuscenes_boxes(compare, sample_data, tmp_path, format_name):
    """The predictions are the 18,538 real labels of nuScenes v1.0-mini, with random scores."""
    torch.manual_seed(0)
    predictions = []
    for frame in open_dataset(sample_data / "nuscenes", require_scans=False):
        boxes = frame.boxes
        predictions.append((frame, dataclasses.replace(boxes, scores=torch.rand(len(boxes)))))
    write_predictions(tmp_path, predictions, format_name)
    parse = parse_text if format_name == "lidar" else msgspec.json.decode
    compare(f"{format_name}, 404 frames", make_methods(tmp_path, parse))
