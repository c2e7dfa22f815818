import json
from dataclasses import replace

import pytest
import torch

from dal3d.data.labelling import Batch, read_return, write_batch
from tests.data.labelling.batch_fixtures import BOXES, CLASSES, create_frames, get_label_path

TRACKED_BOXES = replace(BOXES, tracks=torch.tensor([7, 9]))
CLIPS = [["drive/0", "drive/1"], ["drive/2", "drive/3"]]


def export_clips(tool, root, boxes=TRACKED_BOXES, clips=CLIPS):
    """Export two `clips` and a fifth frame for `tool` under `root`, each with `boxes`."""
    frames = create_frames(root / "scans", 5)
    batch = write_batch(tool, root / "out", frames, CLASSES, [boxes] * 5, clips=clips)
    return Batch.from_json(batch.to_json())


def mark_interpolated(root, entry, **fields):
    path = get_label_path(root / "out", "cvat", entry.name)
    content = json.loads(path.read_text())
    content["objects"][0] |= {"tags": [{"name": "keyframe", "value": "false"}], **fields}
    content["figures"][0]["objectKey"] = content["objects"][0]["key"]
    path.write_text(json.dumps(content))
    return content["objects"][0]["key"]


@pytest.mark.parametrize("tool", ["cvat", "sustechpoints"])
def test_tracks_link_boxes_only_within_clip(tool, tmp_path):
    *returned, single = read_return(tmp_path / "out", export_clips(tool, tmp_path))
    first, second, third, fourth = (frame.boxes.tracks.tolist() for frame in returned)
    assert (first, third) == (second, fourth)
    assert len({*first, *third}) == 4
    assert single.boxes.tracks is None


@pytest.mark.parametrize("tool", ["cvat", "sustechpoints"])
@pytest.mark.parametrize("tracks", [None, torch.tensor([-1, -1])])
def test_prelabels_without_tracks_get_distinct_ids(tool, tracks, tmp_path):
    batch = export_clips(tool, tmp_path, replace(BOXES, tracks=tracks))
    returned = read_return(tmp_path / "out", batch)[:4]
    assert len({track for frame in returned for track in frame.boxes.tracks.tolist()}) == 8


def test_sustechpoints_import_keeps_typed_object_ids(tmp_path):
    batch = export_clips("sustechpoints", tmp_path)
    path = get_label_path(tmp_path / "out", "sustechpoints", batch.frames[0].name)
    first, second = json.loads(path.read_text())
    path.write_text(json.dumps([first | {"obj_id": 41}, second | {"obj_id": ""}]))
    assert read_return(path, batch)[0].boxes.tracks.tolist() == [41, -1]


def test_cvat_import_accepts_interpolation_only_within_clip(tmp_path):
    batch = export_clips("cvat", tmp_path)
    key = mark_interpolated(tmp_path, batch.frames[1])
    first, second, *_ = read_return(tmp_path / "out", batch)
    assert torch.equal(first.boxes.tracks, second.boxes.tracks)
    mark_interpolated(tmp_path, batch.frames[2], key=key)
    with pytest.raises(ValueError, match="interpolated a Car from an unrelated frame"):
        read_return(tmp_path / "out", batch)


@pytest.mark.parametrize(
    "clips", [[["drive/0", "drive/2"]], [["drive/0"], ["drive/0"]], [["other"]]]
)
def test_write_batch_rejects_invalid_clips(clips, tmp_path):
    with pytest.raises(ValueError, match="clips must be disjoint runs of adjacent frames"):
        export_clips("cvat", tmp_path, clips=clips)
