import re
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from torch import nn

from dal3d import learners, ops
from dal3d.data import Boxes, simulate
from dal3d.learners import load_checkpoint, make_learner, save_checkpoint, score_frames
from dal3d.learners.detector import box_uncertainty
from tests.learners.detector.detector_fixtures import make_frame, make_tiny_detector

TRAINING, HELD_OUT = [make_frame(i) for i in range(24)], [make_frame(i) for i in range(100, 106)]
COMBINED_SCORE = {"bald": 1, "total_variance": 1}


def train(learner, frames=TRAINING, device="cpu", **options):
    return learners.train(learner, frames, device=device, progress=False, **options)


def score_quietly(model, frames=HELD_OUT, **options):
    return score_frames(model, frames, progress=False, **options)


@pytest.fixture(scope="module")
def model():
    return train(make_tiny_detector(steps=150, batch_size=8))


def test_detector_learns_two_classes_over_360_degrees(model):
    metrics = model.evaluate(HELD_OUT)
    assert metrics["class_ap_0.5"]["car"] > 0.9
    assert metrics["class_ap_0.3"]["post"] > 0.9
    assert metrics["ap_3d_0.3"] > 0.9
    predicted, expected = model.predict(HELD_OUT[0]), HELD_OUT[0].boxes
    best = ops.box_iou(expected.values, predicted.values).argmax(1)
    assert [predicted.names[i] for i in best] == ["car", "post"]
    assert predicted.scores.tolist() == sorted(predicted.scores.tolist(), reverse=True)
    assert predicted.values[best[0], 6].cos() > 0.8  # The heading direction matches the label.


def test_evaluate_counts_unseen_class_as_missed(model):
    frames = [replace(f, objects=replace(f.objects, names=("car", "bus"))) for f in HELD_OUT[:2]]
    metrics = model.evaluate(frames)
    assert metrics["class_ap_0.3"] == {"car": pytest.approx(1), "bus": 0}
    assert metrics["ap_0.3"] == pytest.approx(0.5)


def test_scoring_with_tape_matches_plain_passes(model):
    reused, plain = (
        score_quietly(model, score=COMBINED_SCORE),
        score_quietly(model, score=COMBINED_SCORE, reuse=False, batch_size=1),
    )
    assert reused.plan == "tape"
    for name in COMBINED_SCORE:
        assert (reused.components[name] > 0).all()
        torch.testing.assert_close(
            reused.components[name], plain.components[name], rtol=2e-3, atol=1e-5
        )
    assert reused.box_count.tolist() == [2] * 6
    assert (reused.embedding.shape, reused.histogram.shape) == ((6, 32), (6, 3))


def test_scoring_reads_no_labels(model):
    unlabelled = [replace(frame, objects=None) for frame in HELD_OUT]
    assert torch.equal(score_quietly(model, unlabelled).values, score_quietly(model).values)


@pytest.mark.parametrize("name", COMBINED_SCORE)
def test_box_uncertainty_matches_proposal_scores(model, name):
    frame = HELD_OUT[0]
    uncertain = box_uncertainty(model, frame, passes=5, seed=3)
    boxes, kept = model.learner.detect(model.network, frame, model.learner.min_confidence)
    assert torch.equal(uncertain.boxes.values, boxes.values)
    (cells,) = score_quietly(model, [frame], score=name, passes=5, seed=3, maps=True).maps
    torch.testing.assert_close(getattr(uncertain, name), cells[kept], rtol=1e-2, atol=1e-5)


def test_frozen_stage_is_unchanged_and_stored_in_new_checkpoint(model, tmp_path):
    source = tmp_path / "source.safetensors"
    save_checkpoint(model, source)
    learner = make_tiny_detector(frozen=str(source), channels=(4, 4, 4), steps=5)
    members = [train(learner, seed=seed) for seed in (1, 2)]
    save_checkpoint(members[0], tmp_path / "head.safetensors")
    source.unlink()
    loaded = load_checkpoint(tmp_path / "head.safetensors", "cpu")
    for network in (loaded.network, train(loaded).network):
        torch.testing.assert_close(
            network.get_first_stage().state_dict(), model.network.get_first_stage().state_dict()
        )
    assert loaded.evaluate(HELD_OUT)["ap_3d_0.7"] != model.evaluate(HELD_OUT)["ap_3d_0.7"]
    assert (score_quietly(members).values > 0).all()


def test_ensemble_rejects_different_proposals(model):
    with pytest.raises(ValueError, match=r"(?i)rois|cells|mask"):
        score_quietly([model, train(make_tiny_detector())])


def test_training_is_independent_of_worker_count():
    first, second = (train(make_tiny_detector(), workers=n).network.state_dict() for n in (0, 2))
    torch.testing.assert_close(first, second, rtol=0, atol=0)


def test_detector_accepts_empty_and_non_finite_scans(model):
    no_boxes = Boxes(torch.zeros(0, 7), ())
    empty = replace(make_frame(50), cloud=torch.zeros(0, 4), objects=no_boxes)
    corrupt = make_frame(51)
    corrupt.cloud[::7, 3], corrupt.cloud[::11, 0] = torch.nan, torch.inf
    assert len(model.predict(empty)) == len(box_uncertainty(model, empty).bald) == 0
    assert sorted(model.predict(corrupt).names) == ["car", "post"]
    assert score_quietly(model, [empty, corrupt]).box_count.tolist() == [0, 2]
    assert (
        train(make_tiny_detector(steps=4, batch_size=1), [empty, empty, corrupt]).history[0].loss
        > 0
    )


def test_detector_rejects_nan_weights():
    diverged = train(make_tiny_detector())
    diverged.network.rpn.weight.data.fill_(torch.nan)
    with pytest.raises(ValueError, match="not finite"):
        diverged.predict(HELD_OUT[0])
    with pytest.raises(Exception, match="finite"):
        score_quietly(diverged)


def test_predict_excludes_boxes_outside_field_of_view(model):
    learner = replace(model.learner, field_of_view=170.0)
    narrow = learners.Model(learner, learner.network().eval())
    narrow.network.load_state_dict(model.network.state_dict())
    assert [(narrow.predict(frame).values[:, 0] > 0).tolist() for frame in HELD_OUT] == [[True]] * 6


def test_paper_preset_layer_sizes():
    network = make_learner("bev_detector", "paper").network()
    assert [m.p for m in network.modules() if isinstance(m, nn.Dropout)] == [0.5] * 3
    assert [m.out_features for m in network.modules() if isinstance(m, nn.Linear)][:3] == [512] * 3
    settings = {"classes": {"vehicle": ["CAR"]}, "proposals": 300, "window": None, "batch_size": 1}
    model = train(make_tiny_detector("paper", **settings))
    output = model.network(model.learner.input(HELD_OUT[0])[None])
    assert (output.logits.shape, output.residuals.shape) == ((1, 300, 2), (1, 300, 24))


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"classes": {"a": ["car"], "b": ["Car"]}}, "in both"),
        ({"classes": {"a": ["cra"]}, "label_names": ["car"]}, "did you mean 'car'"),
        ({"classes": {"a": ["bus"]}}, "hold no box of the classes"),
        ({"bounds": [0, 20, -10, 10, -3, 1]}, "xmin, ymin, zmin"),
        ({"bounds": [-12, -10, 1, 12, 10, 4]}, "lie at about z"),
        ({"resolution": 0}, "resolution must be from"),
        ({"stride": 3}, "2 or 4"),
    ],
)
def test_detector_rejects_invalid_settings(settings, message):
    with pytest.raises(ValueError, match=message):
        train(make_tiny_detector(**settings))


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_cuda_learns_and_scores():
    model = train(make_tiny_detector(steps=250, batch_size=8, mixed_precision=True), device="cuda")
    assert model.evaluate(HELD_OUT)["class_ap_0.5"]["car"] > 0.9
    assert (score_quietly(model, score=COMBINED_SCORE).values > 0).all()
    assert (box_uncertainty(model, HELD_OUT[0]).bald > 0).all()


def test_docs_example_runs(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    simulate("DATA", drives=2, frames=2, stride=30, width=128, layout="kitti-object")
    monkeypatch.setattr(learners, "make_learner", lambda *a, **k: make_learner(*a, **k, steps=2))
    page = (Path(__file__).parents[3] / "docs" / "detector.md").read_text("utf-8")
    exec("".join(re.findall(r"```python\n(.*?)```", page, re.S)), {})
    assert "00000" in capsys.readouterr().out
