"""`predict_labels`: a framework's own final predictions, for use as pre-labels."""

from typing import Any

import torch
from torch import Tensor, nn

from dal3d.data import Boxes
from dal3d.scoring.adapters import registry
from dal3d.scoring.adapters.batch_keys import get_base_dataset
from dal3d.scoring.frame_ids import FrameId, convert_ids
from dal3d.scoring.model.wrapper import ModelWrapper
from dal3d.scoring.pool.batch import PoolShard
from dal3d.scoring.pool.collate import move_to_device
from dal3d.scoring.pool.prefetch import LoadSeeder, preserve_host_generators
from dal3d.scoring.pool.sources import open_pool


def predict_labels(model: nn.Module, pool: Any) -> dict[FrameId, Boxes | Tensor]:
    """Run `model` once over `pool`, with dropout off and its own thresholds and NMS.

    Args:
        model: A model that an adapter matches.
        pool: Its framework's DataLoader or Dataset. Use a `Subset` for selected frames.

    Returns:
        By frame id, as in `score_pool`: a detector's Boxes with scores, or a segmentor's class
        indices [N] in the order of the loaded points. All are on the CPU.
    """
    wrapper = ModelWrapper(model, call=nn.Module.__call__)  # Only its eval mode is used.
    if (adapter := registry.find_adapter(wrapper.model)) is None:
        frameworks = ", ".join(registered.name for registered in registry.ADAPTERS)
        raise TypeError(
            f"model must belong to a framework with an adapter ({frameworks}), got a "
            f"{type(wrapper.model).__name__}; add one with register_adapter"
        )
    defaults = registry.get_pool_defaults(adapter, pool)
    class_names = adapter.get_class_names(get_base_dataset(pool))
    batch_format = registry.get_batch_format(adapter)
    labels: dict[FrameId, Boxes | Tensor] = {}
    with (
        wrapper.enter_eval_mode(lambda _: None),
        torch.no_grad(),
        torch.random.fork_rng([]),
        preserve_host_generators(),
    ):
        source = open_pool(adapter.prepare_pool(pool), None, LoadSeeder(0), batch_format)
        ids = source.ids if defaults.ids is None else defaults.ids
        shard = PoolShard(source.requested_positions, None, 0, 1)
        for load_batch in source.iterate_tasks(shard):
            if (batch := load_batch()) is None:
                break
            for position, failure in batch.read_failures.items():
                raise OSError(f"cannot read the pool's frame {position}: {failure.cause}")
            inputs = move_to_device(batch.data, wrapper.device)
            names = (
                batch_format.get_ids(inputs) if ids is None else [ids[i] for i in batch.positions]
            )
            output = adapter.call_model(wrapper.model, inputs)
            frames = adapter.read_labels(output, inputs, class_names)
            batch_ids = convert_ids(batch.positions if names is None else names)
            labels.update(zip(batch_ids, frames, strict=True))
    return labels
