"""Pointcept's segmentors and data sets."""

import copy
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils import data

from dal3d.scoring.adapters.base import Adapter, FrameInfo, Head, has_base_class
from dal3d.scoring.adapters.batch_keys import map_base_datasets
from dal3d.scoring.adapters.frame_info import describe_kitti_scans, describe_nuscenes_info
from dal3d.scoring.frame_ids import get_dataset_ids
from dal3d.scoring.model.prediction import Prediction
from dal3d.scoring.pool.indexed import WORKER_OPTIONS

# The keys that `_ScanDataset` adds: the scan's points, and those of them that the model receives.
_SCAN_KEY, _POINTS_KEY = "dal3d_scan", "dal3d_points"
_HIDDEN_KEYS = ("segment", "origin_segment", "instance", "origin_instance", _SCAN_KEY, _POINTS_KEY)
# RandomScale and RandomDropColor are absent: validation configs use them with fixed values.
_AUGMENTATIONS = (
    "ElasticDistortion",
    "RandomDropout",
    "RandomFlip",
    "RandomJitter",
    "RandomRotate",
    "RandomShift",
    "SphereCrop",
)


class PointceptAdapter(Adapter):
    name = "Pointcept"

    @staticmethod
    def matches_model(model: nn.Module) -> bool:
        return has_base_class(model, "DefaultSegmentor", "DefaultSegmentorV2") or (
            type(model).__module__.startswith("pointcept.") and hasattr(model, "backbone")
        )

    def find_head(self) -> Head:
        if has_base_class(self.model, "DefaultSegmentorV2"):
            return Head(
                read=_read_head,
                scans=_get_scans,
                outputs=["backbone", "seg_head"],
                dropout_site="backbone",
            )
        if not has_base_class(self.model, "DefaultSegmentor"):
            raise self.make_unknown_head_error("", "logits=output, kind='logits'")
        # SpUNet's decoder runs from its last stage to its first, and then its classifier.
        site = "backbone.dec.0" if has_base_class(self.model.backbone, "SpUNetBase") else None
        return Head(read=_read_logits, scans=_get_scans, dropout_site=site)

    def call_model(self, model: Any, batch: Any) -> Any:
        return model({key: value for key, value in batch.items() if key not in _HIDDEN_KEYS})

    def describe_frames(self, dataset: Any) -> list[FrameInfo] | None:
        if not has_base_class(dataset, "DefaultDataset"):
            return None
        if dataset.loop != 1:
            raise ValueError(
                f"the {type(dataset).__name__} has loop={dataset.loop}, so it repeats each frame; "
                "build it from cfg.data.val, and set its split to the pool's"
            )
        ids, entries = list(map(dataset.get_data_name, range(len(dataset)))), dataset.data_list
        if has_base_class(dataset, "SemanticKITTIDataset"):
            return describe_kitti_scans(ids, entries)
        if has_base_class(dataset, "NuScenesDataset"):
            return list(map(describe_nuscenes_info, ids, entries))
        if has_base_class(dataset, "WaymoDataset"):
            return list(map(_describe_waymo_frame, ids, map(Path, entries)))
        return list(map(FrameInfo, ids))

    def prepare_pool(self, pool: Any) -> Any:
        """Load one frame per batch, as Pointcept's tester does.

        PTv3's serialisation depth and patch size depend on all frames of a batch.
        """
        is_loader = isinstance(pool, data.DataLoader)
        dataset = pool.dataset if is_loader else pool
        if not isinstance(pool, data.DataLoader | data.Dataset):
            return pool  # The caller has formed its batches.
        if isinstance(dataset, data.IterableDataset):
            return pool
        options = {name: getattr(pool, name) for name in WORKER_OPTIONS} if is_loader else {}
        if isinstance(pool, data.DataLoader) and pool.batch_sampler is not None:
            sampler = getattr(pool.batch_sampler, "sampler", None)
            options["sampler"] = (
                [i for batch in pool.batch_sampler for i in batch] if sampler is None else sampler
            )
        dataset = map_base_datasets(_disable_augmentation, dataset)
        return data.DataLoader(dataset, collate_fn=_collate_frame, **options)

    def prepare_region_pool(self, pool: Any) -> Any:
        """Add the scans' own coordinates, since transforms such as PointClip change `coord`."""
        source = pool.dataset if isinstance(pool, data.DataLoader) else pool
        dataset = map_base_datasets(_ScanDataset, source)
        options = {name: getattr(pool, name) for name in ("sampler", *WORKER_OPTIONS)}
        return data.DataLoader(dataset, collate_fn=_collate_frame, **options)

    def read_labels(
        self, output: Any, batch: Any, class_names: Sequence[str] | None
    ) -> list[Tensor]:
        if "inverse" not in batch or len(batch["offset"]) != 1:
            raise ValueError(
                "point classes need one frame per batch, with the key 'inverse' that maps points "
                "to voxels; build the data set from cfg.data.val, with "
                "GridSample(return_inverse=True) and 'inverse' in Collect's keys"
            )
        return [output["seg_logits"].argmax(1)[batch["inverse"]].cpu()]


class _ScanDataset(data.Dataset[Any]):
    """The samples of `dataset`, with `_SCAN_KEY` and `_POINTS_KEY`."""

    def __init__(self, dataset: Any) -> None:
        if not hasattr(getattr(dataset, "transform", None), "transforms"):
            raise ValueError(
                "region_size needs each scan's coordinates from before the transforms, so pool "
                f"must be a Pointcept data set or its DataLoader, got a {type(dataset).__name__}; "
                "or pass read=lambda output, batch: Prediction(logits=output['seg_logits'], "
                "points=...), with each voxel's coordinates in the scan"
            )
        self._dataset, self.ids = dataset, get_dataset_ids(dataset)

    def __len__(self) -> int:
        return len(self._dataset)

    def __getitem__(self, index: int) -> Any:
        dataset = copy.copy(self._dataset)
        tracker = dataset.transform = _PointTracker(dataset.transform.transforms)
        sample, point_indices = dataset[index], tracker.point_indices
        if "fragment_list" in sample:
            sample = sample["fragment_list"][0]
            point_indices = point_indices[sample["index"]]
        return {**sample, _SCAN_KEY: tracker.scan, _POINTS_KEY: tracker.scan[point_indices]}


class _PointTracker:
    """Applies `transforms` to one sample, and keeps its `scan` and the remaining `point_indices`.

    The indices replace the labels, which every transform that samples points samples too.
    """

    def __init__(self, transforms: Sequence[Any]) -> None:
        self._transforms = transforms

    def __call__(self, sample: Any) -> Any:
        self.scan = torch.tensor(sample["coord"], dtype=torch.float32)
        point_indices = np.arange(len(self.scan))
        sample = {**sample, "segment": point_indices}
        for transform in self._transforms:
            sample = transform(sample)
            point_indices = sample.get("segment", point_indices)  # Collect may omit the key.
        self.point_indices = torch.as_tensor(point_indices).long()
        return sample


def _read_logits(output: Any, batch: Any) -> Prediction:
    return Prediction(logits=output["seg_logits"], points=batch.get(_POINTS_KEY), kind="logits")


def _read_head(outputs: Any, batch: Any) -> Prediction:
    # PTv3's first dropout is in its first stage, whose features would be a poor embedding.
    features = getattr(outputs["backbone"], "feat", outputs["backbone"])
    return Prediction(
        logits=outputs["seg_head"], embedding=features, points=batch.get(_POINTS_KEY), kind="logits"
    )


def _get_scans(batch: Any) -> list[Tensor]:
    return [batch[_SCAN_KEY]]


def _disable_augmentation(dataset: Any) -> Any:
    """Return `dataset`, or in test mode a copy without test-time augmentation."""
    for transform in getattr(getattr(dataset, "transform", None), "transforms", ()):
        if (name := type(transform).__name__) in _AUGMENTATIONS:
            raise ValueError(
                f"the {type(dataset).__name__} has the training transform {name}, so its scores "
                "would be of randomly altered scans; build it from cfg.data.val, and set its split "
                "to the pool's"
            )
    if not getattr(dataset, "test_mode", False):
        return dataset
    if dataset.test_crop is not None:
        raise ValueError(
            f"the {type(dataset).__name__} has test_cfg.crop, so no fragment covers a whole frame; "
            "set it to None, or build the data set from cfg.data.val"
        )
    dataset = copy.copy(dataset)
    dataset.aug_transform = [dict]
    return dataset


def _collate_frame(samples: list[Any]) -> Any:
    (sample,) = samples
    if "fragment_list" in sample:  # Test mode. Each fragment has one point of every voxel.
        sample = sample["fragment_list"][0]
    return {key: [value] if isinstance(value, str) else value for key, value in sample.items()}


def _describe_waymo_frame(frame_id: str, directory: Path) -> FrameInfo:
    """Describe the frame in `directory`, whose name is its timestamp in microseconds."""
    time = int(directory.name) / 1e6 if directory.name.isdecimal() else None
    pose = np.load(path) if (path := directory / "pose.npy").exists() else None
    return FrameInfo(frame_id, directory.parent.name, time, pose)
