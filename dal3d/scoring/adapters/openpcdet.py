"""OpenPCDet's detectors and data sets."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from dal3d.data import Boxes
from dal3d.scoring.adapters import detection_heads as heads
from dal3d.scoring.adapters.base import Adapter, FrameInfo, Head, has_base_class
from dal3d.scoring.adapters.frame_info import describe_kitti_scans, describe_nuscenes_info
from dal3d.scoring.model.prediction import Prediction

_INTEGER_KEYS = ("frame_id", "image_shape")
_READ_EXAMPLE = (
    "logits=output['batch_cls_preds'], boxes=output['batch_box_preds'], class_axis=-1, "
    "kind='sigmoid'"
)


class OpenPCDetAdapter(Adapter):
    name = "OpenPCDet"

    @staticmethod
    def matches_model(model: nn.Module) -> bool:
        return has_base_class(model, "Detector3DTemplate")

    def find_head(self) -> Head:
        model = self.model
        dense_head, roi_head = getattr(model, "dense_head", None), getattr(model, "roi_head", None)
        nms_iou = _get_nms_iou(model.model_cfg)
        if roi_head is not None:
            if not hasattr(roi_head, "shared_fc_layer"):
                raise self.make_unknown_head_error("roi_head", _READ_EXAMPLE)
            site = "roi_head.shared_fc_layer"  # After the proposals, so that passes share ROIs.
            return Head(read=_read_rois, outputs="roi_head", dropout_site=site, nms_iou=nms_iou)
        if has_base_class(dense_head, "AnchorHeadTemplate"):
            return Head(
                read=_read_anchors,
                outputs="dense_head",
                dropout_site="backbone_2d",
                nms_iou=nms_iou,
                logit_layer="dense_head.conv_cls",
            )
        if has_base_class(dense_head, "CenterHead"):
            head_count = len(model.dense_head.heads_list)
            return Head(
                read=self._read_heatmaps,
                outputs=[f"dense_head.heads_list.{index}" for index in range(head_count)],
                dropout_site="backbone_2d",
                nms_iou=_get_nms_iou(model.dense_head.model_cfg),
            )
        raise self.make_unknown_head_error(
            "" if dense_head is None else "dense_head", _READ_EXAMPLE
        )

    def call_model(self, model: Any, batch: Any) -> Any:
        # `load_data_to_gpu` makes all arrays float32, and the modules rely on it.
        return model(
            {
                key: value.float() if _is_float_input(key, value) else value
                for key, value in batch.items()
                if not key.startswith("gt_")
            }
        )

    def describe_frames(self, dataset: Any) -> list[FrameInfo] | None:
        if not has_base_class(dataset, "DatasetTemplate"):
            return None
        if dataset.training:
            raise ValueError(
                f"the {type(dataset).__name__} has training=True, so it augments scans, pastes "
                "labelled objects and replaces frames at random; build it with training=False, "
                "and set DATA_CONFIG.INFO_PATH['test'] and DATA_SPLIT['test'] to the pool's"
            )
        if infos := getattr(dataset, "kitti_infos", None):
            ids = [info["point_cloud"]["lidar_idx"] for info in infos]
            directory = Path(dataset.root_split_path, "velodyne")
            return describe_kitti_scans(ids, (directory / f"{name}.bin" for name in ids))
        if has_base_class(dataset, "NuScenesDataset", "LyftDataset"):
            return [describe_nuscenes_info(Path(i["lidar_path"]).stem, i) for i in dataset.infos]
        if has_base_class(dataset, "WaymoDataset"):
            return list(map(_describe_waymo_info, dataset.infos))
        return None  # The batches' "frame_id" gives the ids.

    def get_class_names(self, dataset: Any) -> Sequence[str]:
        return list(self.model.class_names)

    def read_labels(
        self, output: Any, batch: Any, class_names: Sequence[str] | None
    ) -> list[Boxes]:
        return [
            heads.make_boxes(f["pred_boxes"], f["pred_scores"], f["pred_labels"] - 1, class_names)
            for f in output[0]
        ]

    def _read_heatmaps(self, outputs: Mapping[str, Any], batch: Any) -> Prediction:
        head = self.model.dense_head
        cell_size = [length * head.feature_map_stride for length in head.voxel_size]
        boxes = [
            heads.decode_center_boxes(
                maps["center"],
                maps["center_z"],
                maps["dim"].exp(),
                torch.atan2(maps["rot"][:, 1:], maps["rot"][:, :1]),
                cell_size,
                head.point_cloud_range,
            )
            for maps in outputs.values()
        ]
        logits = heads.concatenate_head_logits(
            [heads.flatten_map(maps["hm"]) for maps in outputs.values()],
            head.class_id_mapping_each_head,
        )
        return heads.make_sigmoid_prediction(logits, torch.cat(boxes, 1))


def _read_anchors(output: Mapping[str, Any], batch: Any) -> Prediction:
    logits = output["batch_cls_preds"]
    if isinstance(logits, list):
        class_indices = [labels - 1 for labels in output["multihead_label_mapping"]]
        logits = heads.concatenate_head_logits(logits, class_indices)
    return heads.make_sigmoid_prediction(logits, output["batch_box_preds"])


def _read_rois(output: Mapping[str, Any], batch: Any) -> Prediction:
    logits, rois = output["batch_cls_preds"], output["rois"]
    return heads.make_sigmoid_prediction(
        logits,
        output["batch_box_preds"],
        rois=rois,
        mask=rois[..., 3] > 0,  # Frames with few proposals are padded with zeros.
        classes=output["roi_labels"] - 1 if logits.shape[-1] == 1 else None,
    )


def _is_float_input(key: str, value: Any) -> bool:
    return isinstance(value, Tensor) and key not in _INTEGER_KEYS


def _get_nms_iou(config: Mapping[str, Any]) -> float | None:
    """Return the NMS threshold in `config`; None if it has none, or one for each class."""
    threshold = config.get("POST_PROCESSING", {}).get("NMS_CONFIG", {}).get("NMS_THRESH")
    return float(threshold) if isinstance(threshold, int | float) else None


def _describe_waymo_info(info: Mapping[str, Any]) -> FrameInfo:
    microseconds = info.get("metadata", {}).get("timestamp_micros")
    time = None if microseconds is None else microseconds / 1e6
    drive = info["point_cloud"]["lidar_sequence"]
    return FrameInfo(info["frame_id"], drive, time, info.get("pose"))
