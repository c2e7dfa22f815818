import shutil

import numpy as np
import pytest
import torch
from torch import nn

from dal3d import ops
from dal3d.data import Frame, open_dataset, single_objects
from dal3d.learners import load_checkpoint, make_learner, save_checkpoint, score_frames, train
from dal3d.learners.classification import crops
from tests.data.data_fixtures import write_file
from tests.learners.objects import format_result_line, write_objects

TINY = {"steps": 80, "batch_size": 16, "channels": 4, "hidden": 32}


@pytest.fixture(scope="module")
def object_frames(tmp_path_factory):
    return open_dataset(write_objects(tmp_path_factory.mktemp("object_frames"), 48))


@pytest.fixture(scope="module")
def frustum_model(object_frames):
    return train(make_learner("frustum", **TINY), object_frames[:36], device="cpu", progress=False)


def test_frustum_learns_classes_and_sizes(object_frames, tmp_path, device):
    model = train(
        make_learner("frustum", **TINY), object_frames[:36], device=device, progress=False
    )
    save_checkpoint(model, tmp_path / "model")
    model = load_checkpoint(tmp_path / "model", device)
    metrics = model.evaluate(object_frames[36:])
    assert metrics["accuracy"] == metrics["balanced_accuracy"] == 1
    assert metrics["box_mse"] < 0.05
    by_object = model.evaluate(single_objects(object_frames[36:]))
    assert by_object["box_mse"] == pytest.approx(metrics["box_mse"], rel=0.01)
    refined, expected = model.predict(object_frames[39]), object_frames[39].boxes
    groups = model.learner.classes
    assert all(
        label_name in groups[name]
        for label_name, name in zip(expected.names, refined.names, strict=True)
    )
    assert refined.boxes[:, 1].tolist() == pytest.approx(expected.values[:, 5].tolist(), abs=0.8)
    assert model.predict(object_frames[0]).boxes.shape == (0, 4)
    assert score_frames(model, object_frames[:4], progress=False).box_count.tolist() == [0, 1, 2, 3]


@pytest.mark.parametrize("score", ["bald", "entropy", "total_variance"])
def test_frame_score_equals_sum_of_object_scores(score, frustum_model, object_frames):
    objects = score_frames(
        frustum_model, single_objects(object_frames[:4]), score=score, progress=False
    )
    expected = torch.stack([part.sum() for part in objects.values.split([0, 1, 2, 3])])
    assert (objects.values > 0).all()
    for batch_size in (1, 4):
        scores = score_frames(frustum_model, object_frames[:4], score=score, batch_size=batch_size)
        torch.testing.assert_close(scores.values, expected, rtol=1e-3, atol=1e-5)
        torch.testing.assert_close(scores.embedding[3], objects.embedding[3:].mean(0))
        assert scores.histogram.sum(1).tolist() == [0, 1, 2, 3]


def test_weighted_scoring_reads_no_labels(frustum_model, object_frames):
    class FrameWithoutLabels:
        def __init__(self, frame):
            for name in (
                "id",
                "drive",
                "time",
                "pose",
                "path",
                "scan_ref",
                "points",
                "calibration",
            ):
                setattr(self, name, getattr(frame, name))
            self.image_boxes, self.scan_key = frame.image_boxes, (FrameWithoutLabels, frame.id)

    score = {"bald": 1, "total_variance": 0.5}
    scores = score_frames(
        frustum_model, [FrameWithoutLabels(frame) for frame in object_frames[:8]], score=score
    )
    assert torch.equal(
        scores.values, score_frames(frustum_model, object_frames[:8], score=score).values
    )


def test_paper_preset_matches_thesis(object_frames):
    learner, frame = make_learner("frustum", "paper", steps=1, batch_size=2), object_frames[3]
    model = train(learner, object_frames[:4], progress=False)
    modules = list(model.network.modules())
    assert [m.out_channels for m in modules if isinstance(m, nn.Conv2d)] == [32] * 4
    assert [m.out_features for m in modules if isinstance(m, nn.Linear)] == [256, 256, 256, 5, 4]
    assert [m.p for m in modules if isinstance(m, nn.Dropout)] == [0.5] * 4
    assert score_frames(model, object_frames[:4], passes=2).values[1:].all()

    boxes = frame.image_boxes
    margin = (boxes[:, 2:] - boxes[:, :2]) * 6 / 88
    wider = boxes + torch.cat([-margin, margin], 1)
    expected = ops.frustum_crop(frame.points, frame.calibration.lidar_to_image, wider)
    expected[:, 0] /= 80
    inputs = (
        learner.input(frame)[:, : -crops.BOX_FEATURE_COUNT].view(3, 100, 100, 2).permute(0, 3, 1, 2)
    )
    assert ((inputs - expected).abs() > 1e-3).sum() <= 8  # A point may round across a cell's edge.


def test_targets_are_width_height_length_and_distance(object_frames):
    learner = make_learner("frustum", classes={"a": ["car", "TRUCK"], "b": ["Pedestrian"]})
    (group,), (target,), *_ = learner.examples(object_frames[1:2]).columns
    boxes = object_frames[1].boxes
    x, y, _, length, width, height, _ = boxes.values[0].tolist()
    assert group == (boxes.names[0] == "Pedestrian")
    assert target * [2, 2, 10, 40] == pytest.approx([width, height, length, np.hypot(x, y)])


def test_examples_exclude_other_classes_and_unmatched_proposals(object_frames, tmp_path):
    names = [name for frame in object_frames for name in frame.boxes.names]
    learner = make_learner("frustum", classes={"a": ["Car"], "b": ["Truck"]}, balance=0)
    assert np.bincount(learner.examples(object_frames).columns[0]).tolist() == [
        names.count("Car"),
        names.count("Truck"),
    ]
    lines = map(format_result_line, [[0, 0, 5, 5], (object_frames[3].image_boxes[2] + 1).tolist()])
    write_file(tmp_path / "000003.txt", "".join(lines))
    frames = open_dataset(object_frames[0].path.parent, proposals=tmp_path)[3:4]
    learner = make_learner("frustum", balance=0)
    assert len(learner.input(frames[0])) == 2
    (target,) = learner.examples(frames).columns[1]
    assert (target == learner.examples(object_frames[3:4]).columns[1][2]).all()


def test_crop_cache_hits_invalidates_and_evicts(tmp_path, monkeypatch):
    reads, read = [], Frame.points.fget
    monkeypatch.setattr(Frame, "points", property(lambda self: reads.append(1) or read(self)))
    learner, frames = make_learner("frustum"), open_dataset(write_objects(tmp_path, 4))
    inputs = [learner.input(frames[3])]
    learner.input(frames[3]).zero_()
    assert torch.equal(learner.input(frames[3]), inputs[0])
    assert len(reads) == 1

    calibration = tmp_path / "calib" / "000003.txt"
    for change in (
        lambda: write_file(calibration, calibration.read_text().replace("600", "605")),
        lambda: write_file(
            tmp_path / "label_2" / "000003.txt", format_result_line([500, 100, 700, 250])
        ),
        lambda: shutil.copy2(frames[1].path, frames[3].path),
    ):
        change()
        inputs.append(learner.input(frames[3]))
        assert not torch.equal(*inputs[-2:])

    monkeypatch.setattr(crops, "MAX_CACHE_BYTES", 10_000)
    reads.clear()
    for frame in [*single_objects(frames)] * 2:
        make_learner("frustum", size=32).input(frame)
    assert len(reads) == 8


def test_single_objects_read_scan_once(tmp_path, monkeypatch):
    reads, read = [], Frame.points.fget
    monkeypatch.setattr(Frame, "points", property(lambda self: reads.append(1) or read(self)))
    learner, frames = make_learner("frustum"), open_dataset(write_objects(tmp_path, 4))[3:]
    rows = torch.cat([learner.input(single_object) for single_object in single_objects(frames)])
    assert torch.equal(rows, learner.input(frames[0]))
    assert len(reads) == 1


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"classes": {"a": ["Car"], "b": ["Trukc"]}}, "did you mean 'Truck'"),
        ({"classes": {"a": ["Car"], "b": ["car"]}}, "puts 'car' in both 'a' and 'b'"),
        ({"classes": {"a": ["Car"]}}, "at least 2 classes"),
        ({"classes": {"a": ["Tram"], "b": ["Misc"]}}, "hold no example"),
        ({"batch_size": 1}, "batch_size must be at least 2"),
        ({"size": 8}, "size must be from 16"),
        ({"margin": 1}, "margin must be from 0 to 0.5"),
        ({"balance": 2}, "balance must be from 0 to 1"),
        ({"sensor": "nuscenes"}, "does not fit the sensor"),
    ],
)
def test_invalid_settings_raise_value_error(settings, message, object_frames):
    with pytest.raises(ValueError, match=message):
        train(make_learner("frustum", **settings), object_frames[:4], progress=False)


def test_corrupt_scan_in_crop_batch_fails_alone(model, tmp_path):
    frames = open_dataset(write_objects(tmp_path, 4))
    frames[2].path.write_bytes(b"abc")
    scores = score_frames(model, frames, on_error="skip", progress=False)
    assert scores.ids == [frames.ids[index] for index in (0, 1, 3)]


def test_scoring_crops_scans_in_batches(frustum_model, tmp_path, monkeypatch):
    batch_sizes, crop = [], ops.frustum_crop
    monkeypatch.setattr(
        ops, "frustum_crop", lambda *args: batch_sizes.append(len(args[0])) or crop(*args)
    )
    monkeypatch.setattr(crops, "_BATCH_SIZE", 3)
    score_frames(frustum_model, open_dataset(write_objects(tmp_path, 5)), progress=False)
    assert batch_sizes[:2] == [3, 2]
