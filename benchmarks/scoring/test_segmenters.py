"""`score_pool` on range images of 64 beams, with 20 classes and 20 passes. Nothing is frozen.

The slower peers have no per-call cost, and get a part of the pool.
"""

import torch
from torch import nn
from torch.nn.functional import conv2d

from benchmarks import peers
from benchmarks.scoring import salsanext
from benchmarks.scoring.helpers import (
    PASSES,
    build_model,
    copy_with_dropout,
    make_baal_method,
    make_batch_method,
    make_dal3d_method,
    make_images,
    make_masked_weights,
    make_plain_method,
)
from dal3d.learners.segmentation.salsanext import SalsaNext
from dal3d.learners.segmentation.squeezeseg import SqueezeSegV2


def make_hand_tuned_scorer(model):
    """Return a scorer that runs the trunk of `model` once and its head with masked weights."""
    weights, bias = make_masked_weights(model.head.weight), model.head.bias
    bald = peers.compiled(lambda logits: peers.bald(torch.stack(logits)).sum((1, 2)))

    def score_batch(batch):
        features = model.extract_features(batch)
        return bald([conv2d(features, weight, bias, padding=1) for weight in weights])

    return score_batch


def test_squeezeseg(compare, device):
    frame_count, batch_size = (256, 16) if device.type == "cuda" else (12, 1)
    model = build_model(device, SqueezeSegV2)
    pool = make_images(frame_count, 5, 64, 1024, device=device)
    methods = {
        "dal3d": make_dal3d_method(model, pool, batch_size),
        "1 plain pass": make_plain_method(model, pool, batch_size),
        "hand-tuned": make_batch_method(
            make_hand_tuned_scorer(model), pool[: frame_count // 4], batch_size
        ),
    }
    if device.type == "cuda":
        methods["pool in host memory"] = make_dal3d_method(model, pool.cpu(), batch_size)
    else:
        methods["baal"] = make_baal_method(model, pool[:1], batch_size)
    compare(f"SqueezeSegV2, 64 x 1024, a frame of {frame_count}, {device}", methods, 5)


def make_published_salsanext():
    model = SalsaNext()
    for module in model.modules():
        if isinstance(module, nn.LeakyReLU):
            module.inplace = False  # As published. In place, it would corrupt baal's cache.
    return model


def test_salsanext(compare, device):
    frame_count, batch_size, width = (32, 8, 1024) if device.type == "cuda" else (4, 1, 256)
    model = build_model(device, make_published_salsanext)
    pool = make_images(frame_count, 5, 64, width, device=device)
    peer, part = copy_with_dropout(model), pool[: frame_count // 2]

    def run_passes(image):
        """Run the passes without computing scores."""
        skips = salsanext.run_prefix(peer, image)
        for _ in range(PASSES):
            logits = salsanext.run_pass(peer, *skips)
        return logits

    methods = {
        "dal3d": make_dal3d_method(model, pool, batch_size),
        "prefix once, rest 20 times": make_plain_method(run_passes, part, batch_size),
    }
    if device.type == "cpu":
        methods["baal"] = make_baal_method(model, pool[:1], batch_size)
    compare(f"SalsaNext, 64 x {width}, a frame of {frame_count}, {device}", methods)
