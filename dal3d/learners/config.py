"""The training hyper-parameters that all learners share."""

import math
from dataclasses import dataclass
from typing import Literal

_POSITIVE_FIELDS = (
    "steps",
    "epochs",
    "plateau_size",
    "min_steps",
    "batch_size",
    "learning_rate",
    "decay",
    "period",
    "patience",
)


@dataclass(frozen=True, kw_only=True)
class Recipe:
    """Hyper-parameters. Training ends after `steps`, after `epochs` or by early stopping.

    Early stopping follows Duong et al.: the learner's training metric is computed over each
    `period` of steps, and `patience` consecutive periods without a new maximum end the run.
    """

    steps: int = 1000
    epochs: int | None = None
    # With fewer labelled examples than this, `steps` shrinks with the square root of their number.
    plateau_size: int | None = None
    min_steps: int = 1  # Lower bound on the step count that `epochs` or `plateau_size` gives.
    batch_size: int = 16  # Summed over all ranks.
    optimizer: Literal["adam", "muon", "sgd"] = "adam"
    learning_rate: float = 1e-3
    weight_decay: float = 0.0
    # The learning rate's factor per period. None is warm-up and cosine annealing to 0.
    decay: float | None = None
    period: int = 500
    patience: int | None = None
    dropout: bool = True  # False disables dropout modules in training; scoring still samples them.
    mixed_precision: bool = True  # Applies on a GPU, or a CPU with bfloat16 instructions.

    def __post_init__(self) -> None:
        for name in _POSITIVE_FIELDS:
            value = getattr(self, name)
            if value is not None and not 0 < value < math.inf:
                raise ValueError(f"{name} must be above 0, got {value}")
        if not 0 <= self.weight_decay < math.inf:
            raise ValueError(f"weight_decay must be 0 or more, got {self.weight_decay}")
        if self.optimizer not in ("adam", "muon", "sgd"):
            raise ValueError(f"optimizer must be 'adam', 'muon' or 'sgd', got {self.optimizer!r}")

    def count_steps(self, example_count: int, labelled_size: float | None = None) -> int:
        """Return the step count for `example_count` examples, without early stopping.

        `labelled_size` counts a partly labelled example as a fraction; by default all are whole.
        """
        limits: list[float] = [self.steps]
        if self.epochs is not None:
            limits.append(self.epochs * example_count / self.batch_size)
        if self.plateau_size is not None:
            size = example_count if labelled_size is None else labelled_size
            limits.append(self.steps * math.sqrt(size / self.plateau_size))
        return min(self.steps, max(self.min_steps, math.ceil(min(limits))))

    def compute_learning_rate(self, step: int, step_count: int) -> float:
        """Return the learning rate at the zero-based `step` of `step_count`."""
        if self.decay is not None:
            return self.learning_rate * self.decay ** (step // self.period)
        warmup = min(1, (step + 1) / (0.05 * step_count))
        return self.learning_rate * warmup * (1 + math.cos(math.pi * step / step_count)) / 2
