from contextlib import closing
from dataclasses import dataclass
from itertools import islice

import pytest
import torch
from torch import nn

from dal3d.data import open_dataset
from dal3d.learners import Loss, Recipe, make_learner, train
from dal3d.learners.datasets import BatchOptions
from dal3d.learners.training.batches import iter_batches
from tests.learners.centroid import Centroid
from tests.learners.scenes import make_tiny_learner, write_drive


def flatten_weights(model):
    return torch.cat([tensor.flatten().float() for tensor in model.network.state_dict().values()])


# At some seeds, a SalsaNext this narrow loses a class to dropout, or overfits a few frames.
@pytest.mark.parametrize(
    ("name", "extra"),
    [("squeezesegv2", {}), ("salsanext", {"channels": 8, "dropout": False})],
)
def test_segmenters_generalise_to_held_out_drive(name, extra, tmp_path, device):
    frames = open_dataset(write_drive(tmp_path, "00", 64))
    learner = make_tiny_learner(name, steps=50, period=10, learning_rate=0.02, **extra)
    model = train(learner, frames, device=device, progress=False)
    assert [period.step for period in model.history] == [10, 20, 30, 40, 50]
    assert model.evaluate(open_dataset(write_drive(tmp_path, "08", 3)))["miou_present"] > 0.8


def test_squeezeseg_beats_majority_class_on_real_scans(sample_data):
    frames = open_dataset(sample_data / "semantic-kitti", split="val")
    learner = make_learner("squeezesegv2", width=64, steps=40, batch_size=1, learning_rate=0.01)
    model = train(learner, frames[:3], progress=False)
    class_counts = frames[3].point_labels.bincount()[1:]
    assert model.evaluate(frames[3:4])["accuracy"] > class_counts.max() / class_counts.sum() + 0.1


def test_train_is_deterministic_and_preserves_global_rng(frames):
    learner = make_tiny_learner(preset="paper", crop=32)
    before = torch.get_rng_state()
    first = flatten_weights(train(learner, frames, device="cpu", seed=1))
    assert torch.equal(torch.get_rng_state(), before)
    torch.rand(1)
    with torch.inference_mode():
        assert torch.equal(
            flatten_weights(train(learner, frames, device="cpu", seed=1, workers=2)), first
        )
    assert not torch.equal(flatten_weights(train(learner, frames, device="cpu", seed=2)), first)


def test_batches_are_sharded_by_rank_and_cover_each_epoch():
    learner = Centroid(recipe=Recipe(batch_size=4))

    def load_batches(rank, world_size, workers):
        options = BatchOptions(4, 3, 0, torch.device("cpu"), workers)
        with closing(iter_batches(learner, range(6), options, rank, world_size)) as stream:
            return torch.stack(list(islice(stream, 3)))

    unsharded = load_batches(0, 1, 0)
    assert unsharded.view(2, 6).sort().values.tolist() == [list(range(6))] * 2
    assert torch.equal(
        torch.stack([load_batches(0, 2, 2), load_batches(1, 2, 0)], -1).flatten(1), unsharded
    )


def test_early_stopping_waits_for_patience_periods(frames):
    values = iter([1, 3, 2, 4, 4, 3, 9])

    @dataclass(frozen=True, kw_only=True)
    class Scripted(Centroid):
        def loss(self, network, batch):
            return Loss(super().loss(network, batch).value, torch.ones(()))

        def training_metric(self, tally):
            assert tally == 3
            return "scripted", next(values)

    model = train(Scripted(recipe=Recipe(period=3, patience=2, batch_size=1)), frames)
    assert model.history[-1].step == 18


def test_epochs_limit_step_count(frames):
    model = train(Centroid(recipe=Recipe(epochs=2, batch_size=3)), frames)
    assert model.history[-1].step == 6


def test_learning_rate_schedules():
    assert Recipe(learning_rate=1, decay=0.5, period=10).compute_learning_rate(25, 100) == 0.25
    cosine = [Recipe(learning_rate=1).compute_learning_rate(step, 100) for step in (0, 50, 99)]
    assert cosine == pytest.approx([0.2, 0.5, 0], abs=1e-3)


@pytest.mark.parametrize("dropout", [True, False])
def test_training_mode_respects_dropout_setting_and_frozen_modules(dropout, frames):
    @dataclass(frozen=True, kw_only=True)
    class Frozen(Centroid):
        def network(self):
            return nn.Sequential(nn.BatchNorm1d(4).requires_grad_(False), *super().network())

        def loss(self, network, batch):
            assert network[3].training == dropout
            return super().loss(network, batch)

    model = train(Frozen(recipe=Recipe(steps=2, dropout=dropout)), frames)
    assert not model.network[0].running_mean.any()
    assert not any(module.training for module in model.network.modules())


def test_fine_tuning_leaves_source_model_unchanged(model, frames):
    before = flatten_weights(model)
    fine_tuned = train(model, frames[:2], device="cpu")
    assert torch.equal(flatten_weights(model), before)
    assert fine_tuned.learner == model.learner
    assert not torch.equal(flatten_weights(fine_tuned), before)
    torch.testing.assert_close(
        *(m.network.backbone.head.weight for m in (fine_tuned, model)), atol=0.02, rtol=0
    )


def test_train_raises_on_divergence(frames):
    with pytest.raises(ValueError, match="diverged by step 5; lower learning_rate"):
        train(make_tiny_learner(optimizer="sgd", learning_rate=1e30, steps=5), frames)


def test_train_rejects_unlabelled_and_empty_frames(tmp_path):
    frames = open_dataset(write_drive(tmp_path, "00", 1, labelled=False))
    with pytest.raises(ValueError, match=r"000000\.bin has no point labels"):
        train(make_tiny_learner(), frames)
    with pytest.raises(ValueError, match="frames is empty"):
        train(make_tiny_learner(), frames[:0])
