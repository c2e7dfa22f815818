from pathlib import Path

import pytest
import torch

from dal3d.data import Frame, open_dataset, single_objects
from dal3d.data.frame_wrapper import FrameWrapper, UnlabelledFrame
from tests.data.data_fixtures import write_object_frames

LABEL_PROPERTIES = {"point_labels", "point_instances", "boxes", "label"}
FRAME_PROPERTIES = {name for name, value in vars(Frame).items() if isinstance(value, property)}


def make_stub_frame():
    """Return a frame whose every property is its own name, including a new kind of label."""
    values = {name: name for name in (*FRAME_PROPERTIES, "panoptic_labels")}
    return type("StubFrame", (Frame,), values)("a", "drive", Path("a.bin"), 5)


@pytest.mark.parametrize("wrapper_type", [FrameWrapper, UnlabelledFrame])
def test_wrapper_hides_labels(wrapper_type):
    frame = wrapper_type.wrap(make_stub_frame())
    assert frame.labelled is frame.partly_labelled is False
    assert {getattr(frame, name) for name in LABEL_PROPERTIES} == {None}
    assert not hasattr(frame, "panoptic_labels")


def test_wrapper_delegates_metadata():
    frame = FrameWrapper.wrap(make_stub_frame(), frame_id="b")
    assert (frame.id, frame.drive, frame.path, frame.columns) == ("b", "drive", Path("a.bin"), 5)
    for name in ("scan", "scan_ref", "time", "pose", "calibration", "cameras", "image_boxes"):
        assert getattr(frame, name) == name


def test_unlabelled_frame_delegates_inputs():
    frame = UnlabelledFrame.wrap(make_stub_frame())
    input_properties = FRAME_PROPERTIES - LABEL_PROPERTIES - {"labelled", "partly_labelled"}
    assert {name for name in FRAME_PROPERTIES if getattr(frame, name) == name} == input_properties
    assert (frame.id, frame.parent) == ("a", None)


def test_unlabelled_frame_hides_parent_labels(tmp_path):
    source = single_objects(open_dataset(write_object_frames(tmp_path, 3)))[-1]
    frame = UnlabelledFrame.wrap(source)
    assert len(source.parent.boxes) == 2
    assert frame.boxes is frame.label is frame.parent.boxes is None
    assert torch.equal(frame.parent.image_boxes, source.parent.image_boxes)
