"""A camera mounted like KITTI's, whose field of view determines the annotated objects."""

import itertools

import numpy as np

from dal3d.data.boxes import Boxes
from dal3d.data.kitti_text import project_boxes
from dal3d.data.scan import Array

_MIN_POINT_COUNT = 5
_OCCLUSION_THRESHOLDS = (0.15, 0.5)  # Of "partly occluded" and "largely occluded".


def select_visible_boxes(
    values: Array, names: list[str], occluded_fractions: Array, point_counts: Array
) -> Boxes:
    """Return the boxes of `values` [K, 7] in the image; DontCare where `point_counts` is low."""
    image_boxes, visible_fractions = project_boxes(values)
    is_visible = (visible_fractions > 0) & (point_counts > 0)
    has_box = is_visible & (point_counts >= _MIN_POINT_COUNT)
    return Boxes.from_arrays(
        values[has_box],
        tuple(itertools.compress(names, has_box)),
        truncation=(1 - visible_fractions[has_box]).round(2),
        occlusion=np.digitize(occluded_fractions[has_box], _OCCLUSION_THRESHOLDS),
        image_boxes=image_boxes[has_box],
        dont_care=image_boxes[is_visible & ~has_box],
    )
