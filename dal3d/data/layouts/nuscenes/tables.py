"""An index of one version's tables. Each large table is read once, when first needed."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import chain, count
from pathlib import Path

import numpy as np

from dal3d.common.paths import prefix_errors_with_path
from dal3d.data.calibration import make_transforms
from dal3d.data.file_cache import cache_by_file_version
from dal3d.data.label_files.label_map import LabelMap
from dal3d.data.layouts.drive_files import are_placeholders
from dal3d.data.layouts.nuscenes import records
from dal3d.data.layouts.nuscenes.classes import build_label_map, get_class_name
from dal3d.data.layouts.nuscenes.records import SampleData, read_chunks, read_rows
from dal3d.data.limits import MAX_TEXT_VALUE
from dal3d.data.scan import Array

LIDAR_CHANNEL = "LIDAR_TOP"


class _TokenIndex[T](dict[str, T]):
    """Rows of the table `path` by token. An unknown token raises a ValueError."""

    def __init__(self, path: Path, items: Iterable[tuple[str, T]]) -> None:
        super().__init__(items)
        self._path = path

    def __missing__(self, token: str) -> T:
        raise ValueError(f"{self._path}: lacks the token {token[:80]!r}, which another table uses")


@dataclass(frozen=True)
class Annotations:
    """`values` [K, 10]: centre, quaternion, width, length, height. `instances` [K]: row indices."""

    values: Array
    instances: Array
    rows_by_sample: Mapping[str, Array]


class Tables:
    """The tables in `directory`, such as v1.0-mini."""

    def __init__(self, directory: Path) -> None:
        self.directory = directory
        self.sensors = self._read_index("sensor", records.SensorRecord)
        self.calibrations = self._read_index("calibrated_sensor", records.CalibratedSensor)
        scenes = self._read_index("scene", records.Scene)
        samples = self._read_index("sample", records.Sample)
        lidars = [sensor for sensor in self.sensors.values() if sensor.modality == "lidar"]
        lidars = [sensor for sensor in lidars if sensor.channel == LIDAR_CHANNEL] or lidars
        if len({sensor.channel for sensor in lidars}) != 1:
            raise ValueError(
                f"{directory / 'sensor.json'}: expected one LiDAR, or one named {LIDAR_CHANNEL}; "
                f"got {[sensor.channel for sensor in lidars]}"
            )
        # By sample token.
        self.keyframes: dict[str, SampleData] = {}
        self.images: dict[str, list[SampleData]] = defaultdict(list)
        for row in read_rows(directory / "sample_data.json", SampleData):
            if row.is_key_frame:
                if (sensor := self.get_sensor(row)) in lidars:
                    self.keyframes[row.sample_token] = row
                elif sensor.modality == "camera":
                    self.images[row.sample_token].append(row)
        # Sample tokens by scene name, in order of time.
        self.scenes: dict[str, list[str]] = defaultdict(list)
        for row in sorted(self.keyframes.values(), key=lambda row: row.timestamp):
            self.scenes[scenes[samples[row.sample_token].scene_token].name].append(row.sample_token)

    def _read_index[T: records.Record](self, name: str, row_type: type[T]) -> _TokenIndex[T]:
        path = self.directory / f"{name}.json"
        return _TokenIndex(path, ((row.token, row) for row in read_rows(path, row_type)))

    def get_sensor(self, row: SampleData) -> records.SensorRecord:
        return self.sensors[self.calibrations[row.calibrated_sensor_token].sensor_token]

    def check_filename(self, filename: str) -> str:
        """Return `filename`, from a table, which must stay below the data set's root."""
        if filename.startswith("/") or ".." in filename.split("/") or not filename.isprintable():
            raise ValueError(
                f"{self.directory}: expected file names below the data set's root in its tables, "
                f"got {filename[:200]!r}"
            )
        return filename

    def compute_pose(self, row: SampleData) -> Array:
        """Return the [4, 4] transform from the sensor of `row` to global coordinates."""
        ego_poses = self._keyframe_poses if row.is_key_frame else self._sweep_poses
        return np.asarray(
            ego_poses[row.ego_pose_token] @ self._mountings[row.calibrated_sensor_token]
        )

    def load_sweeps(self) -> None:
        """Read now the tables that accumulating sweeps needs."""
        _ = self._keyframe_poses, self._sweep_poses

    @cached_property
    def _mountings(self) -> _TokenIndex[Array]:
        return _index_transforms(
            self.directory / "calibrated_sensor.json", self.calibrations.values()
        )

    @cached_property
    def _keyframe_poses(self) -> _TokenIndex[Array]:
        images = (row for rows in self.images.values() for row in rows)
        return self._read_ego_poses([*self.keyframes.values(), *images])

    @cached_property
    def _sweep_poses(self) -> _TokenIndex[Array]:
        return self._read_ego_poses(self.sweeps.values())

    def _read_ego_poses(self, rows: Iterable[SampleData]) -> _TokenIndex[Array]:
        path, tokens = self.directory / "ego_pose.json", {row.ego_pose_token for row in rows}
        poses = _TokenIndex[Array](path, ())
        for chunk in read_chunks(path, records.TransformRecord):
            poses.update(_index_transforms(path, [row for row in chunk if row.token in tokens]))
        return poses

    @cached_property
    def scenes_without_poses(self) -> set[str]:
        """The scenes whose keyframes all have the same pose: a placeholder."""
        return {
            name
            for name, tokens in self.scenes.items()
            if are_placeholders([self.compute_pose(self.keyframes[token]) for token in tokens])
        }

    @cached_property
    def sweeps(self) -> _TokenIndex[SampleData]:
        """All of the LiDAR's rows of sample_data, keyframes included, by token."""
        path = self.directory / "sample_data.json"
        tokens = {row.calibrated_sensor_token for row in self.keyframes.values()}
        rows = (row for row in read_rows(path, SampleData) if row.calibrated_sensor_token in tokens)
        return _TokenIndex(path, ((row.token, row) for row in rows))

    @cached_property
    def instance_classes(self) -> dict[str, str]:
        """The class name of each instance, by token."""
        if not (self.directory / "instance.json").exists():
            return {}
        categories = self._read_index("category", records.Category)
        return {
            token: get_class_name(categories[instance.category_token].name)
            for token, instance in self._read_index("instance", records.Instance).items()
        }

    @cached_property
    def instance_names(self) -> Array:
        """The class name of each instance, by row index."""
        return np.array([*self.instance_classes.values()], object)

    @cached_property
    def box_class_names(self) -> tuple[str, ...]:
        """The classes that occur, with the benchmark's first: the other categories have a dot."""
        return tuple(
            sorted({*self.instance_classes.values()}, key=lambda name: ("." in name, name))
        )

    @cached_property
    def annotations(self) -> Annotations:
        path = self.directory / "sample_annotation.json"
        instance_indices = _TokenIndex(
            path.with_name("instance.json"), zip(self.instance_classes, count())
        )
        sample_indices: dict[str, int] = defaultdict(count().__next__)
        values, indices = [np.empty((0, 10))], [np.empty((0, 2), np.int32)]
        for chunk in read_chunks(path, records.Annotation) if path.exists() else ():
            numbers = chain.from_iterable(
                row.translation + row.rotation + row.size for row in chunk
            )
            values.append(np.fromiter(numbers, np.float64).reshape(-1, 10))
            if not ((np.abs(values[-1]) < MAX_TEXT_VALUE).all() and (values[-1][:, 7:] >= 0).all()):
                raise ValueError(f"{path}: expected finite boxes with sizes of 0 or more")
            pairs = [
                (sample_indices[row.sample_token], instance_indices[row.instance_token])
                for row in chunk
            ]
            indices.append(np.array(pairs, np.int32).reshape(-1, 2))
        samples, instances = np.concatenate(indices).T
        groups = np.split(np.argsort(samples, kind="stable"), np.bincount(samples).cumsum())
        return Annotations(
            np.concatenate(values), instances, dict(zip(sample_indices, groups, strict=False))
        )

    @cached_property
    def annotated_scenes(self) -> set[str]:
        """The scenes with at least one box. The others, as in v1.0-test, are unlabelled."""
        samples = self.annotations.rows_by_sample.keys()
        return {name for name, tokens in self.scenes.items() if not samples.isdisjoint(tokens)}

    @cached_property
    def lidarseg_files(self) -> dict[str, str]:
        """The name of each point label file, by sample_data token."""
        path = self.directory / "lidarseg.json"
        rows = read_rows(path, records.Lidarseg) if path.exists() else ()
        return {row.sample_data_token: self.check_filename(row.filename) for row in rows}

    @cached_property
    def label_map(self) -> LabelMap:
        path = self.directory / "category.json"
        rows = list(read_rows(path, records.Category))
        names = {row.index: row.name for row in rows if row.index is not None}
        if len(names) < len(rows) or not all(0 <= index < 256 for index in names):
            raise ValueError(
                f"{path}: expected a unique index from 0 to 255 in each category; use the "
                "category.json that comes with nuScenes-lidarseg"
            )
        return build_label_map(names)


def _index_transforms(path: Path, rows: Collection[records.TransformRecord]) -> _TokenIndex[Array]:
    values = np.array([row.translation + row.rotation for row in rows], np.float64).reshape(-1, 7)
    with prefix_errors_with_path(path):
        transforms = make_transforms(values)
    return _TokenIndex(path, zip((row.token for row in rows), transforms, strict=True))


@partial(cache_by_file_version, max_entries=8)
def _load_tables(directory: Path, *watched_paths: Path) -> Tables:
    return Tables(directory)


def load_tables(directory: Path) -> Tables:
    """Return the tables in `directory`. They are shared until its frames or boxes change."""
    paths = directory / "sample_data.json", directory / "sample_annotation.json"
    tables: Tables = _load_tables(directory, *filter(Path.exists, paths))
    return tables
