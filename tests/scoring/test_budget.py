"""`budget`: a few passes for every frame, and all for those that could still be picked."""

import functools

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader

import dal3d
from dal3d.scoring import FrameError, Scores, TemporaryResumeDirectory, runner
from dal3d.scoring.results.calibration import ScoreCalibrator
from dal3d.scoring.sampling.programs.plan import Program
from tests.scoring.acquisition.test_regions import read_pixels
from tests.scoring.helpers import (
    FrameCounter,
    NamedDataset,
    assert_close,
    make_classifier,
    make_segmenter,
    randn,
    score_pool,
)

IMAGES = randn(80, 5, 4, 6) * torch.linspace(0.3, 3, 80).roll(17)[:, None, None, None]
score_images = functools.partial(score_pool, batch_size=16, empty=None)


def make_deep_segmenter():
    return make_segmenter(
        head=lambda: nn.Sequential(nn.Conv2d(8, 8, 1), nn.ELU(), nn.Conv2d(8, 3, 1))
    )


@pytest.fixture(scope="module")
def full():
    return score_images(make_deep_segmenter(), NamedDataset(IMAGES), maps=True)


@pytest.fixture(scope="module")
def budgeted():
    return score_images(make_deep_segmenter(), NamedDataset(IMAGES), budget=4, maps=True)


def assert_equal_scores(actual, expected):
    assert actual.ids == expected.ids
    assert actual.pass_counts.equal(expected.pass_counts)
    assert_close(actual.values, expected.values, 1e-4)


def test_budget_gives_picks_of_all_passes(full, budgeted):
    is_refined = budgeted.pass_counts == 20
    assert set(budgeted.pass_counts.tolist()) == {4, 20}
    assert is_refined.sum() <= 24
    assert_close(budgeted.values[is_refined], full.values[is_refined])
    assert dal3d.select(budgeted, 4, "top_k") == dal3d.select(full, 4, "top_k")
    assert full.pass_counts.tolist() == [20] * 80


def test_screened_scores_have_scale_of_all_passes(full):
    scores = score_images(make_deep_segmenter(), IMAGES, budget=4, screening_passes=2, maps=True)
    raw = score_images(make_deep_segmenter(), IMAGES, passes=2)
    rows = scores.pass_counts == 2
    assert raw.values[rows].sum() < 0.7 * full.values[rows].sum()
    assert 0.85 < scores.values[rows].sum() / full.values[rows].sum() < 1.15
    assert_close(scores.class_scores.sum(1), scores.values)
    assert_close(torch.stack(scores.maps).sum((1, 2)), scores.values)


def test_calibration_corrects_each_class():
    def make_scores(class_scores):
        values = class_scores.sum(1)
        columns = {"components": {"bald": values}, "class_scores": class_scores}
        rows = torch.arange(len(values))
        return Scores(rows.tolist(), values, rows, **columns, settings={"score": {"bald": 1}})

    expected = randn(80, 2).abs() * torch.tensor([100, 1])
    screened = make_scores(expected * torch.tensor([0.8, 2]))
    actual = ScoreCalibrator(screened).merge_refined(make_scores(expected[:40])).class_scores
    assert (actual[40:].sum(0) / expected[40:].sum(0)).tolist() == pytest.approx([1, 1], abs=0.1)


def test_weighted_scores_resume_with_equal_class_scores(tmp_path):
    options = {"score": {"entropy": 1, "bald": 1}, "budget": 4, "out": tmp_path}
    first, resumed = (score_images(make_deep_segmenter(), IMAGES, **options) for _ in range(2))
    assert_close(resumed.class_scores, first.class_scores)


def test_budget_keeps_check_of_first_frame():
    images = randn(40, 5, 8, 16)
    images[:, :, :2] = 0.5
    with pytest.raises(ValueError, match="of a frame's pixels equal"):
        score_pool(make_deep_segmenter(), images, budget=4)


def test_rounds_keep_batch_size_and_record_no_remainder(monkeypatch):
    batches, recorded_sizes = [], []
    reduce_batch, verify_outputs = runner.ShardRunner._reduce_batch, Program.verify_outputs

    def record_batch(self, batch):
        batches.append(len(batch.positions))
        return reduce_batch(self, batch)

    def record_program(self, reference):
        recorded_sizes.append(len(reference.data))
        verify_outputs(self, reference)

    def select_next(scores, budget):  # One more frame in each round.
        refined_count = int((scores.pass_counts == 20).sum())
        return (scores.pass_counts < 20).nonzero()[: int(refined_count < 20), 0].tolist()

    monkeypatch.setattr(runner, "_MAX_CPU_ACTIVATION_BYTES", 2 * 8 * 4 * 6 * 4)  # Two frames.
    monkeypatch.setattr(runner.ShardRunner, "_reduce_batch", record_batch)
    monkeypatch.setattr(Program, "verify_outputs", record_program)
    score_images(make_deep_segmenter(), IMAGES, budget=1, select=select_next)
    assert sum(size > 2 for size in batches) == 2  # The first batch of each stage.
    assert batches[-3:] == [1, 1, 1]
    assert set(recorded_sizes) == {2}


def test_budget_ignores_batch_size(budgeted):
    loader = DataLoader(NamedDataset(IMAGES), batch_size=7, shuffle=True)
    assert_equal_scores(score_images(make_deep_segmenter(), loader, budget=4), budgeted)


def test_picks_of_select_get_all_passes():
    select = functools.partial(dal3d.select, strategy="k_centre")
    scores = score_images(make_deep_segmenter(), IMAGES, budget=4, select=select)
    assert scores.pass_counts[select(scores, 4)].tolist() == [20] * 4
    assert scores.pass_counts.min() == 4


def test_region_budget_refines_frames_of_best_regions():
    options = {"read": read_pixels, "region_size": 100.0, "budget": 4}
    scores = score_images(make_deep_segmenter(), IMAGES, **options)
    assert scores.pass_counts[scores.values.topk(4).indices].tolist() == [20] * 4
    assert scores.pass_counts.min() == 4
    assert_close(scores.regions.frame_indices.bincount(scores.values), scores.frames.values)


@pytest.mark.parametrize(
    ("model", "pool", "options"),
    [
        (make_segmenter(), IMAGES, {}),  # The fused head makes passes cheap.
        (make_deep_segmenter(), IMAGES, {"budget": 40}),
        (make_deep_segmenter(), IMAGES, {"screening_passes": 0}),
        (make_deep_segmenter(), IMAGES, {"passes": 6}),
        (make_deep_segmenter(), IMAGES.split(40), {}),
        (make_classifier(), randn(80, 6), {"probabilities": True}),
    ],
)
def test_budget_gives_all_passes_where_screening_does_not_apply(model, pool, options):
    scores = score_images(model, pool, **{"budget": 4} | options)
    assert scores.pass_counts.tolist() == [options.get("passes", 20)] * 80


class FailingDataset(NamedDataset):
    """Fails on every read after the first `read_count`."""

    def __init__(self, samples, read_count):
        super().__init__(samples)
        self.remaining_count = read_count

    def __getitem__(self, index):
        self.remaining_count -= 1
        if self.remaining_count < 0:
            raise OSError("the disk is unmounted")
        return self.samples[index]


@pytest.mark.parametrize("directory_type", [str, TemporaryResumeDirectory])
@pytest.mark.parametrize("read_count", [40, 94])
def test_budget_resumes_in_either_stage(tmp_path, budgeted, directory_type, read_count):
    model = FrameCounter(make_deep_segmenter())
    score = functools.partial(score_images, model, budget=4, prefetch=False)
    expected = score(NamedDataset(IMAGES))
    with pytest.raises(FrameError) as error:
        score(FailingDataset(IMAGES, read_count), out=directory_type(tmp_path))
    assert (len(error.value.scores) == 80) == (read_count > 80)
    assert_equal_scores(score(NamedDataset(IMAGES), out=directory_type(tmp_path)), expected)
    model.frame_count = 0
    assert_equal_scores(score(NamedDataset(IMAGES), out=directory_type(tmp_path)), expected)
    assert model.frame_count <= 1  # The frame that shows the execution plan.


def test_directory_without_budget_keeps_all_passes(tmp_path, full):
    score = functools.partial(
        score_images, make_deep_segmenter(), NamedDataset(IMAGES), out=tmp_path
    )
    assert score(budget=4).pass_counts.min() == 4
    assert dal3d.Scores.load(tmp_path / "scores.csv").pass_counts.min() == 4
    assert_equal_scores(score(), full)
    assert_equal_scores(score(budget=4), full)


def test_frames_that_fail_in_either_stage_are_skipped():
    pool = FailingDataset(IMAGES, 85)
    scores = score_images(make_deep_segmenter(), pool, budget=4, on_error="skip", prefetch=False)
    assert scores.failed
    assert sorted([*scores.ids, *scores.failed]) == pool.ids


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"budget": -1}, "budget must be a number"),
        ({"budget": "5"}, "budget must be a number"),
        ({"select": dal3d.select}, "needs budget"),
        ({"budget": 4, "screening_passes": 1}, "screening_passes must be"),
        ({"budget": 4, "select": lambda *_: ["other"]}, "select must return ids"),
    ],
)
def test_invalid_budget_options_are_rejected(options, message):
    with pytest.raises(ValueError, match=message):
        score_images(make_deep_segmenter(), IMAGES, **options)
