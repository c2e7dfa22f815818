import math

import numpy as np
import pytest
import torch

from dal3d import ops
from tests.ops.boxes import (
    SIZES,
    UTM,
    make_boxes,
    make_empty_boxes,
    run_single_threaded,
    translate_rows,
)


def compute_reference_nms(boxes, scores, threshold, mode="bev"):
    suppresses = (ops.box_iou(boxes, boxes, mode) > threshold).numpy()
    kept = []
    for i in np.argsort(-scores.numpy(), kind="stable").tolist():
        if scores[i] > -math.inf and not suppresses[kept, i].any():
            kept.append(i)
    return kept


def check_against_reference(request, device, cases):
    actual = [ops.nms(b.to(device), s.to(device), *rest).tolist() for b, s, *rest in cases]
    assert actual == run_single_threaded(
        request, lambda: [compute_reference_nms(*case) for case in cases]
    )


def test_nms_box_counts(request, backend):
    check_against_reference(
        request, backend, [(make_boxes(n, 6), torch.randn(n), 0.1) for n in SIZES]
    )


def test_nms_multiple_chunks(request, backend):
    settings = (1023, 5, 0.3, "3d"), (1024, 30, 0, "bev"), (1025, 9, 0.1, "3d"), (2200, 30, 0.2)
    cases = [(make_boxes(n, spread), torch.rand(n), *rest) for n, spread, *rest in settings]
    check_against_reference(request, backend, cases)


def test_suppressed_box_does_not_suppress(backend):
    chain = torch.tensor([0.0, 0, 0, 4, 2, 2, 0], device=backend).repeat(1100, 1)
    chain[:, 0] = torch.arange(1100) * 2
    kept = ops.nms(chain, -chain[:, 0], 0.3)
    assert kept.dtype == torch.int64
    assert kept.tolist() == list(range(0, 1100, 2))


def test_nms_threshold_is_strict_and_ties_keep_first(backend):
    boxes = torch.tensor([0.0, 0, 0, 4, 2, 2, 1], device=backend).repeat(40, 1)
    scores = torch.zeros(40, device=backend)
    assert ops.nms(boxes, scores, 0.999).tolist() == [0]
    assert ops.nms(boxes, scores, 1).tolist() == list(range(40))
    boxes[7, 2] = 5
    assert ops.nms(boxes, scores, 0.5).tolist() == [0]
    assert ops.nms(boxes, scores, 0.5, "3d").tolist() == [0, 7]


def test_nms_non_finite_scores_and_boxes(backend):
    boxes = make_boxes(6, 1000).to(backend)
    scores = boxes.new_tensor([math.nan, -3, math.inf, -math.inf, -math.nan, 2])
    assert ops.nms(boxes, scores, 0.5).tolist() == [2, 5, 1]
    assert ops.nms(boxes, boxes.new_tensor([-0.0, 0, -1e-45, 1e-45, -0.0, -1]), 0.5).tolist() == [
        3,
        0,
        1,
        4,
        2,
        5,
    ]
    empty = make_empty_boxes().to(backend)
    assert ops.nms(empty, torch.ones(len(empty)), 0, "3d").tolist() == list(range(len(empty)))


def test_nms_float64_coordinates_and_scores(backend):
    boxes, scores = make_boxes(200).to(backend), torch.randperm(200)
    translated = ops.nms(translate_rows(boxes, UTM), 1 + scores.double() * 1e-12, 0.2)
    assert torch.equal(translated, ops.nms(boxes, scores.numpy(), 0.2))


def test_nms_batch_matches_single_frames(backend):
    boxes = make_boxes(3 * 1100, 15).view(3, 1100, 7).to(backend)
    scores = torch.rand(1100, 3).T.to(backend)
    scores[0, 100:] = scores[1] = -math.inf
    actual = [kept.tolist() for kept in ops.nms(boxes, scores, 0.1)]
    assert actual == [ops.nms(b, s, 0.1).tolist() for b, s in zip(boxes, scores, strict=True)]
    assert actual[0] == ops.nms(boxes[0, :100], scores[0, :100], 0.1).tolist()
    assert actual[1] == ops.nms(boxes[:0], scores[:0], 0.1) == []


def test_nms_under_torch_compile(device):
    boxes, scores = make_boxes(30, 3).to(device), torch.rand(30, device=device)
    torch.library.opcheck(torch.ops.dal3d.nms, (boxes, scores, 0.1, True))
    compiled = torch.compile(ops.nms, backend="aot_eager")
    assert torch.equal(compiled(boxes, scores, 0.1), ops.nms(boxes, scores, 0.1))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"boxes": torch.ones(3, 4)}, r"boxes must be \[N, 7 or more\]"),
        ({"scores": torch.ones(3, 1)}, r"one entry for each box, \[3\], got \[3, 1\]"),
        ({"threshold": 50}, "from 0 to 1, got 50"),
        ({"threshold": math.nan}, "a finite number"),
        ({"mode": "BEV"}, "no mode 'BEV'; did you mean 'bev'"),
        ({"boxes": torch.empty(2**20 + 1, 7), "scores": torch.empty(2**20 + 1)}, "topk"),
    ],
)
def test_invalid_arguments_raise(arguments, message):
    defaults = {"boxes": torch.ones(3, 7), "scores": torch.ones(3), "threshold": 0.5}
    with pytest.raises(ValueError, match=message):
        ops.nms(**{**defaults, **arguments})
