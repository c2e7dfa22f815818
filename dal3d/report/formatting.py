"""Formatting of numbers and names for the report's text."""

from dal3d.loop import SavingsRow

_METRIC_NAMES = {"miou": "mIoU", "miou_present": "mIoU", "iou": "IoU", "ap": "AP", "mse": "MSE"}


def format_metric(key: str) -> str:
    """Return the display name of the metric `key`: "IoU of car" for "iou.car"."""
    base_key, dot, class_name = key.partition(".")
    if dot and not class_name[:1].isdigit():
        return f"{format_metric(base_key)} of {class_name}"
    words = (_METRIC_NAMES.get(word, word) for word in key.split("_"))
    return _METRIC_NAMES.get(key) or " ".join(words)


def format_level(row: SavingsRow) -> str:
    """Return the target level of `row`, with its definition if it is relative to the full model."""
    return f"{row.value:.3f} ({row.level})" if row.level.endswith("full") else row.level


def format_strategy(name: str) -> str:
    return "dal3d's default" if name == "default" else name if name == "random" else f"“{name}”"
