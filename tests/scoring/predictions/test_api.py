import json
import math

import numpy as np
import pytest
import torch

import dal3d
from dal3d.data import open_dataset
from dal3d.scoring.predictions.writer import write_predictions
from tests.scoring.predictions.fixtures import CARS, make_frame, make_rows, write_rows


def get_best(scores):
    row = int(scores.values.argmax())
    return row, scores.reasons[row]


@pytest.mark.parametrize(
    ("column", "value", "term", "reason"),
    [
        (8, 0.0, "flicker", "Car at x=30.0, y=-5.0 m is missed here"),
        (8, 0.4, "flicker", "is missed here (confidence 0.40)"),
        (8, 0.52, "threshold", "has confidence 0.52, against a threshold of 0.5"),
        (1, -4.0, "jump", "Car at x=30.0, y=-4.0 m jumps"),
        (3, 6.0, "size_change", "changes size"),
        (7, "Truck", "class_change", "Truck at x=30.0, y=-5.0 m changes class"),
    ],
)
def test_changed_box_makes_its_frame_best(column, value, term, reason, tmp_path):
    rows = make_rows()
    rows[10][1][column] = value
    scores = dal3d.score_predictions(write_rows(tmp_path, rows))
    assert get_best(scores)[0] == scores.components[term].argmax() == 10
    assert reason in get_best(scores)[1]
    torch.testing.assert_close(sum(scores.components.values()), scores.values)
    torch.testing.assert_close(scores.class_scores.sum(1), scores.values)


def test_isolated_box_is_picked_with_its_reason(tmp_path):
    rows = make_rows()
    rows[7].append([12, -9, -1, 0.8, 0.6, 1.7, 0, "Pedestrian", 0.9])
    scores = dal3d.score_predictions(write_rows(tmp_path / "day", rows).parent)
    assert dal3d.select(scores, 1) == ["day/000007"]
    assert scores.reasons[7].startswith("Pedestrian at x=12.0, y=-9.0 m is detected here")
    assert scores.class_names == ["Car", "Pedestrian"]
    assert (scores.box_histogram[7].tolist(), scores.box_count[6]) == ([3, 1], 3)
    assert (scores.drives[7], scores.times[7]) == ("day", pytest.approx(0.7))
    equal = dal3d.score_predictions(tmp_path, classes=scores.class_names)
    torch.testing.assert_close(equal.class_scores[7], scores.class_scores[7] * torch.tensor([1, 4]))
    assert dal3d.score_predictions(tmp_path, classes=["car"]).values.max() < 0.05


def test_drives_are_not_neighbours(tmp_path):
    write_rows(tmp_path / "a", make_rows())
    write_rows(tmp_path / "b", [rows[:1] for rows in make_rows()])
    assert dal3d.score_predictions(tmp_path).values.max() < 0.05


def test_poses_remove_ego_motion(tmp_path):
    frames = [make_frame(f"{i:06}", i / 10, yaw=0.4 * (i % 2)) for i in range(21)]
    rows = make_rows()
    for frame, boxes in zip(frames, rows, strict=True):
        for box, car in zip(boxes, CARS, strict=True):
            box[:2], box[6] = np.array(car) @ frame.pose[:2, :2].numpy(), -frame.yaw
    del rows[10][0]
    scores = dal3d.score_predictions(write_rows(tmp_path, rows), data=[*frames, make_frame("x")])
    assert (scores.values > 0.2).nonzero().tolist() == [[10]]
    assert (scores.failed, scores.poses.shape) == ({"x": "no prediction"}, (21, 4, 4))


def test_time_stamps_in_names_order_frames(tmp_path):
    rows = make_rows()
    del rows[10][0]
    for index, boxes in enumerate(rows):
        write_rows(tmp_path, [boxes], str(1_700_000_000 + index / 8))
    scores = dal3d.score_predictions(tmp_path)
    assert scores.times[scores.values > 0.2].tolist() == [1_700_000_001.25]


def test_second_model_adds_disagreement(tmp_path):
    rows, other_rows = make_rows(), make_rows()
    other_rows[4].append([12, -9, -1, 4, 1.8, 1.5, 0, "car", 0.95])
    for boxes in other_rows[14:]:
        del boxes[0]
    paths = [write_rows(tmp_path / "a", rows), write_rows(tmp_path / "b", other_rows[:-2])]
    scores = dal3d.score_predictions(paths)
    disagreement = scores.components["disagreement"]
    assert (disagreement > 0.01).nonzero()[:, 0].tolist() == [4, 14, 15, 16, 17, 18]
    assert "x=12.0, y=-9.0 m is missed here (confidence 0.00) but detected by" in scores.reasons[4]
    with pytest.raises(ValueError, match="a kind for each path"):
        dal3d.score_predictions(paths, kind="logits")


@pytest.mark.parametrize("rows", [[[]], [[], []], make_rows(1)])
def test_few_or_no_boxes_score_near_zero(rows, tmp_path):
    scores = dal3d.score_predictions([write_rows(tmp_path, rows)] * 2)
    assert scores.values.max() < 0.1
    assert len(dal3d.select(scores, 5)) == len(rows)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"min_confidence": 50}, "min_confidence must"),
        ({"frame_rate": math.nan}, "frame_rate must"),
        ({"classes": ["Cars"]}, "the choices are Car"),
        ({"kind": "percent"}, "no kind 'percent'"),
    ],
)
def test_invalid_option_is_named(options, message, tmp_path):
    with pytest.raises(ValueError, match=message):
        dal3d.score_predictions(write_rows(tmp_path, make_rows(2)), **options)


def test_too_many_boxes_are_refused(tmp_path):
    with pytest.raises(ValueError, match="up to 2,000 boxes"):
        dal3d.score_predictions(write_rows(tmp_path, [make_rows(1)[0] * 700]))


def test_real_shuffled_frames_have_no_tracks(sample_data):
    scores = dal3d.score_predictions(sample_data / "kitti-results/a")
    assert (len(scores), scores.times, scores.components["flicker"].max()) == (3769, None, 0)


def test_real_tracking_results_form_tracks(sample_data):
    path = sample_data / "kitti-tracking/results/pointrcnn"
    scores = dal3d.score_predictions(path, kind="logits")
    assert scores.plan == "predictions, with tracks in 8,008 of 8,008 frames"
    assert scores.ids[196] == "0001/000042"


def test_real_nuscenes_tracks_reveal_removed_box(sample_data, tmp_path):
    """The predictions are one scene's labels, so only the removed box is an error."""
    frames = open_dataset(sample_data / "nuscenes", require_scans=False)[:20]
    labels = [(frame, frame.boxes) for frame in frames]
    for _, boxes in labels:
        vars(boxes)["scores"] = torch.full([len(boxes)], 0.9)
    write_predictions(tmp_path, labels, "nuscenes")
    path = tmp_path / "results.json"
    before = dal3d.score_predictions(path, data=frames)
    content = json.loads(path.read_text())
    boxes = list(content["results"].values())[10]
    index = labels[10][1].names.index(name := labels[10][1].names[0])
    x, y = labels[10][1].values[index, :2].tolist()
    del boxes[index]
    path.write_text(json.dumps(content))
    for data in (frames, None):
        scores = dal3d.score_predictions(path, data=data)
        assert "tracks in 20 of 20" in scores.plan
    scores = dal3d.score_predictions(path, data=frames)
    assert (scores.values - before.values).argmax() == 10
    assert scores.reasons[10].startswith(f"{name} at x={x:.1f}, y={y:.1f} m is missed")
