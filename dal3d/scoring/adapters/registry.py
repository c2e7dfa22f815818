"""Choose the adapter for a model, and turn it into the arguments of `score_pool`."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from torch import nn
from torch.utils import data
from tqdm import tqdm

from dal3d.scoring.adapters.base import Adapter, FrameInfo, Head
from dal3d.scoring.adapters.batch_keys import DEFAULT_BATCH_FORMAT, get_base_dataset
from dal3d.scoring.adapters.mmdetection3d import MMDetection3DAdapter
from dal3d.scoring.adapters.openpcdet import OpenPCDetAdapter
from dal3d.scoring.adapters.pointcept import PointceptAdapter
from dal3d.scoring.defaults import AdapterDefaults, BatchFormat
from dal3d.scoring.frame_ids import get_dataset_ids

ADAPTERS: list[type[Adapter]] = [OpenPCDetAdapter, MMDetection3DAdapter, PointceptAdapter]
_ADDED_DROPOUT_RATE = 0.2
# The attributes that hold the rate in torch's, timm's and MMCV's modules.
_RATE_ATTRIBUTES = ("p", "drop_prob", "dropout", "attn_drop")


def register_adapter[T: type[Adapter]](adapter: T) -> T:
    """Try `adapter` before those registered earlier, and return it for use as a decorator."""
    if not (isinstance(adapter, type) and issubclass(adapter, Adapter)):
        raise TypeError(f"adapter must be a subclass of Adapter, got {adapter!r}")
    missing = [
        name
        for name in ("name", "matches_model", "find_head")
        if getattr(adapter, name, None) is getattr(Adapter, name, None)
    ]
    if missing:
        raise TypeError(f"the adapter {adapter.__name__} must define {', '.join(missing)}")
    ADAPTERS.insert(0, adapter)
    return adapter


def find_adapter(model: nn.Module) -> Adapter | None:
    """Return the first adapter that matches `model`, or None."""
    return next((adapter(model) for adapter in ADAPTERS if adapter.matches_model(model)), None)


def get_adapter_defaults(
    model: nn.Module,
    pool: Any,
    overrides: Mapping[str, Any],
    *,
    uses_dropout: bool,
    has_regions: bool = False,
) -> AdapterDefaults:
    """Return the defaults for `model` and `pool`, next to the caller's `overrides`.

    `uses_dropout` is False for an ensemble and for a single pass. `has_regions` is whether
    `region_size` is set.
    """
    if (adapter := find_adapter(model)) is None:
        return AdapterDefaults()
    pool = pool.iterable if isinstance(pool, tqdm) else pool
    defaults = get_pool_defaults(adapter, pool)
    if "call" not in overrides:
        defaults = dataclasses.replace(
            defaults,
            call=adapter.call_model,
            pool=adapter.prepare_pool(pool),
            batch_format=get_batch_format(adapter),
        )
    if (head := _select_head(adapter, overrides)) is None:
        return defaults
    if has_regions:
        defaults = dataclasses.replace(defaults, pool=adapter.prepare_region_pool(defaults.pool))
    if (
        uses_dropout
        and head.dropout_site
        and "dropout" not in overrides
        and not _has_dropout(model)
    ):
        site, rate = head.dropout_site, _ADDED_DROPOUT_RATE
        description = f"{adapter.name}, dropout {rate} added after {site}"
        defaults = dataclasses.replace(defaults, dropout={site: rate}, description=description)
    return dataclasses.replace(
        defaults,
        read=head.read,
        scans=head.scans,
        outputs=head.outputs,
        nms_iou=head.nms_iou,
        class_names=adapter.get_class_names(get_base_dataset(pool)),
    )


def get_pool_defaults(adapter: Adapter, pool: Any) -> AdapterDefaults:
    """Return the ids, drives, times and poses that `adapter` finds for `pool`."""
    dataset = pool.dataset if isinstance(pool, data.DataLoader) else pool
    if not (frames := _describe_dataset(adapter, dataset)):
        return AdapterDefaults(description=adapter.name)
    ids, drives, times, poses = map(list, zip(*frames, strict=True))
    return AdapterDefaults(
        ids=ids if get_dataset_ids(dataset) is None else None,
        drives=[drive or "" for drive in drives] if any(drives) else None,
        times=times,
        poses=poses,
        description=adapter.name,
    )


def get_batch_format(adapter: Adapter) -> BatchFormat:
    """Return the default batch format, with the collate function of `adapter` if it has one."""
    if (collate := adapter.collate_samples) is None:
        return DEFAULT_BATCH_FORMAT
    return dataclasses.replace(DEFAULT_BATCH_FORMAT, get_collate=lambda _: collate)


def _describe_dataset(adapter: Adapter, dataset: Any) -> list[FrameInfo] | None:
    """Describe each sample of `dataset`, looking through `Subset` and `ConcatDataset`."""
    if isinstance(dataset, data.Subset):
        frames = _describe_dataset(adapter, dataset.dataset)
        return frames and [frames[int(index)] for index in dataset.indices]
    if isinstance(dataset, data.ConcatDataset):
        parts = [_describe_dataset(adapter, part) for part in dataset.datasets]
        return None if None in parts else [frame for part in parts for frame in part or ()]
    frames = adapter.describe_frames(dataset)
    # A subclass with another length indexes its samples in another way.
    return frames if frames and len(frames) == len(dataset) else None


def _select_head(adapter: Adapter, overrides: Mapping[str, Any]) -> Head | None:
    """Return the head of `adapter`, or None if the arguments `overrides` define what is scored."""
    if "call" in overrides or "read" in overrides:
        return None
    if "outputs" not in overrides:
        return adapter.find_head()
    try:
        head = adapter.find_head()
    except ValueError:  # The caller's `outputs` needs no known head.
        return None
    return head if overrides["outputs"] in (head.logit_layer, head.outputs) else None


def _has_dropout(model: nn.Module) -> bool:
    return any(
        isinstance(rate := vars(module).get(name), float) and 0 < rate < 1
        for module in model.modules()
        for name in _RATE_ATTRIBUTES
    )
