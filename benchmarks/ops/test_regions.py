"""2 m columns of four 64 x 1024 range images, with 20 classes and 64 simulated features."""

import pytest
import torch

from benchmarks import peers
from benchmarks.ops.voxel_cases import make_rotated_copies
from dal3d import ops

FRAME_COUNT, CLASS_COUNT, CHANNEL_COUNT, SIZE = 4, 20, 64, 2.0


def make_range_images(scan, device):
    """Return each pixel's x, y and z, [B, H, W, 3], and whether it has a point."""
    view = ops.spherical_projection([s.to(device) for s in make_rotated_copies(scan, FRAME_COUNT)])
    return view.image[:, 1:4].movedim(1, -1), view.index >= 0


def find_regions_by_unique(points, mask):
    x, y = ((points[..., :2] / SIZE).floor().long() + 2**20).unbind(-1)
    frame = torch.arange(FRAME_COUNT, device=mask.device)[:, None, None]
    keys = (frame << 42 | x << 21 | y).where(mask, -1)
    return keys.unique(return_inverse=True)[1] - 1


def reduce_by_index_add(index, region_count, scores, classes, class_count, features):
    """Return the fields of RegionSums. Row 0 of each table receives the cells of no region."""
    rows = index.flatten().long() + 1
    score_sums = scores.new_zeros(region_count + 1).index_add_(0, rows, scores.flatten())
    histogram = index.new_zeros((region_count + 1) * class_count)
    histogram.index_add_(
        0, rows * class_count + classes.flatten(), torch.ones_like(index).flatten()
    )
    histogram = histogram.view(-1, class_count)[1:]
    feature_sums = features.new_zeros(region_count + 1, CHANNEL_COUNT)
    feature_sums.index_add_(0, rows, features.movedim(1, -1).flatten(0, 2))
    return histogram.sum(1).int(), score_sums[1:], histogram, feature_sums[1:]


def reduce_by_dal3d(*arguments):
    return tuple(vars(ops.reduce_regions(*arguments)).values())


@pytest.mark.parametrize("implementation", ["dal3d", "torch.unique"])
def test_find_regions(timed, device, scan, implementation):
    def run_dal3d(points, mask):
        return ops.find_regions(points, SIZE, mask=mask).index

    arguments = make_range_images(scan, device)
    function = run_dal3d if implementation == "dal3d" else find_regions_by_unique
    index = timed(function, *arguments, group=f"find regions, {device}", device=device)
    assert torch.equal(index.int(), run_dal3d(*arguments))


@pytest.mark.parametrize("implementation", ["dal3d", "torch.compile", "eager", "floor"])
@pytest.mark.parametrize("layout", ["channels-first", "channels-last"])
def test_reduce_regions(timed, device, scan, layout, implementation):
    torch.manual_seed(0)
    points, mask = make_range_images(scan, device)
    regions = ops.find_regions(points, SIZE, mask=mask)
    features = torch.rand(FRAME_COUNT, CHANNEL_COUNT, *mask.shape[1:], device=device)
    if layout == "channels-last":
        features = features.contiguous(memory_format=torch.channels_last)
    group = f"reduce regions, {layout}, {device}"
    if implementation == "floor":
        timed(features.sum, group=group, device=device)
        return
    scores, classes = torch.rand_like(points[..., 0]), (4 * points[..., 2]).int() % CLASS_COUNT
    arguments = regions.index, len(regions.frame), scores, classes, CLASS_COUNT, features
    functions = {"dal3d": reduce_by_dal3d, "eager": reduce_by_index_add}
    function = functions.get(implementation) or peers.compiled(reduce_by_index_add)
    actual = timed(function, *arguments, group=group, device=device)
    torch.testing.assert_close(actual, reduce_by_dal3d(*arguments), atol=0, rtol=1e-4)
