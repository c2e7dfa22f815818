import math

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from dal3d.metrics import Confusion

TRUTH = [0, 0, 1, 1, 1, 1, 2, 2]
PREDICTED = [1, 3, 1, 1, 1, 0, 2, 1]


def test_confusion_worked_example(device):
    confusion = Confusion.of(TRUTH, torch.tensor(PREDICTED, device=device), 4, ignore=0)
    assert confusion.accuracy == pytest.approx(4 / 6)
    assert confusion.balanced_accuracy == pytest.approx((3 / 4 + 1 / 2) / 2)
    assert confusion.iou.tolist() == pytest.approx([math.nan, 0.6, 0.5, math.nan], nan_ok=True)
    assert confusion.miou == pytest.approx(1.1 / 3)
    assert confusion.miou_present == pytest.approx(1.1 / 2)


def test_iou_deviation_subtracts_full_miou():
    early, full = Confusion.of([0, 0, 1], [0, 1, 1], 2), Confusion.of([0, 1], [0, 1], 2)
    assert early.iou_deviation(full).tolist() == [-0.5, -0.5]


@given(st.lists(st.tuples(st.integers(0, 4), st.integers(0, 4)), min_size=1), st.integers(0, 9))
def test_confusion_sum_matches_definition(items, split_index):
    truth, predicted = np.array(items).T
    confusion = Confusion.of(truth[:split_index], predicted[:split_index], 5)
    confusion += Confusion.of(truth[split_index:], predicted[split_index:], 5)
    for c in set(truth):
        intersection, union = (truth == c) & (predicted == c), (truth == c) | (predicted == c)
        assert confusion.iou[c] == pytest.approx(intersection.sum() / union.sum())
    assert confusion.accuracy == pytest.approx((truth == predicted).mean())


@pytest.mark.parametrize("dtype", [np.uint8, np.uint32, np.int16])
def test_confusion_narrow_dtypes_avoid_overflow(dtype):
    ids = np.array([199, 3], dtype)[::-1]
    assert Confusion.of(ids, ids, 200).counts[199, 199] == 1


def test_confusion_empty_returns_nan():
    assert math.isnan(Confusion.of([0], [1], 2, ignore=0).accuracy)
    assert math.isnan(Confusion.of([], [], 2).miou_present)


@pytest.mark.parametrize(
    ("truth", "predicted", "message"),
    [
        ([0, 2], [0, 1], "truth .* 0 to 1, got 2"),
        ([0], [-1], "got -1"),
        ([0], [0, 1], "same shape"),
    ],
)
def test_confusion_rejects_invalid_ids(truth, predicted, message):
    with pytest.raises(ValueError, match=message):
        Confusion.of(truth, predicted, 2)


def test_confusion_rejects_probabilities():
    with pytest.raises(TypeError, match="argmax"):
        Confusion.of([0], [0.9], 2)
