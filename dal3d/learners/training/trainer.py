"""The training loop that all learners share."""

import copy
import math
from collections.abc import Sequence
from contextlib import closing
from typing import Any

import torch
from torch import Tensor, distributed, nn
from torch.nn.parallel import DistributedDataParallel

from dal3d.common.distributed import get_rank_and_world_size
from dal3d.common.progress import make_progress_bar
from dal3d.data import Frame
from dal3d.learners.base import Learner, Loss
from dal3d.learners.datasets import BatchDataset, BatchOptions
from dal3d.learners.loading import choose_worker_count
from dal3d.learners.model import Model, TrainingPeriod, choose_device
from dal3d.learners.registry import make_learner
from dal3d.learners.training.batches import iter_batches
from dal3d.learners.training.optimizers import build_optimizer
from dal3d.scoring.torch_compat import has_cpu_bfloat16, is_dropout


def train(
    learner: str | Learner | Model,
    frames: Sequence[Frame],
    *,
    seed: int = 0,
    device: str | torch.device | None = None,
    workers: int | None = None,
    progress: bool = True,
) -> Model:
    """Train a model by the learner's recipe, leaving torch's global random state unchanged.

    If `torch.distributed` is initialised, every rank makes the same call, trains on a shard of each
    batch, and returns the same model.

    Args:
        learner: A name, for its default preset; a `Learner`; or a `Model`, of which a copy is
            fine-tuned with the same preprocessing.
        frames: Labelled frames.
        seed: Determines the initial weights, example order, augmentation and dropout masks.
        device: By default a GPU if there is one.
        workers: The number of threads that prefetch batches; by default 0 on a CPU.
        progress: Whether to show a progress bar, and the sensor if it is estimated.
    """
    if len(frames) == 0:
        raise ValueError("frames is empty: training needs labelled frames")
    if not 0 <= seed < 2**63:
        raise ValueError(f"seed must be from 0 to 2**63 - 1, got {seed}")
    device = choose_device(device)
    workers = choose_worker_count(device) if workers is None else workers
    cuda_devices = [device] if device.type == "cuda" else []
    with torch.random.fork_rng(cuda_devices), torch.inference_mode(False), torch.enable_grad():
        _seed_generators(seed, device)
        learner, network = _initialize_model(learner, frames, progress)
        examples = learner.load_examples(frames, device)
        if len(examples) == 0:
            raise ValueError(f"the {len(frames)} frames hold no example to train on")
        learner = learner.fit_prior(examples)
        size = None
        if learner.recipe.plateau_size and isinstance(examples, BatchDataset):
            size = examples.estimate_labelled_size()
        step_count = learner.recipe.count_steps(len(examples), size)
        options = BatchOptions(learner.recipe.batch_size, step_count, seed, device, workers)
        history = _run_training_loop(learner, network.to(device), examples, options, progress)
    network.zero_grad()
    return Model(learner, network.eval(), history)


def _initialize_model(
    start: str | Learner | Model, frames: Sequence[Frame], verbose: bool
) -> tuple[Learner, nn.Module]:
    if isinstance(start, Model):
        return start.learner, copy.deepcopy(start.network)
    learner = make_learner(start) if isinstance(start, str) else start
    verbose = verbose and get_rank_and_world_size()[0] == 0
    learner = learner.fit_sensor(frames, verbose=verbose).fitted(frames)
    return learner, learner.network()


def _seed_generators(seed: int, device: torch.device) -> None:
    """Seed the generators of the CPU and `device`; `torch.manual_seed` would reseed every GPU."""
    torch.default_generator.manual_seed(seed)
    if device.type == "cuda":
        torch.cuda.default_generators[device.index].manual_seed(seed)


def _run_training_loop(
    learner: Learner,
    network: nn.Module,
    examples: Sequence[Any] | BatchDataset,
    options: BatchOptions,
    progress: bool,
) -> tuple[TrainingPeriod, ...]:
    recipe, device, step_count = learner.recipe, options.device, options.step_count
    rank, world_size = 0, 1
    if distributed.is_available() and distributed.is_initialized():
        rank, world_size = distributed.get_rank(), distributed.get_world_size()
    if recipe.batch_size % world_size:
        raise ValueError(
            f"batch_size must be a multiple of the {world_size} ranks, got {recipe.batch_size}"
        )
    _seed_generators(options.seed + 1 + rank, device)  # Each rank draws its own dropout masks.
    _set_training_mode(network, recipe.dropout)
    replica = DistributedDataParallel(network) if world_size > 1 else network
    optimizer = build_optimizer(recipe, [p for p in network.parameters() if p.requires_grad])
    autocast_dtype = _get_autocast_dtype(device) if recipe.mixed_precision else None
    scaler = torch.amp.GradScaler(device.type, enabled=autocast_dtype == torch.float16)

    history: list[TrainingPeriod] = []
    accumulator = _PeriodAccumulator()
    bar = make_progress_bar(
        range(step_count), "training", unit="step", disable=rank > 0 or not progress
    )
    with bar, closing(iter_batches(learner, examples, options, rank, world_size)) as batches:
        for step in bar:
            batch = next(batches)
            for group in optimizer.param_groups:
                group["lr"] = recipe.compute_learning_rate(step, step_count)
            with torch.autocast(device.type, autocast_dtype, enabled=autocast_dtype is not None):
                loss = learner.loss(replica, batch)
            optimizer.zero_grad()
            scaler.scale(loss.value).backward()
            scaler.step(optimizer)
            scaler.update()
            accumulator.add(loss)
            if (step + 1) % recipe.period and step + 1 < step_count:
                continue
            period = accumulator.summarize(step + 1, learner, world_size)
            if not (math.isfinite(period.loss) and _has_finite_parameters(network)):
                raise ValueError(
                    f"training diverged by step {step + 1}; lower learning_rate, "
                    f"which is {recipe.learning_rate:g}"
                )
            history.append(period)
            accumulator = _PeriodAccumulator()
            bar.set_postfix({period.metric: period.value, "loss": period.loss}, refresh=False)
            if _should_stop_early(history, recipe.patience):
                break
    if world_size > 1:
        for buffer in network.buffers():  # BatchNorm's running statistics differ between ranks.
            distributed.broadcast(buffer, 0)
    return tuple(history)


def _get_autocast_dtype(device: torch.device) -> torch.dtype | None:
    """Return the 16-bit type that `device` has native instructions for, if any."""
    if device.type == "cuda":
        return (
            torch.bfloat16 if torch.cuda.get_device_capability(device) >= (8, 0) else torch.float16
        )
    return torch.bfloat16 if has_cpu_bfloat16() else None


def _set_training_mode(network: nn.Module, dropout: bool) -> None:
    network.train()
    for module in network.modules():
        # A frozen module keeps its running statistics too.
        parameters = list(module.parameters(recurse=False))
        frozen = bool(parameters) and not any(p.requires_grad for p in parameters)
        if frozen or (not dropout and is_dropout(module)):
            module.training = False


def _has_finite_parameters(network: nn.Module) -> bool:
    return bool(torch.stack([p.isfinite().all() for p in network.parameters()]).all())


def _should_stop_early(history: list[TrainingPeriod], patience: int | None) -> bool:
    best_index = max(range(len(history)), key=lambda i: history[i].value)
    return patience is not None and len(history) - 1 - best_index >= patience


class _PeriodAccumulator:
    """One period's losses and tallies, kept on the device."""

    def __init__(self) -> None:
        self.step_count = 0
        self.loss = torch.zeros(())
        self.tally: Tensor | None = None

    def add(self, loss: Loss) -> None:
        self.step_count += 1
        self.loss = self.loss + loss.value.detach()
        if loss.tally is not None:
            self.tally = loss.tally.detach() + (0 if self.tally is None else self.tally)

    def summarize(self, step: int, learner: Learner, world_size: int) -> TrainingPeriod:
        """Reduce the period that ends at `step` over `world_size` ranks, so they stop together."""
        for total in (self.loss, self.tally):
            if world_size > 1 and total is not None:
                distributed.all_reduce(total)
        loss = float(self.loss) / (self.step_count * world_size)
        if self.tally is None:
            return TrainingPeriod(step, loss, "-loss", -loss)
        return TrainingPeriod(step, loss, *learner.training_metric(self.tally))
