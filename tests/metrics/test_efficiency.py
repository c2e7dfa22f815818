import math

import pytest

from dal3d.metrics import labelling_efficiency, labels_needed, share_saved

LABELS = [100, 200, 300, 400]


@pytest.mark.parametrize(
    ("level", "expected", "interpolated"),
    [(0.1, 100, 100), (0.6, 200, 150), (0.7, 400, 340), (0.8, 400, 380), (0.9, math.inf, math.inf)],
)
def test_labels_needed_returns_lasting_crossing(level, expected, interpolated):
    curve = [0.5, 0.7, 0.6, 0.85]
    assert labels_needed(LABELS, curve, level) == expected
    assert labels_needed(LABELS, curve, level, interpolate=True) == pytest.approx(interpolated)


def test_labels_needed_lower_is_better():
    assert labels_needed(LABELS, [9, 5, 3, 2], 4, higher_is_better=False, interpolate=True) == 250


def test_labels_needed_tolerates_rounding():
    assert labels_needed([10, 20], [0.3, 0.4], 0.1 + 0.2) == 10


def test_savings_match_thesis_table():
    assert share_saved(4200, 10600) == pytest.approx(0.604, abs=5e-4)
    assert labelling_efficiency(3200, 4000) == 0.8


def test_share_saved_unreached_level():
    assert share_saved(math.inf, 100) == -math.inf
    assert math.isnan(share_saved(100, math.inf))


@pytest.mark.parametrize(
    ("labels", "values", "message"),
    [([1, 2], [1], "one entry"), ([2, 1], [0, 1], "totals"), ([1], [math.nan], "finite")],
)
def test_labels_needed_rejects_invalid_curves(labels, values, message):
    with pytest.raises(ValueError, match=message):
        labels_needed(labels, values, 0.5)


def test_labels_needed_with_infinite_tolerance_returns_first_crossing():
    assert labels_needed(LABELS, [0.5, 0.7, 0.6, 0.65], 0.7, tolerance=math.inf) == 200
