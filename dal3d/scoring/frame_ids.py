"""Find, convert and validate frame ids."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

from torch.utils import data

type FrameId = str | int  # A frame's name, or else its position in the pool.

IDS_HINT = "; pass unique ids as ids="


def get_dataset_ids(dataset: Any) -> Sequence[FrameId] | None:
    """Return `dataset.ids` or None, looking through `Subset` and `ConcatDataset`."""
    if isinstance(dataset, data.Subset) and (ids := get_dataset_ids(dataset.dataset)) is not None:
        return [ids[int(index)] for index in dataset.indices]
    if isinstance(dataset, data.ConcatDataset):
        parts = [get_dataset_ids(part) for part in dataset.datasets]
        return None if any(p is None for p in parts) else [i for p in parts for i in p or ()]
    ids = getattr(dataset, "ids", None)
    return None if callable(ids) else ids


def convert_ids(ids: Any) -> list[FrameId]:
    """Convert `ids`, a sequence, array or tensor, to a list of built-in strings and integers."""
    items = list(ids.tolist() if hasattr(ids, "tolist") else ids)
    if set(map(type, items)) <= {str, int}:
        return items
    return [
        item if type(item) in (str, int) else int(item) if hasattr(item, "__index__") else str(item)
        for item in items
    ]


def validate_unique_ids(ids: Sequence[FrameId], source: object, hint: str = "") -> None:
    """Raise ValueError if `ids` has a duplicate. The message names `source` and ends in `hint`."""
    if len(set(ids)) < len(ids):
        frame_id, count = Counter(ids).most_common(1)[0]
        raise ValueError(
            f"{source} must name each frame once, but {frame_id!r} is repeated "
            f"({count} occurrences){hint}"
        )
