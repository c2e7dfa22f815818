"""A detector's fused class head and its boxes at the candidate anchors equal plain passes."""

import pytest
import torch
from torch import nn

from dal3d import Prediction
from dal3d.scoring.sampling.fusion import box_decoder
from tests.scoring.helpers import FunctionModel, assert_close, randn, score_pool
from tests.scoring.sampling.helpers import LINEAR_HEAD, TAPE

POOL = randn(6, 2, 4, 5)  # Three batches: recorded alone, recorded as a program, and replayed.
ANCHORS = torch.cat([randn(40, 3) * 4, randn(40, 3).abs() + 1, randn(40, 1)], 1)


def flatten_map(values, width):
    return values.permute(0, 2, 3, 1).reshape(len(values), -1, width)


def decode_residuals(deltas, directions):
    """Decode as anchor heads usually do, with the direction classifier's half turns."""
    centres, sizes, yaw = deltas.split([3, 3, 1], -1)
    anchors = ANCHORS.to(deltas.device)
    boxes = torch.cat(
        [
            centres * anchors[:, 3:6] * 0.1 + anchors[:, :3],
            (sizes * 0.1).exp() * anchors[None, :, 3:6],
            yaw + anchors[:, 6:],
        ],
        -1,
    )
    boxes[:, :, 6] = boxes[..., 6].sin() + torch.pi * directions.max(-1)[1].float()
    return boxes


def make_detector(decode, read_logits=lambda x: flatten_map(x, 3), box_size=1, **fields):
    def predict(net, x):
        features = net.drop(net.trunk(x).tanh())
        deltas = flatten_map(net.regress(features), 7)
        boxes = decode(deltas, flatten_map(net.direct(features), 2))
        logits = read_logits(net.classify(features))
        return Prediction(
            logits=logits, boxes=boxes, **{"kind": "sigmoid", "class_axis": -1} | fields
        )

    return FunctionModel(
        predict,
        trunk=nn.Conv2d(2, 8, 1),
        drop=nn.Dropout2d(0.2),
        classify=nn.Conv2d(8, 2 * 3, 1),
        regress=nn.Conv2d(8, 2 * 7, box_size, padding="same"),
        direct=nn.Conv2d(8, 2 * 2, 1),
    )


@pytest.fixture
def decoded_counts(monkeypatch):
    """Return a list that gets the number of anchors in each call of a box decoder."""
    counts, compute_boxes = [], box_decoder.BoxDecoder.compute_boxes

    def record_count(decoder, features, constants, cells):
        counts.append(len(cells))
        return compute_boxes(decoder, features, constants, cells)

    monkeypatch.setattr(box_decoder.BoxDecoder, "compute_boxes", record_count)
    return counts


def assert_equals_plain_plan(model, plan, **options):
    defaults = {"score": {"bald": 1, "total_variance": 1}, "passes": 5, "min_confidence": 0.7}
    scores = score_pool(model, POOL, batch_size=2, **defaults | options)
    expected = score_pool(model, POOL, batch_size=6, reuse=False, **defaults | options)
    assert scores.plan == plan
    for name, values in expected.components.items():
        assert_close(scores.components[name], values)
    assert_close(scores.class_scores, expected.class_scores)
    assert torch.equal(scores.histogram, expected.histogram)
    if expected.box_count is not None:
        assert torch.equal(scores.box_count, expected.box_count)
    return expected


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"variance_over": "all"},
        {"aggregate": "confidence", "score": "variation_ratio"},
        {"min_confidence": 1.0},
    ],
    ids=str,
)
def test_boxes_are_decoded_at_candidate_anchors(options, decoded_counts, device):
    expected = assert_equals_plain_plan(
        make_detector(decode_residuals).to(device), LINEAR_HEAD, **options
    )
    assert bool(expected.box_count.sum()) == ("min_confidence" not in options)
    assert (max(decoded_counts) < 2 * len(ANCHORS)) == ("variance_over" not in options)


def test_softmax_anchors_with_background_are_fused(decoded_counts):
    assert_equals_plain_plan(
        make_detector(decode_residuals, kind="logits", background=0), LINEAR_HEAD
    )
    assert decoded_counts


@pytest.mark.parametrize(
    ("decode", "box_size"),
    [
        (lambda deltas, _: deltas - deltas.mean(1, keepdim=True), 1),
        (lambda deltas, _: deltas.flip(1), 1),
        (lambda deltas, _: deltas.softmax(1), 1),
        (lambda deltas, _: deltas + deltas[:, :1], 1),
        (decode_residuals, 3),
    ],
    ids=["mean", "flip", "softmax", "broadcast", "3x3"],
)
def test_boxes_that_mix_cells_are_replayed(decode, box_size, decoded_counts):
    assert_equals_plain_plan(make_detector(decode, box_size=box_size), LINEAR_HEAD)
    assert not decoded_counts


@pytest.mark.parametrize(
    "read_logits",
    [
        lambda x: x.view(len(x), 2, 3, -1).transpose(2, 3).reshape(len(x), -1, 3),
        lambda x: flatten_map(x.transpose(2, 3), 3),
        lambda x: flatten_map(x.add_(1), 3),
        lambda x: x.permute(0, 2, 3, 1).reshape(len(x), -1, 3).mul_(2),
    ],
    ids=["anchors first", "columns first", "written before", "written after"],
)
def test_logits_in_another_order_or_overwritten_are_replayed(read_logits):
    assert_equals_plain_plan(make_detector(decode_residuals, read_logits), TAPE)


def test_anchor_channels_are_fused_with_a_mask(device):
    def predict(net, x):
        logits = net.classify(net.drop(net.trunk(x).tanh()))
        return Prediction(logits=logits, mask=x[:, 0] > 0, kind="sigmoid", class_count=3)

    layers = {"trunk": nn.Conv2d(2, 8, 1), "classify": nn.Conv2d(8, 6, 3, padding=1)}
    model = FunctionModel(predict, drop=nn.Dropout2d(0.2), **layers)
    assert_equals_plain_plan(model.to(device), LINEAR_HEAD, score="bald")
