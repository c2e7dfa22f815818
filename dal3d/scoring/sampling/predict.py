"""`mc_predict`: the stacked outputs of all passes."""

import sys
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor, nn

from dal3d.scoring.adapters.batch_keys import DEFAULT_BATCH_FORMAT
from dal3d.scoring.model.pytree import list_tensors, map_tensors
from dal3d.scoring.model.roi_checks import make_roi_mismatch_error
from dal3d.scoring.model.wrapper import CallFunction
from dal3d.scoring.pool.collate import convert_batch, count_frames, move_to_device
from dal3d.scoring.pool.concatenated import find_row_frames, split_frames
from dal3d.scoring.sampling.sampled_model import SampledModel
from dal3d.scoring.sampling.sites import LayoutChangedError, SingleFrameRequiredError

_UNKNOWN_FRAME_COUNT = sys.maxsize


def mc_predict(
    model: nn.Module | Sequence[nn.Module],
    batch: Any,
    passes: int = 20,
    seed: int = 0,
    *,
    call: CallFunction | None = None,
    outputs: str | Sequence[str] | None = None,
    dropout: Mapping[str, float] | None = None,
) -> Any:
    """Run the Monte Carlo dropout passes that `score_pool` scores, each in full.

    Args:
        model: A module, or a list of them as an ensemble.
        batch: The input for B frames.
        passes: The number of dropout passes, T. An ensemble runs one pass per member.
        seed: The seed of the dropout masks.
        call: `call(model, batch)` runs the model, if its signature does not show how.
        outputs: The name of a module, or several, whose output replaces the model's.
        dropout: Dropout rates to add after modules, by module name.

    Returns:
        The model's output, with each tensor stacked to [T, B, ...].
    """
    sampled = SampledModel(model, passes, seed, call=call, outputs=outputs, dropout=dropout)
    batch = move_to_device(convert_batch(batch), sampled.device)
    try:
        frame_count = count_frames(batch, DEFAULT_BATCH_FORMAT)
    except ValueError:  # Masks that every frame shares need no count.
        frame_count = _UNKNOWN_FRAME_COUNT
    with sampled.enter_sampling_mode():
        try:
            results = _run_passes(sampled, batch, frame_count)
        except SingleFrameRequiredError as error:
            results = _run_frames_separately(sampled, batch, frame_count, error)
    leaves = [list_tensors(result) for result in results]
    shapes = [[list(tensor.shape) for tensor in tensors] for tensors in leaves]
    for other in shapes:
        if other != shapes[0]:
            raise make_roi_mismatch_error(
                f"the outputs are {shapes[0]} in one pass and {other} in another"
            )
    stacked = map(torch.stack, zip(*leaves, strict=True))
    return map_tensors(lambda _: next(stacked), results[0])


def _run_passes(sampled: SampledModel, batch: Any, frame_count: int) -> list[Any]:
    sampled.mode.start_batch(frame_count, find_row_frames(batch, DEFAULT_BATCH_FORMAT))
    while True:
        try:
            outputs = (sampled.run_pass(batch, index) for index in range(sampled.pass_count))
            return [map_tensors(Tensor.clone, output) for output in outputs]
        except LayoutChangedError:
            sampled.mode.restart_tracking()


def _run_frames_separately(
    sampled: SampledModel, batch: Any, frame_count: int, error: SingleFrameRequiredError
) -> list[Any]:
    """Return the output of each pass over `batch`, joined from passes over its single frames."""
    try:
        if frame_count == _UNKNOWN_FRAME_COUNT:
            raise LookupError
        frames = split_frames(batch, frame_count, DEFAULT_BATCH_FORMAT)
    except LookupError:
        raise ValueError(
            f"{error}; pass mc_predict a batch of one frame, with batch_size=1 if it is a dict"
        ) from None
    outputs = [_run_passes(sampled, frame, 1) for frame in frames]
    sampled.mode.start_batch(1)  # Only the shapes of this pass are used.
    with suppress(LayoutChangedError):
        sampled.run_pass(batch, 0)
    template = sampled.run_pass(batch, 0)
    return [_join_frames(template, parts) for parts in zip(*outputs, strict=True)]


def _join_frames(template: Any, parts: Sequence[Any]) -> Any:
    """Join the outputs `parts` of single frames into the structure and shapes of `template`."""
    if isinstance(template, Tensor):
        if template.ndim > parts[0].ndim:  # The model squeezed the batch axis.
            return torch.stack(list(parts))
        axes = [i for i, length in enumerate(parts[0].shape) if length != template.shape[i]]
        return torch.cat(list(parts), axes[0] if axes else 0) if template.ndim else parts[0]
    if isinstance(template, list | tuple) and len(template) != len(parts[0]):
        return type(template)(item for part in parts for item in part)
    if isinstance(template, dict):
        return {key: _join_frames(item, [p[key] for p in parts]) for key, item in template.items()}
    columns = zip(list_tensors(template), *map(list_tensors, parts), strict=True)
    joined = (_join_frames(column[0], column[1:]) for column in columns)
    return map_tensors(lambda _: next(joined), template)
