import json
import math
from dataclasses import replace

import numpy as np
import pytest
import torch

from dal3d.data import Boxes, Frame, open_dataset, read_points
from dal3d.data.labelling import Batch, UnknownClassError, read_return, untouched, write_batch
from tests.data.data_fixtures import TEXT_VARIANTS, make_scan, write_file
from tests.data.labelling.batch_fixtures import (
    BOX_TOOLS,
    BOXES,
    CLASSES,
    NO_BOXES,
    assert_boxes_close,
    create_frames,
    create_zip,
    export_batch,
    get_label_path,
    write_box_labels,
)

parametrize_box_tools = pytest.mark.parametrize("tool", BOX_TOOLS)


def get_edited_ids(directory, batch):
    returned = read_return(directory, batch)
    return [frame.id for frame in returned if frame not in untouched(returned)]


@parametrize_box_tools
@pytest.mark.parametrize("as_zip", [False, True])
def test_round_trip_preserves_rotated_boxes_and_scans(tool, as_zip, tmp_path):
    batch, batch_directory = (
        Batch.from_json(export_batch(tool, tmp_path).to_json()),
        tmp_path / "out",
    )
    returned = read_return(create_zip(batch_directory) if as_zip else batch_directory, batch)
    assert_boxes_close(returned[1].boxes, BOXES)
    assert untouched(returned) == set(returned)
    assert torch.equal(
        read_points(batch_directory / batch.frames[1].scan), torch.from_numpy(make_scan(50, 1))
    )


def test_export_matches_tool_geometry(tmp_path):
    """Both JSON tools scale a unit cube, then rotate it; KITTI stores the bottom centre."""
    texts = {}
    for tool in BOX_TOOLS:
        name = export_batch(tool, tmp_path / tool).frames[0].name
        texts[tool] = get_label_path(tmp_path / tool / "out", tool, name).read_text()
    cvat = json.loads(texts["cvat"])["figures"][0]["geometry"]
    sustech = json.loads(texts["sustechpoints"])[0]["psr"]
    for cuboid, size in (cvat, "dimensions"), (sustech, "scale"):
        assert cuboid["position"] == pytest.approx({"x": 12.5, "y": -3.25, "z": -0.8})
        assert cuboid[size] == pytest.approx({"x": 4.2, "y": 1.8, "z": 1.5})
        assert cuboid["rotation"] == pytest.approx({"x": 0, "y": 0, "z": 0.6})
    kitti_values = [float(word) for word in texts["kitti"].split()[8:15]]
    assert kitti_values == pytest.approx([1.5, 1.8, 4.2, 3.25, 1.47, 12.23, -0.6 - math.pi / 2])


def test_import_converts_rolled_cuboid_to_upright_box(tmp_path):
    batch = export_batch("sustechpoints", tmp_path, [BOXES])
    path = get_label_path(tmp_path / "out", "sustechpoints", batch.frames[0].name)
    car = json.loads(path.read_text())[0]
    car["psr"]["rotation"] = {"x": math.pi / 2, "y": 0.6, "z": 0}
    car["psr"]["scale"] = {"x": 4.2, "y": 1.5, "z": "1.8"}
    path.write_text(json.dumps({"objs": [car]}))
    assert_boxes_close(read_return(path, batch)[0].boxes, BOXES.take(slice(1)))


def test_kitti_export_preserves_real_calibration(sample_data, tmp_path):
    frames = open_dataset(sample_data / "kitti-object")[:4]
    write_batch("kitti", tmp_path / "out", frames, frames.class_names, [f.boxes for f in frames])
    for frame, written in zip(frames, open_dataset(tmp_path / "out"), strict=True):
        assert_boxes_close(written.boxes, frame.boxes)
        torch.testing.assert_close(
            written.boxes.image_boxes, frame.boxes.image_boxes, atol=25, rtol=0
        )


@parametrize_box_tools
def test_untouched_ignores_rounding_and_order(tool, tmp_path):
    exact = Boxes(BOXES.values + 0.004, CLASSES)
    batch, batch_directory = export_batch(tool, tmp_path, [exact] * 4), tmp_path / "out"
    moved = Boxes(exact.values + torch.eye(2, 7) * 0.05, CLASSES)
    versions = Boxes(BOXES.values.flip(0), CLASSES[::-1]), moved, Boxes(exact.values, CLASSES[::-1])
    for entry, boxes in zip(batch.frames, (*versions, NO_BOXES), strict=True):
        write_box_labels(batch_directory, tool, entry.name, boxes)
    assert get_edited_ids(batch_directory, batch) == ["drive/1", "drive/2", "drive/3"]


@parametrize_box_tools
def test_untouched_counts_empty_file_as_edit_only_for_kitti(tool, tmp_path):
    batch, batch_directory = export_batch(tool, tmp_path, [None, NO_BOXES]), tmp_path / "out"
    write_box_labels(batch_directory, tool, batch.frames[0].name, NO_BOXES)
    assert get_edited_ids(batch_directory, batch) == (["drive/0"] if tool == "kitti" else [])


def test_untouched_includes_empty_cvat_frame_without_prelabel_upload(tmp_path):
    batch, batch_directory = export_batch("cvat", tmp_path, [BOXES, BOXES]), tmp_path / "out"
    write_box_labels(
        batch_directory, "cvat", batch.frames[0].name, Boxes(BOXES.values + 0.3, CLASSES)
    )
    write_box_labels(batch_directory, "cvat", batch.frames[1].name, NO_BOXES)
    assert get_edited_ids(batch_directory, batch) == ["drive/0"]


@parametrize_box_tools
@pytest.mark.parametrize("convert_text", TEXT_VARIANTS.values(), ids=TEXT_VARIANTS)
def test_import_ignores_case_spaces_and_line_endings(tool, convert_text, tmp_path):
    batch = export_batch(tool, tmp_path, [None])
    variants = replace(BOXES, names=(" CAR ", "traffic_Cone"))
    path = write_box_labels(tmp_path / "out", tool, batch.frames[0].name, variants)
    text = path.read_text()
    if tool == "kitti":
        write_file(path, convert_text(text))
    else:
        write_file(path, convert_text(text.replace(" CAR ", "CAR")).replace('"CAR"', '" CAR "'))
    assert_boxes_close(read_return(tmp_path / "out", batch)[0].boxes, BOXES)


@parametrize_box_tools
@pytest.mark.parametrize("as_zip", [False, True])
@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("class", "unknown class 'Bus'"),
        ("frame", "unknown frame"),
        ("truncated", "truncated|expected 14 or 15"),
        ("zero_height", "box 1: expected a finite centre, three positive sides"),
        ("duplicate", "its frame is also in"),
    ],
)
def test_import_error_names_file_and_cause(tool, as_zip, fault, message, tmp_path):
    batch, batch_directory = export_batch(tool, tmp_path), tmp_path / "out"
    name = batch.frames[0].name
    path = get_label_path(batch_directory, tool, name)
    if fault == "class":
        write_box_labels(batch_directory, tool, name, replace(BOXES, names=("Car", "Bus")))
    elif fault == "frame":
        path = path.rename(get_label_path(batch_directory, tool, "000007"))
    elif fault == "truncated":
        path.write_text(path.read_text()[:30])
    elif fault == "zero_height":
        write_box_labels(
            batch_directory, tool, name, Boxes(BOXES.values * (torch.arange(7) != 5), CLASSES)
        )
    else:
        write_file(get_label_path(batch_directory / "copy", tool, name), path.read_text())
    with pytest.raises(ValueError, match=message) as error:
        read_return(create_zip(batch_directory) if as_zip else batch_directory, batch)
    assert isinstance(error.value, UnknownClassError) == (fault == "class")
    assert path.name in str(error.value)
    assert str(batch_directory) in str(error.value)


def test_import_applies_renames(tmp_path):
    batch = export_batch("cvat", tmp_path, [None])
    write_box_labels(
        tmp_path / "out", "cvat", batch.frames[0].name, replace(BOXES, names=("Van", CLASSES[1]))
    )
    assert_boxes_close(read_return(tmp_path / "out", batch, {"van": "car"})[0].boxes, BOXES)


def test_import_rejects_corrupt_zip_and_wrong_format(tmp_path):
    batch = export_batch("cvat", tmp_path)
    create_zip(tmp_path / "out")
    path = write_file(tmp_path / "truncated.zip", (tmp_path / "out.zip").read_bytes()[:-40])
    with pytest.raises(ValueError, match=r"truncated\.zip: is truncated"):
        read_return(path, batch)
    content = (tmp_path / "out.zip").read_bytes()
    path = write_file(
        tmp_path / "moved.zip", content[:-3] + b"\x7f" + content[-2:]
    )  # The directory offset.
    with pytest.raises(ValueError, match=r"moved\.zip: is truncated, corrupt"):
        read_return(path, batch)
    with pytest.raises(ValueError, match=r"contains no label files.*ds0/ann/NAME\.pcd\.json"):
        read_return(tmp_path / "scans", batch)


def test_export_rejects_non_empty_directory(tmp_path):
    user_file = write_file(tmp_path / "out" / "mine.txt", "work")
    with pytest.raises(FileExistsError, match="is not empty"):
        export_batch("cvat", tmp_path)
    assert list(user_file.parent.iterdir()) == [user_file]


def test_export_failure_leaves_no_directory(tmp_path):
    with pytest.raises(ValueError, match="prelabels of drive/1: unknown class 'Bus'"):
        export_batch("cvat", tmp_path, [BOXES, replace(BOXES, names=("Bus", "Car"))])
    with pytest.raises(ValueError, match="for each of the 3 frames, got 1"):
        write_batch("cvat", tmp_path / "out", create_frames(tmp_path / "scans"), CLASSES, [None])
    assert [path.name for path in tmp_path.iterdir()] == ["scans"]


@parametrize_box_tools
def test_export_drops_non_finite_points(tool, tmp_path):
    points = make_scan(20)
    points[3] = np.nan
    frame = Frame("a", "", write_file(tmp_path / "a.bin", points.tobytes()))
    entry = write_batch(tool, tmp_path / "out", [frame], CLASSES).frames[0]
    assert np.array_equal(read_points(tmp_path / "out" / entry.scan), np.delete(points, 3, 0))
