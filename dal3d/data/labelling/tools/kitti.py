"""KITTI's object detection layout."""

import math
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch

from dal3d.common.paths import create_parent_directories
from dal3d.data import kitti_text
from dal3d.data.boxes import UNKNOWN_OCCLUSION, Boxes
from dal3d.data.calibration import Calibration, read_calibration, to_homogeneous
from dal3d.data.camera import Camera
from dal3d.data.frame import Frame
from dal3d.data.label_files.kitti import read_kitti_boxes
from dal3d.data.labelling.camera_images import (
    choose_front_camera,
    encode_image,
    get_cameras,
    is_calibrated,
)
from dal3d.data.labelling.class_names import ClassNames, normalise_class_name
from dal3d.data.labelling.manifest import ManifestEntry
from dal3d.data.labelling.tools.base import Labels, Tool
from dal3d.data.labelling.tools.cuboids import drop_invalid_points
from dal3d.data.scan import Array

_MIN_TILT_COSINE = math.cos(math.radians(10))


class KittiTool(Tool):
    labels = "boxes"
    scan_file = "velodyne/{}.bin"
    label_file = "label_2/{}.txt"
    auxiliary_directories = frozenset({"calib", "planes"})
    saves_unopened_frames = False

    def __init__(self, classes: ClassNames) -> None:
        super().__init__(classes)
        for name in classes.names:
            if name.startswith("#") or normalise_class_name(name) == "dontcare":
                raise ValueError(
                    f"a KITTI line that starts with {name!r} is not a box; rename that class"
                )

    def encode_scan(self, points: Array) -> bytes:
        return drop_invalid_points(points).tobytes()

    def write_frame(
        self, root: Path, entry: ManifestEntry, frame: Frame, labels: Labels | None
    ) -> ManifestEntry:
        # A frame without pre-labels gets no label file, so an empty one comes from an annotator.
        boxes = labels if isinstance(labels, Boxes) and len(labels) else None
        to_camera = write_kitti_frame(root, entry.name, frame, boxes, entry.origin)
        return replace(entry, to_camera=tuple(to_camera[:3].ravel().tolist()))

    def write_shared_files(self, root: Path) -> None:
        (root / "label_2").mkdir(exist_ok=True)

    def read_labels(self, path: Path, entry: ManifestEntry) -> Boxes:
        # A tool that exports through its own camera also writes that camera's calibration.
        if (calibration_path := path.parent.parent / "calib" / path.name).is_file():
            return read_kitti_boxes(path, read_calibration(calibration_path))
        to_camera = torch.from_numpy(to_homogeneous(np.array(entry.to_camera)))
        to_image = torch.tensor(kitti_text.DEFAULT_CAMERA_TO_IMAGE)
        return read_kitti_boxes(path, Calibration(to_camera, to_image))


def write_kitti_frame(
    root: Path,
    name: str,
    frame: Frame,
    boxes: Boxes | None,
    origin: tuple[float, ...] = (0.0, 0.0, 0.0),
) -> Array:
    """Write the calibration and image of `frame`, and any `boxes`, as `name` under `root`.

    `boxes` are in the LiDAR frame, less the scan's `origin`. Return the [4, 4] transform from
    there to the camera frame of the written labels.
    """
    camera = choose_front_camera(list(filter(is_calibrated, get_cameras(frame, origin))))
    calibration = frame.calibration
    if camera and not (calibration and _has_same_projection(calibration, _convert_camera(camera))):
        calibration = _convert_camera(camera)
    to_camera, to_image = kitti_text.DEFAULT_LIDAR_TO_CAMERA, kitti_text.DEFAULT_CAMERA_TO_IMAGE
    image_size = kitti_text.DEFAULT_IMAGE_SIZE
    # A KITTI box's height is on the camera's y axis, so the camera must be nearly level.
    if calibration and -calibration.lidar_to_camera[1, 2] >= _MIN_TILT_COSINE:
        to_camera = calibration.lidar_to_camera.numpy()
        to_image = calibration.camera_to_image.numpy()
        if camera:
            image_size = camera.size
            path = create_parent_directories(root / "image_2" / f"{name}.png")
            path.write_bytes(encode_image(camera, ".png"))
    lines = kitti_text.format_object_calibration(to_camera, to_image)
    kitti_text.write_lines(root / "calib" / f"{name}.txt", lines)
    if boxes is not None:
        values = boxes.values.double().numpy()
        image_boxes, visible_fraction = kitti_text.project_boxes(
            values, to_camera, to_image, image_size
        )
        projected = Boxes.from_arrays(
            values,
            boxes.names,
            truncation=1 - visible_fraction,
            occlusion=np.full(len(boxes), UNKNOWN_OCCLUSION),
            image_boxes=np.where(visible_fraction[:, None] > 0, image_boxes, 0.0),
        )
        fields = {key: value for key, value in vars(boxes).items() if value is not None}
        fields["names"] = tuple("_".join(class_name.split()) for class_name in boxes.names)
        lines = kitti_text.format_labels(replace(projected, **fields), to_camera)
        kitti_text.write_lines(root / KittiTool.label_file.format(name), lines)
    return to_camera


def _has_same_projection(first: Calibration, second: Calibration) -> bool:
    a, b = (item.camera_to_image @ item.lidar_to_camera for item in (first, second))
    return torch.allclose(a, b, atol=1e-3)


def _convert_camera(camera: Camera) -> Calibration:
    assert camera.intrinsics is not None
    assert camera.lidar_to_camera is not None
    return Calibration(camera.lidar_to_camera, torch.nn.functional.pad(camera.intrinsics, (0, 1)))
