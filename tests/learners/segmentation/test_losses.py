import pytest
import torch

from dal3d.learners.segmentation.losses import compute_lovasz_loss, compute_weighted_cross_entropy
from dal3d.metrics import Confusion


@pytest.fixture
def batch(device):
    generator = torch.Generator().manual_seed(0)
    logits = torch.randn(2, 5, 6, 7, generator=generator).to(device).requires_grad_()
    return logits, torch.randint(-1, 4, (2, 6, 7), generator=generator).to(device)


def test_cross_entropy_matches_torch(batch, device):
    weights = torch.tensor([0.5, 1, 2, 3, 4], device=device)
    expected = torch.nn.functional.cross_entropy(*batch, weights, ignore_index=-1)
    torch.testing.assert_close(compute_weighted_cross_entropy(*batch, weights), expected)


def test_lovasz_of_certain_predictions_is_one_minus_miou(batch):
    logits, labels = batch
    confusion = Confusion.of(labels[labels >= 0], logits.argmax(1)[labels >= 0], 5)
    assert compute_lovasz_loss(1e6 * logits, labels).item() == pytest.approx(
        1 - confusion.miou_present
    )


def test_ignored_labels_give_zero_loss_and_gradient(batch, device):
    logits, labels = batch[0], torch.full_like(batch[1], -1)
    loss = compute_lovasz_loss(logits, labels)
    loss = loss + compute_weighted_cross_entropy(logits, labels, torch.ones(5, device=device))
    loss.backward()
    assert loss == 0
    assert not logits.grad.any()
