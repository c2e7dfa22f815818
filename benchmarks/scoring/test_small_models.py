"""The thesis's classifier and refinement network, on many small samples."""

import pytest
from torch import nn

from benchmarks.scoring.helpers import build_model, make_baal_method, make_dal3d_method, make_images


def make_classifier():
    """Build the network of thesis 3.1.2, for 28 x 28 images."""
    return nn.Sequential(
        *(nn.Conv2d(1, 32, 4), nn.ReLU(), nn.Conv2d(32, 32, 4), nn.ReLU(), nn.MaxPool2d(2)),
        *(nn.Dropout(0.25), nn.Flatten(), nn.Linear(32 * 11 * 11, 128), nn.ReLU()),
        *(nn.Dropout(0.5), nn.Linear(128, 10), nn.Dropout(0.5)),
    )


def make_refinement():
    """Build the network of thesis 4.1.2 with its class head and pooling, for 100 x 100 crops."""
    layers = []
    for inputs in (2, 32, 32, 32):
        layers += [nn.Conv2d(inputs, 32, 3, padding=1), nn.ReLU(), nn.MaxPool2d(2)]
    layers += [nn.Dropout(0.5), nn.Flatten()]
    for inputs in (32 * 6 * 6, 256, 256):
        layers += [nn.Linear(inputs, 256), nn.ReLU(), nn.Dropout(0.5)]
    return nn.Sequential(*layers, nn.Linear(256, 5))


@pytest.mark.parametrize(
    ("factory", "shape", "batch_sizes"),
    [
        (make_classifier, (4096, 1, 28, 28), (64, 256)),
        (make_refinement, (512, 2, 100, 100), (16, 64)),
    ],
    ids=["classifier", "refinement"],
)
def test_small_model(compare, factory, shape, batch_sizes):
    model, pool = build_model("cpu", factory), make_images(*shape)
    methods = {"dal3d": make_dal3d_method(model, pool, None)}
    for size in batch_sizes:
        methods[f"baal, batches of {size}"] = make_baal_method(model, pool[: len(pool) // 4], size)
    compare(f"{factory.__name__.removeprefix('make_')}, a sample of {len(pool):,}", methods)
