"""Average precision of detections over a set of frames, by class."""

from collections.abc import Sequence
from typing import Any

from dal3d.data import Boxes
from dal3d.metrics.average_precision import DEFAULT_IOU_THRESHOLDS, average_precision
from dal3d.metrics.outcomes import take_class


def compute_detection_metrics(
    labels: Sequence[Boxes], detections: Sequence[Boxes], class_names: Sequence[str]
) -> dict[str, Any]:
    """Compute BEV and 3D AP of each frame's scored `detections`, averaged over `class_names`.

    The keys "class_ap_IOU" hold each class's BEV AP.
    """
    tables: dict[str, dict[str, float]] = {}
    for name in class_names:
        expected = [take_class(boxes, "values", name) for boxes in labels]
        values, scores = (
            [take_class(b, f, name) for b in detections] for f in ("values", "scores")
        )
        for prefix, mode in ("ap", "bev"), ("ap_3d", "3d"):
            for iou, ap in average_precision(expected, values, scores, mode=mode).items():
                tables.setdefault(f"{prefix}_{iou}", {})[name] = ap
    means = {key: sum(table.values()) / len(table) for key, table in tables.items()}
    return means | {f"class_ap_{iou}": tables[f"ap_{iou}"] for iou in DEFAULT_IOU_THRESHOLDS}
