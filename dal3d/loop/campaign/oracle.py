"""The oracle of a campaign."""

from collections.abc import Callable, Sequence

from dal3d.data.frame_sequence import FrameSequence
from dal3d.loop.oracle import LabelStatus


class HumanOracle:
    """Serves `load_labelled(ids)`. Polling yields nothing: an import records the answers."""

    def __init__(self, load_labelled: Callable[[Sequence[str]], FrameSequence]) -> None:
        self._load_labelled = load_labelled

    def answers(self, sent: Sequence[str]) -> dict[str, LabelStatus]:
        return {}

    def labelled(self, ids: Sequence[str]) -> FrameSequence:
        return self._load_labelled(ids)
