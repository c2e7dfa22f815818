"""Round trips through Datumaro, CVAT's reader and writer.

Datumaro has no build for every Python that dal3d runs on, so it runs in a process of its own.
CVAT pins a fork, cvat-ai/datumaro. The tests of Kitti Raw need it; the others also run on the
release on PyPI.
"""

import importlib.util
import json
import os
import subprocess
import sys

import pytest
import torch

from dal3d.data import Boxes
from dal3d.data.labelling import are_boxes_close, read_return, untouched, write_batch
from tests.data.labelling.batch_fixtures import (
    BOXES,
    CLASSES,
    assert_boxes_close,
    create_zip,
    export_batch,
)
from tests.data.labelling.test_cameras import create_camera_frames, make_camera
from tests.data.labelling.test_clips import TRACKED_BOXES

PYTHON = os.environ.get("DAL3D_DATUMARO_PYTHON") or (
    importlib.util.find_spec("datumaro") and sys.executable
)
pytestmark = pytest.mark.skipif(
    not PYTHON, reason="set DAL3D_DATUMARO_PYTHON to a Python that has datumaro"
)
# Reads a batch, edits it, and exports each version in both formats with CVAT's options and ids.
SCRIPT = """
import json, os, sys
import datumaro as dm
from datumaro.components.media import PointCloud
from datumaro.version import __version__

dataset = dm.Dataset.import_from(sys.argv[1], "sly_pointcloud")
items = sorted(dataset, key=lambda item: item.id)
names = [label.name for label in dataset.categories()[dm.AnnotationType.label]]
assert all(os.path.isfile(item.media.path) for item in items)
print(json.dumps({
    item.id: [
        [names[box.label], *box.position, *box.scale, box.rotation[2]] for box in item.annotations
    ]
    for item in items
}))

# Unlike the fork, whose version stays at 0.3, the release swaps <w> and <h> in Kitti Raw.
format_names = ["sly_pointcloud", *(["kitti_raw"] if __version__.startswith("0.3") else [])]

def create_box(**attributes):
    return dm.Cuboid3d([5, 6, -1], [0, 0, -1.25], [3.9, 1.6, 1.4], label=0, attributes=attributes)

def copy_box(box, **fields):
    return dm.Cuboid3d(box.position, box.rotation, box.scale, label=box.label, **fields)

def export_version(version, new_boxes):
    for format_name in format_names:
        edited_items = []
        for frame_index, item in enumerate(items):
            boxes = [copy_box(box) for box in item.annotations]
            boxes += new_boxes.get(frame_index, [])
            track_count = sum("track_id" in box.attributes for box in boxes)
            for index, box in enumerate(boxes):
                attributes = dict(box.attributes)
                box_id = attributes.get("track_id", track_count + index)
                if format_name == "kitti_raw":
                    attributes.pop("track_id", None)
                boxes[index] = copy_box(box, id=box_id, attributes=attributes)
            edited_items.append(item.wrap(annotations=boxes))
        option = "reindex" if format_name == "kitti_raw" else "allow_undeclared_attrs"
        dm.Dataset.from_iterable(edited_items, categories=names, media_type=PointCloud).export(
            os.path.join(sys.argv[2], version, format_name), format_name, **{option: True}
        )

export_version("shape", {3: [create_box()]})
export_version("collision", {1: [create_box(track_id=2, keyframe=True)]})
export_version("interpolation", {
    2: [create_box(track_id=0, keyframe=True)], 3: [create_box(track_id=0, keyframe=False)]
})
"""
NEW_BOX = Boxes(torch.tensor([[5, 6, -1, 3.9, 1.6, 1.4, -1.25]]), CLASSES[:1])
parametrize_formats = pytest.mark.parametrize("format_name", ["sly_pointcloud", "kitti_raw"])


@pytest.fixture(scope="module")
def round_trip(tmp_path_factory):
    """Run SCRIPT under `tmp_path_factory`; return the batch, its boxes, and the exports."""
    root = tmp_path_factory.mktemp("datumaro")
    batch = export_batch("cvat", root, [BOXES, BOXES, None, None])
    command = [PYTHON, "-I", "-c", SCRIPT, root / "out", root / "exports"]
    result = subprocess.run(command, capture_output=True, text=True, timeout=300, check=False)
    assert result.returncode == 0, result.stderr
    return batch, json.loads(result.stdout), root / "exports"


def require_export(directory):
    if not directory.exists():
        assert directory.name == "kitti_raw"
        pytest.skip("Kitti Raw needs CVAT's fork of Datumaro")
    return directory


def test_datumaro_reads_prelabels(round_trip):
    batch, rows_by_name, _ = round_trip
    assert list(rows_by_name) == [entry.name for entry in batch.frames]
    rows = rows_by_name[batch.frames[1].name]
    boxes = Boxes(torch.tensor([row[1:] for row in rows]), tuple(row[0] for row in rows))
    assert_boxes_close(boxes, BOXES)


@parametrize_formats
def test_import_reads_datumaro_export(round_trip, format_name):
    batch, _, exports = round_trip
    returned = read_return(create_zip(require_export(exports / "shape" / format_name)), batch)
    assert untouched(returned) == set(returned[:3])
    assert_boxes_close(returned[3].boxes, NEW_BOX)


def test_sly_import_rejects_track_with_prelabel_id(round_trip):
    batch, _, exports = round_trip
    with pytest.raises(ValueError, match="2 boxes share the object"):
        read_return(exports / "collision" / "sly_pointcloud", batch)


def test_kitti_raw_import_keeps_class_of_track_with_prelabel_id(round_trip):
    batch, _, exports = round_trip
    boxes = read_return(require_export(exports / "collision" / "kitti_raw"), batch)[1].boxes
    values = torch.cat([BOXES.values, NEW_BOX.values])
    assert are_boxes_close(boxes, Boxes(values, BOXES.names + NEW_BOX.names))


@parametrize_formats
def test_import_rejects_interpolated_box(round_trip, format_name):
    batch, _, exports = round_trip
    directory = require_export(exports / "interpolation" / format_name)
    with pytest.raises(ValueError, match="interpolated a Car"):
        read_return(directory, batch)


def test_datumaro_round_trip_keeps_tracks_and_finds_images(tmp_path):
    frames = create_camera_frames(tmp_path / "scans", [make_camera()] * 2)
    clips = [[frame.id for frame in frames]]
    batch = write_batch("cvat", tmp_path / "out", frames, CLASSES, [TRACKED_BOXES] * 2, clips=clips)
    script = """
import sys, datumaro as dm
dataset = dm.Dataset.import_from(sys.argv[1], "sly_pointcloud")
for item in dataset:
    assert [image.size for image in item.media.extra_images] == [(240, 320)]
    # CVAT imports a box as part of a track if it has both attributes.
    assert [box.attributes["track_id"] for box in item.annotations] == [1, 2]
    assert all(box.attributes["keyframe"] is True for box in item.annotations)
dataset.export(sys.argv[2], "sly_pointcloud", allow_undeclared_attrs=True)
"""
    subprocess.run([PYTHON, "-I", "-c", script, tmp_path / "out", tmp_path / "export"], check=True)
    returned = read_return(tmp_path / "export", batch)
    assert [frame.boxes.tracks.tolist() for frame in returned] == [[0, 1], [0, 1]]
