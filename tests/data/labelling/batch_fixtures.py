"""Small batches, and label files as the annotation tools save them."""

import json
import shutil

import numpy as np
import torch

from dal3d.data import Boxes, Frame, kitti_text, read_calibration
from dal3d.data.labelling import TOOLS, write_batch
from dal3d.data.labelling.tools.cuboids import encode_cuboid
from tests.data.data_fixtures import make_scan, write_file

BOX_TOOLS = ("cvat", "sustechpoints", "kitti")
CLASSES = ("Car", "Traffic cone")
POINT_CLASSES = ("ignored", "car", "road")
# Rotated, and with three different sides.
BOXES = Boxes(
    torch.tensor([[12.5, -3.25, -0.8, 4.2, 1.8, 1.5, 0.6], [-6, 2, -1, 0.4, 0.3, 0.7, -2.9]]),
    CLASSES,
)
NO_BOXES = BOXES.take(slice(0))


def create_frames(directory, frame_count=3):
    return [
        Frame(
            f"drive/{index}",
            "drive",
            write_file(directory / f"{index}.bin", make_scan(50, index).tobytes()),
        )
        for index in range(frame_count)
    ]


def export_batch(tool, root, prelabels=(BOXES, BOXES, None), classes=CLASSES):
    frames = create_frames(root / "scans", len(prelabels))
    return write_batch(tool, root / "out", frames, classes, prelabels, name="first")


def get_label_path(root, tool, name):
    return root / TOOLS[tool].label_file.format(name)


def write_box_labels(root, tool, name, boxes):
    """Write `boxes` as `tool` saves them, for the frame `name` of the batch in `root`."""
    rows = list(zip(boxes.names, boxes.values.tolist(), strict=True))
    if tool == "kitti":
        to_camera = read_calibration(root / "calib" / f"{name}.txt").lidar_to_camera.numpy()
        zeros = np.zeros((len(rows), 4))
        attributes = {"truncation": zeros[:, 0], "occlusion": zeros[:, 0].astype(int)}
        names = tuple(class_name.strip().replace(" ", "_") for class_name in boxes.names)
        kitti_boxes = Boxes.from_arrays(
            boxes.values.numpy(), names, image_boxes=zeros, **attributes
        )
        text = "\n".join(kitti_text.format_labels(kitti_boxes, to_camera))
    elif tool == "cvat":
        objects = [{"key": str(index), "classTitle": row[0]} for index, row in enumerate(rows)]
        shape = {"geometryType": "cuboid_3d"}
        figures = [
            shape | {"objectKey": str(index), "geometry": encode_cuboid(row[1], "dimensions")}
            for index, row in enumerate(rows)
        ]
        text = json.dumps({"objects": objects, "figures": figures})
    else:
        text = json.dumps(
            [
                {"obj_type": class_name, "psr": encode_cuboid(box, "scale")}
                for class_name, box in rows
            ]
        )
    return write_file(get_label_path(root, tool, name), text)


def create_zip(directory):
    return shutil.make_archive(directory, "zip", directory.parent, directory.name)


def assert_boxes_close(actual, expected, tolerance=1e-5):
    assert actual.names == expected.names
    torch.testing.assert_close(actual.values, expected.values, atol=tolerance, rtol=0)
