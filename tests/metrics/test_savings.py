import math

import pytest

from dal3d.metrics import area_between, labels_saved, stack_curves

LABELS = [100, 200, 400]
SLOW, FAST, FLAT = ((LABELS, v) for v in ([0.5, 0.7, 0.9], [0.5, 0.9, 0.9], [0.5, 0.5, 0.5]))


def test_labels_saved_interpolates_including_initial_set():
    saving = labels_saved([FAST], [SLOW], 0.8)
    assert (saving.needed, saving.saved) == pytest.approx((175, 1 - 175 / 300))
    assert saving.efficiency == pytest.approx(175 / 300)
    assert math.isnan(saving.low)


def test_interval_pairs_seeds():
    """Check that variance between seeds does not widen the interval of a constant saving."""
    method, baseline = (
        [([k * n for n in LABELS], SLOW[1]) for k in ks] for ks in ((1, 9), (2, 18))
    )
    saving = labels_saved(method, baseline, 0.8)
    assert (saving.low, saving.saved, saving.high) == pytest.approx((0.5, 0.5, 0.5))
    mixed = labels_saved([FAST, SLOW], [SLOW, SLOW], 0.8)
    assert mixed.saved == pytest.approx(1 / 3)
    assert mixed.low < 0 < 1 - 175 / 300 < mixed.high  # Two seeds understate the spread.


def test_labels_saved_counts_unreached_runs():
    partial = labels_saved([FAST, FAST, FAST, FLAT], [SLOW] * 4, 0.75)
    assert (partial.reached, partial.seeds, partial.low) == (3, 4, -math.inf)
    assert partial.needed == pytest.approx(100 + 100 * 0.25 / 0.3)
    unreached = labels_saved([FLAT], [SLOW], 0.8)
    assert (unreached.needed, unreached.most, unreached.saved) == (math.inf, 400, -math.inf)
    bound = labels_saved([FAST], [FLAT], 0.8)
    assert (bound.saved, bound.at_least) == (pytest.approx(1 - 175 / 400), True)
    assert math.isnan(labels_saved([FLAT], [FLAT], 0.8).saved)


def test_interval_open_above_for_unreached_baseline():
    """Check that resamples whose baseline misses the level give only a lower bound."""
    saving = labels_saved([FAST] * 4, [SLOW, SLOW, SLOW, FLAT], 0.75)
    assert (saving.high, saving.at_least) == (1, False)
    assert 0 < saving.low < saving.saved


def test_max_labels_closes_interval():
    saving = labels_saved([FAST] * 4, [FLAT] * 4, 0.8, max_labels=1000)
    assert (saving.low, saving.high) == pytest.approx((1 - 175 / 400, 1 - 175 / 1000))
    loss = labels_saved([FLAT] * 4, [FAST] * 4, 0.8, max_labels=1000)
    assert (loss.low, loss.high) == pytest.approx((1 - 1000 / 175, 1 - 400 / 175))


def test_area_weights_each_doubling_equally():
    area = area_between([FAST] * 2, [SLOW] * 2)
    assert (area.low, area.gain, area.high) == pytest.approx((0.1, 0.1, 0.1))
    assert area.format_cells() == ("+10.0", "+10.0 to +10.0")
    assert area_between([FAST], [SLOW], higher_is_better=False).format_cells() == ("-10.0", "")


def test_area_covers_common_range():
    doubled = [2 * count for count in LABELS], SLOW[1]
    assert area_between([SLOW], [doubled]).gain == pytest.approx(0.2)
    assert area_between([SLOW], [([100], [0.5])]).format_cells() == ("", "")


def test_labels_saved_per_seed_error_levels():
    decreasing = [(LABELS, [3, 2, 1]), (LABELS, [5, 4, 3])]
    saving = labels_saved(decreasing, None, [2, 4], higher_is_better=False)
    assert (saving.needed, saving.reached) == (200, 2)


def test_stack_curves_pads_short_runs():
    assert stack_curves([SLOW, ([50], [0.25])])[1].tolist() == [[50] * 3, [0.25] * 3]


def test_labels_saved_rejects_unpaired_curves():
    with pytest.raises(ValueError, match="got 2 and 1"):
        labels_saved([FAST, FAST], [SLOW], 0.8)


def test_labels_saved_ignores_crossing_that_collapses():
    labels = [100, 200, 400, 800]
    baseline = [(labels, [0.5, 0.6, 0.8, 0.9])] * 2
    collapsing = [(labels, [0.8, 0.5, 0.5, 0.5]), (labels, [0.82, 0.51, 0.5, 0.52])]
    assert labels_saved(collapsing, baseline, 0.8).saved == -math.inf
    recovering = [(labels, [0.8, 0.5, 0.5, 0.8])] * 2
    assert labels_saved(recovering, baseline, 0.8).saved == pytest.approx(-1)


def test_collapse_in_half_of_the_seeds_is_not_noise():
    curves = [([1, 2, 4, 8, 16], [0.5, 0.9, 0.9, 0.9, last]) for last in (0.9, 0.9, 0.1, 0.1)]
    assert labels_saved(curves, None, 0.8).needed == math.inf


def test_labels_saved_tolerates_dip_within_noise():
    labels = [100, 200, 400]
    method = [(labels, [0.8, 0.75, 0.86]), (labels, [0.8, 0.83, 0.94])]
    assert labels_saved(method, None, 0.8).needed == 100
