"""Frustum crops for the refinement network, with a per-process cache."""

import itertools
import threading
from collections import OrderedDict
from collections.abc import Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple, cast

import numpy as np
import torch
from torch import Tensor

from dal3d import ops
from dal3d.data import Calibration, Frame, Sensor
from dal3d.data.file_cache import get_file_version
from dal3d.data.object_frames import require_image_boxes
from dal3d.data.scan import Array
from dal3d.learners.loading import choose_worker_count, iter_device_batches

BOX_FEATURE_COUNT = 8
MAX_CACHE_BYTES = 1 << 30
_OVERHEAD_BYTES = 1024  # A cache entry's key and array headers.
_BATCH_SIZE, _CHUNK_SIZE = 16, 512  # Scans per kernel call, and frames per cache look-up.
_DEPTH_SCALE = 80.0  # Metres.
_MAX_OFFSET = 4.0  # Metres from an object's median depth at which a centred crop clips.


class FrustumCrops(NamedTuple):
    """float16 `images` [K, side, side, channels] and float32 `box_features` [K, 8]; read-only."""

    images: Array
    box_features: Array


class FrustumScan(NamedTuple):
    """A frame's `points`, its [3, 4] LiDAR-to-image `projection`, and its image boxes [K, 4].

    `boxes` are in pixels, with margins. `rays` have none, and are in focal lengths from the centre.
    """

    points: Tensor
    projection: Tensor
    boxes: Tensor
    rays: Tensor


class _CameraView(NamedTuple):
    """A `frame` with its `calibration` and image `boxes` [K, 4], which are read only once."""

    frame: Frame
    calibration: Calibration
    boxes: Array


@dataclass(frozen=True)
class Cropper:
    """Makes crops of `size` + `spare` pixels, in which every window of `size` contains the box.

    A random window therefore gives random margins. The channels are depth and intensity or, if
    `centred`, occupancy, depth relative to the object's median, and intensity.
    Resume settings store this class's `repr`, so its name and fields must not change.
    """

    sensor: Sensor
    size: int
    spare: int
    centred: bool

    @property
    def channels(self) -> int:
        return 3 if self.centred else 2

    def crop_frames(self, frames: Iterable[Frame], device: torch.device) -> list[FrustumCrops]:
        """Return the crop of each image box of each of `frames`.

        Crops are computed in batches on `device`, and cached while their scan is unchanged.
        """
        crops: list[FrustumCrops] = []
        for chunk in itertools.batched(frames, _CHUNK_SIZE):
            views, selections = zip(*map(_find_source_view, chunk), strict=True)
            for (images, features), rows in zip(
                self._crop_views(views, device), selections, strict=True
            ):
                crops.append(FrustumCrops(images[rows], features[rows]))
        return crops

    def load(self, frame: Frame) -> FrustumScan:
        """Read and validate the input of `frame`."""
        return self._load_scan(_read_view(frame))

    def crop_batch(self, scans: Sequence[FrustumScan]) -> tuple[Tensor, Tensor]:
        """Return the fields of `FrustumCrops` for all boxes of `scans`, on their device."""
        points, projections, boxes, rays = zip(*scans, strict=True)
        normalized = [self.sensor.normalize(scan) for scan in points]
        crops = torch.cat(ops.frustum_crop(normalized, projections, boxes, self.size + self.spare))
        depth = crops[:, 0].clamp(max=10 * _DEPTH_SCALE)
        intensity = crops[:, 1].nan_to_num(0, 0, 0).clamp_(0, 2)
        inside = depth[:, self.spare : self.size, self.spare : self.size].flatten(1)
        median = _compute_positive_median(inside)
        if self.centred:
            offset = (depth - median[:, None, None]).clamp_(-_MAX_OFFSET, _MAX_OFFSET)
            occupancy = depth.sign()
            planes = [occupancy, offset * (2 / _MAX_OFFSET) * occupancy, 2 * intensity]
        else:
            planes = [depth / _DEPTH_SCALE, intensity]
        return torch.stack(planes, -1).half(), _compute_box_features(torch.cat(rays), median)

    def _crop_views(self, views: Sequence[_CameraView], device: torch.device) -> list[FrustumCrops]:
        keys = [self._get_cache_key(view) for view in views]
        crops = [_CACHE.get(key) for key in keys]
        missing: dict[Hashable, list[int]] = {}  # Objects of one frame share a key.
        for index, (key, cached) in enumerate(zip(keys, crops, strict=True)):
            if cached is None:
                missing.setdefault(key or index, []).append(index)
        missing_views = [views[indices[0]] for indices in missing.values()]
        results = self._compute_crops(missing_views, device) if missing else ()
        for indices, computed in zip(missing.values(), results, strict=True):
            if key := keys[indices[0]]:
                _CACHE.put(key, computed)
            for index in indices:
                crops[index] = computed
        return cast(list[FrustumCrops], crops)

    def _compute_crops(
        self, views: Sequence[_CameraView], device: torch.device
    ) -> Iterator[FrustumCrops]:
        workers = choose_worker_count(device)
        for _, scans in iter_device_batches(self._load_scan, views, _BATCH_SIZE, device, workers):
            ends = list(itertools.accumulate(len(scan.boxes) for scan in scans))
            images, features = (tensor.numpy(force=True) for tensor in self.crop_batch(scans))
            for start, end in itertools.pairwise([0, *ends]):
                # Copied, so that an evicted entry frees its memory.
                yield FrustumCrops(images[start:end].copy(), features[start:end].copy())

    def _load_scan(self, view: _CameraView) -> FrustumScan:
        frame, calibration, boxes = view
        points, camera = frame.points, calibration.camera_to_image.numpy()
        self.sensor.check(points, str(frame.scan_ref), projected=False)
        margin = (boxes[:, 2:] - boxes[:, :2]) * self.spare / (self.size - self.spare)
        grown = np.concatenate([boxes[:, :2] - margin, boxes[:, 2:] + margin], 1)
        rays = (boxes.reshape(-1, 2) - camera[:2, 2]) / camera.diagonal()[:2]
        tables = map(torch.from_numpy, (grown, rays.reshape(-1, 4)))
        return FrustumScan(points, calibration.lidar_to_image, *tables)

    def _get_cache_key(self, view: _CameraView) -> Hashable:
        """Return a key of every input of the crops of `view`; None if they cannot be cached."""
        frame, calibration, boxes = view
        try:
            version = get_file_version(frame.path)
        except FileNotFoundError:  # A user-defined frame may hold its points in memory.
            return None
        arrays = boxes, calibration.lidar_to_camera.numpy(), calibration.camera_to_image.numpy()
        content = b"".join([array.tobytes() for array in arrays])
        return version and (self, frame.scan_key, version, content)


def _read_view(frame: Frame) -> _CameraView:
    if (calibration := frame.calibration) is None:
        raise ValueError(
            f"frame {frame.id} has no calibration, which a frustum needs; see the KITTI "
            "object layout in docs/formats.md"
        )
    return _CameraView(frame, calibration, require_image_boxes(frame).numpy())


def _find_source_view(frame: Frame) -> tuple[_CameraView, slice]:
    """Return the view whose crops contain those of `frame`, and their rows in it.

    A single object takes a row of its parent frame's crops, so that the scan is read once.
    """
    if (parent := getattr(frame, "parent", None)) is not None:
        view, boxes = _read_view(parent), require_image_boxes(frame).tolist()
        if len(boxes) == 1 and boxes[0] in (parent_boxes := view.boxes.tolist()):
            index = parent_boxes.index(boxes[0])
            return view, slice(index, index + 1)
    return _read_view(frame), slice(None)


def _compute_positive_median(rows: Tensor) -> Tensor:
    """Return the lower median of the positive values in each of `rows`, or 0 if there are none."""
    return rows.where(rows > 0, torch.nan).nanmedian(1).values.nan_to_num_(0)


def _compute_box_features(rays: Tensor, depth: Tensor) -> Tensor:
    """Encode the position and size of boxes, which resizing to a crop discards, as [K, 8].

    `rays` [K, 4] is as in `FrustumScan`, and `depth` [K] is each box's median depth in metres.
    """
    azimuth, has_points = (rays[:, :1] + rays[:, 2:3]).abs() / 2, depth[:, None].sign()
    angles = (rays[:, 2:] - rays[:, :2]).clamp(min=1e-3).log()
    forward_distance = (depth[:, None] / (1 + azimuth.square()).sqrt()).clamp(min=0.5)
    metres = [
        (angles + (forward_distance / 2).log()) * 2,
        rays[:, 3:] * forward_distance - 1.6,
        depth[:, None] / 20 - 1.5,
    ]
    columns = [angles + 2.5, 3 * azimuth - 1, 1 - has_points, torch.cat(metres, 1) * has_points]
    return torch.cat(columns, 1).float().clamp_(-8, 8)


class _CropCache:
    """The most recently used crops, up to `MAX_CACHE_BYTES`."""

    def __init__(self) -> None:
        self._entries: OrderedDict[object, FrustumCrops] = OrderedDict()
        self._bytes = 0
        self._lock = threading.Lock()

    def get(self, key: object) -> FrustumCrops | None:
        with self._lock:
            if (crops := self._entries.get(key)) is not None:
                self._entries.move_to_end(key)
            return crops

    def put(self, key: object, crops: FrustumCrops) -> None:
        with self._lock:
            if self._entries.setdefault(key, crops) is crops:
                self._bytes += _OVERHEAD_BYTES + crops.images.nbytes
            while self._bytes > MAX_CACHE_BYTES:
                self._bytes -= _OVERHEAD_BYTES + self._entries.popitem(last=False)[1].images.nbytes


_CACHE = _CropCache()
