"""A SemanticKITTI sequence, as point_labeler opens it."""

import math
from pathlib import Path
from xml.etree import ElementTree

import numpy as np

from dal3d.common.paths import create_parent_directories
from dal3d.data import kitti_text
from dal3d.data.boxes import Boxes
from dal3d.data.frame import Frame
from dal3d.data.label_files.label_map import IGNORE_NAMES
from dal3d.data.labelling.camera_images import choose_front_camera, encode_image
from dal3d.data.labelling.class_names import ClassNames, compute_class_colour, normalise_class_name
from dal3d.data.labelling.manifest import ManifestEntry
from dal3d.data.labelling.tools.base import Labels, Tool
from dal3d.data.layouts.semantic_kitti import RAW_IDS
from dal3d.data.scan import Array, subsample_rows

# Custom classes get ids that SemanticKITTI does not use, so that labels made with the tool's
# default labels.xml are never read as other classes. The tool has colours for ids up to 1023.
_CUSTOM_IDS = range(300, 1024)
# The class of the points around the regions to label. It is pale on the tool's white background,
# and the tool's filter can hide it, which also protects it from the brush.
_SURROUNDINGS_ID, _SURROUNDINGS_NAME, _SURROUNDINGS_COLOUR = 299, "outside the regions", (240,) * 3
# Metres.
_MIN_RANGE, _DEFAULT_RANGE, _MAX_RANGE = 0.01, 50, 2000
_MAX_CENTRE_OFFSET = 100
# The tool reserves "max scans" buffers of GPU memory for a tile, each of 4.8 MB.
_DEFAULT_BUFFERS, _BUFFER_POINTS = 50, 150_000


def zero_invalid_points(points: Array) -> Array:
    """Copy `points` [N, 4] as little-endian float32, in order, with missing returns set to 0."""
    points = points.astype("<f4")
    xyz = points[:, :3].T.copy()  # NumPy reduces slowly along an axis of length 3.
    points[np.flatnonzero(~(np.isfinite(xyz).all(0) & xyz.any(0)))] = 0
    points[~np.isfinite(points)] = 0
    return points


class SemanticKittiTool(Tool):
    labels = "points"
    scan_file = "velodyne/{}.bin"
    label_file = "labels/{}.label"
    supports_regions = True

    def __init__(self, classes: ClassNames) -> None:
        super().__init__(classes)
        keys = [normalise_class_name(name) for name in classes.names]
        if keys[0] not in IGNORE_NAMES:
            raise ValueError(
                "the first of class_names is the class of unlabelled points, so it must be one of "
                f"{', '.join(IGNORE_NAMES)}; got {classes.names[0]!r}. Put 'ignored' before it"
            )
        if len(keys) > len(_CUSTOM_IDS):
            raise ValueError(
                f"point_labeler supports up to {len(_CUSTOM_IDS)} classes, got {len(keys)}"
            )
        standard_ids = {key: ids for key, ids in RAW_IDS.items() if key != "ignored"}
        has_custom_classes = not standard_ids.keys() >= {*keys[1:]}
        id_groups = [standard_ids.get(key, (_CUSTOM_IDS[index],)) for index, key in enumerate(keys)]
        id_groups[0] = RAW_IDS["ignored"]
        self._raw_ids = np.array([*(group[0] for group in id_groups), _SURROUNDINGS_ID], "<u2")
        self._index_by_raw_id = np.full(1 << 16, -1, np.int16)
        for index, group in enumerate(id_groups):
            # SemanticKITTI's merges, such as bus into other-vehicle, may not suit custom classes.
            self._index_by_raw_id[list(group[:1] if has_custom_classes else group)] = index
        self._frame_count, self._max_point_count, self._max_distance = 0, 0, 0.0
        self._has_regions, self._max_instance_ids = False, np.zeros(len(keys), "<u2")

    def encode_scan(self, points: Array) -> bytes:
        points = zero_invalid_points(points)
        is_valid = points[:, :3].any(axis=1)[:, None]
        if is_valid.any():
            # The tool hides points far from a scan's origin, and a shift changes no point label.
            centre = np.median(subsample_rows(points[is_valid[:, 0], :3], 1024), axis=0)
            if np.abs(centre).max() > _MAX_CENTRE_OFFSET:
                points[:, :3] -= is_valid * centre.round()
            squares = np.einsum("ij,ij->i", points[:, :3], points[:, :3], dtype=np.float64)
            self._max_distance = max(self._max_distance, math.sqrt(squares.max()))
        return points.tobytes()

    def find_hidden_points(self, scan_content: bytes) -> Array:
        xyz = np.frombuffer(scan_content, "<f4").reshape(-1, 4)[:, :3]
        squares = np.einsum("ij,ij->i", xyz, xyz, dtype=np.float64)
        return np.flatnonzero((squares < _MIN_RANGE**2) | (squares > _MAX_RANGE**2))

    def mark_surroundings(self, label_pairs: Array, is_outside: Array) -> Array:
        self._has_regions = True
        np.maximum.at(self._max_instance_ids, *label_pairs[label_pairs[:, 1] > 0].T)
        marker = np.array([len(self.classes.names), 0], "<u2")
        return np.where(is_outside[:, None], marker, label_pairs)

    def write_frame(
        self, root: Path, entry: ManifestEntry, frame: Frame, labels: Labels | None
    ) -> ManifestEntry:
        self._frame_count += 1
        self._max_point_count = max(self._max_point_count, entry.points)
        if camera := choose_front_camera(list(frame.cameras)):
            suffix = ".png" if camera.suffix == ".png" else ".jpg"
            path = create_parent_directories(root / "image_2" / f"{entry.name}{suffix}")
            path.write_bytes(encode_image(camera, suffix))
        if labels is not None and not isinstance(labels, Boxes):
            self.write_labels(root, entry.name, labels)
        return entry

    def write_labels(self, root: Path, name: str, label_pairs: Array) -> None:
        """Write uint16 [N, 2] `label_pairs` as the label file of the frame `name` under `root`."""
        path = create_parent_directories(root / self.label_file.format(name))
        path.write_bytes(self.encode_labels(label_pairs))

    def encode_labels(self, label_pairs: Array) -> bytes:
        """Encode uint16 [N, 2] `label_pairs` as the content of a label file."""
        columns = [self._raw_ids[label_pairs[:, 0]], label_pairs[:, 1]]
        return np.stack(columns, axis=1, dtype="<u2").tobytes()

    def write_shared_files(self, root: Path) -> None:
        (root / "labels").mkdir(exist_ok=True)
        # The brush paints every scan in a tile, so each scan gets its own tile, with an empty one
        # between. The spacing is a multiple of the tool's default tile size too.
        max_range = min(_DEFAULT_RANGE * (int(self._max_distance / _DEFAULT_RANGE) + 1), _MAX_RANGE)
        grid_size = math.ceil(math.sqrt(self._frame_count))
        grid_cells = np.stack(np.divmod(np.arange(self._frame_count), grid_size), axis=1)
        poses = np.tile(np.eye(3, 4), (self._frame_count, 1, 1))
        poses[:, :2, 3] = 4 * max_range * grid_cells
        settings = {
            "tile size": 2 * max_range,
            "max scans": max(_DEFAULT_BUFFERS, math.ceil(self._max_point_count / _BUFFER_POINTS)),
            "min range": _MIN_RANGE,
            "max range": max_range,
            # Without this, the tool hides the points with -2 < x < 3 and |y| < 2.
            "add car points": "true",
        }
        files = {
            "poses.txt": [kitti_text.format_numbers(pose) for pose in poses],
            "calib.txt": kitti_text.format_calibration(Tr=np.eye(4)),
            "settings.cfg": [f"{key}: {value}" for key, value in settings.items()],
            "labels.xml": [self.format_label_map()],
        }
        if self._max_instance_ids.any():  # New instances must not reuse the ids of hidden ones.
            pairs = zip(self._raw_ids, self._max_instance_ids, strict=False)
            files["instances.txt"] = [f"{raw_id}:{max_id}" for raw_id, max_id in pairs]
        for name, lines in files.items():
            kitti_text.write_lines(root / name, lines)

    def format_label_map(self) -> str:
        """Format the classes and their raw ids as the content of `labels.xml`."""
        config = ElementTree.Element("config")
        names = [*self.classes.names, *[_SURROUNDINGS_NAME] * self._has_regions]
        for index, name in enumerate(names):
            is_class = 0 < index < len(self.classes.names)
            fixed_colour = _SURROUNDINGS_COLOUR if index else (0, 0, 0)
            label = ElementTree.SubElement(config, "label")
            fields = {
                "id": str(self._raw_ids[index]),
                "name": name,
                "color": " ".join(
                    map(str, compute_class_colour(index) if is_class else fixed_colour)
                ),
                "root": "classes",
                "instanceable": "true" if is_class else "false",
            }
            for tag, text in fields.items():
                ElementTree.SubElement(label, tag).text = text
        ElementTree.indent(config)
        return ElementTree.tostring(config, encoding="unicode")

    def read_labels(self, path: Path, entry: ManifestEntry) -> Array | None:
        label_pairs = np.fromfile(path, "<u2").reshape(-1, 2)
        # When it opens a directory, the tool fills each missing label file with zeros.
        if len(label_pairs) and not label_pairs.any():
            return None
        label_pairs[label_pairs[:, 0] == _SURROUNDINGS_ID] = 0
        class_indices = self._index_by_raw_id[label_pairs[:, 0]]
        if class_indices.min(initial=0) < 0:
            unknown_ids = np.unique(label_pairs[class_indices < 0, 0])[:8].tolist()
            raise ValueError(
                f"{path}: unknown class ids {unknown_ids}; expected those of the batch's "
                "labels.xml, which the tool reads from its working directory"
            )
        label_pairs[:, 0] = class_indices
        return label_pairs
