"""What a framework adapter supplies to `score_pool`."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from dal3d.scoring.frame_ids import FrameId


def _return_none(_: Any) -> None:
    return None


@dataclass(frozen=True, kw_only=True)
class BatchFormat:
    """Functions that read a framework's batches. Each returns None where it does not apply.

    Attributes:
        get_ids: The frame ids in a batch's model input; used if the pool has no ids.
        get_row_counts: Each frame's number of rows in a model input that concatenates them.
        get_collate: The function that joins a Dataset's samples; used without a DataLoader.
    """

    get_ids: Callable[[Any], Sequence[FrameId] | None] = _return_none
    get_row_counts: Callable[[Any], list[int] | None] = _return_none
    get_collate: Callable[[Any], Callable[[list[Any]], Any] | None] = _return_none


@dataclass(frozen=True, kw_only=True)
class AdapterDefaults:
    """Values for the arguments of `score_pool` with these names; the caller's take precedence.

    `ids`, `drives`, `times` and `poses` have an entry for each sample of the whole Dataset.
    """

    call: Callable[[Any, Any], Any] | None = None
    read: Callable[[Any, Any], Any] | None = None
    scans: Callable[[Any], Any] | None = None
    outputs: str | Sequence[str] | None = None
    dropout: Mapping[str, float] | None = None
    embedding: str | None = None
    class_names: Sequence[str] | None = None
    ids: Sequence[FrameId] | None = None
    drives: Sequence[str] | None = None
    times: Any = None
    poses: Any = None
    nms_iou: float | None = None
    pool: Any = None  # Replaces the caller's pool.
    description: str = ""  # Appended to `Scores.plan`.
    batch_format: BatchFormat | None = None  # None keeps the keys that any dict batch may have.
