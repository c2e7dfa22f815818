import torch

from dal3d import Scores, select


def test_scan_paths_exclude_their_frames():
    scores = Scores(["000044", "000045"], torch.tensor([1.0, 2]))
    paths = ["points/000045.npy"]
    assert select(scores, 1) == ["000045"]
    assert select(scores, 1, exclude=paths) == ["000044"]
    assert select(scores, 1, labelled=paths) == ["000044"]
    assert select(scores, 1, labelled=Scores(paths, torch.ones(1))) == ["000044"]
