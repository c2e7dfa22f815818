"""MMDetection3D's detectors, voxel segmentors and data sets, from version 1.1."""

import functools
import math
import os
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn

from dal3d.data import Boxes
from dal3d.scoring.adapters import detection_heads as heads
from dal3d.scoring.adapters.base import Adapter, FrameInfo, Head, has_base_class
from dal3d.scoring.adapters.frame_info import describe_kitti_scans, get_nuscenes_log
from dal3d.scoring.model.prediction import Prediction
from dal3d.scoring.pool.prefetch import preserve_host_generators

_READ_EXAMPLE = "logits=output[0][0], kind='sigmoid'"
_FLIP_RATIOS = "flip_ratio_bev_horizontal", "flip_ratio_bev_vertical"  # Of RandomFlip3D.


class MMDetection3DAdapter(Adapter):
    name = "MMDetection3D"

    def __init__(self, model: Any) -> None:
        super().__init__(model)
        self._prefix = "pts_" if hasattr(model, "pts_bbox_head") else ""
        self._head: Any = getattr(model, f"{self._prefix}bbox_head", None)
        self._is_segmentor = has_base_class(getattr(model, "decode_head", None), "MinkUNetHead")
        if self._is_segmentor:
            self._head = model.decode_head

    @staticmethod
    def matches_model(model: nn.Module) -> bool:
        is_3d = has_base_class(model, "Base3DDetector", "Base3DSegmentor")
        return is_3d and hasattr(model, "data_preprocessor")

    @staticmethod
    def collate_samples(samples: list[Any]) -> Any:
        inputs = [sample["inputs"] for sample in samples]
        return {
            "inputs": {key: [frame[key] for frame in inputs] for key in inputs[0]},
            "data_samples": [sample["data_samples"] for sample in samples],
        }

    def find_head(self) -> Head:
        head, name = self._head, f"{self._prefix}bbox_head"
        if self._is_segmentor:
            return Head(
                read=_read_voxels,
                scans=lambda batch: batch["inputs"]["points"],
                outputs=["data_preprocessor", "decode_head.conv_seg"],
                dropout_site="backbone" if getattr(self.model, "neck", None) is None else "neck",
            )
        if head is None:
            names = [child for child, _ in self.model.named_children() if child.endswith("_head")]
            raise self.make_unknown_head_error(names[-1] if names else "", _READ_EXAMPLE)
        # A subclass that overrides `forward_single` returns other tensors.
        method_name = getattr(getattr(head, "forward_single", None), "__qualname__", None)
        if method_name == "Anchor3DHead.forward_single" and head.use_sigmoid_cls:
            read, logit_layer = self._read_anchors, f"{name}.conv_cls"
        elif method_name == "CenterHead.forward_single":
            read, logit_layer = self._read_heatmaps, None
        else:
            raise self.make_unknown_head_error(name, _READ_EXAMPLE)
        has_neck = getattr(self.model, f"{self._prefix}neck", None) is not None
        return Head(
            read=read,
            outputs=name,
            dropout_site=self._prefix + ("neck" if has_neck else "backbone"),
            nms_iou=(head.test_cfg or {}).get("nms_thr"),
            logit_layer=logit_layer,
        )

    def call_model(self, model: Any, batch: Any) -> Any:
        return model(**model.data_preprocessor(batch, False), mode="predict")

    def describe_frames(self, dataset: Any) -> list[FrameInfo] | None:
        if not hasattr(dataset, "get_data_info"):
            return None
        source = dataset
        while not hasattr(source, "test_mode") and hasattr(source, "dataset"):  # RepeatDataset
            source = source.dataset
        if not getattr(source, "test_mode", True):
            raise ValueError(
                f"the {type(source).__name__} has test_mode=False, so it augments scans and "
                "replaces frames at random; build the loader from cfg.test_dataloader, and set "
                "its dataset.ann_file to the pool's"
            )
        frames = [_describe_info(dataset.get_data_info(index)) for index in range(len(dataset))]
        paths = [str(frame.id) for frame in frames]
        ids = _convert_paths_to_ids(paths)
        if has_base_class(source, "KittiDataset", "SemanticKittiDataset") and not any(
            frame.drive for frame in frames
        ):
            return describe_kitti_scans(ids, paths)
        return [frame._replace(id=name) for frame, name in zip(frames, ids, strict=True)]

    def get_class_names(self, dataset: Any) -> Sequence[str] | None:
        head = self._head
        task_classes = [name for task in getattr(head, "class_names", ()) for name in task]
        class_count = len(task_classes) or getattr(head, "num_classes", None)
        # `init_model` stores the checkpoint's classes as `dataset_meta`.
        for meta in getattr(self.model, "dataset_meta", {}), getattr(dataset, "metainfo", {}):
            if len(names := meta.get("classes", ())) == class_count:
                return list(names)
        return task_classes or None

    def prepare_region_pool(self, pool: Any) -> Any:
        _validate_coordinates(pool)
        return pool

    def read_labels(
        self, output: Any, batch: Any, class_names: Sequence[str] | None
    ) -> list[Boxes] | list[torch.Tensor]:
        if self._is_segmentor:
            return [sample.pred_pts_seg.pts_semantic_mask.cpu() for sample in output]
        return [
            heads.make_boxes(
                _move_to_center(frame.bboxes_3d.tensor),
                frame.scores_3d,
                frame.labels_3d,
                class_names,
            )
            for frame in (sample.pred_instances_3d for sample in output)
        ]

    def _read_anchors(self, output: Any, batch: Any) -> Prediction:
        head = self._head
        logit_maps, box_maps, direction_maps = output  # Each has a tensor for each level.
        sizes = [level.shape[-2:] for level in logit_maps]
        levels = head.prior_generator.grid_anchors(sizes, device=logit_maps[0].device)
        anchors = torch.cat([level.reshape(-1, head.box_code_size) for level in levels])

        def flatten_levels(maps: Sequence[torch.Tensor], width: int) -> torch.Tensor:
            return torch.cat([heads.flatten_map(level, width) for level in maps], 1)

        deltas = flatten_levels(box_maps, head.box_code_size)
        boxes = _move_to_center(head.bbox_coder.decode(anchors[None], deltas))
        if head.use_direction_classifier:
            directions = flatten_levels(direction_maps, 2)
            yaw = boxes[..., 6:] - head.dir_offset
            half_turns = torch.floor(yaw / math.pi + head.dir_limit_offset)
            half_turns = (directions[..., 1:] > directions[..., :1]).float() - half_turns
            boxes = torch.cat([boxes[..., :6], boxes[..., 6:] + half_turns * math.pi], -1)
        return heads.make_sigmoid_prediction(flatten_levels(logit_maps, head.num_classes), boxes)

    def _read_heatmaps(self, output: Any, batch: Any) -> Prediction:
        head, coder = self._head, self._head.bbox_coder
        tasks = [levels[0] for levels in output]
        decode_boxes = functools.partial(
            heads.decode_center_boxes,
            cell_size=[length * coder.out_size_factor for length in coder.voxel_size],
            origin=coder.pc_range,
        )
        boxes = [
            decode_boxes(
                maps["reg"],
                maps["height"],
                maps["dim"].exp() if head.norm_bbox else maps["dim"],
                torch.atan2(maps["rot"][:, :1], maps["rot"][:, 1:]),
            )
            for maps in tasks
        ]
        logits = heads.concatenate_head_logits(
            [heads.flatten_map(maps["heatmap"]) for maps in tasks],
            torch.arange(sum(head.num_classes)).split(head.num_classes),
        )
        return heads.make_sigmoid_prediction(logits, torch.cat(boxes, 1))


def _read_voxels(outputs: Any, batch: Any) -> Prediction:
    inputs, samples = (outputs["data_preprocessor"][key] for key in ("inputs", "data_samples"))
    return Prediction(
        logits=outputs["decode_head.conv_seg"],
        frame=torch.cat([sample.batch_idx for sample in samples]),
        points=inputs["voxels"]["voxels"][:, :3],  # A voxel's features are one of its points.
        kind="logits",
    )


def _validate_coordinates(dataset: Any) -> None:
    """Raise if a pipeline in `dataset` moves the points of its first readable scan."""
    while hasattr(dataset, "dataset"):  # A DataLoader, Subset or RepeatDataset.
        dataset = dataset.dataset
    for part in getattr(dataset, "datasets", ()):
        _validate_coordinates(part)
    transforms, name = getattr(getattr(dataset, "pipeline", None), "transforms", []), None
    for index in range(len(dataset) if transforms else 0):
        with preserve_host_generators(), suppress(OSError, ValueError):  # Scoring reports these.
            name = _find_moving_transform(dataset.get_data_info(index), transforms)
            break
    if name:
        raise ValueError(
            f"the pipeline of the {type(dataset).__name__} moves points in {name}, so the regions "
            "of region_size would not be in the scans' coordinates; remove that transform"
        )


def _find_moving_transform(sample: Any, transforms: Sequence[Any]) -> str | None:
    """Return the name of the first of `transforms` that changes x or y, or that may flip them."""
    loaded = None
    for transform in transforms:
        sample = transform(sample)
        sample = sample[0] if isinstance(sample, list) else sample  # Test-time augmentation.
        if (points := sample.get("inputs", sample).get("points")) is None:
            continue
        xy = getattr(points, "tensor", points)[:, :2].numpy()
        keys = xy[:, 0] + 1j * xy[:, 1]
        loaded = keys if loaded is None else loaded
        # A transform may drop points, or add those of other sweeps.
        is_moved = 2 * np.isin(keys, loaded).sum() < min(len(keys), len(loaded))
        if is_moved or any(getattr(transform, name, 0) for name in _FLIP_RATIOS):
            return type(transform).__name__
    return None


def _move_to_center(boxes: torch.Tensor) -> torch.Tensor:
    """Convert `boxes` [..., 7 or more], whose z is that of the bottom face, to [..., 7]."""
    return torch.cat([boxes[..., :2], boxes[..., 2:3] + boxes[..., 5:6] / 2, boxes[..., 3:7]], -1)


def _describe_info(info: Mapping[str, Any]) -> FrameInfo:
    """Describe the sample `info`, with its scan's path as the id."""
    lidar = info["lidar_points"]
    drive, time = get_nuscenes_log(lidar["lidar_path"]), info.get("timestamp")
    if "context_name" in info:  # Waymo, whose timestamps are in microseconds.
        drive, time = info["context_name"], info["timestamp"] / 1e6
    pose = info.get("ego2global")
    if pose is not None:
        pose = np.reshape(pose, (4, 4)) @ lidar.get("lidar2ego", np.eye(4))
    return FrameInfo(lidar["lidar_path"], drive, time, pose)


def _convert_paths_to_ids(paths: Sequence[str]) -> list[str]:
    """Return the stems of `paths`, with their differing directories if the stems repeat."""
    stems = [Path(path).stem for path in paths]
    if len(set(stems)) == len(set(paths)):
        return stems
    root = os.path.commonpath(paths)
    return [Path(path).relative_to(root).with_suffix("").as_posix() for path in paths]
