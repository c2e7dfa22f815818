import pytest
import torch
from torch import nn

from dal3d.learners.folding import fold_batch_norm
from dal3d.learners.segmentation.salsanext import SalsaNext
from dal3d.learners.segmentation.squeezeseg import SqueezeSegV2, _max_pool_7x7


@pytest.mark.parametrize(
    ("network", "parameters", "sites"), [(SqueezeSegV2, 928_464, 1), (SalsaNext, 6_711_572, 13)]
)
def test_network_sizes_match_papers(network, parameters, sites):
    with torch.device("meta"):
        network = network()
    assert sum(p.numel() for p in network.parameters()) == parameters
    assert [m.p for m in network.modules() if isinstance(m, nn.Dropout2d)] == [0.2] * sites


@pytest.mark.parametrize("size", [(1, 1), (3, 8), (16, 33)])
@pytest.mark.parametrize("training", [False, True])
def test_max_pool_7x7_matches_torch(size, training, device):
    x = (torch.randn(2, 3, *size, device=device) - 5).requires_grad_(training)
    assert torch.equal(_max_pool_7x7(x), nn.functional.max_pool2d(x, 7, 1, 3))


@pytest.mark.parametrize("build", [SqueezeSegV2, lambda *sizes: SalsaNext(*sizes, channels=4)])
def test_layout_folding_and_inference_change_no_output(build, device):
    torch.manual_seed(0)
    network = build(4, 7).to(device)
    image = torch.randn(2, 4, 16, 32, device=device)
    network(3 * image + 1)  # Gives BatchNorm non-trivial running statistics.
    expected = network.eval()(image)
    assert expected.shape == (2, 7, 16, 32)

    folded = fold_batch_norm(network).to(memory_format=torch.channels_last)
    channels_last_image = image.contiguous(memory_format=torch.channels_last)
    with torch.inference_mode():
        logits = folded(channels_last_image)
    torch.testing.assert_close(logits, expected, atol=1e-4, rtol=1e-4)
    assert logits.is_contiguous(memory_format=torch.channels_last)
    assert torch.equal(channels_last_image, image)


def test_folding_removes_batch_norm_from_copy_only():
    network = SqueezeSegV2()
    assert not any(isinstance(m, nn.BatchNorm2d) for m in fold_batch_norm(network).modules())
    assert network.training
    assert any(isinstance(m, nn.BatchNorm2d) for m in network.modules())
