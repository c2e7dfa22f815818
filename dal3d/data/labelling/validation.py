"""Validation of boxes, on export and on import."""

from dataclasses import replace

from dal3d.data.boxes import Boxes
from dal3d.data.labelling.class_names import ClassNames, UnknownClassError

MAX_BOXES = 10_000


def validate_boxes(boxes: Boxes, classes: ClassNames) -> Boxes:
    """Check the count and geometry of `boxes`; return them with canonical names from `classes`."""
    if len(boxes) > MAX_BOXES:
        raise ValueError(f"has {len(boxes):,} boxes, over the limit of {MAX_BOXES:,} per frame")
    is_valid = boxes.values.isfinite().all(dim=1) & (boxes.values[:, 3:6] > 0).all(dim=1)
    if not is_valid.all():
        index = int(is_valid.int().argmin())
        actual = ", ".join(f"{value:.4g}" for value in boxes.values[index].tolist())
        raise ValueError(
            f"box {index + 1}: expected a finite centre, three positive sides and a yaw, "
            f"got {actual}"
        )
    return replace(boxes, names=tuple(map(classes.get_canonical_name, boxes.names)))


def replace_error_message(error: ValueError, message: str) -> ValueError:
    """Create a ValueError with `message`, which is an UnknownClassError if `error` is one."""
    return (UnknownClassError if isinstance(error, UnknownClassError) else ValueError)(message)
