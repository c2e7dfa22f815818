import math

import numpy as np
import pytest
import torch

from dal3d import ops
from tests.ops.reference import assert_close
from tests.ops.test_aggregate import compute_reference_aggregate

COUNTS = (0, 1, 7, 8, 9, 15, 16, 17, 31, 33, 127, 129, 257, 1025)


def check_regions(regions, frames, cells, is_valid):
    """Compare `regions` with NumPy's unique rows of `frames` [R] and `cells` [R, 1 or 2]."""
    keys = np.column_stack([frames, cells])[is_valid].astype(np.int64)
    expected_rows, inverse = np.unique(keys, axis=0, return_inverse=True)
    expected_index = np.full(len(frames), -1)
    expected_index[is_valid] = inverse.ravel()
    assert regions.index.dtype == regions.cell.dtype == torch.int32
    np.testing.assert_array_equal(regions.index.cpu().flatten(), expected_index)
    np.testing.assert_array_equal(regions.frame.cpu(), expected_rows[:, 0])
    np.testing.assert_array_equal(regions.cell.cpu(), expected_rows[:, 1:])


def check_columns(points, size, mask=None, frame_index=None):
    regions = ops.find_regions(points, size, mask=mask, frame_index=frame_index)
    assert regions.index.shape == points.shape[:-1]
    with np.errstate(over="ignore"):
        cells = np.floor(points[..., :2].reshape(-1, 2).float().cpu().numpy() / np.float32(size))
    frames = frame_index
    if frames is None:
        frame_count = len(points) if points.dim() > 2 else 1
        frames = np.arange(frame_count).repeat(len(cells) // max(frame_count, 1))
    is_valid = (np.abs(cells) < 2**31).all(1) & (True if mask is None else mask.numpy().ravel())
    check_regions(regions, frames, cells, is_valid)


def test_find_regions_matches_reference(backend):
    for count in (*COUNTS, 8193):
        points = (10 * torch.randn(2, count, 3)).round(decimals=1).to(backend)
        check_columns(points, 0.3, torch.rand(2, count) < 0.8)
        check_columns(points[0, :, :2].contiguous(), 2.0, frame_index=torch.randint(5, (count,)))
    image = 10 * torch.randn(3, 5, 4, 21, device=backend)
    check_columns(image[:, 1:4].movedim(1, -1), 2.0)
    check_columns(image[:0], 2.0)
    check_columns(image.half(), 2.0, torch.zeros(3, 5, 4, dtype=torch.bool))


@pytest.mark.parametrize("outlier", [math.nan, -math.inf, 3e3, -1e7, 4e9, 3e38])
def test_find_regions_handles_outliers(backend, outlier):
    points = 10 * torch.randn(2, 50, 2)
    points[0, 3, 0] = points[1, 49, 1] = points[1, 7] = outlier
    check_columns(points.to(backend), 2.0, torch.rand(2, 50) < 0.9)
    check_columns(points[1].to(backend), 0.5, frame_index=torch.randint(3, (50,)))
    check_columns(points[0].to(backend) + 5e6, 2.0)


@pytest.mark.parametrize("step", [1, 50_000_001])
def test_find_regions_compacts_user_regions(backend, step):
    labels, mask = torch.randint(-2, 40, (3, 70)) * step, torch.rand(3, 70) < 0.8
    regions = ops.find_regions(labels.to(backend), None, mask=mask)
    frames = torch.arange(3).repeat_interleave(70)
    check_regions(regions, frames, labels.view(-1, 1), (mask & (labels >= 0)).flatten().numpy())


def test_reduce_regions_aggregates_match_reference(backend):
    weights = 5 * torch.rand(35)
    for count in COUNTS:
        index, scores = torch.randint(-2, 5, (2, count)), torch.randn(2, count)
        index[index == 2] = 2**32 + 1  # region 2 is empty
        classes = torch.randint(35, (2, count))
        inputs = index.to(backend), 4, scores.to(backend), classes.to(backend), 35
        members = [index == region for region in range(4)]
        for method in ops.AGGREGATES:
            sums = ops.reduce_regions(*inputs, aggregate=method, class_weights=weights)
            expected = [
                compute_reference_aggregate(scores[m], classes[m], method, weights) for m in members
            ]
            assert_close(sums.scores, torch.tensor(expected), 1e-5, 1e-6)
        assert sums.features is None
        assert sums.counts.tolist() == [int(m.sum()) for m in members]
        assert sums.histogram.tolist() == [
            classes[m].bincount(minlength=35).tolist() for m in members
        ]


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
def test_reduce_regions_sums_features_in_any_layout(backend, dtype):
    for channel_count, count in zip(
        (5, 1, 0, 3, 4, 8, 9, 15, 16, 17, 39, 2, 7, 21), COUNTS, strict=True
    ):
        index = torch.randint(-1, 3, (2, count))
        rows = torch.randn(2, count, channel_count).to(dtype)
        expected = torch.zeros(4, channel_count, dtype=torch.float64)
        expected.index_add_(0, index.flatten() + 1, rows.flatten(0, 1).double())
        index, rows = index.to(backend), rows.to(backend)
        for regions, features in (
            (index, rows.mT),
            (index, rows.mT.contiguous()),
            (index, torch.stack([rows, rows], 3)[..., 0].mT),
            (index.flatten(), rows.flatten(0, 1)),
        ):
            sums = ops.reduce_regions(regions, 3, features=features)
            assert_close(sums.features, expected[1:], 1e-4, 1e-5)


def test_region_sums_independent_of_batch(backend):
    points, features = 3 * torch.randn(3, 333, 2), torch.randn(3, 20, 333)

    def reduce_frames(frames):
        regions = ops.find_regions(points[frames].to(backend), 4.0)
        batch = features[frames].to(backend)
        sums = ops.reduce_regions(regions.index, len(regions.frame), batch[:, 0], features=batch)
        is_last = regions.frame == len(frames) - 1
        return regions.cell[is_last], sums.scores[is_last], sums.features[is_last]

    torch.testing.assert_close(reduce_frames([0, 1, 2]), reduce_frames([2]), atol=0, rtol=0)


def test_reduce_regions_isolates_nan_and_ignores_invalid_classes(backend):
    index, classes = torch.tensor([[0, 0, 1, -1, 1], [0, 1, 7, 0, 1]], device=backend)
    scores = torch.tensor([1, math.nan, 2, math.nan, 3], device=backend)
    for method, expected in (("sum", 5), ("max", 3), ("class_mean", 3)):
        sums = ops.reduce_regions(index, 2, scores, classes, 2, scores[:, None], aggregate=method)
        assert_close(sums.scores, torch.tensor([math.nan, expected]))
    assert_close(sums.features, torch.tensor([[math.nan], [5]]))
    assert sums.histogram.tolist() == [[1, 1], [0, 1]]
    assert ops.reduce_regions(index, 0, scores, classes, 2).histogram.shape == (0, 2)


POINTS, INDEX = torch.zeros(4, 3), torch.zeros(4, dtype=torch.int64)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: ops.find_regions(POINTS, 0), "size must be from"),
        (lambda: ops.find_regions(POINTS, None), "points must contain integers"),
        (lambda: ops.find_regions(POINTS[:, :1], 2), r"points must be \[B"),
        (lambda: ops.find_regions(INDEX + 2**31, None), "region. must be from 0 to"),
        (lambda: ops.find_regions(POINTS, 2, frame_index=INDEX - 1), "frame_index must be from 0"),
        (lambda: ops.find_regions(POINTS, 2, frame_index=INDEX[1:]), r"frame_index must be \[R\]"),
        (lambda: ops.reduce_regions(INDEX, -1), "region_count must be"),
        (lambda: ops.reduce_regions(INDEX, 1, POINTS), r"scores must be \[4\]"),
        (lambda: ops.reduce_regions(INDEX, 1, classes=INDEX), "class_count must be"),
        (lambda: ops.reduce_regions(INDEX, 1, features=POINTS.T), r"features must be \[4, K\]"),
        (lambda: ops.reduce_regions(INDEX, 1, aggregate="class_mean"), "need classes"),
        (lambda: ops.reduce_regions(INDEX, 2**30, None, INDEX, 2**20), "would take"),
    ],
)
def test_invalid_region_arguments_raise(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call()
