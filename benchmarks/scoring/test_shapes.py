"""`score_pool` at extreme settings: beams, classes, passes, batch size, layout and type."""

import pytest
import torch
from torch import nn

from benchmarks import peers
from benchmarks.scoring.helpers import (
    build_model,
    make_batch_method,
    make_dal3d_method,
    make_images,
    make_plain_method,
)
from dal3d.learners.segmentation.squeezeseg import SqueezeSegV2
from dal3d.scoring.torch_compat import has_cpu_bfloat16

# Beams, columns, classes, passes and batch size.
IMAGES = {
    "32 beams, 2 classes, T=100": (32, 1024, 2, 100, 1),
    "128 beams, 2 classes, T=2": (128, 1024, 2, 2, 1),
    "32 beams, 200 classes, T=2": (32, 1024, 200, 2, 1),
    "32 beams, 200 classes, T=20": (32, 256, 200, 20, 1),
    "batches of 32": (32, 64, 20, 20, 32),
    "channels first": (64, 512, 20, 20, 1),
    "bfloat16": (64, 1024, 20, 20, 1),
}


@pytest.mark.parametrize("case", IMAGES)
def test_segmenter(compare, device, case):
    beams, width, class_count, passes, batch_size = IMAGES[case]
    if case == "bfloat16" and device.type == "cpu" and not has_cpu_bfloat16():
        pytest.skip("needs bfloat16 instructions")
    batch_size *= 16 if device.type == "cuda" else 1
    model = build_model(device, lambda: SqueezeSegV2(class_count=class_count))
    pool = make_images(4 * batch_size, 5, beams, width, device=device)
    if case == "channels first":
        model, pool = model.to(memory_format=torch.contiguous_format), pool.contiguous()
    if case == "bfloat16":
        model, pool = model.bfloat16(), pool.bfloat16()
    methods = {
        "dal3d": make_dal3d_method(model, pool, batch_size, passes=passes),
        "1 plain pass": make_plain_method(model, pool, batch_size),
    }
    compare(f"SqueezeSegV2, {case}, a frame of {len(pool)}, {device}", methods)


@pytest.mark.parametrize("batch_size", [1, 64, None])
@pytest.mark.parametrize(("class_count", "passes"), [(2, 2), (2, 100), (200, 2), (200, 100)])
def test_tiny_classifier(compare, device, class_count, passes, batch_size):
    """Time the per-batch overhead. `batch_size=None` is dal3d's default, and 256 for the peer."""
    model = build_model(
        device,
        lambda: nn.Sequential(
            nn.Linear(64, 128), nn.ReLU(), nn.Dropout(), nn.Linear(128, class_count)
        ),
    )
    sample_count = 200 if batch_size == 1 else 2560 if class_count * passes > 1000 else 12_800
    pool = torch.randn(sample_count, 64, device=device)
    masks = 2.0 * (torch.rand(passes, 1, 128, device=device) < 0.5)
    trunk, head = model[:2], model[3]
    methods = {
        "dal3d": make_dal3d_method(model, pool, batch_size, passes=passes),
        "hand-tuned": make_batch_method(
            lambda batch: peers.bald(head(trunk(batch) * masks)), pool, batch_size or 256
        ),
    }
    case = f"{class_count} classes, T={passes}, batches of {batch_size}"
    compare(f"tiny classifier, {case}, a sample of {len(pool):,}, {device}", methods)
