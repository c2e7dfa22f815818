"""Masking and validation of a model's output values."""

import pytest
import torch
from torch import nn

from dal3d.scoring import FrameError, Prediction
from tests.scoring.helpers import (
    assert_close,
    make_segmenter,
    randn,
    score_pool,
)
from tests.scoring.model.helpers import IMAGES


@pytest.mark.parametrize(
    ("wrap", "unwrap"),
    [
        (lambda x: {"label": torch.zeros(4, 1, 8, 16), "scan": {"x": x}}, lambda b: b["scan"]["x"]),
        (lambda x: ((torch.ones(4, 2), x), torch.zeros(4, 9, 8, 16)), lambda b: b[0][1]),
        (list, torch.stack),
    ],
)
def test_empty_pixels_are_masked_in_nested_inputs(wrap, unwrap):
    images = IMAGES.clone()
    images[0, :, :6] = -1
    scores = score_pool(make_segmenter(), [wrap(images)], call=lambda m, batch: m(unwrap(batch)))
    assert scores.histogram.sum(1).tolist() == [32, 128, 128, 128]
    assert_close(scores.values, score_pool(make_segmenter(), images).values)


@pytest.mark.parametrize("activation", [nn.Identity, nn.Sigmoid])
def test_kind_probs_rejects_non_probabilities(activation):
    with pytest.raises(ValueError, match="kind='probs' needs outputs that are non-negative"):
        score_pool(make_segmenter().append(activation()), IMAGES, kind="probs")


def test_non_finite_confident_box_raises_frame_error():
    def read(logits, batch):
        return Prediction(logits=logits, boxes=torch.full((2, 5, 7), torch.nan), class_axis=-1)

    model = nn.Sequential(nn.Linear(4, 16), nn.Dropout(0.2), nn.Linear(16, 3))
    with pytest.raises(FrameError, match="not finite"):
        score_pool(model, randn(2, 5, 4), aggregate="confidence", read=read)
