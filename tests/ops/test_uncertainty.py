import math

import numpy as np
import pytest
import torch

from dal3d import ops
from tests.ops import reference
from tests.ops.reference import assert_close

INF, NAN = math.inf, math.nan


def as_kind(logits, kind):
    convert = {"probs": torch.softmax, "log_probs": torch.log_softmax}.get(kind)
    return convert(logits, 2) if convert else logits


def to_channels_last(outputs):
    return outputs.movedim(2, -1).contiguous().movedim(-1, 2)


def check_against_reference(outputs, score="bald", kind="logits"):
    actual = ops.uncertainty(outputs, score, kind=kind)
    # A sum over many sigmoids grows past where float32 resolves 1e-5.
    rtol = 1e-6 if kind == "sigmoid" else 0
    assert_close(actual, reference.compute_uncertainty(outputs, score, kind), rtol=rtol)
    assert not (actual < 0).any()


def test_uncertainty_known_values(backend):
    # Frame 0 has two confident passes that disagree; frame 1 has two uniform passes.
    probs = torch.tensor([[[1.0, 0], [0.5, 0.5]], [[0, 1], [0.5, 0.5]]], device=backend)
    expected = {
        "bald": [math.log(2), 0],
        "entropy": [math.log(2)] * 2,
        "margin": [1, 1],
        "variation_ratio": [0.5, 0],
    }
    for score, values in expected.items():
        assert_close(ops.uncertainty(probs, score, kind="probs"), torch.tensor(values), 1e-6)


@pytest.mark.parametrize("kind", ops.KINDS)
def test_uncertainty_scores_dtypes_and_layouts(backend, kind):
    outputs = as_kind(3 * torch.randn(5, 2, 20, 3, 48, device=backend), kind)
    for dtype in (torch.float32, torch.float16, torch.bfloat16):
        for score in ops.SCORES:
            check_against_reference(outputs.to(dtype), score, kind)
            check_against_reference(to_channels_last(outputs.to(dtype)), score, kind)


def test_uncertainty_vector_tail_lengths(backend):
    for cell_count in (
        0,
        1,
        3,
        4,
        5,
        7,
        8,
        9,
        15,
        16,
        17,
        18,
        19,
        31,
        32,
        33,
        127,
        128,
        129,
        132,
        1031,
    ):
        for class_count in (2, 5):
            outputs = 3 * torch.randn(3, 2, class_count, cell_count, device=backend)
            check_against_reference(outputs)
            check_against_reference(to_channels_last(outputs))
            check_against_reference(to_channels_last(outputs.half()))


@pytest.mark.parametrize("kind", ["logits", "probs", "sigmoid"])
def test_uncertainty_class_counts(backend, kind):
    for class_count in (1, 2, 3, 4, 5, 12, 13, 19, 21, 32, 33, 64, 65, 200, 1024, 1025):
        outputs = 3 * torch.randn(3, 1, class_count, 24 if class_count < 200 else 8, device=backend)
        outputs = as_kind(outputs, kind)
        for score in ("bald", "margin"):
            check_against_reference(outputs, score, kind)
        for score in ("bald", "variation_ratio"):
            check_against_reference(to_channels_last(outputs), score, kind)


@pytest.mark.parametrize("pass_count", [1, 2, 21, 1000])
def test_uncertainty_pass_counts(backend, pass_count):
    outputs = torch.randn(1, 1, 4, 20) * 4 + torch.randn(pass_count, 1, 4, 20)
    for kind in ("logits", "sigmoid"):
        check_against_reference(outputs.to(backend), "bald", kind)


def test_identical_passes_have_zero_bald(backend):
    outputs = (3 * torch.randn(1, 1, 20, 256, device=backend)).expand(500, -1, -1, -1)
    assert ops.uncertainty(outputs).max() < 1e-5


def test_entropy_keeps_many_small_terms(backend):
    outputs = torch.full((2, 3, 20_000), -17.5, device=backend)
    outputs[..., 0] = 0
    check_against_reference(outputs, "entropy")


def test_uncertainty_samples_and_strided_input(backend):
    base = 3 * torch.randn(4, 37, 10, 6, 8, device=backend)
    views = [
        base[..., 0, 0].contiguous(),
        base[..., 0, 0],
        base[:, :0],
        base[::2, :3, 1::2],
        base[:, :3, :, 1:5, 2:7],
        base[:, :3].transpose(3, 4),
        base[:, :3, :, :1, :1].expand(-1, -1, -1, 5, 8),
        to_channels_last(base)[:, :3, :8],
        to_channels_last(base)[:, :3, 7:],
        base.flatten()[1:481].view(4, 1, 10, 12),
        base[:, :3].transpose(0, 1),
    ]
    for view in views:
        check_against_reference(view)


@pytest.mark.parametrize("kind", ["logits", "sigmoid"])
def test_uncertainty_extreme_logits(backend, kind):
    outputs = 3 * torch.randn(6, 1, 7, 64, device=backend)
    outputs[..., :16] += 1e4
    outputs[..., 16:32] -= 1e4
    outputs[..., 32:48] = outputs[..., 32:48].sign() * 1e4
    outputs[:, :, 1:, 48:][outputs[:, :, 1:, 48:] < 0] = -INF
    for score in ("bald", "entropy", "margin"):
        check_against_reference(outputs, score, kind)
        check_against_reference(outputs.half(), score, kind)


@pytest.mark.parametrize("logit", [-17, 17, -9])
def test_confident_sigmoids_accumulate_no_bias(backend, logit):
    outputs = logit + 0.3 * torch.randn(10, 1, 1203, 8, device=backend)
    check_against_reference(outputs, "entropy", "sigmoid")
    check_against_reference(outputs, "bald", "sigmoid")


def test_unnormalised_probabilities_score_nan(backend):
    probs = torch.tensor([[[0.0, 0, 0], [0.9, 0.9, 0.9], [0.2, 0.3, 0.5]]], device=backend)
    for score in ops.SCORES:
        assert ops.uncertainty(probs, score, kind="probs").isnan().tolist() == [True, True, False]


def test_uncertainty_zero_probabilities(backend):
    probs = torch.rand(6, 1, 7, 40, device=backend).sub(0.6).relu()
    probs[:, :, 0] += 1e-3
    probs /= probs.sum(2, keepdim=True)
    for score in ops.SCORES:
        check_against_reference(probs, score, "probs")
        check_against_reference(probs.log(), score, "log_probs")


@pytest.mark.parametrize(
    ("kind", "invalid_value"),
    [("logits", NAN), ("logits", INF), ("sigmoid", NAN), *(("probs", x) for x in (NAN, -0.1, 3))],
)
def test_invalid_input_scores_nan(backend, kind, invalid_value):
    outputs = as_kind(torch.randn(3, 2, 5, 20, device=backend), kind)
    for cell in range(15):  # each pass and class in turn
        outputs[cell // 5, 1, cell % 5, cell] = invalid_value
    is_invalid = torch.zeros(2, 20, dtype=torch.bool, device=backend)
    is_invalid[1, :15] = True
    for score in ops.SCORES:
        for dtype in (torch.float32, torch.float16):
            cells = ops.score_cells(outputs.to(dtype), score, kind=kind)
            assert torch.equal(cells.scores.isnan(), is_invalid)
        for method in ops.AGGREGATES:
            assert cells.aggregate(method).isnan().tolist() == [False, True]
        assert ops.uncertainty(outputs, score, kind=kind, mask=~is_invalid).isfinite().all()


def test_all_negative_infinity_logits_score_nan(backend):
    outputs = torch.full((2, 1, 3), -INF, device=backend)
    assert all(ops.uncertainty(outputs, score).isnan().all() for score in ops.SCORES)


@pytest.mark.parametrize("kind", ["logits", "sigmoid"])
def test_uncertainty_labels_and_mask(backend, kind):
    outputs = 2 * torch.randn(4, 2, 40, 5, 7, device=backend)
    mask = torch.rand(2, 5, 7, device=backend) < 0.7
    cells = ops.score_cells(outputs, kind=kind, mask=mask)
    probs = outputs.sigmoid() if kind == "sigmoid" else outputs.softmax(2)
    assert torch.equal(cells.labels, probs.mean(0).argmax(1).int().where(mask, -1))
    assert torch.equal(cells.scores, ops.uncertainty(outputs, kind=kind) * mask)


@pytest.mark.parametrize("shape", [(2, 20, 4, 33), (37, 3), (2, 70, 5), (1, 1030, 3)])
def test_pass_stream_matches_single_call(backend, shape):
    outputs = 3 * torch.randn(6, *shape, device=backend)
    for kind, score in [("logits", "bald"), ("sigmoid", "bald"), ("logits", "variation_ratio")]:
        stream = ops.PassStream(score, kind=kind)
        stream.add(outputs[:1])
        stream.add(to_channels_last(outputs[1:4]))
        assert torch.equal(stream.cells().scores, ops.uncertainty(outputs[:4], score, kind=kind))
        stream.add(outputs[4:])
        full = ops.score_cells(outputs, score, kind=kind)
        assert torch.equal(stream.cells().scores, full.scores)
        assert torch.equal(stream.cells().labels, full.labels)


def test_score_independent_of_cell_index(backend):
    outputs = 3 * torch.randn(4, 1, 20, 300, device=backend)
    order = torch.randperm(300, device=backend)
    assert torch.equal(ops.uncertainty(outputs)[:, order], ops.uncertainty(outputs[..., order]))


def test_uncertainty_numpy_layouts():
    outputs = np.random.default_rng(0).normal(size=(3, 2, 5, 9))
    expected = reference.compute_uncertainty(torch.from_numpy(outputs), "bald")
    read_only = outputs.astype(np.float32)
    read_only.flags.writeable = False
    for array in (
        outputs,
        read_only,
        outputs.astype(">f4"),
        outputs[::-1],
        np.asfortranarray(outputs),
    ):
        assert_close(ops.uncertainty(array), expected)


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"outputs": torch.ones(4, 3)}, ValueError, r"\[T, B, C, \*cells\].*got \[4, 3\]"),
        ({"outputs": torch.ones(0, 2, 3)}, ValueError, "T >= 1"),
        ({"outputs": torch.ones(2, 2, 0)}, ValueError, "1 <= C"),
        ({"outputs": torch.ones(2, 2, 3).long()}, TypeError, "floating-point.*int64"),
        ({"outputs": [torch.ones(2, 3)]}, TypeError, "got list"),
        ({"outputs": torch.ones(2, 2, 3, device="meta")}, ValueError, "got meta"),
        ({"score": "BALD"}, ValueError, "no score 'BALD'; did you mean 'bald'"),
        ({"kind": "softmax"}, ValueError, "no kind 'softmax'.* are logits"),
        ({"aggregate": "median"}, ValueError, "no aggregate 'median'.* are sum"),
        ({"mask": torch.ones(2, 4)}, TypeError, "boolean"),
        ({"mask": torch.ones(4, dtype=torch.bool)}, ValueError, r"\[2, 4\], got \[4\]"),
        ({"class_weights": [1, 2, 3]}, ValueError, "also pass aggregate"),
    ],
)
def test_invalid_arguments_raise(arguments, error, message):
    with pytest.raises(error, match=message):
        ops.uncertainty(**{"outputs": torch.ones(2, 2, 3, 4), **arguments})


def test_pass_stream_rejects_mismatched_shapes():
    stream = ops.PassStream()
    with pytest.raises(ValueError, match="no passes"):
        stream.cells()
    stream.add(torch.ones(1, 2, 3, 4))
    with pytest.raises(ValueError, match=r"\[2, 3, 4\].*got \[2, 3, 5\]"):
        stream.add(torch.ones(1, 2, 3, 5))


def test_nan_hiding_maximum_causes_no_integer_overflow(backend):
    """Check under UBSan, with the NaN and the maximum logit in every pair of classes."""
    outputs = torch.zeros(1, 25, 5)
    for cell in range(25):
        outputs[0, cell, cell // 5], outputs[0, cell, cell % 5] = 133, torch.nan
    assert ops.uncertainty(outputs.to(backend)).isnan().all()
