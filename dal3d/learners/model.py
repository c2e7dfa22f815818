"""A trained network with its learner: prediction, evaluation and scoring."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.utils.data import DataLoader

from dal3d.common.distributed import get_rank_and_world_size
from dal3d.data import Frame
from dal3d.learners.base import Learner, get_device
from dal3d.learners.datasets import Lazy
from dal3d.learners.folding import fold_batch_norm
from dal3d.learners.loading import create_uploader
from dal3d.learners.scan_learner import ScanLearner
from dal3d.scoring import Scores, enable_auto_compile, score_pool


class TrainingPeriod(NamedTuple):
    """The mean loss and the training metric over the period that ends at `step`."""

    step: int
    loss: float
    metric: str
    value: float


@dataclass(frozen=True)
class Model:
    """A network in eval mode, with the learner that prepares its input and reads its output."""

    learner: Learner
    network: nn.Module = field(repr=False)
    history: tuple[TrainingPeriod, ...] = field(default=(), repr=False)

    def predict(self, frame: Frame) -> Any:
        """Return the predicted labels of `frame`; their type depends on the learner."""
        with torch.inference_mode():
            return self.learner.predict(self.network, frame)

    def evaluate(self, frames: Sequence[Frame]) -> dict[str, Any]:
        """Compute the learner's metrics on labelled `frames`."""
        if len(frames) == 0:
            raise ValueError("frames is empty: evaluation needs labelled frames")
        network = fold_batch_norm(self.network)
        with torch.inference_mode():
            return self.learner.evaluate(network, frames)


def score_frames(
    model: Model | Sequence[Model],
    frames: Sequence[Frame],
    *,
    batch_size: int | None = None,
    workers: int = 0,
    **options: Any,
) -> Scores:
    """Run `score_pool` with the model's preprocessing.

    Args:
        model: One model, for Monte Carlo dropout, or a sequence of them, as an ensemble.
        frames: The pool. Its labels are not read.
        batch_size: By default the learner's `scoring_batch`, and at least 16 on a GPU.
        workers: The number of loader processes; 0 loads in this process.
        options: Passed to `score_pool`. Segmenters support `region_size`.
    """
    models = [model] if isinstance(model, Model) else list(model)
    if not models:
        raise ValueError("model must be a Model or a list of them, got an empty list")
    learner = models[0].learner
    for model_number, member in enumerate(models[1:], 2):
        interface = member.learner.interface()
        for name, expected in learner.interface().items():
            if interface.get(name) != expected:
                raise ValueError(
                    f"an ensemble's models must agree on {name}, but model 1 has {expected} "
                    f"and model {model_number} has {interface.get(name)}"
                )
    networks = [fold_batch_norm(member.network) for member in models]
    has_regions = options.get("region_size") is not None
    pool, arguments = _build_pool(
        learner, frames, get_device(networks[0]), batch_size, workers, has_regions
    )
    read = learner.read_regions if has_regions else learner.read
    world_size = get_rank_and_world_size()[1] if options.get("shard", True) else 1
    for network in networks:
        enable_auto_compile(network, len(frames) // world_size)
    # Stored so that an output directory rejects scores computed with other preprocessing.
    settings = {name: repr(value) for name, value in learner.interface().items()}
    options["settings"] = settings | dict(options.get("settings") or {})
    options.setdefault("class_names", learner.class_names or None)
    members = networks if len(networks) > 1 else networks[0]
    return score_pool(members, pool, read=read, **arguments, **options)


def _build_pool(
    learner: Learner,
    frames: Sequence[Frame],
    device: torch.device,
    batch_size: int | None,
    workers: int,
    has_regions: bool,
) -> tuple[Any, dict[str, Any]]:
    """Return the pool of `frames`, and the arguments that `score_pool` needs for it."""
    pool: Any
    if isinstance(learner, ScanLearner) and (
        size := learner.choose_scan_batch_size(frames, device)
    ):
        pool, size = Lazy(learner.load, frames), size if batch_size is None else batch_size
        collate = list if workers else create_uploader(device)  # A process cannot use the GPU.
        loader = DataLoader(pool, size, num_workers=workers, collate_fn=collate)
        # A region's cost counts the scan's points, not its pixels.
        return loader, {"preprocess": learner.preprocess, "scans": list if has_regions else None}
    pool = learner.build_pool(frames)
    size = learner.choose_batch_size(device) if batch_size is None else batch_size
    return DataLoader(pool, size, num_workers=workers) if workers else pool, {"batch_size": size}


def choose_device(device: str | torch.device | None = None) -> torch.device:
    """Validate and resolve `device`; by default this rank's GPU if there is one, else the CPU."""
    if device is None:
        device = "cuda" if torch.cuda.is_available() else "cpu"
    try:
        parsed = torch.device(device)
    except RuntimeError:
        parsed = None
    if parsed is None or parsed.type not in ("cpu", "cuda"):
        raise ValueError(f"device must be 'cpu', 'cuda' or such as 'cuda:1', got {device!r}")
    if parsed.type == "cpu":
        return parsed
    gpu_count = torch.cuda.device_count() if torch.cuda.is_available() else 0
    index: int | None = parsed.index
    if index is None and gpu_count:
        index = int(os.environ.get("LOCAL_RANK", torch.cuda.current_device())) % gpu_count
    if index is None or index >= gpu_count:
        raise ValueError(
            f"device is '{device}', but torch sees {gpu_count} GPUs; `dal3d info` has details"
        )
    return torch.device("cuda", index)
