from dataclasses import replace

import numpy as np
import pytest
import torch

from dal3d import mc_predict, ops
from dal3d.data import SensorMismatchError, open_dataset
from dal3d.learners import score_frames, train
from dal3d.learners.datasets import BatchOptions
from dal3d.metrics import Confusion
from tests.learners.scenes import SENSOR, make_tiny_learner, write_drive


def test_input_is_standardised_and_zero_where_empty(model, frames):
    images = torch.stack([model.learner.input(frame) for frame in frames])
    inputs, filled = model.network.standardise(images).movedim(1, -1), images[:, 0] > 0
    torch.testing.assert_close(inputs[filled].mean(0), torch.zeros(5), atol=1e-4, rtol=0)
    torch.testing.assert_close(inputs[filled].std(0), torch.ones(5), atol=1e-3, rtol=0)
    assert not inputs[~filled].any()


def test_scores_match_plain_passes_over_filled_pixels(frames, device):
    model = train(make_tiny_learner("squeezesegv2"), frames, device=device)
    scores = score_frames(model, frames[:3], passes=5, seed=3)
    images = torch.stack([model.learner.input(frame) for frame in frames[:3]]).to(device)
    cells = ops.uncertainty(mc_predict(model.network, images, passes=5, seed=3))
    assert scores.ids == frames.ids[:3]
    expected = (cells * (images[:, 0] > 0)).sum((1, 2)).cpu()
    torch.testing.assert_close(scores.values, expected, rtol=1e-3, atol=0)
    assert (cells.sum((1, 2)).cpu() > 1.01 * scores.values).all()


def test_classes_can_be_merged_and_dropped(frames):
    learner = make_tiny_learner(classes={"solid": ["Car", "building"], "people": ["person"]})
    model = train(learner, frames)
    assert model.learner.class_names == ("ignored", "solid", "people")
    assert set(model.predict(frames[0]).tolist()) <= {1, 2}
    options = BatchOptions(1, 1, 0, torch.device("cpu"))
    (image,), (labels,) = next(model.learner.examples(frames).iter_batches(options))
    filled, is_road = image[0] > 0, image[3].isclose(torch.tensor(-1.7))
    assert torch.equal(labels[filled], (~is_road[filled]).long())


@pytest.mark.parametrize(
    ("classes", "message"),
    [
        ({"a": ["cars"]}, "did you mean 'car'"),
        ({"a": ["car"], "b": ["car"]}, "both 'a' and 'b'"),
        ({"a": ["person"]}, "no point of the training frames"),
    ],
)
def test_segmenter_rejects_invalid_class_mapping(classes, message, frames):
    with pytest.raises(ValueError, match=message):
        train(make_tiny_learner(classes=classes), frames)


def test_segmenter_accepts_empty_scans_and_missing_returns(model, tmp_path):
    scans = write_drive(tmp_path, "00", 3) / "velodyne"
    (scans / "000000.bin").write_bytes(b"")
    (scans.parent / "labels" / "000000.label").write_bytes(b"")
    points = np.fromfile(scans / "000001.bin", "<f4").reshape(-1, 4)
    points[0], points[1, :3], points[2, 3] = np.nan, 0, np.nan
    points.tofile(scans / "000001.bin")
    frames = open_dataset(tmp_path)
    values = score_frames(model, frames).values
    assert values[0] == 0
    assert (values[1:] > 0).all()
    assert model.predict(frames[1])[:3].tolist() == [0, 0, 0]
    assert train(make_tiny_learner(batch_size=3), frames).evaluate(frames)["accuracy"] >= 0
    points[:, 3] = np.nan
    points.tofile(scans / "000001.bin")
    with pytest.raises(ValueError, match="most of its points have an intensity of NaN"):
        score_frames(model, frames)


def test_train_rejects_sensor_mismatch(frames):
    with pytest.raises(SensorMismatchError, match=r"000000\.bin does not fit the sensor 'vlp-16'"):
        train(make_tiny_learner(sensor="vlp-16"), frames)


def test_ensemble_allows_mixed_networks_and_rejects_mixed_inputs(model, frames):
    other = train(make_tiny_learner(), frames[:2], device="cpu")
    assert (score_frames([model, other], frames[:2]).values > 0).all()
    with pytest.raises(ValueError, match="agree on width, but model 1 has 64 and model 2 has 32"):
        score_frames([model, train(make_tiny_learner(width=32), frames[:2], device="cpu")], frames)


@pytest.mark.parametrize("position", [(0, 0, 0), (0.7, -0.3, 0)])
def test_region_scores_count_scan_points(position, frames, device):
    learner = make_tiny_learner("patch_mlp", sensor=replace(SENSOR, position=position), width=32)
    model = train(learner, frames, device=device)
    scores = score_frames(model, frames[:3], region_size=2.0, passes=4, batch_size=2)
    expected = score_frames(model, frames[:3], passes=4).values
    totals = torch.zeros(3).index_add(0, scores.regions.frame_indices, scores.values)
    torch.testing.assert_close(totals, expected, rtol=1e-3, atol=1e-4)
    regions = map(scores.get_region, scores.ids)
    counts = [int(region.contains(frames[region.frame_id].points).sum()) for region in regions]
    assert scores.point_counts.tolist() == counts
    assert min(counts) > 0
    assert sum(counts) > 1.5 * scores.histogram.sum()


def test_batched_evaluation_matches_predict(model, frames, monkeypatch):
    monkeypatch.setattr(type(model.learner), "scoring_batch", 3)
    labels = torch.cat([frame.point_labels for frame in frames])
    expected = Confusion.of(labels, torch.cat([*map(model.predict, frames)]), 20, 0)
    assert model.evaluate(frames)["miou"] == pytest.approx(expected.miou, abs=1e-3)
