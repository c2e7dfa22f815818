import pickle

import pytest
import torch

from dal3d.data import FrameSequence, open_dataset
from dal3d.data.frame_sequence import as_frame_sequence
from dal3d.data.frame_wrapper import UnlabelledFrame
from tests.data.data_fixtures import make_scan, write_file

IDS = ["00/0", "00/1", "01/0", "01/1"]


@pytest.fixture
def dataset(tmp_path):
    for frame_id in IDS:
        write_file(tmp_path / f"{frame_id.replace('/', '/velodyne/')}.bin", make_scan(4))
    return open_dataset(tmp_path)


@pytest.fixture(params=["lazy", "in_memory"])
def frames(request, dataset):
    return dataset if request.param == "lazy" else FrameSequence(dataset)


def test_getitem_accepts_index_and_id(frames):
    assert frames[-1] == frames["01/1"] == frames[torch.tensor(3)]
    assert [frame.id for frame in frames] == frames.ids == IDS
    assert frames.drives == ["00", "00", "01", "01"]


@pytest.mark.parametrize("index", [4, -5, 10**30])
def test_getitem_rejects_invalid_index(frames, index):
    with pytest.raises(IndexError, match=f"index {index} is out of range for 4 frames"):
        frames[index]


def test_subset_keeps_type_and_class_names(frames):
    for subset in (frames[::-2], frames.subset(IDS[::-2])):
        assert type(subset) is type(frames)
        assert subset.ids == IDS[::-2]
        assert subset.class_names[:2] == ("ignored", "car")
    assert list(frames.subset([])) == []


def test_subset_rejects_invalid_ids(frames):
    with pytest.raises(
        ValueError, match=r"no frame has the id '02/0' in .* 4 frames: 00/0 to 01/1"
    ):
        frames.subset(["02/0"])
    with pytest.raises(TypeError, match="list of ids"):
        frames.subset("00/0")


def test_contains_accepts_frame_and_id(frames):
    assert IDS[1] in frames
    assert frames[1] in frames
    assert frames[0] not in frames[1:]
    assert "02/0" not in frames


def test_unlabelled_sequence_cached_and_picklable(frames):
    unlabelled = frames.without_labels()
    assert unlabelled is frames.without_labels()
    assert (unlabelled.ids, unlabelled.class_names) == (IDS, frames.class_names)
    assert all(isinstance(frame, UnlabelledFrame) for frame in unlabelled)
    assert list(pickle.loads(pickle.dumps(unlabelled))) == list(unlabelled)


def test_as_frame_sequence_reuses_instance(dataset):
    frames = as_frame_sequence(dataset)
    assert (type(frames), frames.class_names) == (FrameSequence, dataset.class_names)
    assert as_frame_sequence(frames) is frames
    assert as_frame_sequence(iter(dataset)).class_names == ()
