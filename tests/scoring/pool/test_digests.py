import pytest
import torch

from dal3d.scoring.pool.digests import compute_batch_digests, compute_input_digest
from tests.scoring.helpers import randn


@pytest.mark.parametrize(
    "batch", [randn(3, 4, 5).mT, randn(3).bfloat16(), randn(3, 2) > 0, torch.empty(3, 0)]
)
def test_batch_digests_equal_frame_digests(batch):
    expected = dict(zip((2, 5, 6), map(compute_input_digest, batch), strict=True))
    assert compute_batch_digests(batch, [2, 5, 6]) == expected
