"""Region scores beside frame scores, on simulated scans with SqueezeSegV2's random weights."""

import pytest
import torch

from benchmarks.scoring.helpers import build_model, make_dal3d_method
from dal3d import Prediction, ops
from dal3d.data import simulate
from dal3d.learners.segmentation.squeezeseg import SqueezeSegV2


@pytest.fixture(scope="module")
def scans(tmp_path_factory):
    frames = simulate(tmp_path_factory.mktemp("drives"), drives=1, frames=4)
    return [frame.points for frame in frames]


def read_pixels(output, batch):
    return Prediction(logits=output, points=batch[:, 1:4].movedim(1, -1))


def test_region_overhead(compare, device, scans):
    repeat_count, batch_size = (64, 16) if device.type == "cuda" else (2, 1)
    scans = [scan.to(device) for scan in scans]
    images = torch.stack([ops.spherical_projection(scan).image for scan in scans])
    pool = images.repeat(repeat_count, 1, 1, 1).contiguous(memory_format=torch.channels_last)
    model, batch_scans = build_model(device, SqueezeSegV2), (scans * batch_size)[:batch_size]
    options = {"region_size": 2.0, "read": read_pixels, "scans": lambda _: batch_scans}
    methods = {
        "dal3d by 2 m column": make_dal3d_method(model, pool, batch_size, **options),
        "by frame": make_dal3d_method(model, pool, batch_size),
    }
    compare(f"SqueezeSegV2's regions, a frame of {len(pool)}, {device}", methods)
