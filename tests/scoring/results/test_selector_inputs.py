"""The fields of `Scores` that selectors use: class scores, probabilities and frame metadata."""

import math

import pytest
import torch
from torch import nn

from dal3d import Scores, mc_predict, ops, score_pool
from dal3d.data import open_dataset
from dal3d.learners import Model, score_frames
from dal3d.scoring import Prediction
from tests.learners.scenes import make_tiny_learner, write_drive
from tests.scoring.helpers import assert_close, randn
from tests.selection.score_fixtures import make_poses, make_simulated_scores


@pytest.fixture(autouse=True)
def seed_torch():
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        yield


def make_classifier(class_count=3):
    return nn.Sequential(nn.Linear(6, 16), nn.Dropout(), nn.Linear(16, class_count))


@pytest.mark.parametrize("width", [5, 512])
def test_segmentation_class_scores_match_class_weights(width, device):
    model = nn.Sequential(nn.Conv2d(2, 8, 1), nn.Dropout2d(), nn.Conv2d(8, 3, 1)).to(device)
    pool = torch.randn(2, 2, 8, width)
    pool[:, :, 0] = -1
    scores = score_pool(model, pool, class_weights=[1, 2, 3], progress=False)
    for label in range(3):
        weights = (label + 1) * torch.eye(3)[label]
        single_class = score_pool(model, pool, class_weights=weights, progress=False)
        torch.testing.assert_close(scores.class_scores[:, label], single_class.values)


def test_detection_class_scores_split_by_probability(device):
    def read(output, batch):
        return Prediction(
            logits=output[..., :3], boxes=output[..., 3:], class_axis=-1, background=0
        )

    model, pool = make_classifier(5).to(device), 3 * torch.randn(4, 7, 6)
    scores = score_pool(model, pool, read=read, min_confidence=0.4, progress=False)
    logits = mc_predict(model, pool).cpu()[..., :3]
    probabilities = logits.softmax(-1).mean(0) * torch.tensor([0, 1, 1])
    fractions, kept = (
        probabilities / probabilities.sum(2, keepdim=True),
        probabilities.amax(2, keepdim=True) >= 0.4,
    )
    assert 0 < kept.sum() < 28
    torch.testing.assert_close(scores.box_histogram, (fractions * kept).sum(1))
    bald = ops.uncertainty(logits.mT.contiguous())
    torch.testing.assert_close(scores.class_scores, (fractions * bald[..., None]).sum(1))


def test_probabilities_match_passes(device):
    model, pool = make_classifier().to(device), torch.randn(9, 6)
    scores = score_pool(model, pool, passes=5, probabilities=True, progress=False)
    expected = mc_predict(model, pool, passes=5).softmax(2).transpose(0, 1).cpu()
    torch.testing.assert_close(scores.probabilities, expected)


def test_metadata_stays_aligned_after_skip():
    pool, poses = torch.randn(3, 6), make_poses([[1], [2], [3]])
    pool[1] = math.nan
    metadata = {"drives": ["a", "b", "c"], "times": [1.7e9 + 0.1, 2, None], "poses": poses}
    scores = score_pool(make_classifier(), pool, on_error="skip", progress=False, **metadata)
    assert scores.drives == ["a", "c"]
    assert scores.times.nan_to_num(-1).tolist() == [1.7e9 + 0.1, -1]
    assert torch.equal(scores.poses, poses[[0, 2]])
    with pytest.raises(ValueError, match="times has 2 entries for 3 frames"):
        score_pool(make_classifier(), pool, times=[0, 1])


def test_score_frames_uses_frame_drives_and_learner_batch_size(tmp_path, monkeypatch):
    write_drive(tmp_path, "03", 5)
    frames, sizes = open_dataset(tmp_path), set()
    learner = make_tiny_learner("squeezesegv2").fitted(frames)
    monkeypatch.setattr(type(learner), "scoring_batch", 3)
    monkeypatch.setattr(type(learner), "read", lambda _, out, batch: sizes.add(len(batch)) or out)
    scores = score_frames(Model(learner, learner.network().eval()), frames, progress=False)
    assert scores.drives == ["03"] * 5
    assert {3, 2} <= sizes


@pytest.mark.parametrize("suffix", [".csv", ".safetensors"])
def test_metadata_survives_file_round_trip(suffix, tmp_path):
    scores = make_simulated_scores(6, drive_length=2, prefix="=")
    scores.times[1] = math.nan
    scores.save(tmp_path / f"scores{suffix}")
    loaded = Scores.load(tmp_path / f"scores{suffix}")
    assert loaded.drives == scores.drives
    for name in ("times", "poses", "box_count") if suffix == ".csv" else scores.to_columns():
        expected = getattr(scores, name)
        torch.testing.assert_close(getattr(loaded, name), expected, rtol=0, atol=0, equal_nan=True)


def test_scores_constructor_detaches_to_cpu(device):
    values = torch.arange(3.0, device=device).requires_grad_()
    scores = Scores(list("abc"), values, components={"own": values}, embedding=values[:, None])
    assert all(t.is_cpu and not t.requires_grad for t in scores.to_columns().values())
    assert scores.take(values.argsort(descending=True)).ids == list("cba")


@pytest.mark.parametrize("embedding", [True, "0"])
def test_embedding_ignores_padding(embedding):
    model = nn.Sequential(nn.Linear(4, 8), nn.Dropout(), nn.Linear(8, 3))
    scans = randn(2, 9, 4)
    scans[0, 5:] = 0
    scores = score_pool(
        model,
        scans,
        embedding=embedding,
        read=lambda output, batch: Prediction(logits=output, mask=batch.any(2)),
    )
    assert_close(scores.embedding[0], model[0](scans[0, :5]).mean(0))
    assert_close(scores.embedding[1], model[0](scans[1]).mean(0))
