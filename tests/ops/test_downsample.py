import math

import numpy as np
import pytest
import torch

from dal3d import ops
from tests.ops import clouds
from tests.ops.clouds import as_array, assert_equal, make_cloud


def check_against_reference(points, size, result=None):
    result = result or ops.voxel_downsample(points, size)
    centroids, inverse = clouds.compute_reference_centroids(as_array(points), size)
    assert_equal(result.inverse, inverse)
    assert_equal(result.points, centroids)
    return result


def test_downsample_known_values(backend):
    points = torch.tensor([[1.5, 0, 0, 1], [-0.5, 0, 0, 2], [1.25, 0.5, -0.0, 4], [0.5, 0, 0, 8]])
    result = ops.voxel_downsample(points.to(backend), 1)
    assert result.points.tolist() == [[1.375, 0.25, 0, 2.5], [-0.5, 0, 0, 2], [0.5, 0, 0, 8]]
    assert result.inverse.tolist() == [0, 1, 0, 2]


def test_downsample_point_and_column_counts(backend):
    for i, count in enumerate(clouds.COUNTS):
        for columns in (4, (3, 5, 6, 7, 8)[i % 5]):
            check_against_reference(make_cloud(count, columns).to(backend), 0.5)


@pytest.mark.parametrize("size", [0.01, (0.2, 0.3, 0.1), 1.5])
def test_downsample_sparse_and_dense_voxels(backend, size):
    check_against_reference(make_cloud(34_000).to(backend), size)


def test_downsample_real_scans(backend, sample_data):
    check_against_reference(clouds.load_real_scan(sample_data).to(backend), 0.1)
    # Of these points, 53,364 lie at the origin.
    check_against_reference(
        clouds.load_real_scan(sample_data, "ouster-rellis.bin").to(backend), 0.25
    )


def test_downsample_points_on_cell_edges(backend):
    size = (0.1, 0.16, 0.3)
    check_against_reference(
        clouds.make_edge_points((-5, -8, -15), size, (100, 100, 100)).to(backend), size
    )


def test_downsample_drops_non_finite_points(backend):
    result = check_against_reference(clouds.inject_non_finite(make_cloud(40)).to(backend), 0.5)
    assert (result.inverse < 0).tolist() == [True] * 9 + [False] * 31
    assert check_against_reference(
        torch.full((40, 4), math.nan, device=backend), 0.5
    ).points.shape == (0, 4)


def test_downsample_keeps_distant_voxels_distinct(backend):
    powers = 2.0 ** torch.arange(-4, 120)
    values = torch.cat([powers, powers.nextafter(powers * 2), powers.nextafter(powers / 2)])
    values = torch.cat([values, -values])
    points = torch.cat([values[:, None] * axis for axis in torch.eye(3)]).repeat(2, 1)
    check_against_reference(points.to(backend), 0.1)
    check_against_reference(points.to(backend), 1)


def test_downsample_handles_quotient_overflow(backend):
    largest = torch.finfo(torch.float32).max
    x = torch.tensor([largest, 3e38, -largest, 3e35, 0, largest, 3e38])
    points = torch.stack([x, -x, x * 0], 1).to(backend)
    result = ops.voxel_downsample(points, 0.001)
    assert result.inverse.tolist() == [0, 1, 2, 3, 4, 0, 1]
    assert torch.equal(result.points, points[:5])


@pytest.mark.parametrize("counts", [(300,), (0, 0), (0, 9000, 0, 1, 9000, 256, 0), (40,) * 33])
def test_downsample_batch_matches_single_scans(backend, counts):
    scans = [make_cloud(count).to(backend) for count in counts]
    batch = ops.voxel_downsample(scans, 0.5)
    for scan, points, inverse in zip(scans, batch.points, batch.inverse, strict=True):
        check_against_reference(scan, 0.5, ops.Centroids(points, inverse))


def test_downsample_float64_strided_and_unaligned_input(backend):
    for view in clouds.make_layout_variants(make_cloud(500, 6).to(backend)):
        check_against_reference(view, 0.5)


def test_downsample_accepts_numpy_arguments():
    points = make_cloud(100)
    check_against_reference(points, 0.5, ops.voxel_downsample(points.numpy(), np.float32(0.5)))
    check_against_reference(
        points, (0.5, 1, 2), ops.voxel_downsample(points.numpy(), np.array([0.5, 1, 2]))
    )


@pytest.mark.parametrize("size", [0, -0.1, math.nan, math.inf, 1e-40, (1, 1), (1, 1, 0), "1", None])
def test_invalid_size_raises(size):
    with pytest.raises(ValueError, match="size must be one length, or one for each of x, y, z"):
        ops.voxel_downsample(make_cloud(9), size)


def test_mismatched_columns_raise():
    with pytest.raises(ValueError, match=r"points\[0\] has 4 and points\[1\] has 5"):
        ops.voxel_downsample([make_cloud(9, 4), make_cloud(9, 5)], 0.1)
