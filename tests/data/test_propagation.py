from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np
import pytest
import torch

from dal3d.data import AnnotatedFrame, Annotation, Frame, LabelOrigin, Scan, open_dataset
from dal3d.data.propagation import LabelPropagator
from dal3d.data.voxel_vote import vote_in_voxels

WALL, PANEL = 1, 2


@dataclass(frozen=True)
class PanelFrame(Frame):
    """A wall at x = 20 and a 3 m wide panel at x = 10, seen from (0, `sensor_y`, 0)."""

    sensor_y: float = 0.0
    panel_y: float = 0.0
    seconds: float = 0.0
    reported_pose: torch.Tensor | None = field(default=None, compare=False)

    def cast_rays(self):
        slopes = torch.cartesian_prod(torch.linspace(-1, 1, 400), torch.linspace(-0.2, 0.2, 60))
        offsets = 10 * slopes + torch.tensor([self.sensor_y - self.panel_y, 0])
        is_panel = (offsets[:, 0].abs() < 1.5) & (offsets[:, 1].abs() < 1)
        x = torch.where(is_panel, 10.0, 20.0)[:, None]
        return torch.cat([x, x * slopes, 0 * x], 1), torch.where(is_panel, PANEL, WALL)

    @property
    def scan(self):
        return Scan(self.cast_rays()[0], torch.zeros(3, dtype=torch.float64))

    @property
    def point_labels(self):
        return self.cast_rays()[1]

    @property
    def time(self):
        return self.seconds

    @property
    def pose(self):
        pose = torch.eye(4, dtype=torch.float64)
        pose[1, 3] = self.sensor_y
        return pose if self.reported_pose is None else self.reported_pose


SOURCE = PanelFrame("source", "drive", Path("source.bin"))
TARGET = replace(SOURCE, id="target", sensor_y=1.0, seconds=0.1)


def test_static_scene_propagates_with_its_origin():
    annotation = LabelPropagator([SOURCE]).propagate(TARGET)
    covered = annotation.coverage
    assert torch.equal(annotation.point_labels[covered], TARGET.point_labels[covered])
    assert covered.float().mean() > 0.9
    assert covered[TARGET.point_labels == PANEL].all()
    assert annotation.origins[covered].unique().tolist() == [LabelOrigin.PROPAGATED]


def test_moving_object_is_omitted_where_it_overlaps_itself():
    target = replace(TARGET, panel_y=1.0)
    labels = LabelPropagator([SOURCE]).propagate(target).point_labels
    assert (labels[target.point_labels == PANEL] == -1).all()
    assert (labels == WALL).float().mean() > 0.8


def test_wrong_pose_propagates_nothing():
    pose = TARGET.pose
    pose[0, 3] = 2
    assert LabelPropagator([SOURCE]).propagate(replace(TARGET, reported_pose=pose)) is None


@pytest.mark.parametrize("origin", [LabelOrigin.PRELABEL, LabelOrigin.PROPAGATED])
def test_only_person_labels_are_sources(origin):
    labels = Annotation.from_point_labels(SOURCE.point_labels, origin=origin)
    assert LabelPropagator([AnnotatedFrame.wrap(SOURCE, labels=labels)]).propagate(TARGET) is None


def test_partial_source_covers_only_its_region():
    labels = Annotation.from_frame(SOURCE).restrict(SOURCE.points[:, 1] > 10)
    annotation = LabelPropagator([AnnotatedFrame.wrap(SOURCE, labels=labels)]).propagate(TARGET)
    world_y = TARGET.points[annotation.coverage, 1] + TARGET.sensor_y
    assert 9.6 <= world_y.min() <= 10.1


@pytest.mark.parametrize(
    "changes",
    [
        {"id": "source"},
        {"drive": "other"},
        {"sensor_y": 10.5},
        {"seconds": 10.5},
        {"reported_pose": torch.full((4, 4), torch.nan, dtype=torch.float64)},
    ],
)
def test_unrelated_target_has_no_source(changes):
    propagator = LabelPropagator([SOURCE])
    assert propagator.find_sources(TARGET) == ["source"]
    assert propagator.find_sources(replace(TARGET, **changes)) == []
    assert propagator.propagate(replace(TARGET, **changes)) is None


def test_label_count_mismatch_names_frame():
    source = AnnotatedFrame.wrap(SOURCE, labels=Annotation.from_point_labels([1, 2]))
    with pytest.raises(ValueError, match="source has 24,000 points, but 2 labels"):
        LabelPropagator([source]).propagate(TARGET)


def test_vote_matches_reference():
    rng = np.random.default_rng(0)
    source, target = (rng.uniform(-2, 2, (n, 3)).astype(np.float32) for n in (3000, 2000))
    source[:2], target[:3, 0] = [[np.nan], [np.inf]], [np.nan, -np.inf, 1e30]
    classes = rng.integers(-1, 3, len(source)).astype(np.int16)
    expected = np.full(len(target), -1)
    for scale in 10, 2.5:
        votes = {}
        for voxel, label in zip(np.floor(source * np.float64(scale)), classes, strict=True):
            votes.setdefault(tuple(voxel), set()).add(label)
        for row, voxel in enumerate(np.floor(target * np.float64(scale))):
            if len(labels := votes.get(tuple(voxel), ())) == 1:
                [expected[row]] = labels
    np.testing.assert_array_equal(vote_in_voxels(source, classes, target), expected)


@pytest.mark.parametrize("sequence", [0, 4, 8])
def test_real_drive_precision_and_coverage(sample_data, sequence):
    frames = open_dataset(sample_data / "semantic-kitti")
    source, target = frames[10 * sequence], frames[10 * sequence + 4]
    labels = LabelPropagator([source]).propagate(target).point_labels
    truth = target.point_labels
    covered = (labels > 0) & (truth > 0)
    assert (labels == truth)[covered].float().mean() > 0.95
    assert covered.sum() > 0.5 * (truth > 0).sum()
