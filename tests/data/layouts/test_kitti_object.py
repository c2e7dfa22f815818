import math
from collections import Counter

import numpy as np
import pytest
import torch

from dal3d.data import open_dataset
from tests.data.data_fixtures import (
    CALIBRATION,
    TEXT_VARIANTS,
    TO_CAMERA,
    make_scan,
    write_file,
    write_object_frames,
)
from tests.data.layouts.layout_fixtures import write_image

CAR = "Car 0.25 1 0 10 20 30 40 1.5 1.75 4 2 1.75 19 0.5\n"
DONT_CARE = "DontCare -1 -1 -10 1 2 3 4 -1 -1 -1 -1000 -1000 -1000 -10\n"
TEXTS = {
    "training/label_2/000000.txt": DONT_CARE + CAR,
    "training/label_2/000001.txt": "",
    "training/calib/000000.txt": CALIBRATION,
    "training/calib/000001.txt": CALIBRATION,
    "mapping/train_rand.txt": "2,1\n",
    "mapping/train_mapping.txt": "day first 0000000007\nday second 0000000012\n",
    "ImageSets/val.txt": "000001\n000900\n",
}


@pytest.fixture
def root(tmp_path):
    for name in ("000000", "000001", "000002"):
        write_file(tmp_path / f"training/velodyne/{name}.bin", make_scan(4))
        write_file(tmp_path / f"training/velodyne_reduced/{name}.bin", make_scan(2))
    write_file(tmp_path / "testing/velodyne/000000.bin", make_scan(4))
    for name, text in TEXTS.items():
        write_file(tmp_path / name, text)
    return tmp_path


def test_ids_independent_of_opened_level(root):
    training = ["000000", "000001", "000002"]
    assert open_dataset(root).ids == [*training, "testing/000000"]
    assert open_dataset(root / "training").ids == training
    assert open_dataset(root / "training/velodyne").ids == training
    assert open_dataset(root / "testing").ids == ["testing/000000"]
    assert open_dataset(root, split="test").ids == ["testing/000000"]


@pytest.mark.parametrize("transform_text", TEXT_VARIANTS.values(), ids=TEXT_VARIANTS)
def test_boxes_drives_and_splits(root, transform_text):
    for name, text in TEXTS.items():
        write_file(root / name, transform_text(text))
    frames = open_dataset(root / "training")
    boxes = frames[0].boxes
    assert boxes.names == ("Car",)
    np.testing.assert_allclose(boxes.values, [[20, -2, -1, 4, 1.75, 1.5, -0.5 - math.pi / 2]])
    assert (boxes.truncation.tolist(), boxes.occlusion.tolist()) == ([0.25], [1])
    assert boxes.image_boxes.tolist() == [[10, 20, 30, 40]]
    assert boxes.dont_care.tolist() == [[1, 2, 3, 4]]
    assert boxes.scores is None
    assert frames[1].boxes.values.shape == (0, 7)
    assert frames.drives == ["second", "first", ""]
    assert [frame.time for frame in frames] == [1.2, 0.7, None]
    assert open_dataset(root, split="val").ids == ["000001"]


def test_empty_labels_differ_from_missing(root):
    _, empty, unlabelled = open_dataset(root / "training")
    assert (empty.labelled, len(empty.boxes)) == (True, 0)
    assert (unlabelled.labelled, unlabelled.boxes) == (False, None)


def test_scores_and_class_names(root):
    lines = [CAR.replace("Car", name).replace("\n", " 0.75\n") for name in ("car", "Forklift")]
    write_file(root / "training/label_2/000000.txt", "".join(lines) + DONT_CARE.lower())
    boxes = open_dataset(root)[0].boxes
    assert (boxes.names, boxes.scores.tolist()) == (("Car", "Forklift"), [0.75, 0.75])


@pytest.mark.parametrize(
    ("line", "message"),
    [
        (CAR[:20], "14 or 15 number"),
        (CAR.replace("1.5", "1,5"), "1,5"),
        (DONT_CARE.replace("DontCare", "Car"), "not a 3D box"),
    ],
)
def test_invalid_label_reports_line(root, line, message):
    write_file(root / "training/label_2/000000.txt", CAR + line)
    with pytest.raises(ValueError, match=rf"000000\.txt, line 2.*{message}"):
        _ = open_dataset(root)[0].boxes


def test_missing_input_errors(root):
    (root / "training/calib/000000.txt").unlink()
    with pytest.raises(FileNotFoundError, match=r"calib/000000\.txt"):
        _ = open_dataset(root)[0].boxes
    with pytest.raises(ValueError, match=r"\(val\), got 'train'"):
        open_dataset(root, split="train")
    write_file(root / "mapping/train_rand.txt", "3,1")
    with pytest.raises(ValueError, match=r"train_rand\.txt.*got '3'"):
        open_dataset(root)[0]


@pytest.mark.parametrize("text", ["0\n2\n", "000000.bin\n000002.bin\n"])
def test_split_lists_accept_other_formats(root, text):
    write_file(root / "ImageSets/val.txt", text)
    assert open_dataset(root, split="val").ids == ["000000", "000002"]
    write_file(root / "ImageSets/val.txt", text + '"000001",')
    with pytest.raises(ValueError, match=r"val\.txt, line 3"):
        open_dataset(root, split="val")


def test_real_training_split(sample_data):
    frames = open_dataset(sample_data / "kitti-objects-only", split="train")
    assert (len(frames), len(set(frames.drives))) == (3712, 96)
    counts = Counter(name for frame in frames for name in frame.boxes.names)
    assert [counts[name] for name in frames.class_names] == [
        *(14357, 1297, 488, 2207),
        *(56, 734, 224, 337),
    ]


@pytest.mark.parametrize(
    ("to_camera", "message"),
    [("1 0 0 0 0 1 0 0 0 0 1 0", "identity"), (TO_CAMERA, "boxes in the LiDAR frame")],
)
def test_lidar_frame_labels_are_rejected(tmp_path, to_camera, message):
    # The second box alone could be in camera coordinates.
    for index, location in enumerate(["12 -3 -1.7", "20 1.5 -1.6"]):
        write_file(tmp_path / f"velodyne/{index}.bin", make_scan(4))
        write_file(tmp_path / f"calib/{index}.txt", CALIBRATION.replace(TO_CAMERA, to_camera))
        write_file(tmp_path / f"label_2/{index}.txt", f"Car 0 0 0 0 0 9 9 1.5 1.8 4.2 {location} 0")
    for frame in open_dataset(tmp_path):
        with pytest.raises(ValueError, match=rf"{frame.id}\.txt: .*{message}.*labels/N\.txt"):
            _ = frame.boxes


def test_boxes_beside_camera_are_accepted(tmp_path):
    write_object_frames(tmp_path, 1)
    write_file(tmp_path / "label_2/000000.txt", "Car 0 0 0 0 0 9 9 1.5 1.8 4.2 12 1.7 -1.7 0")
    assert open_dataset(tmp_path)[0].boxes.values[0, 1] == -12


def test_cameras_reproduce_projection(tmp_path):
    write_object_frames(tmp_path, 2)
    write_file(tmp_path / "calib/000000.txt", CALIBRATION.replace("600 0 0", "600 45 0"))
    write_image(tmp_path / "image_2/000000.png", (12, 4))
    first, second = open_dataset(tmp_path)
    (camera,) = first.cameras
    assert (camera.name, camera.size, camera.suffix) == ("image_2", (12, 4), ".png")
    projection = camera.intrinsics @ camera.lidar_to_camera[:3]
    assert torch.allclose(projection, first.calibration.lidar_to_image)
    assert second.cameras == ()
