"""KITTI's object and tracking label files, whose boxes are in camera coordinates."""

from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from dal3d.data.boxes import Boxes
from dal3d.data.calibration import Calibration
from dal3d.data.file_cache import cache_by_file_version
from dal3d.data.limits import MAX_SEQUENCE_FRAMES
from dal3d.data.scan import Array
from dal3d.data.text_files import parse_numbers, read_lines

CLASS_NAMES = ("Car", "Van", "Truck", "Pedestrian", "Person_sitting", "Cyclist", "Tram", "Misc")
_CANONICAL_NAMES = {name.lower(): name for name in (*CLASS_NAMES, "DontCare")}
# Metres. The z column of a box in LiDAR coordinates is below this.
_MAX_LIDAR_Z = 5.0
_SAMPLED_FILE_COUNT = 32
_LIDAR_FRAME_ADVICE = (
    "KITTI's columns do not define the height reference or the yaw of a box in LiDAR coordinates; "
    "write each as 'x y z length width height yaw class' (centre, yaw from x towards y) in "
    "labels/N.txt, with the scans in points/"
)


@dataclass(frozen=True)
class KittiRows:
    """The lines of the KITTI file `path`, with their `line_numbers` [K] and class `names` [K].

    table: float64 [K, 15]: truncation, occlusion, alpha, image box, h w l, x y z, rotation_y, and
        the score or NaN.
    """

    path: Path
    line_numbers: Array
    names: Array
    table: Array

    def __getitem__(self, selection: Array) -> "KittiRows":
        return KittiRows(
            self.path, self.line_numbers[selection], self.names[selection], self.table[selection]
        )

    @property
    def is_object(self) -> Array:
        return np.asarray(self.names != "DontCare")

    @property
    def locations(self) -> Array:
        """The x, y, z columns [objects, 3], without DontCare regions."""
        return np.asarray(self.table[self.is_object, 10:13])

    def to_boxes(self, calibration: Calibration, tracks: Array | None = None) -> Boxes:
        """Convert to LiDAR coordinates through `calibration`. `tracks` [K] has each line's id."""
        is_object = self.is_object
        objects = self[is_object]
        objects._check_values(calibration)
        height, width, length, x, bottom, z, rotation, score = objects.table[:, 7:].T
        # The camera's y points down, and rotation_y is measured about it from the x axis.
        to_lidar = np.linalg.inv(calibration.lidar_to_camera.numpy())
        centre = to_lidar[:3] @ [x, bottom - height / 2, z, np.ones_like(x)]
        heading = to_lidar[:2, [0, 2]] @ [np.cos(rotation), -np.sin(rotation)]
        return Boxes.from_arrays(
            np.array([*centre, length, width, height, np.arctan2(heading[1], heading[0])]).T,
            tuple(objects.names),
            truncation=objects.table[:, 0],
            occlusion=objects.table[:, 1].astype(np.int64),
            image_boxes=objects.table[:, 3:7],
            scores=None if np.isnan(score).all() else score,
            tracks=None if tracks is None else tracks[is_object],
            dont_care=self.table[~is_object, 3:7],
        )

    def _check_values(self, calibration: Calibration) -> None:
        if (is_invalid := (self.table[:, 7:10] < 0).any(axis=1)).any():
            raise ValueError(
                f"{self.path}, line {self.line_numbers[is_invalid][0]}: the size is negative, so "
                "this is not a 3D box"
            )
        occlusion = self.table[:, 1]
        if (is_invalid := (occlusion % 1 != 0) | (np.abs(occlusion) > 2**31)).any():
            raise ValueError(
                f"{self.path}, line {self.line_numbers[is_invalid][0]}: expected an occlusion such "
                f"as 0, 1, 2 or 3, got {occlusion[is_invalid][0]:g}; is a column missing?"
            )
        if len(occlusion) and abs(calibration.lidar_to_camera.numpy()[1, 2]) < 0.5:
            raise ValueError(
                f"{self.path}: expected a Tr_velo_to_cam that maps the LiDAR's z axis to the "
                "camera's y axis, got an identity or another placeholder. Supply the real "
                f"calibration if the boxes are in camera coordinates. {_LIDAR_FRAME_ADVICE}"
            )


def parse_kitti_rows(path: Path, lines: list[tuple[int, list[str]]]) -> KittiRows:
    """Parse `lines`, the (line number, tokens) of `path`, each starting with a class name."""
    table = np.full((len(lines), 15), np.nan)
    for row, (line, tokens) in zip(table, lines, strict=True):
        row[: len(tokens) - 1] = parse_numbers(tokens[1:], (14, 15), path, line)
    names = [_CANONICAL_NAMES.get(tokens[0].lower(), tokens[0]) for _, tokens in lines]
    line_numbers = np.array([line for line, _ in lines], np.int64)
    return KittiRows(path, line_numbers, np.array(names, object), table)


def read_kitti_boxes(path: str | Path, calibration: Calibration) -> Boxes:
    """Read the KITTI label or result file `path`; `calibration` converts to LiDAR coordinates."""
    rows = parse_kitti_rows(Path(path), read_lines(Path(path)))
    boxes, locations = rows.to_boxes(calibration), rows.locations
    if len(locations) and locations[:, 2].max() < _MAX_LIDAR_Z:
        # A few objects beside or behind the camera look the same, so the other files decide.
        other_locations = _sample_locations(rows.path.parent)
        _check_camera_frame(rows.path, np.concatenate([locations, other_locations]))
    return boxes


def read_tracking_rows(path: Path) -> tuple[Array, Array, KittiRows]:
    """Read the tracking label or result file `path`: frame numbers [K], track ids [K] and rows."""
    lines = read_lines(path)
    prefixes = np.empty((len(lines), 2), np.int64)
    for prefix, (line, tokens) in zip(prefixes, lines, strict=True):
        if len(tokens) not in (17, 18):
            raise ValueError(f"{path}, line {line}: expected 17 or 18 columns, got {len(tokens)}")
        frame, track = parse_numbers(tokens[:2], (2,), path, line)
        if frame % 1 or track % 1 or not 0 <= frame < MAX_SEQUENCE_FRAMES or abs(track) > 2**53:
            raise ValueError(
                f"{path}, line {line}: expected a frame number under {MAX_SEQUENCE_FRAMES:,} and "
                f"an integer track id, got {frame:g} and {track:g}"
            )
        prefix[:] = frame, track
    rows = parse_kitti_rows(path, [(line, tokens[2:]) for line, tokens in lines])
    _check_camera_frame(path, rows.locations)
    return prefixes[:, 0], prefixes[:, 1], rows


@cache_by_file_version
def _sample_locations(directory: Path) -> Array:
    paths = sorted(directory.glob("[!.]*.txt"))
    locations = [np.empty((0, 3))]
    for path in paths[:: len(paths) // _SAMPLED_FILE_COUNT + 1]:
        with suppress(ValueError, OSError):  # Reported when that file's frame is read.
            locations.append(parse_kitti_rows(path, read_lines(path)).locations)
    return np.concatenate(locations)


def _check_camera_frame(path: Path, locations: Array) -> None:
    """Reject `locations` [K, 3] if they lie in a level plane across z, not across y."""
    if not len(locations):
        return
    x, y, z = locations.T
    median_z = np.median(z)
    is_z_height = -15 < median_z < 2 and np.mean(np.abs(z - median_z) < 3) >= 0.9
    # In camera coordinates, y is the distance from the camera down to the ground.
    is_y_lateral = np.mean((y < -1) | (y > 3.5)) >= 0.25
    if is_z_height and is_y_lateral and np.median(np.hypot(x, y)) > 5:
        raise ValueError(
            f"{path}: expected camera coordinates (y down, z forward), got boxes in the LiDAR "
            f"frame: z stays near {median_z:.1f}, and y spans {y.min():.1f} to {y.max():.1f}, so "
            f"Tr_velo_to_cam does not apply. {_LIDAR_FRAME_ADVICE}"
        )
