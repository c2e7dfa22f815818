"""The error rate of the 95% intervals, over many simulated studies of equally good strategies."""

import numpy as np
import pytest

from dal3d.metrics import MeanCurve, area_between, labels_saved
from dal3d.metrics.outcomes import OutcomeCounts

LABELS = [50, 100, 200, 400]
ACCURACY = np.array([0.5, 0.62, 0.72, 0.8])
STUDY_COUNT, DRIVE_COUNT, FOLD_COUNT, OBJECT_COUNT = 200, 24, 4, 400


def simulate_strategy(rng, folds, drive_deviation):
    """Return a curve with noise from each seed, each object and, persistently, each drive."""
    drive_effects, curves, outcomes = rng.normal(0, drive_deviation, DRIVE_COUNT), [], []
    for drives in folds:
        accuracy = ACCURACY + rng.normal(0, 0.006, 4).cumsum() + drive_effects[drives, None]
        correct = rng.binomial(OBJECT_COUNT, accuracy.clip(0, 1)).T
        counts = np.stack([correct, *[np.full_like(correct, OBJECT_COUNT)] * 2, correct], -1)
        outcomes.append([OutcomeCounts(drives, ["car"], c[:, None]) for c in counts])
        curves.append((LABELS, correct.mean(1) / OBJECT_COUNT))
    return curves, MeanCurve.from_outcomes(curves, outcomes, "accuracy")


def compute_error_rates(repeat_count, drive_deviation):
    """Return how often the saving, the area and the area without drives exclude zero."""
    rng, errors = np.random.default_rng(0), []
    for _ in range(STUDY_COUNT):
        folds = [rng.permutation(DRIVE_COUNT).reshape(FOLD_COUNT, -1) for _ in range(repeat_count)]
        by_seed, pooled = zip(
            *(simulate_strategy(rng, np.vstack(folds), drive_deviation) for _ in range(2)),
            strict=True,
        )
        results = labels_saved(*pooled, 0.68, resamples=500), area_between(*pooled)
        errors.append([not r.low <= 0 <= r.high for r in (*results, area_between(*by_seed))])
    return np.mean(errors, 0)


def test_identical_strategies_differ_in_five_percent():
    assert compute_error_rates(2, 0) == pytest.approx([0.05] * 3, abs=0.03)


def test_interval_covers_variance_between_drives():
    """Check that repeats, which test on the same drives again, do not narrow the interval."""
    *error_rates, rate_without_drives = compute_error_rates(3, 0.04)
    assert max(error_rates) < 0.1
    assert rate_without_drives > 0.15
