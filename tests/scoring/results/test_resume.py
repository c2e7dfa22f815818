import json
import random

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader, Subset, TensorDataset

from dal3d import Scores
from dal3d.scoring import FrameError, TemporaryResumeDirectory
from tests.scoring.helpers import (
    FrameCounter,
    NamedDataset,
    assert_close,
    make_classifier,
    randn,
    score_pool,
)

X = randn(12, 6)


def test_resume_scores_only_missing_frames(tmp_path):
    model = FrameCounter(make_classifier())
    with pytest.raises(FrameError):
        score_pool(model, NamedDataset(X, broken={5}), out=tmp_path, maps=True)
    assert model.frame_count == 7
    scores = score_pool(model, NamedDataset(X), out=tmp_path, batch_size=5, maps=True)
    assert model.frame_count == 12
    expected = score_pool(FrameCounter(make_classifier()), NamedDataset(X), maps=True)
    assert scores.ids == expected.ids
    torch.testing.assert_close(scores.to_columns(), expected.to_columns())
    torch.testing.assert_close(scores.maps, expected.maps)

    repeated = score_pool(model, NamedDataset(X), out=tmp_path, maps=True)
    assert model.frame_count == 12
    for other in (repeated, *map(Scores.load, tmp_path.glob("scores.*"))):
        assert (other.ids, other.values.tolist()) == (scores.ids, scores.values.tolist())


def test_resume_retries_skipped_frames(tmp_path):
    first = score_pool(
        make_classifier(), NamedDataset(X, broken={5}), out=tmp_path, on_error="skip"
    )
    assert Scores.load(tmp_path / "scores.safetensors").failed == first.failed != {}
    second = score_pool(make_classifier(), NamedDataset(X), out=tmp_path)
    assert (len(second), second.failed) == (12, {})


def test_interrupted_iterable_resumes_with_new_batch_size(tmp_path):
    def generate_then_interrupt():
        yield from X.split(4)[:2]
        raise KeyboardInterrupt

    model = FrameCounter(make_classifier())
    with pytest.raises(KeyboardInterrupt):
        score_pool(model, generate_then_interrupt(), out=tmp_path)
    scores = score_pool(model, X.split(3), out=tmp_path)
    assert model.frame_count == 8 + 6
    assert_close(scores.values, score_pool(model, X).values)


def make_model_with_updated_statistics():
    model = make_classifier()
    model(X)
    return model


def make_scaling_read(factor):
    return lambda output, batch: output * factor


@pytest.mark.parametrize(
    ("change", "expected_key"),
    [
        ({"model": make_classifier(seed=1)}, "weights"),
        ({"model": make_model_with_updated_statistics()}, "buffers"),
        ({"model": make_classifier(p=0.1)}, "dropout rates"),
        ({"pool": X + 1}, "pool"),
        ({"pool": X[:8]}, "pool"),
        ({"ids": range(1, 13)}, "pool"),
        ({"seed": 1}, "seed: 0 there, 1 here"),
        ({"passes": 5}, "passes"),
        ({"score": "entropy"}, "score"),
        ({"aggregate": "max"}, "aggregate"),
        ({"dropout": {"0": 0.1}}, "dropout"),
        ({"read": lambda output, batch: output / 2}, "read"),
        ({"read": make_scaling_read(3)}, "read"),
        ({"settings": {"width": 512}}, "settings"),
    ],
)
def test_resume_rejects_changed_weights_or_settings(change, expected_key, tmp_path):
    options = {"model": make_classifier(), "pool": X, "out": tmp_path, "read": make_scaling_read(2)}
    first = score_pool(**options)
    with pytest.raises(ValueError, match=rf"other settings \(.*{expected_key}"):
        score_pool(**options | change)
    assert torch.equal(score_pool(**options | {"read": make_scaling_read(2)}).values, first.values)


def test_resume_rejects_changed_autocast_or_sampler(tmp_path):
    score_pool(make_classifier(), DataLoader(X, 4), out=tmp_path)
    with torch.autocast("cpu"), pytest.raises(ValueError, match="autocast"):
        score_pool(make_classifier(), DataLoader(X, 4), out=tmp_path)
    with pytest.raises(ValueError, match="sampler excludes"):
        score_pool(make_classifier(), DataLoader(X, 4, sampler=[1, 2]), out=tmp_path)


@pytest.mark.parametrize("name", ["scores.csv", "settings.json"])
def test_resume_preserves_foreign_files(name, tmp_path):
    (tmp_path / name).write_text("mine")
    with pytest.raises(ValueError, match="new directory"):
        score_pool(make_classifier(), X, out=tmp_path)
    assert (tmp_path / name).read_text() == "mine"


def test_failure_before_first_score_releases_directory(tmp_path):
    with pytest.raises(ValueError, match="no active dropout"):
        score_pool(make_classifier(p=0.0), X, out=tmp_path)
    assert len(score_pool(make_classifier(p=0.0), X, out=tmp_path, dropout={"2": 0.2})) == 12


class UnnamedDataset(NamedDataset):
    def __init__(self, samples, broken=(), transform=lambda sample: sample):
        self.samples, self.broken, self.transform = samples, broken, transform

    def __getitem__(self, index):
        return self.transform(super().__getitem__(index))


@pytest.mark.parametrize(
    ("original", "changed"),
    [
        (Subset(TensorDataset(X), [0, 1, 2]), Subset(TensorDataset(X), [5, 6, 7])),
        (TensorDataset(X), TensorDataset(X * 3)),
        (UnnamedDataset(X), UnnamedDataset(X * 3)),
        (DataLoader(UnnamedDataset(X), 2), DataLoader(UnnamedDataset(X.flip(0)), 2)),
    ],
)
def test_resume_rejects_changed_dataset(original, changed, tmp_path):
    first = score_pool(make_classifier(), original, out=tmp_path)
    with pytest.raises(ValueError, match=r"other settings \(pool"):
        score_pool(make_classifier(), changed, out=tmp_path)
    assert torch.equal(score_pool(make_classifier(), original, out=tmp_path).values, first.values)


@pytest.mark.parametrize(
    "noise", [random.random, random.SystemRandom().random, lambda: torch.rand(1).item()]
)
def test_random_dataset_resumes_after_repair(noise, tmp_path):
    def add_noise(sample):
        return sample + noise()

    damaged = X.clone()
    damaged[11] = torch.nan
    options = {"model": FrameCounter(make_classifier()), "out": tmp_path, "on_error": "skip"}
    assert set(score_pool(pool=UnnamedDataset(damaged, {0}, add_noise), **options).failed) == {
        0,
        11,
    }
    for _ in range(2):
        assert len(score_pool(pool=UnnamedDataset(X, (), add_noise), **options)) == 12
    is_seeded = not isinstance(getattr(noise, "__self__", None), random.SystemRandom)
    assert options["model"].frame_count == 11 + (2 if is_seeded else 24)


@pytest.mark.parametrize("make_pool", [NamedDataset, lambda samples: samples.split(1), torch.clone])
def test_resume_scores_replaced_frame_again(make_pool, tmp_path):
    model, samples = FrameCounter(make_classifier()), randn(40, 6)
    out = TemporaryResumeDirectory(tmp_path)
    score_pool(model, make_pool(samples), out=out, batch_size=4)
    samples[3] += 1
    scores = score_pool(model, make_pool(samples), out=out, batch_size=4)
    score_pool(model, make_pool(samples), out=out, batch_size=4)
    assert model.frame_count == 41
    assert_close(scores.values, score_pool(model, samples).values)


def test_resume_drops_frames_missing_from_iterable(tmp_path):
    score_pool(make_classifier(), X.split(4), out=tmp_path)
    assert len(score_pool(make_classifier(), X[:8].split(4), out=tmp_path)) == 8


def test_resume_rejects_directory_of_earlier_masks(tmp_path):
    score_pool(make_classifier(), X, out=tmp_path)
    content = json.loads((tmp_path / "settings.json").read_text())
    del content["settings"]["version of the dropout masks"]
    (tmp_path / "settings.json").write_text(json.dumps(content))
    with pytest.raises(ValueError, match="dropout masks"):
        score_pool(make_classifier(), X, out=tmp_path)
    assert len(Scores.load(tmp_path / "scores.safetensors")) == 12


def test_temporary_directory_keeps_run_of_newer_release(tmp_path):
    out = TemporaryResumeDirectory(tmp_path)
    score_pool(make_classifier(), X, out=out)
    path = out.path / "settings.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"version": 99}))
    with pytest.raises(ValueError, match="upgrade dal3d"):
        score_pool(make_classifier(), X, out=out)
    assert list(out.path.glob("parts/*.safetensors"))


def test_numpy_loading_repeats_under_seed():
    pool = UnnamedDataset(X, transform=lambda sample: sample + np.random.rand())
    np.random.seed(1)
    first, second = (score_pool(make_classifier(), pool, batch_size=n).values for n in (2, 5))
    assert_close(first, second)
    assert np.random.rand() == np.random.RandomState(1).rand()
