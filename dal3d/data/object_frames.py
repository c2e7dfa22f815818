"""Frames of one object each, for active learning whose query unit is an object."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
import torch

from dal3d.data.boxes import Boxes
from dal3d.data.frame import Frame
from dal3d.data.frame_sequence import FrameSequence
from dal3d.data.frame_wrapper import FrameWrapper
from dal3d.data.image_boxes import match_image_boxes


@dataclass(frozen=True, kw_only=True)
class ObjectFrame(FrameWrapper):
    """The image box `box`, at `box_index` in `parent.image_boxes`, with the parent's full scan."""

    box_index: int
    box: tuple[float, ...]
    class_names: tuple[str, ...] = field(repr=False)

    @property
    def parent(self) -> Frame:
        """The frame that contains the object."""
        return self._source

    @property
    def points(self) -> torch.Tensor:
        return self._source.points

    @property
    def image_boxes(self) -> torch.Tensor:
        return torch.from_numpy(np.array([self.box], np.float32))

    @property
    def labelled(self) -> bool:
        return self._source.labelled

    @property
    def boxes(self) -> Boxes | None:
        """The object's label; empty if `box` matches no labelled object."""
        if (boxes := self._source.boxes) is None:
            return None
        if boxes.image_boxes is None:
            raise ValueError(f"frame {self._source.id}: its labels have no image boxes")
        label_boxes, index = boxes.image_boxes.numpy(), self.box_index
        if index >= len(label_boxes) or tuple(label_boxes[index].tolist()) != self.box:
            (index,) = match_image_boxes(np.array([self.box], np.float32), label_boxes)
        return boxes.take(slice(index, index + 1) if index >= 0 else slice(0))

    @property
    def label(self) -> int | None:
        names = boxes.names if (boxes := self.boxes) else ("",)
        return self.class_names.index(names[0]) if names[0] in self.class_names else None


def single_objects(frames: Sequence[Frame]) -> FrameSequence:
    """Return one frame per image box of `frames`; id 000123/0 is box 0 of frame 000123."""
    class_names = getattr(frames, "class_names", ())
    objects = (
        ObjectFrame.wrap(
            frame,
            frame_id=f"{frame.id}/{index}",
            box_index=index,
            box=tuple(box),
            class_names=class_names,
        )
        for frame in frames
        for index, box in enumerate(require_image_boxes(frame).tolist())
    )
    return FrameSequence(objects, class_names)


def require_image_boxes(frame: Frame) -> torch.Tensor:
    """Return `frame.image_boxes`, or raise ValueError if they are None."""
    if (boxes := frame.image_boxes) is None:
        raise ValueError(
            f"frame {frame.id} has no boxes in the camera image; pass a 2D detector's KITTI "
            "result files as proposals, or put them in a directory `proposals` beside `velodyne`"
        )
    return boxes
