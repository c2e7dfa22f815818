import shutil

import pytest

from dal3d.loop import RoundRecord, Store
from dal3d.report import read_report
from tests.report.report_fixtures import BETTER, RANDOM, write_study

FLAT = [0.5] * 5
SAVINGS_HEADLINE = "“bald” needed 25% fewer labelled frames than random"


@pytest.mark.parametrize(
    ("bald", "random", "headline", "expected_text"),
    [
        (
            [BETTER] * 5,
            [RANDOM] * 5,
            SAVINGS_HEADLINE,
            "mIoU 0.8 with 30 frames; random needed 40.",
        ),
        ([BETTER] * 2, [RANDOM] * 2, SAVINGS_HEADLINE, "Averaged over 2 seeds"),
        ([BETTER], [RANDOM], f"{SAVINGS_HEADLINE}, in one run", "no interval"),
        ([RANDOM] * 2, [BETTER] * 2, "“bald” needed 33% more labelled frames than random", ""),
        ([BETTER] * 2, [FLAT] * 2, "“bald” needed at least 40% fewer", "did not reach it with 50"),
        ([BETTER, BETTER, RANDOM], [RANDOM, RANDOM, BETTER], "may be chance", "includes zero"),
        ([RANDOM], [RANDOM], "“bald” and random needed about as many", ""),
        ([FLAT], [RANDOM], "“bald” saved no labels", "Only random reached"),
        ([FLAT], [FLAT], "No saving could be measured", "Neither"),
        ([[0.9, 0.9]], [[0.9, 0.9]], "No saving could be measured", "initial set alone"),
    ],
)
def test_headline_matches_curves(tmp_path, bald, random, headline, expected_text):
    answer = read_report(write_study(tmp_path, {"random": random, "bald": bald})).answer
    assert headline in answer.headline
    assert ("," in answer.headline) == ("," in headline or "chance" in headline)
    assert expected_text in answer.text


def test_summary_reports_box_cost_and_selection_bias(tmp_path):
    curves = {"random": [RANDOM], "even": [RANDOM], "bald": [BETTER]}
    report = read_report(write_study(tmp_path, curves, boxes={"bald": 4}))
    assert "Counted in boxes, it cost 50% more" in report.answer.text
    assert "the best of 2 strategies" in report.answer.text
    assert [number for number, _ in report.answer.statistics] == ["25%", "-50%", "60"]
    assert report.sections["Labels saved"].table.rows[2][:3] == ["bald", "30", "25%"]

    summary = read_report(tmp_path, strategy="even").answer
    assert summary.headline.startswith("“even” and random")
    assert "best of" not in summary.text


def test_summary_requires_random_baseline(tmp_path):
    assert "requires a random" in read_report(write_study(tmp_path, {"bald": [BETTER]})).answer.text


def test_unfinished_study_shows_rounds_common_to_all_seeds(tmp_path, ax):
    curves = {"random": [RANDOM, RANDOM[:2]], "bald": [BETTER[:3], []]}
    report = read_report(write_study(tmp_path, curves, finished=False))
    assert "unfinished" in report.answer.headline
    assert "0 of 4 runs" in report.answer.text
    bald, random = report.charts["curve-frames"].plot(ax=ax).lines
    assert list(bald.get_ydata()) == BETTER[:3]
    assert list(random.get_ydata()) == RANDOM[:2]


def test_study_without_rounds_has_no_sections(tmp_path):
    report = read_report(write_study(tmp_path, {"random": [[]], "bald": [[]]}, finished=False))
    assert not report.sections
    assert report.left_out["Picks"] == "nothing has been picked yet"


def test_class_deviation_uses_last_model_mean(tmp_path, ax):
    report = read_report(write_study(tmp_path / "a", {"bald": [BETTER]}))
    shutil.rmtree(tmp_path / "a")  # Charts must not read the directory when drawn.
    (mesh,) = report.charts["class-deviation"].plot(ax=ax).collections
    assert mesh.get_array()[:, [0, -1]].round().tolist() == [[0, 40], [-40, -40]]


def test_level_defaults_to_final_value_of_random(tmp_path):
    random = [0.5, 0.6, 0.7, 0.75, 0.8004]
    curves = {"random": [random] * 2, "late": [[*RANDOM[:4], 0.95]] * 2, "bald": [BETTER] * 2}
    report = read_report(write_study(tmp_path, curves, level=None))
    assert report.answer.headline == "“bald” needed 40% fewer labelled frames than random"
    assert "mIoU 0.8 with 30 frames" in report.answer.text
    assert "random's final value" in report.answer.text
    assert "Full" not in report.sections["Labels saved"].table.caption


def test_open_interval_has_no_upper_bound(tmp_path):
    report = read_report(write_study(tmp_path, {"random": [FLAT] * 2, "bald": [BETTER] * 2}))
    assert report.answer.statistics[0] == (">40%", "of the frames saved (95%: 40% or more)")


def test_curves_share_seeds_and_limit_bands(tmp_path, ax):
    curves = {name: [RANDOM, BETTER, FLAT] for name in ("random", "a", "b", "c")}
    report = read_report(write_study(tmp_path, curves | {"d": [RANDOM, BETTER]}), strategy="a")
    report.charts["curve-frames"].plot(ax=ax)
    assert [line.get_ydata()[-1] for line in ax.lines] == [0.9] * 5
    assert len(ax.collections) == 2
    assert report.sections["Learning curves"].text.endswith("interval for “a” and random.")


def test_class_metrics_allow_round_without_per_class_values(tmp_path, ax):
    with Store(tmp_path) as store:
        run = store.add_run("bald", 0, {})
        store.set_round(run, RoundRecord(0, 10, 0, {"ap": 0.3}, ()))
        store.set_round(
            run, RoundRecord(1, 20, 0, {"ap": 0.4, "class_ap": {"a": 0.5, "b": 0.3}}, ())
        )
    (mesh,) = read_report(tmp_path).charts["class-metric"].plot(ax=ax).collections
    assert mesh.get_array().tolist() == [[None, 50], [None, 30]]
