"""Subclasses of the built-in learners, whose overrides the batched paths must not bypass."""

from dataclasses import dataclass, replace

import numpy as np
import pytest
import torch
from torch import nn

from dal3d.data import open_dataset
from dal3d.learners import LEARNERS, Lazy, RangeSegmenter, Recipe, score_frames, train
from dal3d.learners.transforms import AUGMENTATIONS
from tests.learners.detector.detector_fixtures import make_frame, make_tiny_detector
from tests.learners.objects import write_objects
from tests.learners.scenes import SENSOR, WIDTH, make_tiny_learner


@dataclass(frozen=True, kw_only=True)
class Shallow(RangeSegmenter):
    def backbone(self, in_channels, classes):
        return nn.Sequential(nn.Dropout2d(0.2), nn.Conv2d(in_channels, classes, 1))


def make_shallow(**settings):
    return Shallow(recipe=Recipe(steps=3, batch_size=2), sensor=SENSOR, width=WIDTH, **settings)


def override_methods(learner, **methods):
    """Return `learner` as an instance of a subclass that has `methods`."""
    return type("Custom", (type(learner),), {"__module__": __name__, **methods})(**vars(learner))


def record_batches(learner, frames, **options):
    """Train `learner`, and return the images and the labels that its loss received."""
    batches = []

    def loss(self, network, batch):
        batches.append(batch)
        return type(learner).loss(self, network, batch)

    train(override_methods(learner, loss=loss), frames, progress=False, **options)
    return [torch.cat(field).cpu() for field in zip(*batches, strict=True)]


@pytest.mark.parametrize(
    ("base", "shape"),
    [
        (make_shallow(), (16, WIDTH)),
        (make_shallow(crop=32, augmentations=AUGMENTATIONS), (16, 32)),
        (make_tiny_learner("patch_mlp", steps=3, pixels=7), (7, 33)),
    ],
)
def test_segmenter_applies_augment_override(base, shape, frames, device):
    def augment(self, example, rng, examples):
        example.image[4][example.filled] += 100
        return type(base).augment(self, example, rng, examples)

    learner = override_methods(base, augment=augment)
    images, labels = record_batches(learner, frames[:1], device=device, workers=0)
    assert images.shape == (6, 5, *shape)
    assert (labels > 0).flatten(1).any(1).all()
    # An example is a copy, so the additions do not accumulate.
    intensities = images[:, 4][images[:, 0] > 0]
    assert 90 < intensities.median() <= intensities.max() < 160
    assert torch.equal(images, record_batches(learner, frames[:1], device=device, workers=2)[0])


def test_segmenter_augment_applies_augmentations(frames):
    learner = make_shallow(augmentations=AUGMENTATIONS).fitted(frames)
    examples, rng = learner.examples(frames), np.random.default_rng(0)
    assert np.array_equal(examples[0].image, learner.input(frames[0]))
    results = [learner.augment(examples[0], rng, examples) for _ in range(8)]
    assert len({result.image.tobytes() for result in results}) > 4
    for result in results:
        assert np.array_equal(result.labels >= 0, result.filled)
        assert np.array_equal(
            result.instances > 0, result.labels == learner.class_names.index("car")
        )


def test_segmenter_applies_collate_override(frames):
    def collate(self, examples):
        images, labels = Shallow.collate(self, examples)
        return images[..., :8], labels[..., :8]

    images, labels = record_batches(override_methods(make_shallow(), collate=collate), frames)
    assert images.shape == (6, 5, 16, 8)
    assert labels.shape == (6, 16, 8)


@pytest.mark.parametrize("convert", [list, lambda examples: examples])
def test_segmenter_applies_examples_override(convert, frames):
    def examples(self, frames):
        return convert(Shallow.examples(self, frames)[2:3])

    learner = override_methods(make_shallow(), examples=examples)
    images, _ = record_batches(learner, frames)
    assert (images == learner.input(frames[2])).all()


def test_segmenter_accepts_examples_of_another_type(frames):
    def examples(self, frames):
        return Lazy(lambda frame: (self.input(frame), torch.ones(16, WIDTH).long()), frames)

    def collate(self, examples):
        return torch.utils.data.default_collate(examples)

    learner = override_methods(make_shallow(), examples=examples, collate=collate)
    assert (record_batches(learner, frames)[1] == 1).all()


def test_segmenter_input_override_affects_only_scoring(frames):
    def mirror_input(self, frame):
        return Shallow.input(self, frame).flip(0)

    learners = make_shallow(), override_methods(make_shallow(), input=mirror_input)
    plain, custom = (train(learner, frames, progress=False) for learner in learners)
    assert custom.learner.mean == plain.learner.mean
    assert not torch.equal(*(score_frames(m, frames[:1], passes=2).values for m in (plain, custom)))


def test_segmenter_evaluates_predict_override_that_returns_numpy(model, frames):
    def predict(self, network, frame):
        return frame.point_labels.numpy().astype(np.uint8)

    learner = override_methods(replace(model.learner), predict=predict)
    assert replace(model, learner=learner).evaluate(frames[:2])["accuracy"] == 1


def test_frustum_applies_examples_and_input_overrides(tmp_path):
    base, frame_counts = LEARNERS["frustum"](recipe=Recipe(steps=1, batch_size=2), size=32), []

    def examples(self, frames):
        frame_counts.append(len(frames))
        return type(base).examples(self, frames)

    frames, gpu = open_dataset(write_objects(tmp_path, 2)), torch.device("cuda")
    train(override_methods(base, examples=examples), frames, progress=False)
    assert frame_counts == [2]
    assert base.choose_scan_batch_size(frames, gpu)
    assert override_methods(base, input=print).choose_scan_batch_size(frames, gpu) is None


@pytest.mark.parametrize("name", ["augment", "collate"])
def test_detector_rejects_example_overrides(name):
    learner = override_methods(make_tiny_detector(), **{name: print})
    with pytest.raises(TypeError, match=r"Custom overrides augment or collate.* to loss"):
        train(learner, [make_frame(0)], progress=False)
