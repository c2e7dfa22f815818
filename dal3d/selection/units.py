"""What one pick sends for annotation: a frame, a clip of consecutive frames, or a region."""

from dataclasses import dataclass

from dal3d.data.region import Region
from dal3d.scoring import FrameId


@dataclass(frozen=True)
class QueryUnit:
    """What is annotated together.

    Attributes:
        id: The id of `region`, or else of the first frame.
        frame_ids: The frames, in time order.
        region: The part of the only frame that is annotated; None for whole frames.
    """

    id: FrameId
    frame_ids: tuple[FrameId, ...]
    region: Region | None = None

    @property
    def member_ids(self) -> tuple[FrameId, ...]:
        """The ids that are marked as sent: the region's, or else those of the frames."""
        return (self.id,) if self.region else self.frame_ids
