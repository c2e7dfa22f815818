from contextlib import closing

import numpy as np
import pytest
import torch
from torch import nn

from dal3d.data import open_dataset
from dal3d.learners import (
    Recipe,
    load_checkpoint,
    make_learner,
    save_checkpoint,
    score_frames,
    train,
)
from dal3d.learners.datasets import BatchOptions
from dal3d.learners.training.batches import iter_batches
from tests.learners.objects import write_images


@pytest.fixture(scope="module")
def images(tmp_path_factory):
    root = write_images(tmp_path_factory.mktemp("images"), 30)
    return open_dataset(root, split="train"), open_dataset(root, split="test")


@pytest.mark.parametrize("preset", ["small", "paper"])
def test_fashion_trains_reloads_and_scores(preset, images, tmp_path, device):
    learner = make_learner("fashion_cnn", preset, steps=60, epochs=None, batch_size=8, channels=4)
    save_checkpoint(train(learner, images[0], device=device, progress=False), tmp_path / "m")
    model = load_checkpoint(tmp_path / "m", device)
    metrics = model.evaluate(images[1])
    assert metrics["accuracy"] == metrics["balanced_accuracy"] == 1
    assert [model.predict(frame) for frame in images[1][:3]] == [0, 1, 2]
    scores = score_frames(model, images[1], progress=False)
    assert (scores.values > 0).all()
    assert scores.histogram.sum(0)[:3].tolist() == [10, 10, 10]


def test_fashion_paper_preset_matches_thesis(images):
    learner = make_learner("fashion_cnn", "paper").fitted(images[0])
    modules = list(learner.network().modules())
    convolutions = [(m.out_channels, m.kernel_size) for m in modules if isinstance(m, nn.Conv2d)]
    assert convolutions == [(32, (4, 4))] * 2
    assert [m.p for m in modules if isinstance(m, nn.Dropout)] == [0.25, 0.5, 0.5]
    assert learner.recipe.count_steps(1280) == 20 * 10


def test_fashion_rejects_scans_and_unnamed_classes(images, frames):
    with pytest.raises(ValueError, match="has no image; fashion_cnn is for Fashion-MNIST"):
        train("fashion_cnn", frames)
    with pytest.raises(ValueError, match="there are 2 label_names"):
        train(make_learner("fashion_cnn", label_names=["a", "b"]), list(images[0]))


@pytest.mark.parametrize(("balance", "counts"), [(0, [9, 4, 1]), (0.5, [9, 6, 3]), (1, [9, 9, 9])])
def test_balance_oversamples_rare_classes(balance, counts, images):
    frames = [*images[0][0:27:3], *images[0][1:12:3], images[0][2]]
    dataset = make_learner("fashion_cnn", balance=balance).fitted(images[0]).examples(frames)
    assert np.bincount(dataset.columns[0][dataset.rows]).tolist() == counts
    assert set(dataset.rows) == set(range(14))


def test_array_dataset_batches_are_sharded_by_rank(images):
    learner = make_learner("fashion_cnn", batch_size=4).fitted(images[0])

    def load_batches(rank, world_size, workers):
        options = BatchOptions(4, 2, 0, torch.device("cpu"), workers)
        with closing(
            iter_batches(learner, learner.examples(images[0]), options, rank, world_size)
        ) as batches:
            return torch.cat([next(batches)[1], next(batches)[1]])

    assert torch.equal(load_batches(0, 1, 0)[1::2], load_batches(1, 2, 2))


def test_prior_correction_changes_only_balanced_metrics(images):
    frames = [*images[0][0:27:3], *images[0][1:12:3], images[0][2]]
    names = images[0].class_names
    model = train(make_learner("fashion_cnn", steps=1, label_names=names), frames, device="cpu")
    assert model.learner.class_counts == (9, 4, 1, *[0] * 7)
    with torch.no_grad():  # Class 0 leads by less than its prior does.
        model.network[-1].weight.zero_()
        model.network[-1].bias.copy_(torch.tensor([1.0, 0.0, 0.0, *[0.5] * 7]))
    metrics = model.evaluate(frames)
    assert (metrics["accuracy"], model.predict(frames[-1])) == (pytest.approx(9 / 14), 0)
    assert list(metrics["recall"].values())[:3] == [0, 0, 1]
    assert train(model, frames[:2], device="cpu").learner.class_counts == (2, *[0] * 9)


def test_count_steps_respects_min_steps():
    recipe = Recipe(steps=100, epochs=2, min_steps=10, batch_size=1)
    assert [recipe.count_steps(examples) for examples in (1, 20, 1000)] == [10, 40, 100]
