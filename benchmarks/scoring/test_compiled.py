"""`score_pool` on compiled models, beside the compiled torch that an expert would write.

The peer freezes its weights, is channels-last, runs what precedes the first dropout once, and
compiles its reduction. All methods of a group have one precision. Compilation is not timed.
"""

from functools import partial

import pytest
import torch
from torch.nn.functional import conv2d

import dal3d
from benchmarks import peers
from benchmarks.scoring import salsanext
from benchmarks.scoring.helpers import (
    PASSES,
    build_model,
    copy_with_dropout,
    make_batch_method,
    make_dal3d_method,
    make_images,
    make_masked_weights,
    make_plain_method,
)
from benchmarks.scoring.pointpillars import PointPillarsDense, set_object_fraction
from benchmarks.timing import Method
from dal3d.data import open_dataset
from dal3d.learners import load_checkpoint, make_learner, save_checkpoint, train
from dal3d.learners.folding import fold_batch_norm
from dal3d.learners.segmentation.squeezeseg import SqueezeSegV2
from dal3d.scoring import FrameMetadata
from dal3d.scoring.torch_compat import has_cpu_bfloat16


@pytest.fixture(params=["float32", "bfloat16"])
def dtype(request, device):
    if request.param == "bfloat16" and device.type == "cpu" and not has_cpu_bfloat16():
        pytest.skip("needs bfloat16 instructions")
    return getattr(torch, request.param)


def make_squeezeseg_peer(model):
    trunk, weights = (
        peers.compile_frozen(model.extract_features),
        make_masked_weights(model.head.weight),
    )
    bald = peers.compile_frozen(lambda logits: peers.bald(torch.stack(logits)).sum((1, 2)))

    def score_batch(batch):
        features = trunk(batch)
        return bald([conv2d(features, weight, model.head.bias, padding=1) for weight in weights])

    return score_batch


def make_pointpillars_peer(model):
    """Return a scorer that also averages the boxes, but runs no NMS."""
    trunk, heads = peers.compile_frozen(model.extract_features), (model.classify, model.regress)
    weights = make_masked_weights(torch.cat([head.weight for head in heads]))
    bias, logit_count = torch.cat([head.bias for head in heads]), model.classify.out_channels

    @peers.compile_frozen
    def reduce_passes(outputs):
        passes = torch.stack(outputs).float()
        scores = peers.sigmoid_bald(passes[:, :, :logit_count]).sum((1, 2))
        return scores, passes[:, :, logit_count:].mean(0)

    def score_batch(batch):
        features = trunk(batch)
        return reduce_passes([conv2d(features, weight, bias) for weight in weights])[0]

    return score_batch


def make_salsanext_peer(model):
    model = copy_with_dropout(model)
    run_prefix = peers.compile_frozen(lambda image: salsanext.run_prefix(model, image))
    run_pass = peers.compile_frozen(lambda *skips: salsanext.run_pass(model, *skips))
    bald = peers.compile_frozen(lambda logits: peers.bald(torch.stack(logits)).sum((1, 2)))

    def score_batch(batch):
        skips = run_prefix(batch)
        return bald([run_pass(*skips) for _ in range(PASSES)])

    return score_batch


def make_methods(model, pool, batch_size, make_peer):
    """Return the methods for `model`. Those without a per-call cost get a part of `pool`."""
    torch.compiler.reset()
    compiled, part = torch.compile(model), pool[: len(pool) // 4]
    scores = dal3d.score_pool(compiled, part, batch_size=batch_size, progress=False)
    assert "(compiled)" in scores.plan
    trunk = peers.compile_frozen(model.extract_features)
    return {
        "dal3d": make_dal3d_method(compiled, pool, batch_size),
        "compiled trunk": make_plain_method(trunk, part, batch_size),
        "peer": make_batch_method(make_peer(model), part, batch_size),
    }


def test_squeezeseg(compare, device, dtype):
    frame_count, batch_size = (512, 16) if device.type == "cuda" else (24, 1)
    model = build_model(device, SqueezeSegV2).to(dtype)
    pool = make_images(frame_count, 5, 64, 1024, device=device).to(dtype)
    methods = make_methods(model, pool, batch_size, make_squeezeseg_peer)
    compare(f"compiled SqueezeSegV2, a frame of {frame_count}, {dtype}, {device}", methods)


def test_pointpillars(compare, device, dtype):
    frame_count, batch_size = (128, 4) if device.type == "cuda" else (12, 1)
    model = build_model(device, PointPillarsDense)
    frame = make_images(1, 64, 496, 432, device=device)
    set_object_fraction(model, frame, 0.002)
    pool = frame.to(dtype).expand(frame_count, -1, -1, -1)
    pool = pool.contiguous(memory_format=torch.channels_last)
    methods = make_methods(model.to(dtype), pool, batch_size, make_pointpillars_peer)
    compare(f"compiled PointPillars, a frame of {frame_count}, {dtype}, {device}", methods)


@pytest.fixture
def trained_salsanext(sample_data, cache):
    """Weights decide how many frames get all passes. They train once, for some minutes."""
    path = cache.mkdir("models") / "salsanext.safetensors"
    if not path.exists():
        learner = make_learner("salsanext", width=256, steps=700)
        save_checkpoint(train(learner, open_dataset(sample_data / "semantic-kitti")), path)
    return load_checkpoint(path, "cpu")


def test_salsanext_budget(compare, benchmark, sample_data, trained_salsanext):
    """Score the front 90 degrees of 532 real scans with a budget of 5%. dal3d is not compiled."""
    frames = [f for name in ("kitti-object", "kitti-raw") for f in open_dataset(sample_data / name)]
    images = torch.stack([trained_salsanext.learner.input(frame)[..., 96:160] for frame in frames])
    images = images.contiguous(memory_format=torch.channels_last)
    network = fold_batch_norm(trained_salsanext.network).to(memory_format=torch.channels_last)
    metadata = vars(FrameMetadata.from_frames(frames, skip=True))
    metadata["ids"] = [frame.id for frame in frames]

    def score(frame_count, **options):
        options |= {k: None if v is None else v[:frame_count] for k, v in metadata.items()}
        options |= {"read": trained_salsanext.learner.read, "batch_size": 16, "progress": False}
        return dal3d.score_pool(network, images[:frame_count], seed=11, **options)

    def score_with_budget():
        pass_counts = score(len(frames), budget=27, select=dal3d.select).pass_counts
        benchmark.extra_info["share with all passes"] = (
            (pass_counts == PASSES).float().mean().item()
        )

    torch.compiler.reset()
    normalize, backbone = network.children()  # The peer gets normalised inputs.
    peer_inputs = normalize(images[:96]).contiguous(memory_format=torch.channels_last)
    methods = {
        "dal3d with a budget": Method(
            score_with_budget, len(frames), warm_up=lambda: dal3d.select(score(16), 2)
        ),
        "dal3d without": Method(partial(score, 96), 96),
        "peer": make_batch_method(make_salsanext_peer(backbone), peer_inputs, 16),
    }
    compare("small SalsaNext, a frame", methods, warm_up=False)
