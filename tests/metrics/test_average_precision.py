import math

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from dal3d.metrics import average_precision
from dal3d.ops import box_iou


def make_car_boxes(*xs, z=0.0):
    """Return 4 m boxes at `xs`; two at distance d have an IoU of (4 - d) / (4 + d)."""
    return np.array([[x, 0, z, 4, 2, 1.5, 0] for x in xs], float).reshape(-1, 7)


def test_ap_worked_example(device):
    boxes = [
        torch.tensor(b, device=device) for b in (make_car_boxes(0, 0.1, 11), make_car_boxes(50))
    ]
    ap = average_precision(
        [make_car_boxes(0, 10), make_car_boxes(0)], boxes, [[0.9, 0.8, 0.7], [0.1]], (0.5, 0.7)
    )
    assert ap == pytest.approx({0.5: (1 + 2 / 3) / 3, 0.7: 1 / 3})


def test_ap_groups_equal_scores():
    for boxes in (make_car_boxes(0, 20), make_car_boxes(20, 0)):
        assert average_precision([make_car_boxes(0)], [boxes], [[1, 1]])[0.7] == 0.5


def test_bev_ignores_height():
    arguments = [make_car_boxes(0)], [make_car_boxes(0, z=5)], [[1]]
    assert average_precision(*arguments)[0.1] == 0
    assert average_precision(*arguments, mode="bev")[0.7] == 1


def test_ap_empty_inputs():
    assert average_precision([make_car_boxes(0)], [[]], [[]])[0.5] == 0
    assert math.isnan(average_precision([[]], [make_car_boxes(0)], [[1]])[0.5])


@given(st.integers(0, 10_000))
def test_ap_matches_reference_loop(seed):
    rng = np.random.default_rng(seed)
    truth = [make_car_boxes(*rng.uniform(0, 9, rng.integers(first, 5))) for first in (1, 0, 0)]
    boxes = [make_car_boxes(*rng.uniform(0, 9, rng.integers(7))) for _ in truth]
    scores = [rng.random(len(frame_boxes)) for frame_boxes in boxes]
    overlaps = [box_iou(b, t).numpy().copy() for b, t in zip(boxes, truth, strict=True)]
    hits = []
    for _, frame, box in sorted((-s, f, b) for f in range(3) for b, s in enumerate(scores[f])):
        hits.append(overlaps[frame][box].max(initial=0) > 0.3)
        if hits[-1]:
            overlaps[frame][:, overlaps[frame][box].argmax()] = 0
    precision = np.cumsum(hits) / np.arange(1, len(hits) + 1)
    expected = sum(precision[i:].max() for i in np.flatnonzero(hits)) / sum(map(len, truth))
    assert average_precision(truth, boxes, scores)[0.3] == pytest.approx(expected)


@pytest.mark.parametrize(
    ("boxes", "scores", "message"),
    [
        (make_car_boxes(0), [[1]], r"boxes\[0\] must be \[N, 7\], got \[7\]"),
        ([make_car_boxes(0)], [[1, 2]], "one score per box"),
        ([make_car_boxes(0)], [[math.nan]], r"scores\[0\] must be finite"),
    ],
)
def test_ap_rejects_invalid_input(boxes, scores, message):
    with pytest.raises(ValueError, match=message):
        average_precision([make_car_boxes(0)], boxes, scores)
