import math
import sys

import numpy as np
import pytest
import torch

from dal3d import ops
from tests.ops import clouds
from tests.ops.clouds import as_array, assert_equal, make_cloud

SMALL = (0.5, 0.25, 1.0), (-2, -1, -1, 1, 1, 2)
SECOND = (0.05, 0.05, 0.1), (0, -40, -3, 70.4, 40, 1)
PILLARS = (0.16, 0.16, 4), (0, -39.68, -3, 69.12, 39.68, 1)


def compute_reference_voxels(points, size, bounds, max_points, max_voxels):
    size, low, high = np.float32(size), np.float32(bounds[:3]), np.float32(bounds[3:])
    with np.errstate(over="ignore"):
        cells = np.floor((points[:, :3] - low) / size)
    valid = ((cells >= 0) & (cells < np.floor(np.float64((high - low) / size) + 0.5))).all(1)
    inverse = clouds.compute_reference_inverse(cells, valid, max_voxels)
    count = inverse.max(initial=-1) + 1
    voxels = np.zeros((count, max_points, points.shape[1]), np.float32)
    coords, counts = np.zeros((count, 3), np.int32), np.zeros(count, np.int32)
    for i in np.flatnonzero(inverse >= 0):
        voxel = inverse[i]
        if counts[voxel] < max_points:
            voxels[voxel, counts[voxel]], coords[voxel] = points[i], cells[i, ::-1]
            counts[voxel] += 1
    return voxels, coords, counts, inverse


def get_fields(result):
    return result.voxels, result.coords, result.counts, result.inverse


def check_against_reference(points, *settings, actual=None):
    actual = actual or get_fields(ops.voxelize(points, *settings))
    for field, expected in zip(
        actual, compute_reference_voxels(as_array(points), *settings), strict=True
    ):
        assert_equal(field, expected)
    return ops.Voxels(*actual, None)


def test_voxelize_fills_existing_voxels_after_limit(backend):
    points = torch.tensor([[2.5, 1, 0], [9, 0, 0], [0, 0, 0], [1, 0, 0], [2, 1, 0], [2.25, 1, 0]])
    result = ops.voxelize(points.to(backend), 1, (0, 0, 0, 3, 2, 1), 2, 2)
    assert result.voxels.tolist() == [[[2.5, 1, 0], [2, 1, 0]], [[0, 0, 0], [0, 0, 0]]]
    assert result.coords.tolist() == [[0, 1, 2], [0, 0, 0]]
    assert result.counts.tolist() == [2, 1]
    assert result.inverse.tolist() == [0, -1, 1, -1, 0, 0]
    assert result.shape == (1, 2, 3)


def test_voxelize_point_and_column_counts(backend):
    for i, count in enumerate(clouds.COUNTS):
        for columns in (4, (3, 5, 6, 7, 8)[i % 5]):
            check_against_reference(make_cloud(count, columns).to(backend), *SMALL, 3, 1000)


@pytest.mark.parametrize(("max_points", "max_voxels"), [(1, 1), (5, 64), (300, 63), (33, 10**9)])
def test_voxelize_truncation(backend, max_points, max_voxels):
    check_against_reference(make_cloud(17_000).to(backend), *SMALL, max_points, max_voxels)


def test_voxelize_real_scan(backend, sample_data):
    check_against_reference(clouds.load_real_scan(sample_data).to(backend), *SECOND, 5, 16_000)


@pytest.mark.parametrize(
    "settings",
    [(*SECOND, 5, 16_000), (*SECOND, 64, 70_000), (*PILLARS, 32, 3000), (*PILLARS, 500, 16_000)],
)
def test_voxelize_real_scans_match_spconv(device, sample_data, settings):
    utils = pytest.importorskip("spconv.pytorch.utils")
    size, bounds, max_points, max_voxels = settings
    spconv_voxelizer = utils.PointToVoxel(size, bounds, 4, max_voxels, max_points)
    for name in ("kitti-untouched.bin", "ouster-rellis.bin"):
        scan = clouds.load_real_scan(sample_data, name)
        result = ops.voxelize(scan.to(device), *settings)
        for field, expected in zip(
            get_fields(result), spconv_voxelizer.generate_voxel_with_id(scan), strict=True
        ):
            assert torch.equal(field.cpu().to(expected.dtype), expected)


def test_grid_shapes_match_spconv():
    utils = pytest.importorskip("spconv.pytorch.utils")
    for halves in range(1, 400):
        size, bounds = (0.1, 0.16, 4), (-0.7, 0, 0, halves * 0.05 - 0.6, halves * 0.08, 2)
        spconv_voxelizer = utils.PointToVoxel(size, bounds, 4, 1, 1)
        assert list(ops.voxelize(make_cloud(0), size, bounds, 1, 1).shape) == list(
            spconv_voxelizer.grid_size
        )


def test_voxelize_points_on_cell_edges(backend):
    size, bounds = PILLARS
    check_against_reference(
        clouds.make_edge_points(bounds[:3], size, (432, 496, 1)).to(backend), *PILLARS, 4, 9999
    )


def test_voxelize_drops_non_finite_and_out_of_bounds_points(backend):
    points = clouds.inject_non_finite(make_cloud(40, spread=0.1))
    points[10:13, :3] = torch.tensor([3e38, -3e38, 2.0**31]).diag()
    dropped = check_against_reference(points.to(backend), *SMALL, 40, 99).inverse < 0
    assert dropped.tolist() == [True] * 9 + [False] + [True] * 3 + [False] * 27
    assert check_against_reference(points.to(backend) + 99, *SMALL, 7, 99).voxels.shape == (0, 7, 4)


def test_voxelize_stores_no_dense_grid(backend):
    check_against_reference(
        make_cloud(999, spread=2000).to(backend), 0.001, (-4000,) * 3 + (4000,) * 3, 2, 9999
    )


@pytest.mark.parametrize("counts", [(300,), (0, 0), (0, 9000, 0, 1, 9000, 256, 0)])
def test_voxelize_batch_matches_single_scans(backend, counts):
    scans = [make_cloud(count).to(backend) for count in counts]
    batch = ops.voxelize(scans, *SMALL, 5, 100)
    for scan, *actual in zip(scans, *get_fields(batch), strict=True):
        check_against_reference(scan, *SMALL, 5, 100, actual=actual)


def test_voxelize_float64_strided_and_unaligned_input(backend):
    for view in clouds.make_layout_variants(make_cloud(500, 6).to(backend)):
        check_against_reference(view, *SMALL, 5, 100)


def test_voxelize_accepts_numpy_settings():
    points = make_cloud(100)
    result = ops.voxelize(points.numpy(), *map(np.float32, SMALL), np.int32(5), np.int64(9))
    check_against_reference(points, *SMALL, 5, 9, actual=get_fields(result))


def test_to_sparse_defaults_to_voxel_means():
    pytest.importorskip("spconv.pytorch")
    scans = [make_cloud(200), make_cloud(0), make_cloud(50)]
    batch = ops.voxelize(scans, *SMALL, 200, 999)
    dense = batch.to_sparse().dense()
    assert dense.shape == (3, 4, 3, 8, 6)
    expected = torch.zeros_like(dense)
    for i, scan in enumerate(scans):
        for voxel, (z, y, x) in enumerate(batch.coords[i].tolist()):
            expected[i, :, z, y, x] = scan[batch.inverse[i] == voxel].mean(0)
    torch.testing.assert_close(dense, expected)

    single = ops.voxelize(scans[0], *SMALL, 200, 999)
    counts = single.to_sparse(single.counts[:, None].float(), shape=(4, 8, 6)).dense()
    assert counts.shape == (1, 1, 4, 8, 6)
    assert counts.sum() == (single.inverse >= 0).sum()
    with pytest.raises(ValueError, match="a row for each voxel"):
        single.to_sparse(torch.ones(2, 3))
    with pytest.raises(ValueError, match=r"at least \(3, 8, 6\), got \[6, 8, 3\]"):
        single.to_sparse(shape=(6, 8, 3))


def test_to_sparse_without_spconv_raises(monkeypatch):
    monkeypatch.setitem(sys.modules, "spconv.pytorch", None)
    with pytest.raises(ModuleNotFoundError, match="pip install spconv"):
        ops.voxelize(make_cloud(9), *SMALL, 5, 5).to_sparse()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"bounds": (0, 70.4, -40, 40, -3, 1)}, r"\(xmin, ymin, zmin, xmax, ymax, zmax\)"),
        ({"bounds": (0, 0, 1, 1)}, "bounds must be"),
        ({"bounds": (0, 0, -math.inf, 1, 1, math.inf)}, "finite"),
        ({"bounds": (0, 0, math.nan, 1, 1, 1)}, "finite"),
        ({"size": 50}, "from -2.0 to 1.0 at a size of 50.0 give 0"),
        ({"size": 1e-9}, "1 to 8,388,608 cells"),
        ({"max_points": 0}, "max_points must be an integer"),
        ({"max_voxels": -1}, "max_voxels must be an integer"),
        ({"size": 0.01, "max_points": 2**31 - 1}, r"would take [\d,.]+ GiB.*lower max_points"),
    ],
)
def test_invalid_arguments_raise(device, arguments, message):
    defaults = {"size": 0.5, "bounds": SMALL[1], "max_points": 5, "max_voxels": 9999}
    with pytest.raises(ValueError, match=message):
        ops.voxelize(make_cloud(9999).to(device), **defaults | arguments)
