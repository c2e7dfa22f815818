import pickle

import pytest
import torch

from dal3d.data import open_dataset, single_objects
from tests.data.data_fixtures import (
    TEXT_VARIANTS,
    format_object_line,
    make_scan,
    write_file,
    write_object_frames,
)


@pytest.fixture
def root(tmp_path):
    return write_object_frames(tmp_path / "training", 4)


def test_proposals_override_label_boxes(root, tmp_path):
    frame = open_dataset(root)[3]
    assert torch.equal(frame.image_boxes, frame.boxes.image_boxes)
    (root / "label_2" / "000003.txt").unlink()
    assert frame.image_boxes is None
    write_file(root / "proposals" / "000003.txt", format_object_line([1, 2, 3, 4]))
    write_file(tmp_path / "other" / "000003.txt", "")
    assert open_dataset(root)[3].image_boxes.tolist() == [[1, 2, 3, 4]]
    assert open_dataset(root, proposals=tmp_path / "other")[3].image_boxes.shape == (0, 4)


@pytest.mark.parametrize("transform_text", TEXT_VARIANTS.values(), ids=TEXT_VARIANTS)
def test_proposals_accept_text_variants(root, transform_text):
    ignored = format_object_line([0, 0, 9, 9]).replace("Car", "dontcare")
    write_file(
        root / "proposals" / "000000.txt",
        transform_text(ignored + format_object_line([1, 2, 3, 4])),
    )
    assert open_dataset(root)[0].image_boxes.tolist() == [[1, 2, 3, 4]]


def test_proposals_separate_training_and_testing(root, tmp_path):
    write_file(tmp_path / "testing" / "velodyne" / "000000.bin", make_scan())
    results = write_file(
        tmp_path / "results" / "000000.txt", format_object_line([1, 2, 3, 4])
    ).parent
    frames = open_dataset(tmp_path, proposals=results)
    assert len(frames["000000"].image_boxes) == 1
    with pytest.raises(FileNotFoundError, match=r"testing/000000\.txt: no such file"):
        _ = frames["testing/000000"].image_boxes
    assert len(open_dataset(tmp_path, split="test", proposals=results)[0].image_boxes) == 1


def test_proposals_reject_invalid_input(root):
    with pytest.raises(NotADirectoryError, match="proposals must be a directory"):
        open_dataset(root, proposals=root / "missing")
    write_file(root / "proposals" / "000000.txt", format_object_line([100, 50, 20, 30]))
    with pytest.raises(ValueError, match="line 1: expected an image box as left, top, right"):
        _ = open_dataset(root)[0].image_boxes


def test_label_cache_copies_and_invalidates(root):
    frame, path = open_dataset(root)[1], root / "label_2" / "000001.txt"
    for read in (
        lambda: frame.boxes.values,
        lambda: frame.image_boxes,
        lambda: frame.calibration.camera_to_image,
    ):
        read().zero_()
        assert read().any()
    rest = path.read_text().partition(" ")[2]
    for name in ("Car", "Van", "Bus"):
        write_file(path, f"{name} {rest}")
        assert frame.boxes.names == (name,)


def test_single_objects_splits_frames(root):
    frames = open_dataset(root)
    objects = pickle.loads(pickle.dumps(single_objects(frames)))
    assert objects.ids == ["000001/0", "000002/0", "000002/1", "000003/0", "000003/1", "000003/2"]
    assert objects[1:3].class_names == frames.class_names
    (object_frame,), parent = objects.subset(["000003/1"]), frames[3]
    assert torch.equal(object_frame.points, parent.points)
    assert torch.equal(object_frame.image_boxes, parent.image_boxes[1:2])
    assert torch.equal(object_frame.boxes.values, parent.boxes.values[1:2])
    assert (
        (frames.class_names[object_frame.label],)
        == object_frame.boxes.names
        == parent.boxes.names[1:2]
    )
    with pytest.raises(ValueError, match="no frame has the id '000003/3'"):
        objects.subset(["000003/3"])


def test_proposal_matches_overlapping_label(root):
    truth = open_dataset(root)[3].boxes
    lines = map(format_object_line, [(truth.image_boxes[2] + 1).tolist(), [0, 0, 5, 5]])
    write_file(root / "proposals" / "000003.txt", "".join(lines))
    hit, miss = single_objects(open_dataset(root)[3:])
    assert torch.equal(hit.boxes.values, truth.values[2:])
    assert (len(miss.boxes), miss.label) == (0, None)


def test_single_objects_requires_image_boxes(tmp_path):
    write_file(tmp_path / "a.bin", make_scan())
    with pytest.raises(ValueError, match=r"a\.bin has no boxes in the camera image"):
        single_objects(open_dataset(tmp_path))
