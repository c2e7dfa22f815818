"""Results for float64 world coordinates must equal those for the same scan at the origin."""

import pytest
import torch

from dal3d import ops

ORIGIN = torch.tensor([456_780.0, 5_428_120.0, 0.0, 0.0], dtype=torch.float64)
BOUNDS = (0, 0, 0, 8, 8, 2)
WORLD_BOUNDS = (torch.tensor(BOUNDS) + ORIGIN[:3].repeat(2)).tolist()


@pytest.fixture
def local_points(device):
    """Return random points on `device`, none within a centimetre of a cell's edge."""
    cells = torch.randint(-5, 90, (5000, 4)) + 0.1 + 0.8 * torch.rand(5000, 4)
    points = 0.1 * cells.double()
    points[0, 0] = torch.nan
    return points.to(device)


def assert_close(actual, expected):
    torch.testing.assert_close(actual.double(), expected.double(), atol=1e-5, rtol=0)


def test_downsample_is_translation_invariant(local_points):
    origin, expected = ORIGIN.to(local_points.device), ops.voxel_downsample(local_points, 0.1)
    actual = ops.voxel_downsample(local_points + origin, 0.1)
    assert torch.equal(actual.inverse, expected.inverse)
    assert_close(actual.points - origin, expected.points)
    batch = ops.voxel_downsample([local_points, local_points + origin, local_points[:0]], 0.1)
    assert torch.equal(batch.points[0], expected.points)
    assert torch.equal(batch.points[1], actual.points)


def test_voxelize_is_translation_invariant(local_points):
    origin, expected = (
        ORIGIN.to(local_points.device),
        ops.voxelize(local_points, 0.4, BOUNDS, 3, 5000),
    )
    actual = ops.voxelize(local_points + origin, 0.4, WORLD_BOUNDS, 3, 5000)
    assert torch.equal(actual.coords, expected.coords)
    assert torch.equal(actual.counts, expected.counts)
    assert_close(actual.voxels, expected.voxels + origin * expected.voxels.any(2, keepdim=True))


@pytest.mark.parametrize("downsample", [None, 0.1])
def test_bev_is_translation_invariant(local_points, downsample):
    actual = ops.bev_encode(
        local_points + ORIGIN.to(local_points.device), WORLD_BOUNDS, downsample=downsample
    )
    assert_close(actual, ops.bev_encode(local_points, BOUNDS, downsample=downsample))
