"""SqueezeSegV2's head on simulated features: 64 channels to 20 classes, T = 20, p = 0.2."""

import pytest
import torch
from torch.nn.functional import conv2d

from benchmarks import peers
from dal3d import ops


@pytest.mark.parametrize(
    "implementation", ["dal3d", "20 convolutions", "1 wide convolution", "1 plain pass"]
)
@pytest.mark.parametrize("size", [3, 1])
def test_head(timed, device, size, implementation):
    torch.manual_seed(0)
    features = torch.randn(8 if device.type == "cuda" else 1, 64, 64, 1024, device=device)
    features = features.contiguous(memory_format=torch.channels_last)
    weight = torch.randn(20, 64, size, size, device=device) / (4 * size)
    keep = torch.rand(20, 64, device=device) >= 0.2
    head = ops.LinearHead(weight, None, keep, 1.25)
    # The peers fold each mask into the weights, which is cheaper than masking the features.
    masked = weight * keep[:, None, :, None, None] * 1.25
    bald = peers.compiled(peers.bald)

    def convolve(weight):
        return conv2d(features, weight, padding="same")

    implementations = {
        "dal3d": lambda: head.cells(features).scores,
        "20 convolutions": lambda: bald(torch.stack([convolve(w) for w in masked])),
        "1 wide convolution": lambda: bald(
            convolve(masked.flatten(0, 1)).unflatten(1, (20, 20)).transpose(0, 1)
        ),
        "1 plain pass": lambda: convolve(weight),
    }
    actual = timed(
        implementations[implementation], group=f"head {size}x{size}, {device}", device=device
    )
    if implementation != "1 plain pass":  # on a GPU the peers run in TF32
        torch.testing.assert_close(actual, implementations["dal3d"](), atol=1e-2, rtol=0)


@pytest.mark.parametrize("implementation", ["dal3d", "1 wide convolution"])
def test_anchor_head(timed, device, implementation):
    """PointPillars' class head: 384 channels to 6 anchors of 3 sigmoid classes."""
    torch.manual_seed(0)
    features = torch.randn(1, 248, 216, 384, device=device).movedim(3, 1)
    weight = torch.randn(18, 384, 1, 1, device=device) / 10
    keep = torch.rand(20, 384, device=device) >= 0.2
    head = ops.LinearHead(weight, None, keep, 1.25, anchor_count=6)
    masked = (weight * keep[:, None, :, None, None] * 1.25).flatten(0, 1)

    def run_dal3d():
        return head.cells(features, kind="sigmoid").scores

    def run_convolution():
        logits = conv2d(features, masked).unflatten(1, (20, 6, 3)).permute(1, 0, 3, 4, 5, 2)
        return ops.uncertainty(logits, kind="sigmoid")

    function = run_dal3d if implementation == "dal3d" else run_convolution
    actual = timed(function, group=f"anchor head, {device}", device=device)
    torch.testing.assert_close(actual, run_dal3d(), atol=1e-2, rtol=0)
