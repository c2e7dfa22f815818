"""The interface that every framework adapter implements."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

from torch import Tensor, nn

from dal3d.data import Boxes
from dal3d.scoring.frame_ids import FrameId
from dal3d.scoring.model.prediction import Prediction


class FrameInfo(NamedTuple):
    """A sample's id, drive, time in seconds and sensor-to-world pose [4, 4]; None if unknown."""

    id: FrameId
    drive: str | None = None
    time: float | None = None
    pose: Any = None


@dataclass(frozen=True, kw_only=True)
class Head:
    """How to score a model's prediction head.

    Attributes:
        read: `read(output, batch)` returns the Prediction, with its `kind`.
        scans: For a segmenter, `scans(batch)` returns the points that its regions count, or None.
        outputs: The module or modules whose output `read` receives; by default the model's.
        dropout_site: The module after which a model without dropout gets it.
        nms_iou: The model's own NMS threshold.
        logit_layer: The layer that computes all logits. As `outputs`, it selects this head.
    """

    read: Callable[[Any, Any], Prediction]
    scans: Callable[[Any], Any] | None = None
    outputs: str | Sequence[str] | None = None
    dropout_site: str | None = None
    nms_iou: float | None = None
    logit_layer: str | None = None


class Adapter:
    """Knows one framework's models, batches and data sets.

    A subclass must define `name`, `matches_model` and `find_head`. An instance serves `model` and
    any ensemble member with the same architecture.
    """

    name: ClassVar[str]
    # Joins the samples of a Dataset that is passed without a DataLoader.
    collate_samples: Callable[[list[Any]], Any] | None = None

    def __init__(self, model: Any) -> None:
        self.model = model

    @staticmethod
    def matches_model(model: nn.Module) -> bool:
        """Return whether `model` belongs to this framework."""
        raise NotImplementedError

    def find_head(self) -> Head:
        """Return the model's head, or raise the error of `make_unknown_head_error`."""
        raise NotImplementedError

    def call_model(self, model: Any, batch: Any) -> Any:
        """Run `model` on `batch`, which is on its device."""
        return model(batch)

    def describe_frames(self, dataset: Any) -> list[FrameInfo] | None:
        """Describe each sample of `dataset` without loading it; None for an unknown data set."""
        return None

    def get_class_names(self, dataset: Any) -> Sequence[str] | None:
        """Return the model's class names, which some frameworks store in `dataset`."""
        return None

    def prepare_pool(self, pool: Any) -> Any:
        """Return the pool to load in place of `pool`."""
        return pool

    def prepare_region_pool(self, pool: Any) -> Any:
        """Return the pool to load for `region_size`, given the result of `prepare_pool`.

        Raise ValueError if the head's `points` would not be in the scans' own coordinates.
        """
        return pool

    def read_labels(
        self, output: Any, batch: Any, class_names: Sequence[str] | None
    ) -> list[Boxes] | list[Tensor]:
        """Convert the `output` of `call_model` to each frame's detections or point classes."""
        raise NotImplementedError(f"the {self.name} adapter does not define read_labels")

    def make_unknown_head_error(self, module_name: str, example: str) -> ValueError:
        """Return the error for the head `module_name`; `example` is a Prediction's arguments."""
        head = self.model.get_submodule(module_name)
        return ValueError(
            f"the {self.name} adapter does not know the head {type(head).__name__}. Pass outputs, "
            "the module whose output holds the logits before NMS or any threshold, and read:\n\n"
            "    def read(output, batch):\n"
            f"        return Prediction({example})\n\n"
            f"    dal3d.score_pool(model, loader, outputs={module_name or 'module.name'!r}, "
            "read=read)\n\n"
            "Import Prediction from dal3d.scoring. For a model without dropout, also pass "
            "dropout={'module.before.the.head': 0.2}"
        )


def has_base_class(instance: Any, *names: str) -> bool:
    """Return whether `instance` derives from a class in `names`, without importing that class."""
    return any(cls.__name__ in names for cls in type(instance).__mro__)
