"""Fuzzes each kernel against its reference, on a random instruction set with poisoned memory."""

import contextlib
import ctypes
import functools

import numpy as np
import torch
from torch import from_numpy

from dal3d import ops
from dal3d.ops import _native
from tests.fuzz.arrays import COUNTS, ArgumentGenerator, NoResult
from tests.ops import clouds, reference
from tests.ops.test_aggregate import compute_reference_aggregate
from tests.ops.test_bev import compute_reference_bev
from tests.ops.test_box_iou import compute_intersection_area
from tests.ops.test_frustum import CAMERA, compute_reference_crops
from tests.ops.test_head import compute_reference_logits
from tests.ops.test_projection import compute_reference_pixels
from tests.ops.test_regions import check_regions
from tests.ops.test_voxels import compute_reference_voxels

TARGETS = {}
_ISA_CODES = [code for _, code in _native.core.instruction_sets()]


def _allocate_poisoned(shape, dtype, device):
    tensor = torch.empty(shape, dtype=dtype, device=device)
    if device.type == "cpu":
        ctypes.memset(tensor.data_ptr(), 0xFB, tensor.nbytes)
    return tensor


def register_target(check):
    @functools.wraps(check)
    def run(rng, directory):
        saved = _native.ISA, _native.allocate
        _native.ISA, _native.allocate = rng.choice(_ISA_CODES), _allocate_poisoned
        try:
            with contextlib.suppress(NoResult), np.errstate(all="ignore"):
                check(ArgumentGenerator(rng))
        finally:
            _native.ISA, _native.allocate = saved

    TARGETS[check.__name__.removeprefix("fuzz_")] = run
    return run


def assert_equal(actual, expected):
    assert np.array_equal(actual.numpy(), expected, equal_nan=True), (actual, expected)


def assert_close(actual, expected, where=True, tolerance=2e-5):
    actual, expected = np.asarray(actual), np.asarray(expected)
    assert actual.shape == expected.shape
    mismatched = ~(np.abs(actual - expected) <= tolerance * (1 + np.abs(expected))) & where
    assert not mismatched.any(), (actual[mismatched], expected[mismatched])


def is_moderate(values, axes):
    return (np.abs(values) < 1e6).all(axes)


def make_bounds(generator, sizes):
    low = [generator.randint(-4, 1) / 2 for _ in sizes]
    return (*low, *(x + generator.randint(1, 6) * size for x, size in zip(low, sizes, strict=True)))


def check_scores(actual, outputs, score, kind, mask, comparable):
    mask = np.ones(actual.shape, bool) if mask is None else mask
    assert not (actual < 0).any()
    assert not actual[~mask].any()
    if score == "variation_ratio" and outputs.shape[2] > 1 and kind != "sigmoid":
        top_two = outputs.topk(2, 2).values
        comparable = comparable & (top_two[:, :, 0] - top_two[:, :, 1] > 1e-4).all(0).numpy()
    elif score == "variation_ratio":
        comparable = comparable & (np.abs(outputs.numpy()) > 1e-4).all((0, 2))
    assert_close(actual, reference.compute_uncertainty(outputs, score, kind), mask & comparable)


@register_target
def fuzz_uncertainty(generator):
    cells = generator.choice(((), (generator.choice(COUNTS),), (2, generator.randint(0, 9))))
    shape = (
        generator.randint(1, 5),
        generator.randint(0, 3),
        generator.choice((1, 2, 3, 5, 17)),
        *cells,
    )
    outputs, mask = generator.make_floats(*shape, spread=3), generator.make_mask(shape[1], *cells)
    score, kind = generator.choice(ops.SCORES), generator.choice(ops.KINDS)
    comparable = is_moderate(outputs, (0, 2))
    if kind == "probs" and not generator.has_extremes:
        outputs = np.exp(outputs) / np.exp(outputs).sum(2, keepdims=True)
    elif kind == "probs":
        comparable = False
    inputs = outputs
    if kind != "probs" and (half := generator.choice((None, None, torch.float16, torch.bfloat16))):
        inputs = from_numpy(outputs).to(half)
        outputs = inputs.float().numpy()
    if generator.randint(0, 3):
        actual = generator.call(ops.uncertainty, inputs, score, kind=kind, mask=mask)
    else:
        stream, split_index = ops.PassStream(score, kind=kind), generator.randint(1, len(inputs))
        for part in filter(len, (inputs[:split_index], inputs[split_index:])):
            generator.call(stream.add, part)
        actual = generator.call(stream.cells, mask).scores
    check_scores(actual.numpy(), from_numpy(outputs), score, kind, mask, comparable)


@register_target
def fuzz_head(generator):
    channel_count, class_count, size = (
        generator.randint(1, 9),
        generator.randint(1, 9),
        generator.choice((0, 1, 3)),
    )
    features = generator.make_floats(
        generator.randint(1, 2),
        channel_count,
        generator.randint(1, 3),
        generator.choice(COUNTS[1:-1]),
    )
    weight = generator.make_floats(class_count, channel_count, *[size] * 2 * bool(size), spread=0.3)
    keep = generator.numpy.random((generator.choice((1, 2, 3, 3, 21)), channel_count)) < 0.7
    bias, mask = (
        generator.make_floats(class_count),
        generator.make_mask(len(features), *features.shape[2:]),
    )
    score, kind = generator.choice(ops.SCORES), generator.choice(("logits", "sigmoid"))
    layer = generator.call(ops.LinearHead, weight, bias, keep, 1.25)
    actual = generator.call(layer.cells, features, score, kind=kind, mask=mask).scores.numpy()
    assert not (actual < 0).any()
    if not generator.has_extremes:
        logits = compute_reference_logits(*map(from_numpy, (features, weight, bias, keep)), 1.25)
        check_scores(actual, logits, score, kind, mask, True)


@register_target
def fuzz_variance(generator):
    shape = (
        generator.randint(1, 5),
        generator.randint(0, 2),
        generator.choice(COUNTS),
        generator.choice((1, 3, 7, 63)),
    )
    boxes, mask = generator.make_floats(*shape, spread=0.3), generator.make_mask(*shape[1:3])
    angles = generator.choice(((), (shape[3] - 1,)))
    actual = generator.call(ops.total_variance, boxes, angles=angles, mask=mask).numpy()
    mask = np.ones(actual.shape, bool) if mask is None else mask
    assert not actual[~mask].any()
    assert np.isnan(actual[mask & ~np.isfinite(boxes).all((0, 3))]).all()
    assert_close(
        actual,
        reference.compute_total_variance(from_numpy(boxes), angles),
        mask & is_moderate(boxes, (0, 3)),
    )


@register_target
def fuzz_aggregate(generator):
    class_count, shape = (
        generator.choice((1, 3, 20)),
        (generator.randint(0, 2), generator.choice(COUNTS)),
    )
    labels = generator.numpy.integers(-1, min(class_count, 4), shape, np.int32)
    scores = np.where(labels >= 0, np.abs(generator.make_floats(*shape)), 0)
    weights, method = (
        generator.numpy.random(class_count, np.float32),
        generator.choice(ops.AGGREGATES),
    )
    if generator.has_extremes and labels.size:
        labels.flat[0] = generator.choice((class_count, 2**31 - 1, -(2**31), -2))
    scores, labels = from_numpy(scores), from_numpy(labels)
    cells = ops.Cells(scores, labels, class_count)
    actual, counts = generator.call(cells.aggregate, method, weights), cells.histogram()
    assert_equal(counts, (labels.numpy()[..., None] == np.arange(class_count)).sum(1))
    if not generator.has_extremes:
        frames = zip(scores, labels, strict=True)
        assert_close(
            actual,
            [compute_reference_aggregate(*frame, method, from_numpy(weights)) for frame in frames],
        )


@register_target
def fuzz_regions(generator):
    frame_count, count = generator.randint(0, 2), generator.choice(COUNTS)
    points = generator.make_floats(frame_count, count, generator.randint(2, 5), spread=3)
    size, mask = generator.choice((0.5, 2.0, 0.3)), generator.make_mask(frame_count, count)
    regions = generator.call(ops.find_regions, points, size, mask=mask)
    cells = np.floor(points[..., :2] / np.float32(size)).reshape(-1, 2)
    is_valid = (np.abs(cells) < 2**31).all(1) & (True if mask is None else mask.ravel())
    check_regions(regions, np.arange(frame_count).repeat(count), cells, is_valid)

    index, region_count = regions.index.numpy(), len(regions.frame)
    scores, classes = (
        generator.make_floats(*index.shape),
        generator.numpy.integers(-1, 4, index.shape),
    )
    features = generator.make_floats(frame_count, generator.choice(COUNTS[:13]), count)
    sums = generator.call(ops.reduce_regions, index, region_count, scores, classes, 3, features)
    members = (index.ravel() == np.arange(region_count)[:, None]).astype(float)
    assert_equal(sums.histogram, members @ (classes.reshape(-1, 1) == np.arange(3)))
    if not generator.has_extremes:
        assert_close(sums.scores, members @ scores.ravel())
        rows = features.transpose(0, 2, 1).reshape(index.size, features.shape[1])
        assert_close(sums.features, members @ rows)


@register_target
def fuzz_projection(generator):
    scans, fov_down = generator.make_scans(10), generator.randint(-90, 80)
    grid = (
        generator.choice(COUNTS[1:8]),
        generator.choice(COUNTS[1:]),
        generator.randint(fov_down + 1, 90),
        fov_down,
    )
    result = generator.call(ops.spherical_projection, scans, *grid)
    for points, *actual in zip(scans, result.image, result.index, result.pixel, strict=True):
        image, index, pixel = (tensor.numpy() for tensor in actual)
        x, y, z = points[:, :3].T
        distance = np.sqrt(x * x + y * y + z * z)
        assert ((pixel >= -1) & (pixel < index.size)).all()
        assert (pixel[~np.isfinite(points[:, :3]).all(1)] == -1).all()
        mismatched = (pixel != compute_reference_pixels(from_numpy(points), *grid)) & is_moderate(
            points, 1
        )
        # Only a point on a pixel's edge, or too near the sensor to have a range, may move.
        for point in points[mismatched & (distance > 0), :3]:
            nearby = point + generator.numpy.normal(0, 1e-4 * np.abs(point).max(), (32, 3))
            assert len(set(compute_reference_pixels(from_numpy(nearby), *grid))) > 1, point
        unscaled = np.linalg.norm(points[:, :3].astype(float), axis=1).astype(np.float32)
        distance = np.where((distance > 1e-15) & (distance < 1e15), distance, unscaled)
        expected = np.full(index.size, -1)
        for i in np.argsort(distance, kind="stable")[::-1]:
            if pixel[i] >= 0:
                expected[pixel[i]] = i
        assert (index.ravel() == expected).all()
        assert (image[1].ravel() == np.append(x, -1)[expected]).all()


@register_target
def fuzz_downsample(generator):
    scans, size = generator.make_scans(), generator.choice((0.5, 1, 3, 1e-30, 1e30, (0.1, 2, 0.5)))
    result = generator.call(ops.voxel_downsample, scans, size)
    for points, centroids, inverse in zip(scans, result.points, result.inverse, strict=True):
        if size == 1e-30 and not is_moderate(points, None):
            continue  # The reference's quotients overflow, and fall into one voxel.
        expected = clouds.compute_reference_centroids(points, size)
        assert_equal(inverse, expected[1])
        assert_close(
            centroids, expected[0], np.isfinite(expected[0]) & is_moderate(points, 0), 1e-6
        )


@register_target
def fuzz_voxelize(generator):
    scans, sizes = (
        generator.make_scans(),
        tuple(generator.choice((0.1, 0.5, 1, 3)) for _ in range(3)),
    )
    settings = (
        sizes,
        make_bounds(generator, sizes),
        generator.choice((1, 2, 35)),
        generator.choice((1, 3, 2**31 - 1)),
    )
    result = generator.call(ops.voxelize, scans, *settings)
    fields = result.voxels, result.coords, result.counts, result.inverse
    for points, *actual in zip(scans, *fields, strict=True):
        for pair in zip(actual, compute_reference_voxels(points, *settings), strict=True):
            assert_equal(*pair)


@register_target
def fuzz_bev(generator):
    scans, size = generator.make_scans(), generator.choice((0.1, 0.5, 1, 3))
    settings = make_bounds(generator, (size, size, 1)), size, generator.randint(1, 5)
    voxel = None if generator.has_extremes else generator.choice((None, 0.5))
    maps = generator.call(ops.bev_encode, scans, *settings, downsample=voxel)
    for points, actual in zip(scans, maps, strict=True):
        assert_equal(actual, compute_reference_bev(points, *settings, voxel))


@register_target
def fuzz_frustum(generator):
    scans, size = generator.make_scans(5), generator.randint(1, 9)
    tables = [
        generator.make_floats(generator.randint(0, 3), 4, spread=300)
        + np.float32([0, 0, 1200, 600])
    ]
    tables *= len(scans)
    camera = generator.inject_extremes(CAMERA.numpy().copy())
    crops = generator.call(ops.frustum_crop, scans, camera, tables, size)
    for points, boxes, actual in zip(scans, tables, crops, strict=True):
        assert not (actual.numpy()[:, 0] < 0).any()
        if not generator.has_extremes:
            # A point on a cell's edge may fall on either side.
            assert (
                any(
                    torch.equal(
                        actual,
                        compute_reference_crops(from_numpy(points), CAMERA, boxes + shift, size),
                    )
                    for shift in np.array([0, 1e-3, -1e-3, 1e-4, -1e-4, 3e-5, -3e-5])
                )
                or len(points) >= 200
            )


def is_valid_box(boxes):
    return np.isfinite(boxes[:, :7]).all(1) & (boxes[:, 3:6] > 0).all(1)


@register_target
def fuzz_box_iou(generator):
    a, b, mode = (
        generator.make_boxes(generator.randint(0, 4)),
        generator.make_boxes(generator.choice(COUNTS)),
        generator.choice(("3d", "bev")),
    )
    actual = generator.call(ops.box_iou, a, b, mode).numpy()
    assert actual.shape == (len(a), len(b))
    assert ((actual >= 0) & (actual <= 1)).all(), actual
    if mode == "3d":
        assert not actual[~is_valid_box(a)].any()
        assert not actual[:, ~is_valid_box(b)].any()
    # Exact clipping is slow, so only one random pair is checked.
    if actual.size and not generator.has_extremes:
        i, j = generator.randint(0, len(a) - 1), generator.randint(0, len(b) - 1)
        p, q = tuple(a[i, :7].tolist()), tuple(b[j, :7].tolist())
        intersection, sizes = (
            compute_intersection_area.__wrapped__(p, q),
            [p[3] * p[4], q[3] * q[4]],
        )
        if mode == "3d":
            intersection *= max(0, min(p[5], q[5], (p[5] + q[5]) / 2 - abs(p[2] - q[2])))
            sizes = sizes[0] * p[5], sizes[1] * q[5]
        assert_close(actual[i, j], intersection / (sum(sizes) - intersection), tolerance=5e-6)


@register_target
def fuzz_nms(generator):
    count = generator.choice(COUNTS)
    boxes, scores = generator.make_boxes(count), generator.make_floats(count)
    settings = generator.choice((0, 0.125, 0.5, 1)), generator.choice(("3d", "bev"))
    actual = generator.call(ops.nms, boxes, scores, *settings).tolist()
    suppresses = ops.box_iou(boxes, boxes, settings[1]).numpy() > settings[0]
    kept, dropped = [], ~(scores > -np.inf)
    for i in np.argsort(-scores, kind="stable").tolist():
        if not dropped[i]:
            kept.append(i)
            dropped |= suppresses[i]
    assert actual == kept


@register_target
def fuzz_points_in_boxes(generator):
    scans = generator.make_scans()
    tables = [generator.make_boxes(generator.choice(COUNTS[:11])) for _ in scans]
    scan_box_indices = generator.call(ops.points_in_boxes, scans, tables)
    for points, boxes, box_indices in zip(scans, tables, scan_box_indices, strict=True):
        box_indices = box_indices.numpy()
        assert ((box_indices >= -1) & (box_indices < len(boxes))).all()
        assert is_valid_box(boxes)[box_indices[box_indices >= 0]].all()
        offset = points[:, None, :3].astype(float) - boxes[:, :3]
        planar = (offset[..., 0] + 1j * offset[..., 1]) * np.exp(-1j * boxes[:, 6].astype(float))
        local = np.stack([planar.real, planar.imag, offset[..., 2]], -1)
        outside = (np.abs(local) - boxes[:, 3:6] / 2).max(-1)
        comparable = is_valid_box(boxes) & is_moderate(boxes, 1) & ~(np.abs(offset) > 1e6).any(-1)
        skipped = (
            np.arange(len(boxes)) < np.where(box_indices < 0, len(boxes), box_indices)[:, None]
        )
        assert not (comparable & skipped & (outside < -1e-5)).any()
        assert (outside < 1e-5)[comparable & (np.arange(len(boxes)) == box_indices[:, None])].all()
