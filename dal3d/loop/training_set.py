"""The frames that a round trains on: those with a person's labels, and their neighbours.

Propagated labels are derived for each training and never stored, so a correction of their source
replaces them at once.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING

import numpy as np

from dal3d.data import Annotation, Frame
from dal3d.data.frame_sequence import FrameSequence
from dal3d.loop.oracle import Oracle
from dal3d.loop.sparse_labels import attach_sparse_labels
from dal3d.loop.units import group_by_frame
from dal3d.selection.numerics import subsample_evenly

if TYPE_CHECKING:
    from dal3d.data.propagation import LabelPropagator

# The number of unlabelled neighbours is at most this, or else that of the labelled frames.
MIN_NEIGHBOUR_LIMIT = 128


@dataclass(frozen=True)
class TrainingSet:
    """The labels of `unit_ids` from `oracle`, propagated to `pool` unless that is empty.

    pool: the frames that may receive labels, in data set order. No held-out frame is among them.
    """

    oracle: Oracle
    unit_ids: Sequence[str]
    pool: FrameSequence

    @cached_property
    def propagation_sources(self) -> dict[str, list[str]]:
        """The ids of the source frames of each frame that receives labels. It reads no scan."""
        if not self.pool:
            return {}
        groups = group_by_frame(self.unit_ids)
        targets = [frame for frame in self.pool if groups.get(frame.id) != []]
        sources = {
            frame.id: source_ids
            for frame in targets
            if (source_ids := list(self._propagator.find_sources(frame)))
        }
        neighbour_ids = [frame_id for frame_id in sources if frame_id not in groups]
        limit = max(MIN_NEIGHBOUR_LIMIT, len(groups))
        kept_ids = {
            neighbour_ids[i] for i in subsample_evenly(np.arange(len(neighbour_ids)), limit)
        }
        return {i: ids for i, ids in sources.items() if i in groups or i in kept_ids}

    @cached_property
    def frames(self) -> Sequence[Frame]:
        """The labelled frames, then the neighbours that have propagated labels alone."""
        if not self.propagation_sources:
            return self._labelled
        frames = {frame.id: frame for frame in self._labelled}
        for target in self.pool.subset(self.propagation_sources):
            annotation = self._propagator.propagate(target)
            if annotation is None:
                continue
            if target.id in frames and (persons := Annotation.from_frame(frames[target.id])):
                annotation = annotation.merge(persons)
            frames[target.id] = attach_sparse_labels(frames.get(target.id, target), annotation)
        return FrameSequence(frames.values(), getattr(self._labelled, "class_names", ()))

    @cached_property
    def _labelled(self) -> Sequence[Frame]:
        return self.oracle.labelled(list(self.unit_ids))

    @cached_property
    def _propagator(self) -> "LabelPropagator":
        from dal3d.data.propagation import LabelPropagator

        if all(frame.pose is None for frame in self.pool):
            raise ValueError(f"propagate needs poses, but none of {self.pool!r} has one")
        if self._labelled and self._labelled[0].point_labels is None:
            raise ValueError(
                f"propagate needs point labels, but frame {self._labelled[0].id} has none"
            )
        return LabelPropagator(self._labelled)
