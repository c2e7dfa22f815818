"""Evaluation metrics: accuracy, IoU, average precision and label efficiency."""

from dal3d.metrics.average_precision import average_precision, plain_ap
from dal3d.metrics.confusion import Confusion
from dal3d.metrics.curve_csv import read_curves
from dal3d.metrics.efficiency import labelling_efficiency, labels_needed, share_saved
from dal3d.metrics.kitti import kitti_ap, kitti_precision
from dal3d.metrics.mean_curve import MeanCurve, stack_curves
from dal3d.metrics.outcomes import Evaluation
from dal3d.metrics.regression import box_mse
from dal3d.metrics.savings import CurveArea, LabelSavings, area_between, labels_saved

__all__ = [
    "Confusion",
    "CurveArea",
    "Evaluation",
    "LabelSavings",
    "MeanCurve",
    "area_between",
    "average_precision",
    "box_mse",
    "kitti_ap",
    "kitti_precision",
    "labelling_efficiency",
    "labels_needed",
    "labels_saved",
    "plain_ap",
    "read_curves",
    "share_saved",
    "stack_curves",
]
