import math

import numpy as np
import pytest

from dal3d.report import plots
from dal3d.report.plots.scans import compute_bev_corners

LABEL_COUNTS = [10, 20, 30]


def test_plot_curves_draws_mean_and_band(ax):
    seeds = [(LABEL_COUNTS, [0.1, 0.2, 0.3]), (LABEL_COUNTS, [0.3, 0.4, 0.9])]
    plots.plot_curves({"a": seeds, "one seed": seeds[:1]}, full=0.95, ax=ax)
    assert ax.lines[0].get_ydata() == pytest.approx([0.2, 0.3, 0.6])
    (band,) = ax.collections
    x, y = band.get_paths()[0].vertices.T
    assert sorted({*y[x == 30].round(6)}) == [0, 1]  # The metric's range bounds the t interval.


@pytest.mark.parametrize("sign", [1, -1])
def test_plot_efficiency_is_below_one_for_faster_curve(ax, sign):
    method, baseline = ([(LABEL_COUNTS, sign * np.array(v))] for v in ([1, 3, 4], [1, 2, 3]))
    plots.plot_efficiency({"a": method}, {"a": baseline}, higher_is_better=sign > 0, ax=ax)
    assert ax.lines[0].get_xydata()[[0, -1]].ravel() == pytest.approx([sign, 1, 3 * sign, 20 / 30])


def test_plot_class_queries_draws_cumulative_pool_fractions(ax):
    method, baseline = [[5, 1, 0], [2, 4, 0]], [[5, 1, 0], [6, 0, 0]]
    plots.plot_class_queries(method, baseline, [100, 10, 0], ["car", "tram", "absent"], ax=ax)
    assert [text.get_text() for text in ax.get_legend().texts] == ["tram", "car"]
    assert [list(line.get_ydata()) for line in ax.lines[1:]] == [[0, 0.4], [0, -0.04]]


@pytest.mark.parametrize(
    ("feature", "values", "expected_fractions"),
    [
        ("distance", [0, 9.9, 10, 500, math.nan], [0.5, 0.25, 0, 0, 0, 0, 0.25]),
        ("orientation", [0.1, -3.1, 3.1, 2 * math.pi - 1.2], [0.25, 0, 0.25, 0, 0, 0.5]),
        ("occlusion", [0, 2], [0.5, 0, 0.5, 0]),
        ("occlusion", [], [0, 0, 0, 0]),
    ],
)
def test_plot_objects_bins_values(ax, feature, values, expected_fractions):
    bars = plots.plot_objects({"a": values}, feature, ax=ax).patches
    assert [bar.get_height() for bar in bars] == expected_fractions


def test_plot_tsne_keeps_similar_embeddings_close(ax):
    rng = np.random.default_rng(0)
    pool = rng.normal(size=(40, 5)) + np.repeat([[0], [30]], 20, 0)
    plots.plot_tsne(pool, {"picked": rng.normal(size=(4, 5)) + 30}, scores=np.arange(40), ax=ax)
    distances = np.linalg.norm(
        ax.collections[0].get_offsets() - ax.lines[1].get_xydata()[:, None], axis=2
    )
    assert (distances.argmin(1) >= 20).all()
    with pytest.raises(ValueError, match="3 distinct embeddings"):
        plots.plot_tsne(np.ones((9, 4)), {}, ax=ax)


def test_plot_points_and_bev_corners_use_world_coordinates(ax):
    points = [[0.5, 1.5, 1], [0.5, 1.5, 7], [3.5, 0.5, 2], [9, 9, 9], [math.nan] * 3]
    grid = plots.plot_points(points, (0, 4, 0, 2), width=4, ax=ax).images[0].get_array()
    assert grid.filled(0).tolist() == [[7, 0, 0, 0], [0, 0, 0, 2]]
    corners = compute_bev_corners([[10, 0, 0, 4, 2, 1, math.pi / 2]])
    assert corners.round(6).tolist() == [[[9, 2], [11, 2], [11, -2], [9, -2]]]


def test_labels_are_drawn_literally(ax):
    names = [r"$\nonsense{$", "_first"]
    plots.plot_class_counts(dict.fromkeys(names, (1, 0)), names, ax=ax)
    ax.figure.draw_without_rendering()
    assert [text.get_text() for text in ax.get_legend().texts] == names
    assert [text.get_text() for text in ax.get_yticklabels()] == names


def test_plot_class_counts_uses_no_si_prefix_below_one(ax):
    format_tick = plots.plot_class_counts({"a": [1, 3000]}, "ab", ax=ax).xaxis.get_major_formatter()
    assert [format_tick(0.5), format_tick(2000)] == ["0.5", "2k"]
