"""Write predicted boxes in the formats that `read_predictions` reads."""

import json
import math
from collections.abc import Callable, Iterable
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch

from dal3d.common.config import validate_choice
from dal3d.common.paths import create_parent_directories
from dal3d.data import Boxes, Frame, kitti_text
from dal3d.data.label_files.lidar_text import format_class_name, format_lidar_boxes
from dal3d.scoring.predictions.boxes import transform_boxes

type Predictions = Iterable[tuple[Frame, Boxes]]

_NUSCENES_INPUTS = ("lidar", "camera", "radar", "map", "external")


def write_predictions(directory: Path, predictions: Predictions, format_name: str) -> None:
    """Write each frame's boxes, which have scores, to the empty `directory` in `format_name`."""
    validate_choice("prediction format", format_name, WRITERS)
    WRITERS[format_name](directory, predictions)


def validate_file_id(frame_id: str) -> str:
    """Return `frame_id`, unless as a relative path it would leave its directory."""
    if {"", ".", ".."} & {*frame_id.split("/")}:
        raise ValueError(f"expected a frame id that is a relative path, got {frame_id!r}")
    return frame_id


def _write_lidar_text(directory: Path, predictions: Predictions) -> None:
    for frame, boxes in predictions:
        rows = zip(format_lidar_boxes(boxes), _get_scores(boxes), strict=True)
        lines = (f"{line} {score:.6f}" for line, score in rows)
        kitti_text.write_lines(directory / f"{validate_file_id(frame.id)}.txt", lines)


def _write_kitti_objects(directory: Path, predictions: Predictions) -> None:
    for frame, boxes in predictions:
        lines = _format_kitti_lines(frame, boxes)
        kitti_text.write_lines(directory / f"{validate_file_id(frame.id)}.txt", lines)


def _write_kitti_tracking(directory: Path, predictions: Predictions) -> None:
    for frame, boxes in predictions:
        sequence, _, number = validate_file_id(frame.id).rpartition("/")
        if not (sequence and number.isdecimal() and number == f"{int(number):06}"):
            raise ValueError(
                f"the format kitti-tracking requires ids such as 0001/000042, got {frame.id!r}; "
                "use the format lidar"
            )
        path = create_parent_directories(directory / f"{sequence}.txt")
        with path.open("a", encoding="utf-8", newline="\n") as file:
            lines = _format_kitti_lines(frame, boxes)
            file.writelines(f"{int(number)} -1 {line}\n" for line in lines)


def _write_nuscenes_json(directory: Path, predictions: Predictions) -> None:
    results: dict[str, list[dict[str, object]]] = {}
    for frame, boxes in predictions:
        token = frame.id.rpartition("/")[2]
        if (pose := frame.pose) is None or token in results:
            raise ValueError(
                "the format nuscenes requires a pose and a unique sample token for each frame, "
                f"which {frame.id!r} lacks; use the format lidar"
            )
        values = transform_boxes(boxes.values.numpy(), pose.numpy()).tolist()
        results[token] = [
            {
                "sample_token": token,
                "translation": centre,
                "size": [width, length, height],
                "rotation": [math.cos(yaw / 2), 0.0, 0.0, math.sin(yaw / 2)],
                "velocity": [0.0, 0.0],
                "detection_name": name,
                "detection_score": score,
                "attribute_name": "",
            }
            for (*centre, length, width, height, yaw), name, score in zip(
                values, boxes.names, _get_scores(boxes), strict=True
            )
        ]
    meta = {f"use_{name}": name == "lidar" for name in _NUSCENES_INPUTS}
    with (directory / "results.json").open("w", encoding="utf-8") as file:
        json.dump({"meta": meta, "results": results}, file)


def _format_kitti_lines(frame: Frame, boxes: Boxes) -> list[str]:
    if (calibration := frame.calibration) is None:
        raise ValueError(
            f"KITTI's formats are in camera coordinates, but frame {frame.id!r} has no "
            "calibration; use the format lidar"
        )
    to_camera, to_image = calibration.lidar_to_camera.numpy(), calibration.camera_to_image.numpy()
    values = boxes.values.double().numpy()
    image_boxes, visible_fraction = kitti_text.project_boxes(values, to_camera, to_image)
    unknown = torch.full([len(boxes)], -1)
    result = replace(
        boxes,
        names=tuple(map(format_class_name, boxes.names)),
        truncation=unknown,
        occlusion=unknown,
        image_boxes=torch.from_numpy(np.where(visible_fraction[:, None] > 0, image_boxes, 0.0)),
    )
    return kitti_text.format_labels(result, to_camera)


def _get_scores(boxes: Boxes) -> list[float]:
    assert boxes.scores is not None
    return boxes.scores.tolist()


WRITERS: dict[str, Callable[[Path, Predictions], None]] = {
    "lidar": _write_lidar_text,
    "kitti": _write_kitti_objects,
    "kitti-tracking": _write_kitti_tracking,
    "nuscenes": _write_nuscenes_json,
}
