"""A SUSTechPOINTS scene."""

import itertools
import math
import re
from collections import defaultdict
from dataclasses import replace
from pathlib import Path

import numpy as np

from dal3d.common.paths import create_parent_directories
from dal3d.data.boxes import Boxes
from dal3d.data.camera import Camera
from dal3d.data.frame import Frame
from dal3d.data.label_files.json_cuboids import read_sustech_boxes
from dal3d.data.labelling.camera_images import encode_image, get_cameras, is_calibrated
from dal3d.data.labelling.class_names import ClassNames, format_class_colour, normalise_class_name
from dal3d.data.labelling.manifest import ManifestEntry
from dal3d.data.labelling.tools import cuboids
from dal3d.data.labelling.tools.base import Labels, Tool
from dal3d.data.scan import Array

# The tool has a size, a colour and attributes for each of these; an entry of ours replaces them.
_BUILTIN_TYPE = re.compile(
    "Animal|BabyCart|Bicycle|BicycleGroup|BicycleRider|Bulldozer|Bus|Car|Cart|Child|ConcreteTruck|"
    "Cone|ConstructionCart|Crane|DontCare|Excavator|FireHydrant|ForkLift|FreightTricycle|"
    "LongVehicle|Misc|Motorcycle|MotorcyleRider|Pedestrian|PlatformCart|PoliceCar|RoadBarrel|"
    "RoadRoller|RoadWorker|SaftyTriangle|Scooter|ScooterRider|TourCar|TrafficBarrier|Tram|"
    "TrashCan|Trimotorcycle|Truck|Unknown[1-5]?|Van"
)
# Length, width and height in metres, by a word of the class name. The tool itself gives an
# unlisted class the size of a car.
_CAR_SIZE = (4.5, 1.8, 1.5)
_TYPICAL_SIZES = {
    "car": _CAR_SIZE,
    "van": (5.1, 1.9, 2.2),
    **dict.fromkeys(("truck", "bus", "trailer", "tram"), (10.0, 2.6, 3.2)),
    **dict.fromkeys(("pedestrian", "person"), (0.7, 0.6, 1.7)),
    **dict.fromkeys(("cyclist", "bicyclist", "motorcyclist", "rider"), (1.8, 0.6, 1.7)),
    **dict.fromkeys(("bicycle", "motorcycle", "scooter"), (1.8, 0.6, 1.2)),
    "cone": (0.4, 0.4, 0.7),
    "barrier": (2.0, 0.5, 1.0),
}
# A warp corrects a camera's orientation, but not its position: 3 cm is 0.17 degrees at 10 m.
_MAX_CAMERA_OFFSET = 0.03
_MIN_AXIS_COSINE = math.cos(math.radians(3))


class SustechPointsTool(Tool):
    labels = "boxes"
    scan_file = "lidar/{}.pcd"
    label_file = "label/{}.json"
    auxiliary_directories = frozenset({"calib", "ego_pose", "label_fusion", "meta"})

    def __init__(self, classes: ClassNames) -> None:
        super().__init__(classes)
        # The tool treats boxes with equal ids as one object, and edits them together across frames.
        self._object_ids = cuboids.ObjectIds()
        self._type_names = _build_type_names(classes.names)
        self._class_by_type_key = {
            normalise_class_name(type_name): name for name, type_name in self._type_names.items()
        }
        self._prelabel_sizes: dict[str, list[tuple[float, ...]]] = defaultdict(list)
        self._scene_cameras: dict[str, Camera] = {}

    def encode_scan(self, points: Array) -> bytes:
        return cuboids.encode_pcd(points)

    def write_frame(
        self, root: Path, entry: ManifestEntry, frame: Frame, labels: Labels | None
    ) -> ManifestEntry:
        for camera in get_cameras(frame, entry.origin):
            self._write_image(root, entry, camera)
        object_ids = self._object_ids.assign_ids(entry, labels)
        objects = [
            {
                "obj_id": str(object_id),
                "obj_type": self._type_names[name],
                "psr": cuboids.encode_cuboid(list(box), "scale"),
            }
            for object_id, name, box in zip(
                object_ids, entry.box_names, entry.box_values, strict=True
            )
        ]
        for name, box in zip(entry.box_names, entry.box_values, strict=True):
            self._prelabel_sizes[name].append(box[3:6])
        if objects:
            cuboids.write_json(root / self.label_file.format(entry.name), objects)
        return entry

    def _write_image(self, root: Path, entry: ManifestEntry, camera: Camera) -> None:
        """Write the image of `camera` for `entry`, as a camera of the scene under `root`.

        A scene has one calibration for each camera, and a batch spans drives. So the image is
        warped to the first scene camera of its name at its position, or else adds one.
        """
        for number in itertools.count(1):
            name = camera.name if number == 1 else f"{camera.name}-{number}"
            if _is_colocated(camera, target := self._scene_cameras.setdefault(name, camera)):
                break
        # The tool uses one suffix for a scene, and .jpg if a camera has a single image.
        path = create_parent_directories(root / "camera" / name / f"{entry.name}.jpg")
        path.write_bytes(encode_image(camera, ".jpg", target if is_calibrated(camera) else None))

    def write_shared_files(self, root: Path) -> None:
        # The tool cannot save without the directory, and its class list is in its source code.
        (root / "label").mkdir(exist_ok=True)
        type_map = {
            type_name: {"color": format_class_colour(index), "size": self._estimate_size(name)}
            for index, (name, type_name) in enumerate(self._type_names.items())
            if not _BUILTIN_TYPE.fullmatch(type_name)
        }
        cuboids.write_json(root / "obj_type_map.json", type_map)
        for name, camera in self._scene_cameras.items():
            if camera.intrinsics is not None and camera.lidar_to_camera is not None:
                calibration = {
                    "extrinsic": camera.lidar_to_camera.flatten().tolist(),
                    "intrinsic": camera.intrinsics.flatten().tolist(),
                }
                cuboids.write_json(root / "calib" / "camera" / f"{name}.json", calibration)

    def _estimate_size(self, name: str) -> list[float]:
        """Estimate the size of a new box of class `name`, from its pre-labels if it has any."""
        if sizes := self._prelabel_sizes.get(name):
            return [round(side, 2) for side in np.median(sizes, axis=0).tolist()]
        words = reversed(re.findall("[A-Z]?[a-z]+|[A-Z]+(?![a-z])", name))
        matches = (_TYPICAL_SIZES.get(word.lower()) for word in words)
        return list(next(filter(None, matches), _CAR_SIZE))

    def read_labels(self, path: Path, entry: ManifestEntry) -> Boxes:
        boxes = read_sustech_boxes(path)
        return replace(boxes, names=tuple(map(self._get_class_name, boxes.names)))

    def _get_class_name(self, type_name: str) -> str:
        # A class name or an explicit rename takes precedence over a generated type name.
        if type_name in self.classes:
            return type_name
        return self._class_by_type_key.get(normalise_class_name(type_name), type_name)


def _is_colocated(first: Camera, second: Camera) -> bool:
    """Return whether `first` and `second` have the same pose up to a warp, or no calibration."""
    if not (is_calibrated(first) and is_calibrated(second)):
        return is_calibrated(first) == is_calibrated(second)
    assert first.lidar_to_camera is not None
    assert second.lidar_to_camera is not None
    relative = first.lidar_to_camera @ second.lidar_to_camera.inverse()
    return bool(relative[:3, 3].norm() <= _MAX_CAMERA_OFFSET and relative[2, 2] >= _MIN_AXIS_COSINE)


def _build_type_names(class_names: tuple[str, ...]) -> dict[str, str]:
    """Map each of `class_names` to a distinct CSS identifier.

    The tool inserts a CSS rule for each type name at start-up, which fails on an invalid selector.
    """
    used_keys = set(map(normalise_class_name, class_names))
    type_names = {}
    for name in class_names:
        type_name = re.sub(r"^(?=[\d-])|[^\w-]", "_", "_".join(name.split()))
        if normalise_class_name(type_name) != normalise_class_name(name):
            while normalise_class_name(type_name) in used_keys:
                type_name += "_"
            used_keys.add(normalise_class_name(type_name))
        type_names[name] = type_name
    return type_names
