import json

import numpy as np
import pytest
import torch
import yaml

from dal3d.data import Boxes, OpenPcdetWriter, open_dataset
from tests.data.data_fixtures import TEXT_VARIANTS, encode_pcd, make_scan, to_records, write_file
from tests.data.layouts.layout_fixtures import (
    CAR_BOX,
    count_points_in_boxes,
    make_cuboid,
    write_image,
)

CAR_LINE = " ".join(map(str, CAR_BOX)) + " Car\n"
SUSTECH_LABELS = json.dumps([{"obj_type": "Car", "psr": make_cuboid(CAR_BOX, "scale")}])
# A box that a track interpolated is a label in a sequence, although not in a batch.
SLY_LABELS = json.dumps(
    {
        "objects": [
            {"key": "a", "classTitle": "Car", "tags": [{"name": "keyframe", "value": "false"}]}
        ],
        "figures": [
            {"objectKey": "a", "geometryType": "cuboid_3d"}
            | {"geometry": make_cuboid(CAR_BOX, "dimensions")}
        ],
    }
)


def write_scans(directory, names="01"):
    for name in names:
        write_file(directory / f"{name}.pcd", encode_pcd(to_records(make_scan(9)), "binary"))


def assert_single_car(frame):
    assert frame.boxes.names == ("Car",)
    assert frame.boxes.values[0].tolist() == pytest.approx(CAR_BOX, abs=1e-5)


@pytest.mark.parametrize(
    ("scan_directory", "label_file", "text"),
    [
        ("points", "labels/0.txt", CAR_LINE),
        ("lidar", "label/0.json", SUSTECH_LABELS),
        ("pointcloud", "ann/0.pcd.json", SLY_LABELS),
    ],
    ids=["openpcdet", "sustechpoints", "cvat"],
)
def test_existing_labels_are_read(tmp_path, scan_directory, label_file, text):
    scene = tmp_path / "scene"
    write_scans(scene / scan_directory)
    path = write_file(scene / label_file, text)
    for directory in tmp_path, scene, scene / scan_directory:
        frames = open_dataset(directory)
        paths = [frame.path.relative_to(directory).as_posix() for frame in frames]
        stems = ["scene/0", "scene/1"] if directory == tmp_path else ["0", "1"]
        assert frames.ids == (stems if scan_directory == "points" else paths)
        assert (frames.subset(paths).ids, frames.class_names) == (frames.ids, ("Car",))
    assert [frame.labelled for frame in frames] == [True, False]
    assert frames[1].boxes is None
    for transform_text in TEXT_VARIANTS.values():
        write_file(path, transform_text(text))
        assert_single_car(frames[0])
    write_file(path, text.replace("4.2", "-4.2"))
    with pytest.raises(ValueError, match=f"{path.name}.*sizes"):
        _ = frames[0].boxes


def test_cvat_frame_without_boxes_is_unlabelled(tmp_path):
    write_scans(tmp_path / "pointcloud")
    write_file(tmp_path / "ann/0.pcd.json", SLY_LABELS)
    write_file(tmp_path / "ann/1.pcd.json", '{"objects": [], "figures": []}')
    assert [frame.labelled for frame in open_dataset(tmp_path)] == [True, False]


def test_class_names_unite_scenes(tmp_path):
    for name in "Van", "Car":
        write_scans(tmp_path / name / "points", ["1600000000.1", "1600000000.2"])
        write_file(tmp_path / name / "labels/1600000000.1.txt", CAR_LINE.replace("Car", name))
    frames = open_dataset(tmp_path)
    assert frames.class_names == ("Car", "Van")
    assert frames[1].time == 1600000000.2


def test_sustechpoints_scene_has_cameras_and_no_radar(tmp_path):
    write_scans(tmp_path / "lidar")
    write_scans(tmp_path / "radar/front")
    image_path = write_image(tmp_path / "camera/front/0.jpg")
    calibration = {"extrinsic": list(range(16)), "intrinsic": list(range(9))}
    write_file(tmp_path / "calib/camera/front.json", json.dumps(calibration))
    first, second = open_dataset(tmp_path)
    (camera,) = first.cameras
    assert (camera.name, camera.size, second.cameras) == ("front", (8, 6), ())
    assert (camera.lidar_to_camera[0, 3], camera.intrinsics[0, 2]) == (3, 2)
    assert camera.read_image() == image_path.read_bytes()


def test_cvat_kitti_raw_export_keeps_geometry_and_frames(tmp_path):
    x, y, z, length, width, height, yaw = CAR_BOX
    pose = {"tx": x, "ty": y, "tz": z, "rx": 0, "ry": 0, "rz": yaw}
    pose |= {"occlusion": 0, "occlusion_kf": 0, "truncation": 0}
    elements = "".join(f"<{tag}>{value}</{tag}>" for tag, value in pose.items())
    write_file(
        tmp_path / "tracklet_labels.xml",
        f"<a><tracklets><count>1</count><item><objectType>Car</objectType><h>{width}</h>"
        f"<w>{length}</w><l>{height}</l><first_frame>1</first_frame>"
        f"<poses><count>1</count><item>{elements}</item></poses></item></tracklets></a>",
    )
    write_file(tmp_path / "frame_list.txt", "0 1\n1 2\n2 3\n")
    write_scans(tmp_path / "velodyne_points/data", "1234")
    frames = open_dataset(tmp_path)
    assert [frame.labelled for frame in frames] == [False, True, False, False]
    assert [len(frame.boxes) for frame in frames[:3]] == [0, 1, 0]
    assert_single_car(frames["2"])


@pytest.mark.parametrize(
    ("scan_directory", "label_file", "text"),
    [
        ("points", "labels/0.json", "{}"),
        ("lidar", "label/0.txt", CAR_LINE),
        ("velodyne", "labels/0.txt", CAR_LINE),
        ("scans", "annotations/0.pcd.json", "{}"),
        ("scans", "labels/0.npy", ""),
        ("scans", "scans/label_2/0.txt", ""),
        ("scans", "scans/0.label", ""),
        ("scans", "scans/0.txt", CAR_LINE),
        ("scans", "scans/0.json", SUSTECH_LABELS),
    ],
    ids=range(9),
)
def test_unsupported_label_file_is_an_error(tmp_path, scan_directory, label_file, text):
    write_scans(tmp_path / scan_directory)
    write_file(tmp_path / label_file, text)
    for directory in tmp_path, tmp_path / scan_directory:
        first, second = open_dataset(directory)
        assert (len(first.points), second.labelled) == (9, False)
        for name in "labelled", "boxes", "point_labels":
            with pytest.raises(ValueError, match=f"{label_file}: cannot read"):
                getattr(first, name)


def test_metadata_files_are_not_labels(tmp_path):
    write_scans(tmp_path)
    write_file(tmp_path / "0.txt", "1 0 0 0 0 1 0 0 0 0 1 0\n")
    write_file(tmp_path / "1.json", '{"timestamp": 1}')
    assert [frame.labelled for frame in open_dataset(tmp_path)] == [False, False]


def test_openpcdet_writer_round_trips(tmp_path):
    points = torch.from_numpy(make_scan(9))
    boxes = Boxes(torch.tensor([CAR_BOX]), ("traffic cone",))
    writer = OpenPcdetWriter(tmp_path, ["traffic cone", "Person"])
    writer.write_frame("a", torch.cat([points, torch.full((1, 4), torch.nan)]), boxes)
    writer.write_frame("b", points, boxes.take(slice(0)))
    writer.write_frame("c", points, boxes, "val")
    writer.write_frame("d", points, None, "pool")
    for name in "a", "../a":
        with pytest.raises(ValueError, match="name must be unique"):
            writer.write_frame(name, points, None)
    writer.finish()
    for split, name in {"train": "a", "train_empty": "b", "val": "c", "pool": "d"}.items():
        assert open_dataset(tmp_path, split=split).ids == [name]
    frames = open_dataset(tmp_path)
    assert [frame.labelled for frame in frames] == [True, True, True, False]
    assert torch.equal(frames[0].points, points)
    assert torch.equal(frames[0].boxes.values, boxes.values)
    config = yaml.safe_load((tmp_path / "custom_dataset.yaml").read_text())
    assert config["MAP_CLASS_TO_KITTI"] == {"traffic_cone": "Car", "Person": "Pedestrian"}


def test_real_custom_data_sets(sample_data):
    boats = open_dataset(sample_data / "openpcdet-custom")
    assert (len(boats), boats.class_names) == (12, ("boat",))
    counts = [count for frame in boats for count in count_points_in_boxes(frame)]
    assert len(counts) == 21
    assert np.median(counts) > 20
    assert open_dataset(sample_data / "openpcdet-custom", split="val").ids[0] == "000300"
    names = [name for frame in open_dataset(sample_data / "astyx") for name in frame.boxes.names]
    assert (len(names), names.count("Car")) == (3159, 2941)
