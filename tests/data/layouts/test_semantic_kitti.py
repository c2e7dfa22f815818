import numpy as np
import pytest
import torch

from dal3d.data import open_dataset
from tests.data.data_fixtures import P2, TEXT_VARIANTS, TO_CAMERA, make_scan, write_file

# The second pose is 2 m further along the camera's axis.
TEXTS = {
    "poses.txt": "1 0 0 0 0 1 0 0 0 0 1 0\n1 0 0 0 0 1 0 0 0 0 1 2\n",
    "times.txt": "0.0\n1.25e-01\n",
    "calib.txt": f"P0: {P2}\nP2: {P2}\nTr: {TO_CAMERA}\n",
}


@pytest.fixture
def sequence(tmp_path):
    """Sequence 08, labelled, beside 11, which is not."""
    directory = tmp_path / "kitti/dataset/sequences/08"
    for name in ("000000", "000001"):
        write_file(directory / f"velodyne/{name}.bin", make_scan(4))
        write_file(directory / f"voxels/{name}.bin", b"")
        write_file(directory / f"labels/{name}.label", np.array([99, 252 | 7 << 16, 60, 81], "<u4"))
    for name, text in TEXTS.items():
        write_file(directory / name, text)
    write_file(directory.parent / "11/velodyne/000000.bin", make_scan(4))
    return directory


def test_ids_independent_of_opened_level(sequence):
    for directory in (sequence, sequence / "velodyne"):
        assert open_dataset(directory).ids == ["08/000000", "08/000001"]
    for directory in sequence.parents[:3]:
        assert open_dataset(directory).ids == ["08/000000", "08/000001", "11/000000"]


def test_ids_omit_opened_directory(sequence, tmp_path):
    assert open_dataset(sequence.rename(tmp_path / "20240105")).ids == ["000000", "000001"]


def test_open_rejects_duplicate_ids(sequence, tmp_path):
    write_file(tmp_path / "kitti/08/velodyne/000000.bin", make_scan(4))
    with pytest.raises(ValueError, match="same ids"):
        open_dataset(tmp_path / "kitti")


def test_second_format_copy_skipped(sequence):
    write_file(sequence / "velodyne/000000.pcd", b"")
    assert [frame.path.name for frame in open_dataset(sequence)] == ["000000.bin", "000001.bin"]


def test_point_labels_map_to_classes(sequence):
    frames = open_dataset(sequence.parent)
    names = [frames.class_names[label] for label in frames[0].point_labels]
    assert names == ["ignored", "car", "road", "traffic-sign"]
    assert frames[0].point_labels.dtype == torch.int64
    assert frames[0].point_instances.tolist() == [0, 7, 0, 0]
    assert [frame.labelled for frame in frames] == [True, True, False]
    assert frames[2].point_labels is frames[2].pose is frames[2].time is None


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (bytes(12), "16 bytes.*got 12"),
        (bytes(17), "16 bytes.*got 17"),
        (np.array([10, 10, 3, 10], "<u4"), r"class ids.*\[3\]"),
    ],
)
def test_invalid_labels_report_path(sequence, content, message):
    write_file(sequence / "labels/000000.label", content)
    with pytest.raises(ValueError, match=rf"000000\.label.*{message}"):
        _ = open_dataset(sequence)[0].point_labels


def write_label_map(directory, *labels):
    entries = (f"<label><id>{raw}</id><name>{name}</name></label>" for raw, name in labels)
    return write_file(directory / "labels.xml", f"<config>{''.join(entries)}</config>")


def test_label_map_defines_custom_classes(sequence):
    write_label_map(sequence, (0, "unlabeled"), (1, "ground"))
    write_file(sequence / "labels/000000.label", np.array([0, 1, 1, 0], "<u4"))
    frames = open_dataset(sequence)
    assert frames.class_names == ("unlabeled", "ground")
    assert frames[0].point_labels.tolist() == [0, 1, 1, 0]
    write_file(sequence / "labels/000000.label", np.array([0, 301, 10, 301], "<u4"))
    frames = open_dataset(
        sequence, classes=write_label_map(sequence, (301, "mud"), (0, "void"), (10, "car"))
    )
    assert [frames.class_names[i] for i in frames[0].point_labels] == ["void", "mud", "car", "mud"]
    assert frames[:1].class_names == ("void", "mud", "car")
    with pytest.raises(ValueError, match=r"\(0, 301, 10\), got \[60, 81, 99, 252\]"):
        _ = frames[1].point_labels


def test_label_map_found_from_any_level(sequence, tmp_path):
    root = sequence.parents[1]
    write_label_map(root, (301, "mud"))
    (link := tmp_path / "link").symlink_to(sequence)
    for directory in (root, sequence.parent, sequence, sequence / "velodyne", link):
        assert open_dataset(directory).class_names == ("ignored", "mud")
    other = write_label_map(tmp_path, (302, "snow"))
    assert open_dataset(root, classes=other).class_names == ("ignored", "snow")
    write_label_map(batch := sequence.rename(tmp_path / "batch"), (303, "ice"))
    for directory in (batch, batch / "velodyne"):
        assert open_dataset(directory).class_names == ("ignored", "ice")


@pytest.mark.parametrize(
    "labels",
    [[], [(1, "")], [(-1, "a")], [(65536, "a")], [(1, "a"), (1, "b")], [(1, "a"), (2, "a")]],
)
def test_invalid_label_map_reports_path(sequence, labels):
    with pytest.raises(ValueError, match=r"labels\.xml: "):
        open_dataset(sequence, classes=write_label_map(sequence, *labels))


@pytest.mark.parametrize("transform_text", TEXT_VARIANTS.values(), ids=TEXT_VARIANTS)
def test_poses_and_times_follow_scan_number(sequence, transform_text):
    for name, text in TEXTS.items():
        write_file(sequence / name, transform_text(text))
    (sequence / "velodyne/000000.bin").unlink()
    (frame,) = open_dataset(sequence)
    assert frame.time == 0.125
    assert frame.pose.tolist() == [[1, 0, 0, 2], [0, 1, 0, 0], [0, 0, 1, 0], [0, 0, 0, 1]]
    assert frame.calibration.lidar_to_camera[2].tolist() == [1, 0, 0, -1]


def test_pose_uses_nominal_extrinsics(sequence):
    write_file(sequence / "calib.txt", f"P0: {P2}\nP2: {P2}\n")
    frame = open_dataset(sequence)[1]
    assert frame.pose[:3, 3].tolist() == pytest.approx([2, 0, 0])
    assert frame.calibration is None
    (sequence / "calib.txt").unlink()
    with pytest.raises(FileNotFoundError, match=r"calib\.txt"):
        _ = frame.pose


def test_cache_invalidates_on_change(sequence):
    frame = open_dataset(sequence)[1]
    assert frame.time == 0.125
    write_file(sequence / "times.txt", "0\n")
    with pytest.raises(ValueError, match=r"times\.txt.*none for 000001"):
        _ = frame.time


def test_splits_select_sequences(sequence):
    assert open_dataset(sequence.parent, split="val").drives == ["08", "08"]
    assert open_dataset(sequence.parent, split="test").drives == ["11"]
    with pytest.raises(ValueError, match="none of its frames"):
        open_dataset(sequence.parent, split="train")
    with pytest.raises(ValueError, match="train, val, test"):
        open_dataset(sequence.parent, split="valid")


def test_real_sequences_match_geometry(sample_data):
    frames = open_dataset(sample_data / "semantic-kitti")
    assert (len(frames), len(frames.class_names)) == (110, 20)
    for frame in frames[9::10]:
        road = frame.points[frame.point_labels == frames.class_names.index("road")]
        assert road[:, 2].median() == pytest.approx(-1.73, abs=0.25)
        # The car drives forwards.
        assert frame.pose[0, 3] > 5 * frame.pose[2, 3].abs()


LEARNING_MAP = """labels:
  0: "unlabeled"
  10: car
  252: moving-car  # comment
  40: "road"
color_map: {0: [0, 0, 0]}
learning_map: {0: 0, 252: 1, 10: 1, 40: 2}
learning_map_inv: {0: 0, 1: 10, 2: 40}
"""


@pytest.mark.parametrize(
    ("text", "expected_names", "expected_labels"),
    [
        (LEARNING_MAP, ("ignored", "car", "road"), [0, 1, 1, 2]),
        (LEARNING_MAP + "learning_ignore: {0: True, 1: True}", ("ignored", "road"), [0, 0, 0, 1]),
        (
            LEARNING_MAP.replace("unlabeled", "sand"),
            ("ignored", "sand", "car", "road"),
            [1, 2, 2, 3],
        ),
    ],
)
def test_learning_map_defines_classes(sequence, text, expected_names, expected_labels):
    write_file(sequence.parents[1] / "classes.yaml", text)
    write_file(sequence / "labels/000000.label", np.array([0, 252, 10, 40], "<u4"))
    frames = open_dataset(sequence)
    assert frames.class_names == expected_names
    assert frames[0].point_labels.tolist() == expected_labels


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("labels: {1: a}", "expected a learning_map"),
        ("learning_map: {1: 1}", "name for the raw id 1"),
        ("learning_map: {1: 1, 1: 2}", "id 1 already has another value"),
        ("learning_map: {1: [1]}", "collection"),
        ("learning_map: {1: 1", "not valid YAML"),
        ("#" * 2**20 + "\n", "up to 1 MiB"),
    ],
    ids=range(6),
)
def test_invalid_learning_map_reports_path(sequence, tmp_path, text, message):
    with pytest.raises(ValueError, match=rf"map\.yaml: .*{message}"):
        open_dataset(sequence, classes=write_file(tmp_path / "map.yaml", text))


def test_two_learning_maps_require_choice(sequence):
    paths = [write_file(sequence / name, LEARNING_MAP) for name in ("a.yaml", "b.yml")]
    with pytest.raises(ValueError, match=r"a\.yaml and b\.yml.*classes="):
        open_dataset(sequence)
    assert open_dataset(sequence, classes=paths[1]).class_names == ("ignored", "car", "road")


def write_sequence(directory, scan_names, x_positions):
    for name in scan_names:
        write_file(directory / f"velodyne/{name}.bin", make_scan(4))
    write_file(directory / "calib.txt", "Tr: 1 0 0 0 0 1 0 0 0 0 1 0")
    poses = "".join(f"1 0 0 {x} 0 1 0 0 0 0 1 0\n" for x in x_positions)
    write_file(directory / "poses.txt", poses)
    write_file(directory / "times.txt", "".join(f"{x}\n" for x in x_positions))
    return open_dataset(directory)


@pytest.mark.parametrize(
    "scan_names",
    [
        ["000001", "000002", "000003"],
        ["0", "5", "10"],
        ["1600000000000000", "1600000000100000", "1600000000200000"],
        ["1600000000.15", "1600000000.2", "1600000000.25"],
        ["scan8", "scan9", "scan10"],
    ],
)
def test_one_entry_per_scan_matches_in_order(tmp_path, scan_names):
    frames = write_sequence(tmp_path, scan_names, [0, 10, 20]).subset(scan_names)
    assert [(frame.pose[0, 3], frame.time) for frame in frames] == [(0, 0), (10, 10), (20, 20)]


def test_unmatched_poses_fail_for_every_scan(tmp_path):
    frames = write_sequence(tmp_path, ["1", "2", "4"], [0, 10, 20, 30])
    with pytest.raises(ValueError, match=r"poses\.txt: has 4 entries for 3 scans"):
        _ = frames[0].pose


def test_constant_poses_count_as_none(tmp_path):
    assert [frame.pose for frame in write_sequence(tmp_path, "012", [7, 7, 7])] == [None] * 3
