"""Choose the pool class for the `pool` argument of `score_pool`."""

from collections.abc import Iterable, Mapping
from typing import Any

from torch.utils import data
from tqdm import tqdm

from dal3d.scoring.defaults import BatchFormat
from dal3d.scoring.model.pytree import describe_tree
from dal3d.scoring.pool.indexed import IndexedPool
from dal3d.scoring.pool.iterable import IterablePool
from dal3d.scoring.pool.prefetch import LoadSeeder

type Pool = IndexedPool | IterablePool


def open_pool(
    pool: Any, batch_size: int | None, seeder: LoadSeeder, batch_format: BatchFormat
) -> Pool:
    """Wrap `pool` as an `IndexedPool` if it allows random access, else as an `IterablePool`."""
    if batch_size is not None and (not hasattr(batch_size, "__index__") or batch_size < 1):
        raise ValueError(f"batch_size must be an integer of at least 1, got {batch_size!r}")
    if isinstance(pool, tqdm):
        pool = pool.iterable
    if isinstance(pool, data.DataLoader):
        is_indexed = pool.batch_sampler is not None and _is_map_style(pool.dataset)
        return (IndexedPool if is_indexed else IterablePool)(pool, batch_size, seeder, batch_format)
    if not isinstance(pool, str | bytes | Mapping):
        if _is_map_style(pool) and not isinstance(pool, list | tuple):  # These hold batches.
            return IndexedPool(pool, batch_size, seeder, batch_format)
        if isinstance(pool, Iterable):
            return IterablePool(pool, batch_size, seeder, batch_format)
    raise TypeError(
        "pool must be a tensor, a Dataset, a DataLoader or an iterable of batches, "
        f"got {describe_tree(pool)}; open a directory with dal3d.data.open_dataset"
    )


def _is_map_style(dataset: Any) -> bool:
    is_indexable = hasattr(dataset, "__getitem__") and hasattr(dataset, "__len__")
    return is_indexable and not isinstance(dataset, data.IterableDataset)
