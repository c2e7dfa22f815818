"""Track ids for the boxes of a clip."""

import torch

from dal3d.data import Boxes, open_dataset
from dal3d.scoring import assign_tracks


def test_assign_tracks_reproduces_real_tracks(sample_data):
    frames = open_dataset(sample_data / "kitti-raw")[120:150]
    expected = [frame.boxes for frame in frames]
    linked = assign_tracks(frames, [Boxes(boxes.values, boxes.names) for boxes in expected])
    actual_ids, expected_ids = (
        torch.cat([boxes.tracks for boxes in clip]).tolist() for clip in (linked, expected)
    )
    pairs = set(zip(actual_ids, expected_ids, strict=True))
    assert len(pairs) == len(set(actual_ids)) == len(set(expected_ids)) > 2
