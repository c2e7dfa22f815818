"""Frames that delegate to another frame."""

from __future__ import annotations

from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Self

import torch

from dal3d.data.calibration import Calibration
from dal3d.data.camera import Camera
from dal3d.data.frame import Frame
from dal3d.data.scan import Scan
from dal3d.data.scan_ref import ScanRef


@dataclass(frozen=True, kw_only=True)
class FrameWrapper(Frame):
    """A frame with another frame's input: scan, time, pose, cameras and image boxes.

    Labels are never delegated: a wrapper has only those that its subclass defines.
    """

    _source: Frame = field(repr=False)

    @classmethod
    def wrap(cls, source: Frame, *, frame_id: str | None = None, **fields: Any) -> Self:
        """Wrap `source` under `frame_id`, by default its own; `fields` go to the constructor."""
        frame_id = source.id if frame_id is None else frame_id
        return cls(frame_id, source.drive, source.path, source.columns, _source=source, **fields)

    @property
    def scan_ref(self) -> ScanRef:
        return self._source.scan_ref

    @property
    def scan(self) -> Scan:
        return self._source.scan

    @property
    def time(self) -> float | None:
        return self._source.time

    @property
    def pose(self) -> torch.Tensor | None:
        return self._source.pose

    @property
    def calibration(self) -> Calibration | None:
        return self._source.calibration

    @property
    def cameras(self) -> tuple[Camera, ...]:
        return self._source.cameras

    @property
    def image_boxes(self) -> torch.Tensor | None:
        return self._source.image_boxes


class UnlabelledFrame(FrameWrapper):
    """A frame of the unlabelled pool.

    Its properties are an allow-list, so that a new kind of label cannot leak into scoring.
    """

    # Every round reads the time and the pose, and each read costs a system call.
    @cached_property
    def time(self) -> float | None:
        return self._source.time

    @cached_property
    def pose(self) -> torch.Tensor | None:
        return self._source.pose

    @property
    def scan_key(self) -> tuple[object, ...]:
        return self._source.scan_key

    @property
    def points(self) -> torch.Tensor:
        return self._source.points

    @property
    def origin(self) -> torch.Tensor:
        return self._source.origin

    @property
    def image(self) -> torch.Tensor | None:
        return self._source.image

    @property
    def parent(self) -> UnlabelledFrame | None:
        """The `parent` of a wrapped `ObjectFrame`, also without labels; otherwise None."""
        parent = getattr(self._source, "parent", None)
        return UnlabelledFrame.wrap(parent) if isinstance(parent, Frame) else None
