import pytest
import torch

from dal3d import ops
from tests.ops.reference import assert_close


def compute_reference_aggregate(scores, labels, method, weights):
    valid = labels >= 0
    scores, labels = (scores.double() * weights[labels])[valid], labels[valid]
    if len(scores) == 0:
        return 0.0
    if method == "class_mean":
        return torch.stack([scores[labels == c].mean() for c in labels.unique()]).mean().item()
    return getattr(scores, method)().item()


@pytest.mark.parametrize("class_count", [1, 20, 5000])
def test_aggregate_matches_reference(backend, class_count):
    weights = torch.rand(class_count) * 5
    for count in (0, 1, 15, 16, 17, 31, 32, 33, 255, 256, 257, 8200):
        labels = torch.randint(-1, min(class_count, 30), (3, count), dtype=torch.int32)
        labels[1] = -1
        labels[2, ::3] = class_count - 1
        scores = torch.rand(3, count) * (labels >= 0)
        cells = ops.Cells(scores.to(backend), labels.to(backend), class_count)
        for method in ops.AGGREGATES:
            for argument, effective in ((None, torch.ones(class_count)), (weights, weights)):
                expected = [
                    compute_reference_aggregate(s, k, method, effective)
                    for s, k in zip(scores, labels, strict=True)
                ]
                assert_close(cells.aggregate(method, argument), torch.tensor(expected), 0, 1e-6)
        counts = [(row + 1).bincount(minlength=class_count + 1)[1:] for row in labels]
        assert torch.equal(cells.histogram().cpu(), torch.stack(counts).int())


def test_long_sum_keeps_precision(backend):
    scores = torch.full((1, 1_000_000), 0.1, device=backend)
    cells = ops.Cells(scores, torch.zeros_like(scores, dtype=torch.int32), 1)
    assert_close(cells.aggregate("sum"), scores.double().sum(1), 0, 1e-6)


def test_aggregate_handles_samples_and_empty_batches(backend):
    outputs = torch.randn(3, 5, 4, device=backend)
    for method in ops.AGGREGATES:
        assert torch.equal(ops.uncertainty(outputs, aggregate=method), ops.uncertainty(outputs))
        assert ops.uncertainty(outputs[:, :0], aggregate=method).shape == (0,)


def test_aggregate_ignores_out_of_range_labels(backend):
    labels = torch.tensor([[0, 2, 7, -5]], dtype=torch.int32, device=backend)
    cells = ops.Cells(torch.ones(1, 4, device=backend), labels, 2)
    assert cells.aggregate("sum", [3, 1]).tolist() == [3]
    assert cells.histogram().tolist() == [[1, 0]]


@pytest.mark.parametrize("weights", [[1, 2], [1, -1, 1], [1, float("nan"), 1]])
def test_invalid_class_weights_raise(weights):
    with pytest.raises(ValueError, match="class_weights must"):
        ops.uncertainty(torch.ones(2, 1, 3), aggregate="mean", class_weights=weights)
