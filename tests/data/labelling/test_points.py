from xml.etree import ElementTree

import numpy as np
import pytest
import torch

from dal3d.data import Frame, open_dataset
from dal3d.data.labelling import read_return, untouched, write_batch
from tests.data.data_fixtures import make_scan, write_file
from tests.data.labelling.batch_fixtures import (
    POINT_CLASSES,
    create_zip,
    export_batch,
    get_label_path,
)

TOOL = "semantic-kitti"
PRELABELS = torch.arange(50) % 3


def export_with_raw_labels(root, raw_labels, classes=POINT_CLASSES):
    batch = export_batch(TOOL, root, [PRELABELS, PRELABELS, None], classes)
    write_file(
        get_label_path(root / "out", TOOL, batch.frames[2].name),
        np.array(raw_labels, "<u4").tobytes(),
    )
    return batch


def test_round_trip_preserves_real_scans_and_labels(sample_data, tmp_path):
    frames = open_dataset(sample_data / "semantic-kitti")[::60]
    labels = [frame.point_labels for frame in frames]
    batch = write_batch(TOOL, tmp_path / "out", frames, frames.class_names, labels)
    returned = read_return(tmp_path / "out", batch)
    assert untouched(returned) == set(returned)
    for frame, written, imported in zip(
        frames, open_dataset(tmp_path / "out"), returned, strict=True
    ):
        assert written.path.read_bytes() == frame.path.read_bytes()
        assert torch.equal(written.point_labels, frame.point_labels)
        assert torch.equal(imported.point_labels, frame.point_labels)


def test_import_reads_classes_and_instances(tmp_path):
    batch = export_with_raw_labels(tmp_path, [252 | 7 << 16] * 20 + [40] * 30)
    returned = read_return(create_zip(tmp_path / "out"), batch)
    assert untouched(returned) == set(returned[:2])
    assert returned[2].point_labels.tolist() == [1] * 20 + [2] * 30
    assert returned[2].point_instances.tolist() == [7] * 20 + [0] * 30


def test_import_skips_all_zero_label_file(tmp_path):
    batch = export_with_raw_labels(tmp_path, [0] * 50)
    assert [frame.id for frame in read_return(tmp_path / "out", batch)] == ["drive/0", "drive/1"]


@pytest.mark.parametrize(
    ("raw_labels", "message"),
    [([10] * 49, "wrong point count: expected 50"), ([50] * 50, r"unknown class ids \[50\]")],
)
def test_import_error_names_label_file(raw_labels, message, tmp_path):
    batch = export_with_raw_labels(tmp_path, raw_labels)
    with pytest.raises(ValueError, match=rf"{batch.frames[2].name}\.label: {message}"):
        read_return(tmp_path / "out", batch)


def test_export_assigns_custom_class_ids(tmp_path):
    batch = export_with_raw_labels(tmp_path, [302] * 50, ("ignored", "car", "mud & <sand>"))
    label_map = ElementTree.parse(tmp_path / "out" / "labels.xml").getroot()
    entries = {label.findtext("name"): label.findtext("id") for label in label_map}
    assert entries == {"ignored": "0", "car": "10", "mud & <sand>": "302"}
    assert read_return(tmp_path / "out", batch)[2].point_labels.tolist() == [2] * 50


def test_export_poses_separate_scans(tmp_path):
    export_batch(TOOL, tmp_path, [None] * 5, POINT_CLASSES)
    positions = torch.from_numpy(np.loadtxt(tmp_path / "out" / "poses.txt")[:, [3, 7]])
    max_range = max(
        frame.points[:, :3].norm(dim=1).max() for frame in open_dataset(tmp_path / "out")
    )
    assert len(positions) == 5
    assert torch.pdist(positions).min() > 2 * max_range


def compute_visible_mask(batch_directory, entry):
    """Apply point_labeler's filters, under the settings.cfg of `batch_directory`, to `entry`."""
    lines = (batch_directory / "settings.cfg").read_text().splitlines()
    settings = dict(line.split(": ") for line in lines)
    xyz = np.fromfile(batch_directory / entry.scan, "<f4").reshape(-1, 4)[:, :3]
    ranges = np.linalg.norm(xyz, axis=1)
    is_visible = (ranges >= float(settings["min range"])) & (ranges <= float(settings["max range"]))
    if settings.get("add car points") != "true":
        is_visible &= ~((xyz[:, 0] > -2) & (xyz[:, 0] < 3) & (np.abs(xyz[:, 1]) < 2))
    return is_visible


def export_points(root, xyz):
    """Export one scan that starts with the points `xyz`, all pre-labelled as class 1."""
    points = make_scan(50)
    points[: len(xyz), :3] = xyz
    frame = Frame("a", "", write_file(root / "a.bin", points.tobytes()))
    prelabels = [torch.ones(50, dtype=torch.int64)]
    return write_batch(TOOL, root / "out", [frame], POINT_CLASSES, prelabels)


def test_export_settings_show_near_and_distant_points(tmp_path):
    batch = export_points(tmp_path, [[1, 0.5, -1.5], [-1.9, -1.9, 3], [0.1, 0, 0], [180, 0, 0]])
    assert compute_visible_mask(tmp_path / "out", batch.frames[0]).all()
    assert read_return(tmp_path / "out", batch)[0].point_labels.all()


def test_export_omits_prelabels_of_hidden_points(tmp_path):
    batch = export_points(tmp_path, [[0, 0, 0], [np.nan, 1, 1], [0.001, 0, 0], [2500, 0, 0]])
    is_visible = compute_visible_mask(tmp_path / "out", batch.frames[0])
    assert is_visible.tolist() == [False] * 4 + [True] * 46
    returned = read_return(tmp_path / "out", batch)
    assert returned[0].point_labels.tolist() == is_visible.astype(int).tolist()
    assert untouched(returned) == set(returned)
