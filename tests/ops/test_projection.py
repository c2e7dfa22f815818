import math

import numpy as np
import pytest
import torch

from dal3d import ops


def compute_reference_pixels(points, height=64, width=1024, fov_up=3.0, fov_down=-25.0):
    x, y, z = points.cpu().numpy()[:, :3].astype(np.float64).T
    with np.errstate(invalid="ignore"):
        distance = np.sqrt(x * x + y * y + z * z)
        pitch = np.degrees(np.arcsin(z / distance))
    column = np.floor(width * (1 - np.arctan2(y, x) / np.pi) / 2).clip(0, width - 1)
    row = np.floor(height * (1 - (pitch - fov_down) / (fov_up - fov_down))).clip(0, height - 1)
    valid = np.isfinite(distance) & (distance > 0)
    return np.where(valid, row * width + column, -1).astype(np.int32)


def check_image(points, image, index, pixel):
    """Check that `image` and `index` contain each `pixel`'s nearest point, the first on ties."""
    points, pixel = points.cpu().numpy().astype(np.float32), pixel.cpu().numpy()
    x, y, z = points[:, :3].T
    distance = np.sqrt(x * x + y * y + z * z)
    intensity = points[:, 3] if points.shape[1] > 3 else np.zeros_like(x)
    order = np.argsort(distance, kind="stable")
    order = order[pixel[order] >= 0]
    filled, first = np.unique(pixel[order], return_index=True)
    nearest = np.full(index.numel(), -1)
    nearest[filled] = order[first]
    channels = np.pad(
        np.stack([distance, x, y, z, intensity]), [(0, 0), (0, 1)], constant_values=-1
    )
    np.testing.assert_array_equal(index.cpu().flatten(), nearest)
    np.testing.assert_array_equal(image.cpu().flatten(1), channels[:, nearest])


def check_against_reference(points, **grid):
    result = ops.spherical_projection(points, **grid)
    mismatched = result.pixel.cpu().numpy() != compute_reference_pixels(points, **grid)
    assert mismatched.sum() <= len(points) // 10_000
    check_image(points, result.image, result.index, result.pixel)
    return result


def make_scan(count, columns=4):
    points = torch.randn(count, columns) * 20
    points[:, 2] = points[:, 2] * 0.2 - 3
    return points


def test_projection_point_and_column_counts(backend):
    for count in (0, 1, 3, 4, 5, 7, 8, 9, 15, 16, 17, 18, 19, 31, 32, 33, 255, 256, 257, 1000):
        for columns in (3, 4, 5, 8):
            check_against_reference(make_scan(count, columns).to(backend), height=5, width=27)


@pytest.mark.parametrize("width", [1024, 2048, 1083])
def test_projection_simulated_scan_matches_float64(backend, width):
    check_against_reference(make_scan(120_000).to(backend), width=width)


def test_projection_real_scans_match_float64(backend, sample_data):
    scan = np.fromfile(sample_data / "formats" / "kitti-untouched.bin", np.float32).reshape(-1, 4)
    check_against_reference(torch.from_numpy(scan).to(backend))
    check_against_reference(torch.from_numpy(scan).to(backend), width=2048)
    scan = np.fromfile(sample_data / "formats" / "ouster-rellis.bin", np.float32).reshape(-1, 4)
    check_against_reference(torch.from_numpy(scan).to(backend), fov_up=22.5, fov_down=-22.5)


def test_projection_identical_across_backends(request, backend):
    points = make_scan(100_000)
    actual = ops.spherical_projection(points.to(backend), width=65536, height=4)
    request.getfixturevalue("monkeypatch").undo()
    expected = ops.spherical_projection(points, width=65536, height=4)
    assert torch.equal(actual.pixel.cpu(), expected.pixel)
    assert torch.equal(actual.image.cpu(), expected.image)


def test_projection_axes_diagonals_and_poles(backend):
    steps = torch.tensor([-2.0, -0.0, 0.0, 2.0])
    points = torch.cartesian_prod(steps, steps, steps).to(backend)
    check_against_reference(points)
    check_against_reference(points, height=3, width=6, fov_up=90, fov_down=-90)


def test_projection_drops_invalid_points(backend):
    points = make_scan(40)
    points[1, :3] = 0
    for i, invalid_value in enumerate([math.nan, math.inf, -math.inf] * 3):
        points[2 + i, i // 3] = invalid_value
    points[0, 3] = math.nan  # intensity does not affect the pixel
    pixel = check_against_reference(points.to(backend)).pixel
    assert (pixel < 0).tolist() == [False] + [True] * 10 + [False] * 29


@pytest.mark.parametrize("scale", [2.0**100, 2.0**-110])
def test_projection_huge_and_tiny_coordinates(backend, scale):
    points = make_scan(200).to(backend)
    unscaled, scaled = ops.spherical_projection(points), ops.spherical_projection(points * scale)
    assert torch.equal(scaled.pixel, unscaled.pixel)
    assert torch.equal(scaled.image, (unscaled.image * scale).where(unscaled.index >= 0, -1))


def test_projection_ties_keep_first_point(backend):
    points = torch.tensor([[5.0, 1, -1, 0.5]], device=backend).repeat(20_000, 1)
    assert check_against_reference(points).index.unique().tolist() == [-1, 0]


@pytest.mark.parametrize("counts", [(300,), (20_000, 0, 1, 700, 256)])
def test_projection_batch_matches_single_scans(backend, counts):
    scans = [make_scan(count, 4 + i % 2).to(backend) for i, count in enumerate(counts)]
    batch = ops.spherical_projection(scans, 16, 100)
    for i, scan in enumerate(scans):
        single = ops.spherical_projection(scan, 16, 100)
        assert torch.equal(batch.image[i], single.image)
        assert torch.equal(batch.index[i], single.index)
        assert torch.equal(batch.pixel[i], single.pixel)


def test_projection_float64_strided_and_unaligned_input(backend):
    points = make_scan(500, 6).to(backend)
    for view in (points.double(), points[::2, 1:5], points.flatten()[1:401].view(-1, 4)):
        check_against_reference(view, height=8, width=32)


def test_projection_accepts_numpy_scalars():
    points = make_scan(1000)
    actual = ops.spherical_projection(points, np.uint8(64), np.int16(1024), *np.float16([3, -25]))
    assert torch.equal(actual.pixel, ops.spherical_projection(points).pixel)


def test_labels_round_trip_between_points_and_image(device):
    points = torch.tensor([[9.0, 0, 0], [0, 0, 0], [3, 0, 0], [0, 4, 0]], device=device)
    labels = torch.tensor([10, 11, 12, 13])
    single = ops.spherical_projection(points, 1, 4)
    image = single.to_image(labels)
    assert image.tolist() == [[0, 13, 12, 0]]
    assert single.to_points(image, fill=-7).tolist() == [12, -7, 12, 13]
    assert torch.equal(single.to_points(single.image)[1:4, 2], points[2])

    batch = ops.spherical_projection([points, points[:0]], 1, 4)
    images = batch.to_image([labels, labels[:0]])
    assert images.tolist() == [[[0, 13, 12, 0]], [[0, 0, 0, 0]]]
    assert [x.tolist() for x in batch.to_points(images)] == [[12, 0, 12, 13], []]
    with torch.autocast(device.type, torch.bfloat16):
        assert single.to_image(labels.half()).tolist() == image.tolist()
        assert batch.to_image([labels.half(), labels[:0].half()]).tolist() == images.tolist()
    with pytest.raises(ValueError, match="fill=-1 does not fit"):
        single.to_image(labels.byte(), fill=-1)
    with pytest.raises(ValueError, match=r"per_point must be \[\.\.\., 4\], got \[3\]"):
        single.to_image(labels[:3])
    with pytest.raises(ValueError, match=r"per_pixel must be \[2, \.\.\., 1, 4\]"):
        batch.to_points(image)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"points": torch.ones(4, 120_000)}, r"got \[4, 120000\]; did you mean points.T\?"),
        ({"points": torch.ones(9, 2)}, r"\[N, 3 or more\], got \[9, 2\]"),
        ({"points": torch.ones(2, 9, 4)}, "list of scans"),
        ({"points": [torch.ones(9, 4), torch.ones(9)]}, r"points\[1\]"),
        ({"points": []}, "empty list"),
        ({"height": 0}, "height must be an integer from 1"),
        ({"width": 10**9}, "to 65,536"),
        ({"width": 1024.0}, "integer"),
        ({"fov_down": 25}, "below the horizon is negative"),
        ({"fov_up": math.nan}, "a finite number"),
    ],
)
def test_invalid_arguments_raise(arguments, message):
    with pytest.raises(ValueError, match=message):
        ops.spherical_projection(**{"points": torch.ones(9, 4), **arguments})


ELEVATIONS = [15.0, -25.0, 2.0, 1.83, 1.66, 0.0, -6.0, -7.0, 11.0]


@pytest.mark.parametrize("azimuth_range", [None, (-45, 45), (135, 225), (-200, 100.5)])
@pytest.mark.parametrize("elevations", [None, ELEVATIONS, [0.0]])
def test_projection_table_and_sector_match_float64(backend, elevations, azimuth_range):
    for count in (0, 1, 15, 17, 257, 3000):
        points = make_scan(count)
        points[::50], points[7::50] = 0, math.nan
        result = ops.spherical_projection(
            points.to(backend), 9, 27, elevations=elevations, azimuth_range=azimuth_range
        )
        expected = compute_reference_pixels(points, 9, 27)
        is_valid, (row, column) = expected >= 0, np.divmod(expected, 27)
        is_decisive = np.ones(count, bool)
        x, y, z = points.double().nan_to_num().numpy()[:, :3].T
        if elevations:
            pitch = np.degrees(np.arctan2(z, np.hypot(x, y)))
            distances = np.abs(pitch[:, None] - [*sorted(elevations, reverse=True), math.inf])
            row = distances.argmin(axis=1)
            is_decisive = np.diff(np.sort(distances)[:, :2])[:, 0] > 2 * 0.002
        if azimuth_range:
            low, high = azimuth_range
            fraction = (high - np.degrees(np.arctan2(y, x))) % 360 / (high - low)
            column, is_valid = (27 * fraction).astype(int), is_valid & (fraction < 1)
        expected = np.where(is_valid, row * 27 + column, -1)
        np.testing.assert_array_equal(result.pixel.cpu()[is_decisive], expected[is_decisive])
        assert result.index.shape == (len(elevations or range(9)), 27)
        check_image(points, result.image, result.index, result.pixel)


def test_projection_table_batch_equals_single_scans(backend):
    scans = [make_scan(count).to(backend) for count in (40_000, 0, 300)]
    grid = {"width": 64, "elevations": np.array(ELEVATIONS), "azimuth_range": (-100, 20)}
    batch = ops.spherical_projection(scans, **grid)
    for scan, image in zip(scans, batch.image, strict=True):
        assert torch.equal(ops.spherical_projection(scan, **grid).image, image)


def test_projection_table_traces_under_compile():
    def project(points):
        return ops.spherical_projection(points, elevations=ELEVATIONS, azimuth_range=(0, 90)).image

    points = make_scan(100)
    compiled = torch.compile(project, backend="eager", fullgraph=True)
    assert torch.equal(compiled(points), project(points))


@pytest.mark.parametrize(
    ("grid", "message"),
    [
        ({"elevations": []}, "elevations must be a list"),
        ({"elevations": 3}, "elevations must be a list"),
        ({"elevations": [1, 2, 1]}, "list each beam once"),
        ({"elevations": [0, math.nan]}, "from -90 to 90"),
        ({"azimuth_range": (45, -45)}, r"\(min, max\)"),
        ({"azimuth_range": (0, 400)}, r"\(min, max\)"),
        ({"azimuth_range": (0, math.nan)}, r"\(min, max\)"),
    ],
)
def test_projection_rejects_invalid_angles(grid, message):
    with pytest.raises(ValueError, match=message):
        ops.spherical_projection(make_scan(10), **grid)
