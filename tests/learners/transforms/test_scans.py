import pytest
import torch

from dal3d import ops
from dal3d.learners.transforms import augment_scans
from tests.learners.detector.detector_fixtures import make_frame


def test_augment_scans_keeps_points_in_their_boxes(device):
    frames = [make_frame(seed) for seed in range(6)]
    scans, boxes = [f.points.to(device) for f in frames], [f.boxes.values for f in frames]
    scans[0][0, :3], scans[1][0, 3] = 0, torch.nan
    augmented = augment_scans(scans, boxes, 4, torch.Generator().manual_seed(0))
    for scan, values, new_scan, new_values in zip(scans, boxes, *augmented, strict=True):
        assert (new_values - values).abs().max() > 0.1
        assert torch.equal(
            ops.points_in_boxes(new_scan.cpu(), new_values), ops.points_in_boxes(scan.cpu(), values)
        )
        torch.testing.assert_close(new_scan[:, 3], scan[:, 3], equal_nan=True)
        assert new_scan[:, :3].isfinite().all()
    assert not augmented[0][0][0, :3].any()
    torch.testing.assert_close(augment_scans(scans, boxes, 0), (scans, boxes), equal_nan=True)


def test_augment_scans_rejects_missing_boxes():
    with pytest.raises(ValueError, match=r"for each of the 2 scans, got \[\[1, 7\]\]"):
        augment_scans([torch.zeros(3, 4)] * 2, [torch.zeros(1, 7)])


def test_augment_scans_keeps_precision_under_autocast():
    scan = torch.tensor([[70.123, -30.456, -1.5, 0.5]])
    with torch.autocast("cpu", torch.bfloat16):
        (augmented,), _ = augment_scans([scan], [torch.zeros(0, 7)], strength=0)
    assert torch.equal(augmented, scan)
