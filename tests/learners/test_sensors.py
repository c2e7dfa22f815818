"""Training with no sensor named."""

from dataclasses import dataclass

import numpy as np
import pytest
import torch

from dal3d.data import Boxes, SensorMismatchError, open_dataset
from dal3d.data.frame_wrapper import FrameWrapper
from dal3d.learners import load_checkpoint, make_learner, save_checkpoint, score_frames, train
from tests.data.data_fixtures import make_scan, write_file
from tests.learners.scenes import make_tiny_learner, write_drive

FAST = {"steps": 1, "batch_size": 2, "mixed_precision": False}


@dataclass(frozen=True, kw_only=True)
class RuleLabelledFrame(FrameWrapper):
    """A real scan with labels by height, and its own boxes or else one around a point."""

    @property
    def point_labels(self):
        return 1 + (self.points[:, 2] > 0).long()

    @property
    def boxes(self):
        if self._source.boxes is not None:
            return self._source.boxes
        xyz = self.points[:, :3].nan_to_num()
        centre = xyz[(xyz.norm(dim=1) - 4).abs().argmin()]
        return Boxes.from_arrays(np.array([[*centre, 4, 2, 1.5, 0]]), ("car",))


def test_train_prints_and_stores_estimate(tmp_path, capsys):
    frames = open_dataset(write_drive(tmp_path, "00", 2))
    model = train(make_tiny_learner(sensor="auto"), frames)
    assert "Sensor, from the scans: estimated (16 rows" in capsys.readouterr().err
    save_checkpoint(model, tmp_path / "model.safetensors")
    restored = load_checkpoint(tmp_path / "model.safetensors")
    assert restored.learner.sensor == model.learner.sensor
    assert len(restored.learner.sensor.elevations) == 16


def test_fit_sensor_keeps_named_sensor(tmp_path):
    learner = make_learner("patch_mlp", sensor="kitti")
    assert learner.fit_sensor(open_dataset(write_drive(tmp_path, "00", 1))) is learner


def test_fit_sensor_skips_corrupt_scan(tmp_path):
    write_file(write_drive(tmp_path, "00", 2, labelled=False) / "velodyne/000000.bin", b"abc")
    assert make_learner("patch_mlp").fit_sensor(open_dataset(tmp_path)).sensor.beams == 16


def test_world_coordinates_suit_only_detector(tmp_path):
    np.save(tmp_path / "a.npy", make_scan(2000) + np.array([5e5, 4e6, 100, 0]))
    frames = open_dataset(tmp_path)
    assert make_learner("bev_detector").fit_sensor(frames).input(frames[0]).any()
    with pytest.raises(SensorMismatchError, match="world coordinates"):
        make_learner("patch_mlp").fit_sensor(frames)


def test_salsanext_accepts_any_row_count():
    network = make_tiny_learner(label_names=("ignored", "road")).network()
    assert network(torch.rand(2, 5, 40, 32)).shape == (2, 2, 40, 32)


@pytest.mark.parametrize(
    ("name", "segmenter"),
    [
        ("argoverse2", "salsanext"),
        ("astyx", "squeezesegv2"),
        ("nuscenes", "patch_mlp"),
        ("openpcdet-custom", "patch_mlp"),
        ("recordings/husky", "patch_mlp"),
        ("recordings/livox", "squeezesegv2"),
    ],
)
def test_real_samples_train_and_score(sample_data, name, segmenter):
    frames = [RuleLabelledFrame.wrap(frame) for frame in open_dataset(sample_data / name)[:2]]
    for learner in (
        make_learner(segmenter, label_names=("ignored", "low", "high"), width=64, **FAST),
        make_learner("bev_detector", resolution=1.6, **FAST),
    ):
        model = train(learner, frames, progress=False)
        assert model.learner.sensor.name == "estimated"
        assert score_frames(model, frames, passes=2).values.isfinite().all()
