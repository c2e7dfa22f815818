import math

import pytest
import torch
from torch.nn.functional import conv2d

from dal3d import ops
from tests.ops import reference
from tests.ops.reference import assert_close


def compute_reference_logits(features, weight, bias, keep, scale):
    """Apply dropout and the layer to `features` once per row of `keep`, in float64."""
    features, weight, bias = (x.double().cpu() for x in (features, weight, bias))
    pass_logits = []
    for kept in keep:
        dropped = (features.movedim(1, -1) * kept * scale).movedim(-1, 1)
        if weight.dim() == 4:
            pass_logits.append(conv2d(dropped, weight, bias, padding="same"))
        else:
            pass_logits.append((dropped.movedim(1, -1) @ weight.T + bias).movedim(-1, 1))
    return torch.stack(pass_logits)


def make_layer(device, channel_count, class_count, size, pass_count=5, p=0.2):
    filters = (size, size) if size else ()
    weight = (
        2
        * torch.randn(class_count, channel_count, *filters)
        / math.sqrt(channel_count * max(size, 1) ** 2)
    )
    keep = torch.rand(pass_count, channel_count) >= p
    return weight.to(device), torch.randn(class_count, device=device), keep, 1 / (1 - p)


def check_against_reference(features, class_count, size, score="bald", kind="logits", **dropout):
    parameters = make_layer(features.device, features.shape[1], class_count, size, **dropout)
    actual = ops.LinearHead(*parameters).cells(features, score, kind=kind).scores
    expected = reference.compute_uncertainty(
        compute_reference_logits(features, *parameters), score, kind
    )
    assert_close(actual, expected, rtol=1e-5 if kind == "sigmoid" else 0)


@pytest.mark.parametrize("kind", ["logits", "sigmoid"])
def test_head_scores_dtypes_and_layouts(backend, kind):
    features = torch.randn(2, 16, 3, 40, device=backend)
    for score in ops.SCORES:
        check_against_reference(features, 20, 3, score, kind)
    for dtype in (torch.float32, torch.float16, torch.bfloat16):
        check_against_reference(
            features.to(dtype, memory_format=torch.channels_last), 20, 3, kind=kind
        )


def test_head_image_sizes(backend):
    widths = (1, 2, 7, 8, 9, 15, 16, 17, 31, 32, 33, 34, 127, 128, 129)
    for height, width in [*((2, w) for w in widths), (1, 5), (31, 3), (33, 3), (65, 2)]:
        features = torch.randn(2, 5, height, width, device=backend)
        check_against_reference(features, 3, 3)
        check_against_reference(features.contiguous(memory_format=torch.channels_last), 9, 3)
    check_against_reference(features[:0], 3, 3)


@pytest.mark.parametrize("size", [1, 3])
def test_head_class_channel_and_pass_counts(backend, size):
    for class_count in (1, 2, 4, 5, 8, 9, 32, 33, 65, 129, 256):
        check_against_reference(torch.randn(1, 6, 2, 9, device=backend), class_count, size)
    for channel_count in (1, 3, 64, 300):
        check_against_reference(torch.randn(1, channel_count, 2, 9, device=backend), 5, size)
    for pass_count, p in ((1, 0.2), (19, 0.5), (20, 0.9), (21, 0.0), (47, 0.3)):
        check_against_reference(
            torch.randn(1, 12, 2, 9, device=backend), 5, size, pass_count=pass_count, p=p
        )


def test_head_linear_layer_over_samples_and_points(backend):
    base = torch.randn(3, 37, 8, device=backend)
    for features in (base[0], base.transpose(1, 2), base, base[:, ::2, 1:], base[:, :, :0]):
        check_against_reference(features, 5, 0)


def test_head_mask_labels_and_nan(backend):
    features = torch.randn(2, 8, 4, 20, device=backend)
    parameters = make_layer(backend, 8, 6, 3, p=0.7)
    parameters[2][:, 3] = False  # dropout multiplies, so a NaN spreads even from a dropped channel
    features[1, 3, 0, 5] = math.nan
    mask = torch.rand(2, 4, 20) < 0.8
    cells = ops.LinearHead(*parameters).cells(features, mask=mask)
    expected = ops.score_cells(
        compute_reference_logits(features, *parameters).to(backend), mask=mask
    )
    assert expected.scores.isnan().any()
    assert_close(cells.scores, expected.scores)
    assert torch.equal(cells.labels, expected.labels)


@pytest.mark.parametrize("kind", ["logits", "sigmoid"])
def test_head_scores_each_anchor(backend, kind):
    for anchor_count, class_count, size in (
        (6, 3, 1),
        (1, 20, 3),
        (2, 9, 3),
        (64, 4, 1),
        (3, 1, 1),
    ):
        features = torch.randn(2, 7, 2, 19, device=backend)
        features[1, 2, 0, 18] = math.nan
        parameters = make_layer(backend, 7, anchor_count * class_count, size, pass_count=3)
        mask = torch.rand(2, 2, 19, anchor_count) < 0.8
        probabilities = torch.empty(2, 2, 19, anchor_count * class_count, device=backend)
        cells = ops.LinearHead(*parameters, anchor_count).cells(
            features, kind=kind, mask=mask, probabilities=probabilities
        )
        logits = compute_reference_logits(features, *parameters)
        logits = logits.unflatten(2, (anchor_count, class_count)).movedim(2, -1)
        expected = reference.compute_uncertainty(logits, "bald", kind).where(mask, 0)
        assert cells.class_count == class_count
        assert_close(cells.scores, expected, rtol=1e-5)
        mean = (logits.sigmoid() if kind == "sigmoid" else logits.softmax(2)).mean(0).movedim(1, -1)
        assert_close(probabilities, mean.flatten(3))
        assert torch.equal(cells.labels.cpu(), mean.argmax(-1).where(mask, -1))


def test_invalid_arguments_raise():
    weight, bias, keep, scale = make_layer("cpu", 8, 6, 3)
    assert not ops.LinearHead.supports_weight(torch.ones(6, 8, 5, 5))
    with pytest.raises(ValueError, match=r"got \[257, 8\]"):
        ops.LinearHead(torch.ones(257, 8), None, keep, scale)
    with pytest.raises(ValueError, match="anchor_count must divide weight's 6"):
        ops.LinearHead(weight, bias, keep, scale, 4)
    head, features = ops.LinearHead(weight, bias, keep, scale), torch.ones(1, 8, 2, 2)
    with pytest.raises(ValueError, match=r"probabilities must be .* \[1, 2, 2, 6\]"):
        head.cells(features, probabilities=torch.empty(1, 6, 2, 2))
    with pytest.raises(ValueError, match="computes no probabilities"):
        head.cells(features, "variation_ratio", probabilities=torch.empty(1, 2, 2, 6))
    with pytest.raises(ValueError, match=r"bias must be \[6\]"):
        ops.LinearHead(weight, bias[1:], keep, scale)
    with pytest.raises(ValueError, match=r"keep must be boolean \[T, 8\]"):
        ops.LinearHead(weight, bias, keep.T, scale)
    with pytest.raises(ValueError, match=r"features must be \[B, 8, H, W\]"):
        ops.LinearHead(weight, None, keep, scale).cells(torch.ones(1, 8, 4))
