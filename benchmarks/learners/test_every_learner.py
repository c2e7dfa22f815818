"""Each learner from files, against its bare network on inputs in memory.

The files are real if there is sample data, and otherwise simulated.
"""

import dataclasses
import os

import pytest
import torch
from torch.utils.data import Subset

import dal3d
from benchmarks.timing import Method
from dal3d.data import open_dataset, simulate
from dal3d.learners import make_learner, score_frames, train
from dal3d.learners.classification import crops
from dal3d.learners.datasets import BatchOptions
from dal3d.learners.folding import fold_batch_norm
from dal3d.learners.training.batches import iter_batches
from dal3d.learners.training.optimizers import build_optimizer
from dal3d.learners.transforms import AUGMENTATIONS
from dal3d.scoring.pool.collate import collate_samples, move_to_device
from dal3d.scoring.torch_compat import has_cpu_bfloat16
from tests.learners.objects import write_images

# The learner, its data, steps that take a few seconds on a CPU, and further settings.
CASES = {
    "squeezesegv2": ("squeezesegv2", "semantic-kitti", 10, {}),
    "salsanext": ("salsanext", "semantic-kitti", 20, {}),
    "patch_mlp": ("patch_mlp", "semantic-kitti", 300, {}),
    "patch_mlp, augmented": ("patch_mlp", "semantic-kitti", 300, {"augmentations": AUGMENTATIONS}),
    "bev_detector": ("bev_detector", "kitti-object", 100, {}),
    "frustum": ("frustum", "kitti-object", 300, {}),
    "frustum, paper": ("frustum", "kitti-object", 5, {"preset": "paper"}),
    "fashion_cnn": ("fashion_cnn", "images", 300, {}),
}
MIN_GPU_STEPS = 200
REAL_FRAME_COUNTS = {
    "squeezesegv2": 16,
    "salsanext": 8,
    "patch_mlp": 32,
    "bev_detector": 64,
    "frustum": 192,
}


@pytest.fixture(scope="module", params=CASES)
def case(request, tmp_path_factory):
    name, layout, steps, settings = CASES[request.param]
    directory, has_gpu = tmp_path_factory.getbasetemp() / layout, torch.cuda.is_available()
    if layout == "images":
        frames = open_dataset(write_images(directory, 10_000), split="test")
    elif "DAL3D_SAMPLE_DATA" in os.environ and not has_gpu:
        frames = open_dataset(request.getfixturevalue("sample_data") / layout)
        frames = frames[:: len(frames) // REAL_FRAME_COUNTS[name]][: REAL_FRAME_COUNTS[name]]
    else:  # A GPU needs a longer run to reach its throughput.
        drive_count = 16 if has_gpu or name == "frustum" else 2
        directory = directory / str(drive_count)
        frames = simulate(directory, drive_count, 8, stride=30, layout=layout)
    steps = max(steps, MIN_GPU_STEPS) if has_gpu else steps
    return request.param, make_learner(name, steps=steps, epochs=None, **settings), frames


def test_training(compare, case, device):
    name, learner, frames = case
    fitted, recipe = learner.fitted(frames), learner.recipe
    network = fitted.network().to(device)
    for module in network.modules():
        module.training = recipe.dropout or "Dropout" not in type(module).__name__
    options = BatchOptions(recipe.batch_size, 1, 0, device)
    batch = next(iter_batches(fitted, fitted.examples(frames), options))
    optimizer = build_optimizer(recipe, list(network.parameters()))

    def train_on_fixed_batch():
        use_autocast = device.type == "cuda" or has_cpu_bfloat16()
        for _ in range(recipe.steps):
            optimizer.zero_grad()
            with torch.autocast(device.type, torch.bfloat16, enabled=use_autocast):
                loss = fitted.loss(network, batch).value
            loss.backward()
            optimizer.step()
        return loss.item()

    methods = {
        "dal3d": lambda: train(learner, frames, device=device, progress=False),
        "network alone": train_on_fixed_batch,
    }
    compare(f"training {name}, {recipe.steps} steps, {device}", methods, 1)


def test_scoring(compare, case, device, monkeypatch):
    name, learner, frames = case
    recipe = dataclasses.replace(learner.recipe, steps=10 if name == "bev_detector" else 1)
    model = train(
        dataclasses.replace(learner, recipe=recipe), frames, device=device, progress=False
    )
    network, size = fold_batch_norm(model.network), learner.choose_batch_size(device)
    inputs = move_to_device([model.learner.input(frame) for frame in frames], device)
    batches = [collate_samples(inputs[i : i + size], set()) for i in range(0, len(inputs), size)]
    pool, options = Subset(inputs, range(len(inputs))), {"batch_size": size, "progress": False}

    @torch.inference_mode()
    def run_plain_pass():
        for batch in batches:
            network(batch)
        if device.type == "cuda":
            torch.cuda.synchronize()

    methods = {
        "dal3d, files to picks": lambda: dal3d.select(
            score_frames(model, frames, progress=False), 4
        ),
        "scoring from memory": lambda: dal3d.score_pool(
            network, pool, read=model.learner.read, **options
        ),
        "1 plain pass": run_plain_pass,
    }
    methods = {key: Method(run, len(frames)) for key, run in methods.items()}
    if name.startswith("frustum"):

        def clear_cache():
            monkeypatch.setattr(crops, "_CACHE", crops._CropCache())

        pick = methods["dal3d, files to picks"].run
        methods["without cached crops"] = Method(lambda _: pick(), len(frames), clear_cache)
    compare(f"scoring with {name}, a frame of {len(frames):,}, {device}", methods)
