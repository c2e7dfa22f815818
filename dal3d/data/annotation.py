"""`Annotation`: a frame's labels, with the points that they cover and where they come from."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from enum import IntEnum
from typing import Any

import torch
from torch import Tensor

from dal3d.data.boxes import Boxes
from dal3d.data.frame import Frame
from dal3d.data.frame_wrapper import FrameWrapper


class LabelOrigin(IntEnum):
    """The source of a label. A higher value takes precedence in a merge. The values are stored."""

    NONE = 0
    PRELABEL = 1
    PROPAGATED = 2
    PERSON = 3


@dataclass(frozen=True, eq=False)
class Annotation:
    """The point labels or the boxes of one frame, on the CPU. No method modifies the tensors.

    Attributes:
        origins: uint8 [N], each point's `LabelOrigin`. Boxes cover a whole frame, and have one: [].
        classes: int16 [N], each point's class index, pre-labels included; 0 where it has no origin.
        instances: int32 [N], each point's instance id; 0 for none.
        boxes: The boxes, if `classes` and `instances` are None.
    """

    origins: Tensor
    classes: Tensor | None = None
    instances: Tensor | None = None
    boxes: Boxes | None = None

    @classmethod
    def from_point_labels(
        cls, labels: Any, instances: Any = None, origin: LabelOrigin = LabelOrigin.PERSON
    ) -> Annotation:
        """Copy the class indices `labels` [N] and `instances` [N]. Label -1 is not covered."""
        labels = torch.as_tensor(labels, device="cpu")
        if labels.ndim != 1 or labels.is_floating_point():
            raise ValueError(f"labels must be integers [N], got {labels.dtype} {[*labels.shape]}")
        instances = torch.zeros_like(labels) if instances is None else torch.as_tensor(instances)
        if instances.shape != labels.shape:
            raise ValueError(f"instances must be {[*labels.shape]}, got {[*instances.shape]}")
        origins = torch.full(labels.shape, origin, dtype=torch.uint8)
        return cls(origins, labels.short(), instances.cpu().int()).restrict(labels.long() >= 0)

    @classmethod
    def from_boxes(cls, boxes: Boxes, origin: LabelOrigin = LabelOrigin.PERSON) -> Annotation:
        """Wrap `boxes`, which are all the objects of a frame."""
        return cls(torch.tensor(origin, dtype=torch.uint8), boxes=boxes)

    @classmethod
    def from_frame(cls, frame: Frame) -> Annotation | None:
        """Return the annotation of `frame`: a data set's labels are a person's, points first."""
        if isinstance(frame, AnnotatedFrame):
            return frame.annotation
        if (labels := frame.point_labels) is not None:
            return cls.from_point_labels(labels, frame.point_instances)
        return None if (boxes := frame.boxes) is None else cls.from_boxes(boxes)

    @property
    def coverage(self) -> Tensor:
        """bool [N]: the points with a person's or a propagated label. A pre-label covers none."""
        return self.origins >= LabelOrigin.PROPAGATED

    @property
    def point_labels(self) -> Tensor | None:
        """int64 [N]: the class indices, and -1 outside `coverage`."""
        return None if self.classes is None else self.classes.where(self.coverage, -1).long()

    @property
    def point_instances(self) -> Tensor | None:
        """int64 [N]: the instance ids, and 0 outside `coverage`."""
        return None if self.instances is None else (self.instances * self.coverage).long()

    def count_points(self, origin: LabelOrigin = LabelOrigin.PERSON) -> int:
        """Count the points whose label has `origin`; 0 for boxes."""
        return 0 if self.classes is None else int((self.origins == origin).count_nonzero())

    def restrict(self, mask: Tensor) -> Annotation:
        """Return the point labels inside `mask`, bool [N]. The other points have no origin."""
        if self.classes is None or self.instances is None:
            raise ValueError("only point labels can be restricted; boxes cover a whole frame")
        if mask.shape != self.origins.shape:
            raise ValueError(f"mask must be {[*self.origins.shape]}, got {[*mask.shape]}")
        return Annotation(self.origins * mask, self.classes * mask, self.instances * mask)

    def merge(self, later: Annotation) -> Annotation:
        """Return each point's label of the higher origin; of equal origins, that of `later`."""
        if later.origins.shape != self.origins.shape:
            raise ValueError(
                f"later must label the same scan: expected {self._describe()}, "
                f"got {later._describe()}"
            )
        is_replaced = later.origins >= self.origins
        if self.boxes is not None:
            return later if is_replaced else self
        names = "origins", "classes", "instances"
        columns = {n: getattr(later, n).where(is_replaced, getattr(self, n)) for n in names}
        return replace(self, **columns)

    def _describe(self) -> str:
        return "boxes" if self.classes is None else f"labels of {len(self.classes):,} points"


@dataclass(frozen=True, kw_only=True)
class AnnotatedFrame(FrameWrapper):
    """A frame whose labels are those of an annotation, without its pre-labels.

    `AnnotatedFrame.wrap(frame, labels=annotation)` creates one. `labels` may also be a function
    that returns the annotation; it is called on every access.
    """

    labels: Annotation | Callable[[], Annotation] = field(repr=False)

    @property
    def annotation(self) -> Annotation:
        return self.labels if isinstance(self.labels, Annotation) else self.labels()

    @property
    def labelled(self) -> bool:
        return True

    @property
    def partly_labelled(self) -> bool:
        annotation = self.annotation
        return annotation.boxes is None and not annotation.coverage.all()

    @property
    def point_labels(self) -> Tensor | None:
        return self.annotation.point_labels

    @property
    def point_instances(self) -> Tensor | None:
        return self.annotation.point_instances

    @property
    def boxes(self) -> Boxes | None:
        annotation = self.annotation
        if annotation.boxes is None or not annotation.coverage:
            return None
        return annotation.boxes.take()
