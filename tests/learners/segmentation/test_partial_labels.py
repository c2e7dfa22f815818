import itertools
from dataclasses import replace

import pytest
import torch

from dal3d.data import AnnotatedFrame, Annotation, FrameSequence
from dal3d.learners import train
from dal3d.learners.datasets import BatchOptions
from dal3d.learners.segmentation import dataset
from dal3d.learners.transforms import AUGMENTATIONS
from tests.learners.scenes import make_tiny_learner


def restrict_labels(frames, select_points):
    """Return `frames` with labels only where `select_points(frame)` is true."""
    return FrameSequence(
        (
            AnnotatedFrame.wrap(f, labels=Annotation.from_frame(f).restrict(select_points(f)))
            for f in frames
        ),
        frames.class_names,
    )


def select_sector(frame):
    x, y = frame.points[:, :2].T
    return y.atan2(x).abs() < 0.1


def select_every_30th(frame):
    return torch.arange(len(frame.points)) % 30 == 0


def make_options(device="cpu", step_count=4):
    return BatchOptions(4, step_count, 0, torch.device(device))


def test_patch_mlp_learns_from_sparse_labels(frames, device):
    learner = make_tiny_learner("patch_mlp", steps=40, pixels=32, augmentations=AUGMENTATIONS)
    model = train(learner, restrict_labels(frames[1:], select_every_30th), device=device)
    assert model.evaluate(frames[:1])["miou_present"] > 0.85


@pytest.mark.parametrize(("name", "crop"), [("patch_mlp", None), ("salsanext", 32)])
def test_batches_contain_labels_and_their_context(name, crop, frames, device):
    partial = restrict_labels(frames, select_sector)
    learner = make_tiny_learner(name, crop=crop, width=256).fitted(partial)
    examples, options = learner.examples(partial), make_options(device)
    (shard,) = examples.iter_shards(range(len(frames)), options)
    assert len(shard.table.pixels) < len(frames) * 256 / 3
    (complete,) = replace(examples, margin=256).iter_shards(range(len(frames)), options)
    for seed in range(3):
        (images, labels), (expected, _) = (
            learner.sample_batch(source, 4, torch.Generator(device).manual_seed(seed))
            for source in (shard, complete)
        )
        assert torch.equal(images, expected)
        assert (labels > 0).all() if crop is None else (labels > 0).flatten(1).any(1).all()


@pytest.mark.parametrize("classes", [{}, {"car": ["car"], "sign": ["traffic-sign"]}])
def test_weights_and_metrics_ignore_unlabelled_points(classes, frames):
    car = frames.class_names.index("car")
    cars = restrict_labels(frames, lambda frame: frame.point_labels == car)
    model = train(make_tiny_learner("patch_mlp", classes=classes), cars)
    expected = [0, 1.001**-0.5] + [1e-3**-0.5] * (len(model.learner.class_names) - 2)
    assert model.learner.class_weights == pytest.approx(expected)
    counts = next(model.learner.iter_statistics(model.network, cars[:1]))["counts"]
    assert counts.sum() == counts[1].sum() == (frames[0].point_labels == car).sum()


def test_step_count_follows_labelled_fraction(frames):
    learner = make_tiny_learner("patch_mlp", steps=12, plateau_size=8, min_steps=1, pixels=2)
    partial = restrict_labels(frames, select_every_30th)
    assert [train(learner, f).history[-1].step for f in (frames, frames[:2], partial)] == [12, 6, 3]


def test_shards_cover_all_frames(frames, monkeypatch):
    monkeypatch.setattr(dataset, "MAX_TABLE_PIXELS", 1)
    monkeypatch.setattr(dataset, "_PROJECTION_BATCH_SIZE", 2)
    batches = make_tiny_learner().fitted(frames).examples(frames).iter_batches(make_options())
    images = torch.cat([batch[0] for batch in itertools.islice(batches, 4)])
    assert len(images.unique(dim=0)) == len(frames)


def test_fine_tuning_rejects_frames_without_labels(model, frames):
    with pytest.raises(ValueError, match="no pixel of the training frames has a label"):
        train(model, restrict_labels(frames, lambda frame: frame.point_labels < 0))
