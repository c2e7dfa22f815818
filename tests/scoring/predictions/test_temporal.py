import pytest
import torch
from torch import nn

import dal3d
from dal3d.learners import score_frames, train
from tests.learners.detector.detector_fixtures import make_frame, make_tiny_detector
from tests.scoring.predictions.fixtures import make_rows


def make_pool():
    """Return [21, 3, 8]: each car's box and logit. In frame 10 one car is not detected."""
    pool = torch.tensor([[[*box[:7], 3.0] for box in boxes] for boxes in make_rows()])
    pool[10, 1, 7] = -9
    return pool


def score_boxes(pool, score="temporal", **options):
    def read(output, batch):
        logits, boxes = output[..., 7:], output[..., :7]
        return dal3d.Prediction(logits=logits, boxes=boxes, class_axis=-1, kind="sigmoid")

    options |= {"read": read, "class_names": ["car"], "progress": False}
    return dal3d.score_pool(nn.Identity(), pool, score, passes=1, **options)


@pytest.mark.parametrize("batch_size", [1, 8])
def test_temporal_score_finds_missed_box(batch_size, tmp_path):
    for _ in range(2):  # The second call resumes.
        scores = score_boxes(make_pool(), batch_size=batch_size, out=tmp_path)
        assert scores.values.nonzero().tolist() == [[10]]
        assert scores.reasons[10].startswith("car at x=30.0, y=-5.0 m is missed here")


def test_temporal_score_follows_times_of_shuffled_pool():
    order = torch.randperm(21, generator=torch.Generator().manual_seed(0))
    scores = score_boxes(make_pool()[order], times=order / 10)
    assert order[scores.values > 0].tolist() == [10]


def test_temporal_score_needs_consecutive_frames():
    with pytest.raises(ValueError, match="consecutive frames"):
        score_boxes(make_pool(), times=torch.arange(21) * 60)
    with pytest.warns(UserWarning, match="consecutive frames"):
        score_boxes(make_pool(), {"entropy": 1, "temporal": 1}, times=torch.arange(21) * 60)


def test_builtin_detector_keeps_its_predicted_boxes():
    frames = [make_frame(seed) for seed in range(3)]
    model = train(make_tiny_detector(min_confidence=0.06), frames)
    options = {"passes": 1, "times": [0, 0.1, 0.2], "progress": False}
    scores = score_frames(model, frames, score="temporal", **options)
    expected = model.predict(frames[0])
    torch.testing.assert_close(
        scores.detections[0, 0, :6], expected.values[0, :6], atol=1e-3, rtol=0
    )
    assert model.learner.class_names[int(scores.detections[0, 0, 8])] == expected.names[0]
