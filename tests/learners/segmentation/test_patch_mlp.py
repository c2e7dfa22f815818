import pytest
import torch

from dal3d import mc_predict, ops
from dal3d.learners import make_learner, score_frames, train
from dal3d.learners.datasets import BatchOptions
from dal3d.learners.segmentation import patch_mlp
from dal3d.learners.transforms import AUGMENTATIONS
from tests.learners.scenes import make_tiny_learner


@pytest.mark.parametrize("chunk_size", [50, 4096])
def test_full_scan_logits_match_patch_logits(frames, device, chunk_size, monkeypatch):
    monkeypatch.setattr(patch_mlp, "_CPU_CHUNK_SIZE", chunk_size)
    monkeypatch.setattr(patch_mlp, "_GPU_CHUNK_SIZE", chunk_size)
    model = train(make_tiny_learner("patch_mlp"), frames, device=device)
    images = torch.stack([model.learner.input(frame) for frame in frames[:3]]).to(device)
    rows, columns = torch.cartesian_prod(torch.arange(16), torch.arange(64)).T[..., None]
    row_offsets, column_offsets = torch.tensor(patch_mlp._OFFSETS).T
    patches = images[:, :, (rows + row_offsets).clamp(0, 15), (columns + column_offsets) % 64]
    torch.testing.assert_close(
        model.network(images).flatten(2), model.network(patches).flatten(2), atol=1e-4, rtol=1e-4
    )


def test_sampled_patches_match_full_scan(frames, device):
    model = train(make_tiny_learner("patch_mlp", pixels=8), frames, device=device)
    options = BatchOptions(2, 1, 0, device)
    patches, labels = next(model.learner.examples(frames[:1]).iter_batches(options))
    image = model.learner.input(frames[0]).to(device)
    centres = patches[..., 0].transpose(0, 1).flatten(1)
    pixels = (image.flatten(1)[:, None] == centres[..., None]).all(0).int().argmax(1)
    torch.testing.assert_close(
        model.network(patches).transpose(0, 1).flatten(1),
        model.network(image[None])[0].flatten(1)[:, pixels],
        atol=1e-4,
        rtol=1e-4,
    )
    assert torch.equal(labels.flatten() == frames.class_names.index("car"), centres[4] > 0.65)


def test_pixel_sampling_follows_class_weights(frames):
    classes = {"car": ["car"], "road": ["road"]}
    learner = make_tiny_learner("patch_mlp", classes=classes, class_weights=(0, 3, 1), pixels=2000)
    learner = learner.fitted(frames)
    _, labels = next(
        learner.examples(frames).iter_batches(BatchOptions(2, 1, 0, torch.device("cpu")))
    )
    counts = torch.cat([frame.point_labels for frame in frames]).bincount()
    cars, road = (int(counts[frames.class_names.index(name)]) for name in classes)
    assert labels.unique().tolist() == [1, 2]
    assert (labels == 1).float().mean() == pytest.approx(3 * cars / (3 * cars + road), abs=0.02)


@pytest.mark.parametrize("augmentations", [(), tuple(AUGMENTATIONS)])
def test_patch_mlp_learns_scenes(frames, device, augmentations):
    learner = make_tiny_learner("patch_mlp", steps=60, pixels=64, augmentations=augmentations)
    assert train(learner, frames[1:], device=device).evaluate(frames[:1])["miou_present"] > 0.9


def test_scores_match_plain_passes(frames, device):
    model = train(make_tiny_learner("patch_mlp"), frames, device=device)
    scores = score_frames(model, frames[:3], passes=5, seed=3, batch_size=2)
    images = torch.stack([model.learner.input(frame) for frame in frames[:3]]).to(device)
    cells = ops.uncertainty(mc_predict(model.network, images, passes=5, seed=3))
    expected = (cells * (images[:, 0] > 0)).sum((1, 2)).cpu()
    torch.testing.assert_close(scores.values, expected, rtol=1e-3, atol=0)


@pytest.mark.parametrize(
    ("settings", "message"),
    [({"crop": 64}, "takes no crop"), ({"hidden": 0}, "hidden must be"), ({"pixels": 1}, "pixels")],
)
def test_invalid_settings_raise_value_error(settings, message):
    with pytest.raises(ValueError, match=message):
        make_learner("patch_mlp", **settings)
