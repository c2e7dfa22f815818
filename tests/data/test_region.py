"""`Region`: ids, bounds and membership."""

import math

import pytest
import torch

from dal3d.data import Region
from dal3d.data.region import compute_region_mask, is_region_id


@pytest.mark.parametrize(
    ("region", "region_id"),
    [
        (Region("08/000012", (3, -4), 2), "08/000012@2m:3:-4"),
        (Region("a@1m:0:0", (0, 0), 0.1), "a@1m:0:0@0.1m:0:0"),
        (Region("scan", (17,)), "scan@region:17"),
    ],
)
def test_region_id_round_trips(region, region_id):
    assert region.id == region_id
    assert is_region_id(region_id)
    assert Region.parse_id(region_id) == region


@pytest.mark.parametrize("text", ["08/000012", "a@2m:3", "a@region:-1", "@2m:0:0", 3])
def test_parse_id_rejects_other_values(text):
    assert not is_region_id(text)
    with pytest.raises(ValueError, match="a region id must be like"):
        Region.parse_id(text)


@pytest.mark.parametrize("size", [0, -1, math.nan, math.inf, True, "2"])
def test_region_rejects_invalid_size(size):
    with pytest.raises(ValueError, match="region_size must be a number"):
        Region("a", (0, 0), size)


def test_region_contains_half_open_bounds():
    region = Region("a", (1, -1), 2.0)
    points = torch.tensor([[2, -2], [3.99, -0.01], [4, -1], [3, 0], [math.nan, -1], [math.inf, -1]])
    assert region.bounds == (2, -2, 4, 0)
    assert region.contains(points).tolist() == [True, True, False, False, False, False]


def test_region_mask_is_union_of_regions():
    points = torch.tensor([[0.5, 0.5], [-0.5, 2.5], [-0.5, 0.5], [9, 9]])
    regions = [Region("a", (0, 0), 1), Region("a", (-1, 2), 1), Region("a", (7,))]
    assert compute_region_mask(regions, points, [0, 0, 0, 7]).tolist() == [True, True, False, True]
    with pytest.raises(ValueError, match=r"needs region_indices \[4\]"):
        compute_region_mask(regions, points)
