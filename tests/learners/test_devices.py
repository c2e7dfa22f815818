"""Batched preprocessing on the network's device, against `input` on the CPU."""

import dataclasses

import pytest
import torch

from dal3d import score_pool
from dal3d.data import open_dataset
from dal3d.learners import Lazy, Model, make_learner, score_frames, train
from dal3d.learners.classification.frustum import FrustumLearner
from dal3d.learners.datasets import BatchOptions
from dal3d.learners.loading import iter_device_batches
from dal3d.learners.training.optimizers import Muon
from dal3d.learners.transforms import AUGMENTATIONS, augment_range_images, crop_randomly
from tests.learners.detector.detector_fixtures import make_frame, make_tiny_detector
from tests.learners.objects import write_objects
from tests.learners.scenes import make_tiny_learner


@pytest.fixture(params=["patch_mlp", "squeezesegv2", "salsanext", "bev_detector", "frustum"])
def case(request, frames, tmp_path, monkeypatch):
    if request.param == "bev_detector":
        return make_tiny_detector(), [make_frame(seed) for seed in range(3)]
    if request.param == "frustum":
        monkeypatch.setattr(FrustumLearner, "choose_scan_batch_size", lambda *_: 2)
        learner = make_learner("frustum", steps=2, batch_size=4, channels=4, hidden=16)
        return learner, open_dataset(write_objects(tmp_path, 4))
    return make_tiny_learner(request.param, augmentations=AUGMENTATIONS), frames[:3]


def test_raw_scan_batches_match_cpu_inputs(case, device):
    learner, frames = case
    model = train(learner, frames, device=device, progress=False)
    learner = model.learner
    batch = next(learner.load_examples(frames, device).iter_batches(BatchOptions(2, 1, 0, device)))
    assert {tensor.device.type for tensor in batch} == {device.type}
    options = {"passes": 2, "score": "entropy", "batch_size": 2, "progress": False}
    actual = score_frames(model, frames, **options)
    expected = score_pool(model.network, Lazy(learner.input, frames), read=learner.read, **options)
    assert actual.ids == expected.ids
    assert expected.values.any()
    torch.testing.assert_close(actual.values, expected.values, rtol=2e-2, atol=1e-4)
    metric, value = next(iter(model.evaluate(frames).items()))
    on_cpu = Model(learner, model.network.cpu())
    assert on_cpu.evaluate(frames)[metric] == pytest.approx(value, abs=0.1)


def test_subclass_input_is_used_for_scoring(model, frames):
    @dataclasses.dataclass(frozen=True, kw_only=True)
    class Mirrored(type(model.learner)):
        def input(self, frame):
            return super().input(frames[0])

    fields = {f.name: getattr(model.learner, f.name) for f in dataclasses.fields(model.learner)}
    scores = score_frames(Model(Mirrored(**fields), model.network), frames[:2], passes=2)
    assert scores.values[0] == scores.values[1] > 0


def test_transforms_and_optimizer_stay_on_meta_device():
    """The meta device rejects CPU operands and host synchronisation, without a GPU."""
    images = torch.empty(2, 5, 16, 64, device="meta")
    labels = torch.empty(2, 16, 64, dtype=torch.int64, device="meta")
    images, labels = augment_range_images(images, labels, labels, revolutions=0.5)
    assert crop_randomly(images.movedim(1, -1), 2).shape == (2, 14, 62, 5)
    learner = make_tiny_learner("patch_mlp", label_names=("a", "b"), class_weights=(0, 1))
    network = learner.network().to("meta")
    loss = learner.compute_segmentation_loss(network(images), labels, images.new_ones(2))
    loss.value.backward()
    Muon([network.backbone.layers[0].weight], 0.1, 0.1).step()
    assert loss.tally.is_meta


@pytest.mark.parametrize("workers", [0, 3])
def test_device_batches_keep_order_and_values(frames, device, workers):
    batches = iter_device_batches(lambda frame: frame.points, frames, 3, device, workers)
    loaded = [pair for batch in batches for pair in zip(*batch, strict=True)]
    assert [frame.id for frame, _ in loaded] == frames.ids
    assert all(torch.equal(points, frame.points.to(device)) for frame, points in loaded)


def test_loader_processes_give_same_scores(model, frames):
    first, second = (score_frames(model, frames[:3], passes=2, workers=n) for n in (0, 1))
    assert torch.equal(first.values, second.values)
