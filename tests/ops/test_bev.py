import math

import numpy as np
import pytest
import torch

from dal3d import ops
from tests.ops import clouds
from tests.ops.clouds import as_array, assert_equal, make_cloud

SMALL = (-2, -1, -1, 1.3, 1.1, 2)
KITTI = (0, -40, -2.5, 70.4, 40, 1)


def compute_reference_bev(points, bounds, resolution=0.1, slices=5, downsample=None):
    low, high = np.float32(bounds[:3]), np.float32(bounds[3:])
    points = points[((points[:, :3] >= low) & (points[:, :3] < high)).all(1)]
    if downsample:
        points, _ = clouds.compute_reference_centroids(points, downsample)
    size = np.float32([*np.broadcast_to(resolution, 2), (bounds[5] - bounds[2]) / slices])
    shape = np.round((high - low) / size).astype(int)
    cells = np.minimum(((points[:, :3] - low) / size).astype(int), shape - 1)
    maps = np.zeros((slices + 2, *shape[:2]), np.float32)
    counts, max_z = np.zeros(shape[:2]), np.full(shape[:2], -np.inf)
    for (x, y, k), point in zip(cells.tolist(), points, strict=True):
        maps[k, x, y] = max(maps[k, x, y], point[2] - low[2])
        counts[x, y] += 1
        if point[2] > max_z[x, y]:
            max_z[x, y], maps[-1, x, y] = point[2], point[3] if len(point) > 3 else 0
    maps[-2] = np.minimum(1, np.log(counts + 1) / np.log(64))
    return maps


def check_against_reference(points, *settings, **options):
    maps = ops.bev_encode(points, *settings, **options)
    assert_equal(maps, compute_reference_bev(as_array(points), *settings, **options))
    return maps


def test_bev_known_values(backend):
    points = torch.tensor([[1.5, 0, -0.5, 7], [1, 0.5, 0.75, 8], [1, 0, 0.25, 9], [2, 0, 0, 1]])
    maps = ops.bev_encode(points.to(backend), (0, 0, -1, 2, 3, 1), 1, 2)
    assert maps.shape == (4, 2, 3)
    assert maps[:, 1, 0].tolist() == pytest.approx([0.5, 1.75, 1 / 3, 8])
    assert maps.count_nonzero() == 4


@pytest.mark.parametrize("downsample", [None, 0.3])
def test_bev_point_and_column_counts(backend, downsample):
    for i, count in enumerate(clouds.COUNTS):
        check_against_reference(
            make_cloud(count, (4, 3, 5, 8)[i % 4]).to(backend), SMALL, downsample=downsample
        )


@pytest.mark.parametrize(("resolution", "slices"), [(0.01, 1), (0.02, 3), ((0.3, 0.7), 36)])
def test_bev_sparse_and_saturated_cells(backend, resolution, slices):
    check_against_reference(make_cloud(20_000).to(backend), SMALL, resolution, slices)


@pytest.mark.parametrize("downsample", [None, 0.1])
def test_bev_real_scan(backend, sample_data, downsample):
    maps = check_against_reference(
        clouds.load_real_scan(sample_data).to(backend), KITTI, downsample=downsample
    )
    assert maps.shape == (7, 704, 800)


def test_bev_points_on_cell_edges(backend):
    points = clouds.make_edge_points(KITTI[:3], (0.1, 0.1, 0.7), (704, 800, 5))
    check_against_reference(points.to(backend), KITTI)


def test_bev_last_cell_includes_remainder(backend):
    points = torch.tensor([[2.3, 0, 0, 1], [2.4, 0, 0.5, 2]], device=backend)
    assert check_against_reference(points, (0, 0, 0, 2.4, 1, 1), 1)[-1].tolist() == [[0], [1]]


def test_bev_density_saturates_and_ties_keep_first_intensity(backend):
    for count in (62, 63, 64, 256, 20_000):
        points = torch.zeros(count, 4)
        points[0, 2], points[:, 3] = -0.0, torch.arange(count) + 5
        maps = check_against_reference(points.to(backend), (0, 0, 0, 1, 1, 1), 1, 1)
        assert (maps[1].item() == 1, maps[2].item()) == (count >= 63, 5)


def test_bev_ranks_by_z_when_heights_round_equal(backend):
    points = torch.tensor([[0, 0, -1e-9, 1], [0, 0, 2e-9, 2], [0, 0, 1e-9, 3]], device=backend)
    assert check_against_reference(points, SMALL)[-1].max() == 2


@pytest.mark.parametrize("downsample", [None, 0.1])
def test_bev_drops_non_finite_and_out_of_bounds_points(backend, downsample):
    points = clouds.inject_non_finite(make_cloud(40))
    points[10:13, :3] = torch.tensor([3e38, -3e38, 2.0**31]).diag()
    check_against_reference(points.to(backend), SMALL, downsample=downsample)
    assert not check_against_reference(points.to(backend) + 99, SMALL, downsample=downsample).any()


@pytest.mark.parametrize("downsample", [None, 0.2])
@pytest.mark.parametrize("counts", [(300,), (0, 0), (0, 9000, 0, 1, 9000, 256)])
def test_bev_batch_matches_single_scans(backend, counts, downsample):
    scans = [make_cloud(count, 3 + i % 3).to(backend) for i, count in enumerate(counts)]
    expected = [
        compute_reference_bev(as_array(scan), SMALL, downsample=downsample) for scan in scans
    ]
    assert_equal(ops.bev_encode(scans, SMALL, downsample=downsample), np.stack(expected))


def test_bev_float64_strided_and_unaligned_input(backend):
    for view in clouds.make_layout_variants(make_cloud(500, 6).to(backend)):
        check_against_reference(view, SMALL)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"resolution": 0}, "resolution must be one length, or one for each of x, y,"),
        ({"resolution": math.nan}, "resolution"),
        ({"resolution": 1e-4}, "got 704,000 x 800,000, which would take 14,686.6 GiB"),
        ({"slices": 8_000_000}, r"\[1, 8000002, 704, 800\] would take 16,784.7 GiB"),
        ({"slices": 0}, "slices must be an integer"),
        ({"downsample": -1}, "downsample must be one length"),
        ({"downsample": True}, "downsample must be one length"),
        ({"bounds": (0, 70.4, -40, 40, -3, 1)}, "bounds must be"),
        ({"bounds": (0, 0, 100, 1, 1, 100 + 1e-9)}, "cells along each axis"),
    ],
)
def test_invalid_arguments_raise(device, arguments, message):
    with pytest.raises(ValueError, match=message):
        ops.bev_encode(make_cloud(9).to(device), **{"bounds": KITTI} | arguments)
