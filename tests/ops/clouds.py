"""Scan generators and reference grouping for the tests of voxel operators."""

import math

import numpy as np
import torch

COUNTS = (0, 1, 3, 4, 5, 7, 8, 9, 15, 16, 17, 18, 19, 31, 32, 33, 255, 256, 257, 1023, 1025)


def make_cloud(count, columns=4, spread=1.0):
    """Return `count` random points in clusters of three, so that neighbours often share a voxel."""
    centres = torch.randn(count, columns) * spread
    return centres[torch.arange(count) // 3] + 0.05 * spread * torch.randn(count, columns)


def inject_non_finite(points):
    """Copy `points` with a non-finite coordinate in rows 0-8, and a NaN intensity in row 9."""
    points = points.clone()
    for i, invalid_value in enumerate([math.nan, math.inf, -math.inf] * 3):
        points[i, i // 3] = invalid_value
    points[9] = torch.tensor([0.1, 0.1, 0.1, math.nan])
    return points


def make_edge_points(low, size, cells):
    """Return points on each edge of `cells` along each axis, and one ulp to either side."""
    rows = []
    for axis in range(3):
        edges = np.float32(low[axis] + size[axis] * np.arange(-1, cells[axis] + 2))
        coordinates = np.concatenate(
            [edges, np.nextafter(edges, -np.inf), np.nextafter(edges, np.inf)]
        )
        points = np.tile(np.float32([*np.add(low, np.divide(size, 2)), 0.5]), (len(coordinates), 1))
        points[:, axis] = coordinates
        rows.append(points)
    return torch.from_numpy(np.concatenate(rows))


def make_layout_variants(points):
    """Return six-column `points` as float64, as a strided view and without 16-byte alignment."""
    return points.double(), points[::2, 1:5], points.flatten()[1:401].view(-1, 4)


def load_real_scan(sample_data, name="kitti-untouched.bin"):
    return torch.from_numpy(np.fromfile(sample_data / "formats" / name, np.float32).reshape(-1, 4))


def as_array(points):
    return points.cpu().numpy().astype(np.float32)


def compute_reference_inverse(cells, valid, max_voxels=math.inf):
    indices, inverse = {}, np.full(len(cells), -1, np.int32)
    for i, cell in zip(np.flatnonzero(valid), map(tuple, cells[valid].tolist()), strict=True):
        if len(indices) < max_voxels:
            indices.setdefault(cell, len(indices))
        inverse[i] = indices.get(cell, -1)
    return inverse


def compute_reference_centroids(points, size):
    valid = np.isfinite(points[:, :3]).all(1)
    inverse = compute_reference_inverse(np.floor(points[:, :3] / np.float32(size)), valid)
    sums = np.zeros((inverse.max(initial=-1) + 1, points.shape[1]))
    np.add.at(sums, inverse[valid], points[valid])
    return (sums / np.bincount(inverse[valid])[:, None]).astype(np.float32), inverse


def assert_equal(actual, expected):
    np.testing.assert_array_equal(actual.cpu().numpy(), expected, strict=True)
