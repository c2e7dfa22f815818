"""CVAT's "Sly Point Cloud Format 1.0", which it reads and writes through Datumaro."""

import uuid
from dataclasses import replace
from pathlib import Path

import torch

from dal3d.common.paths import create_parent_directories
from dal3d.data.boxes import Boxes
from dal3d.data.camera import Camera
from dal3d.data.frame import Frame
from dal3d.data.label_files.cvat_sly import TRACK_ADVICE, read_sly_annotations
from dal3d.data.labelling.camera_images import encode_image, get_cameras
from dal3d.data.labelling.class_names import ClassNames, format_class_colour
from dal3d.data.labelling.manifest import ManifestEntry
from dal3d.data.labelling.tools import cuboids
from dal3d.data.labelling.tools.base import Labels, Tool
from dal3d.data.labelling.validation import MAX_BOXES
from dal3d.data.scan import Array

# If a name matches no frame of a task, CVAT matches by frame number. No task has these numbers, so
# it rejects pre-labels that are uploaded to the task of another batch.
_FIRST_FRAME_NUMBER = 1_000_000


class CvatTool(Tool):
    labels = "boxes"
    scan_file = "ds0/pointcloud/{}.pcd"
    label_file = "ds0/ann/{}.pcd.json"
    auxiliary_directories = frozenset({"related_images"})
    loads_prelabels = False

    def __init__(self, classes: ClassNames) -> None:
        super().__init__(classes)
        self._key_id_map: dict[str, dict[str, int]] = {
            section: {} for section in ("tags", "objects", "figures", "videos")
        }
        self._object_ids = cuboids.ObjectIds()
        self._track_ids: dict[tuple[int | None, str], int] = {}  # By clip and object key.

    def encode_scan(self, points: Array) -> bytes:
        return cuboids.encode_pcd(points)

    def write_frame(
        self, root: Path, entry: ManifestEntry, frame: Frame, labels: Labels | None
    ) -> ManifestEntry:
        for camera in get_cameras(frame, entry.origin):
            _write_image(root / "ds0" / "related_images" / f"{entry.name}_pcd", camera)
        # The tag makes a box part of a track. In a clip every box is, since CVAT's export loses a
        # class where a track and a shape have the same number.
        tags = [] if entry.clip is None else [{"name": "keyframe", "value": "true"}]
        object_ids = self._object_ids.assign_ids(entry, labels)
        objects, figures = [], []
        for object_id, name, box in zip(object_ids, entry.box_names, entry.box_values, strict=True):
            object_key = uuid.uuid5(uuid.NAMESPACE_OID, f"objects {object_id}").hex
            self._key_id_map["objects"][object_key] = object_id
            objects.append({"key": object_key, "classTitle": name, "tags": tags})
            figures.append(
                {
                    "key": self._allocate_key("figures", entry),
                    "objectKey": object_key,
                    "geometryType": "cuboid_3d",
                    "geometry": cuboids.encode_cuboid(list(box), "dimensions"),
                }
            )
        # Datumaro finds frames by their label files, so each frame needs one.
        frame_key = self._allocate_key("videos", entry, _FIRST_FRAME_NUMBER)
        content = {"description": "", "key": frame_key, "tags": []}
        path = root / self.label_file.format(entry.name)
        cuboids.write_json(path, content | {"objects": objects, "figures": figures})
        return entry

    def _allocate_key(self, section: str, entry: ManifestEntry, first_id: int = 1) -> str:
        next_id = first_id + len(self._key_id_map[section])
        key = uuid.uuid5(uuid.NAMESPACE_OID, f"{entry.name} {section} {next_id}").hex
        self._key_id_map[section][key] = next_id
        return key

    def write_shared_files(self, root: Path) -> None:
        shape = {"shape": "cuboid_3d", "geometry_config": {}}
        classes = [
            {"id": index, "title": name, "color": format_class_colour(index), **shape}
            for index, name in enumerate(self.classes.names)
        ]
        meta = {"classes": classes, "tags": [], "projectType": "point_clouds"}
        cuboids.write_json(root / "meta.json", meta)
        cuboids.write_json(root / "key_id_map.json", self._key_id_map)

    def read_labels(self, path: Path, entry: ManifestEntry) -> Boxes:
        """Read `path`. Calls come in the batch's order, so a track's keyframe is seen first."""
        boxes, tracks = read_sly_annotations(path)
        # Object keys change with each export, so a track is numbered by its first frame and box.
        first_id = int(entry.name.split("_")[-2]) * MAX_BOXES
        track_ids = [-1] * len(boxes)
        for index, track in enumerate(tracks):
            if track is None:
                continue
            key = entry.clip, track.key
            if track.is_interpolated and (entry.clip is None or key not in self._track_ids):
                raise ValueError(
                    f"{path}: a track interpolated a {boxes.names[index][:80]} from an unrelated "
                    f"frame, or from one that is not among the imported files; {TRACK_ADVICE}"
                )
            track_ids[index] = self._track_ids.setdefault(key, first_id + index)
        return replace(boxes, tracks=torch.tensor(track_ids, dtype=torch.int64))


def _write_image(directory: Path, camera: Camera) -> None:
    """Write the image of `camera` into `directory`, with its calibration in a JSON file."""
    name = f"{camera.name}{camera.suffix}"
    create_parent_directories(directory / name).write_bytes(encode_image(camera, camera.suffix))
    content: dict[str, object] = {"name": name}
    if camera.intrinsics is not None and camera.lidar_to_camera is not None:
        # CVAT rejects a rotation that is not orthonormal to 1e-5, as one with few digits is not.
        extrinsics = camera.lidar_to_camera[:3].clone()
        left, _, right = torch.linalg.svd(extrinsics[:, :3])
        extrinsics[:, :3] = left @ right
        matrices = {"extrinsicMatrix": extrinsics, "intrinsicMatrix": camera.intrinsics}
        content["meta"] = {"sensorsData": {k: m.flatten().tolist() for k, m in matrices.items()}}
    cuboids.write_json(directory / f"{name}.json", content)
