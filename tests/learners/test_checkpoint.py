import json
import zlib

import pytest
import safetensors.torch
import torch

from dal3d.learners import LEARNERS, Recipe, load_checkpoint, save_checkpoint, train
from tests.learners.centroid import Centroid
from tests.learners.scenes import make_tiny_learner

# Never edit: this represents checkpoints that users already have.
VERSION_1 = """{"version": 1, "learner": "%s", "history": [[2, 1.5, "mIoU", 0.25]], "settings": {
"recipe": {"steps": 2, "epochs": null, "batch_size": 2, "optimizer": "adam", "learning_rate": 0.004,
"weight_decay": 0.01, "decay": null, "period": 50, "patience": null, "dropout": false,
"mixed_precision": true}, "label_names": ["ignored", "car", "road"], "sensor": {"name": "toy",
"beams": 16, "fov_up": 3.0, "fov_down": -25.0, "intensity_scale": 1.0}, "width": 64,
"inputs": ["range", "z"], "classes": {"vehicle": ["car"]}, "augmentations": ["cut_paste"],
"crop": 32, "lovasz": 0.0, "mean": [9, 0, 0, -1, 0.3], "std": [3, 6, 6, 1, 0.2],
"class_weights": [0.0, 1.0]}}"""


def write_checkpoint(path, header, weights=None):
    safetensors.torch.save_file(weights or {}, path, {"dal3d_checkpoint": header})
    return path


def test_checkpoint_round_trip(frames, tmp_path, device):
    learner = make_tiny_learner(preset="paper", classes={"Straße": ["road"], "car": ["car"]})
    model = train(learner, frames, device=device)
    save_checkpoint(model, tmp_path / "new" / "a.safetensors")
    state = torch.get_rng_state()
    loaded = load_checkpoint(tmp_path / "new" / "a.safetensors", device)
    assert torch.equal(torch.get_rng_state(), state)
    assert (loaded.learner, loaded.history) == (model.learner, model.history)
    assert loaded.learner.class_names == ("ignored", "Straße", "car")
    image = model.learner.input(frames[0])[None].to(device)
    assert torch.equal(loaded.network(image), model.network(image))


@pytest.mark.parametrize(
    ("name", "expected"), [("squeezesegv2", 0.18276583), ("salsanext", 0.0012215211)]
)
def test_version_1_checkpoint_gives_same_outputs(name, expected, frames, tmp_path):
    """Each weight is a function of its name, so renaming or rewiring a layer fails."""
    extra = {"label_names": ["ignored", "vehicle"], "inputs": ["range", "z"], "mean": [0] * 5}
    overrides = {"channels": 32} if name == "salsanext" else {}
    weights = {}
    for key, template in (
        make_tiny_learner(name, **extra | overrides).network().state_dict().items()
    ):
        wave = (
            torch.arange(template.numel(), dtype=torch.float64)
            .mul(1.7)
            .add(zlib.crc32(key.encode()))
        )
        wave = wave.sin().view(template.shape)
        weights[key] = (
            wave / template[0].numel() ** 0.5 if template.ndim == 4 else 1 + wave / 2
        ).float()
    model = load_checkpoint(write_checkpoint(tmp_path / "a", VERSION_1 % name, weights), "cpu")
    assert model.learner.class_names == ("ignored", "vehicle")
    with torch.no_grad():
        logits = model.network.double()(torch.arange(5 * 16 * 64).double().sin().view(1, 5, 16, 64))
    assert logits[0, 1].std().item() == pytest.approx(expected, rel=1e-6)


def test_save_is_atomic_and_requires_overwrite(model, tmp_path, monkeypatch):
    path = tmp_path / "a.safetensors"
    path.write_text("mine")
    with pytest.raises(FileExistsError):
        save_checkpoint(model, path)

    def fail_fsync(descriptor):
        raise OSError(28, "No space left on device")

    with monkeypatch.context() as patch:
        patch.setattr("os.fsync", fail_fsync)
        with pytest.raises(OSError, match="No space"):
            save_checkpoint(model, path, overwrite=True)
    assert [file.read_text() for file in tmp_path.iterdir()] == ["mine"]
    save_checkpoint(model, path, overwrite=True)
    assert load_checkpoint(path).learner == model.learner


def make_header(settings):
    return json.dumps({"version": 1, "learner": "frustum", "settings": settings})


@pytest.mark.parametrize(
    ("header", "message"),
    [
        (json.dumps({"version": 2}), "format version 2.*upgrade"),
        (VERSION_1 % "os:system", "learner 'os:system' is not among"),
        (VERSION_1 % "squeezesegv2", "weights do not fit"),
        ("[]", "corrupt"),
        (make_header([]), "corrupt"),
        (make_header({"margin": 10**400}), "margin must be a number"),
        (make_header({"hidden": 10**9}), "hidden must be from 1 to 1024"),
    ],
    ids=["newer", "unknown learner", "no weights", "corrupt", "list", "overflow", "huge"],
)
def test_load_rejects_invalid_header(header, message, tmp_path):
    with pytest.raises(ValueError, match=message):
        load_checkpoint(write_checkpoint(tmp_path / "a", header))


def test_load_rejects_truncated_and_foreign_files(model, tmp_path):
    path = tmp_path / "a"
    save_checkpoint(model, path)
    path.write_bytes(path.read_bytes()[:-100])
    with pytest.raises(ValueError, match="truncated"):
        load_checkpoint(path)
    torch.save(model.network.state_dict(), path)
    with pytest.raises(ValueError, match="not a dal3d checkpoint"):
        load_checkpoint(path)
    safetensors.torch.save_file({}, path)
    with pytest.raises(ValueError, match="not a checkpoint from"):
        load_checkpoint(path)


def test_custom_learner_checkpoint_requires_registration(frames, tmp_path, monkeypatch):
    model = train(Centroid(hidden=3, recipe=Recipe(steps=1)), frames)
    with pytest.raises(ValueError, match=r"LEARNERS\['name'\] = Centroid"):
        save_checkpoint(model, tmp_path / "a")
    monkeypatch.setitem(LEARNERS, "centroid", Centroid)
    save_checkpoint(model, tmp_path / "a")
    assert load_checkpoint(tmp_path / "a").learner == model.learner
