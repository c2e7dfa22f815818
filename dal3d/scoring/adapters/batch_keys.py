"""The conventions of OpenPCDet and Pointcept that any model's batches may follow."""

from collections.abc import Callable, Mapping
from typing import Any

from torch import Tensor
from torch.utils import data

from dal3d.scoring.defaults import BatchFormat


def get_base_dataset(pool: Any) -> Any:
    """Return the first data set inside a DataLoader, Subset or ConcatDataset, or else `pool`."""
    if isinstance(pool, data.ConcatDataset):
        return get_base_dataset(pool.datasets[0])
    is_wrapper = isinstance(pool, data.Subset | data.DataLoader)
    return get_base_dataset(pool.dataset) if is_wrapper else pool


def map_base_datasets(function: Callable[[Any], Any], dataset: Any) -> Any:
    """Return `function(dataset)`, or for a Subset or ConcatDataset apply it to those inside."""
    if isinstance(dataset, data.Subset):
        return data.Subset(map_base_datasets(function, dataset.dataset), dataset.indices)
    if isinstance(dataset, data.ConcatDataset):
        return data.ConcatDataset(map_base_datasets(function, part) for part in dataset.datasets)
    return function(dataset)


def _get_ids(inputs: Any) -> Any:
    return inputs.get("frame_id") if isinstance(inputs, Mapping) else None


def _get_row_counts(inputs: Any) -> list[int] | None:
    fields = inputs if isinstance(inputs, Mapping) else getattr(inputs, "__dict__", {})
    ends = fields.get("offset")  # The end row of each frame.
    if not isinstance(ends, Tensor) or ends.ndim != 1:
        return None
    return ends.diff(prepend=ends.new_zeros(1)).tolist()


DEFAULT_BATCH_FORMAT = BatchFormat(
    get_ids=_get_ids,
    get_row_counts=_get_row_counts,
    get_collate=lambda dataset: getattr(get_base_dataset(dataset), "collate_batch", None),
)
