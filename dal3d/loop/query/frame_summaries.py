"""What a query needs of the acquired frames, cached in the store so that each is read once."""

import json
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from dal3d import ops
from dal3d.common.hashing import compute_digest
from dal3d.data.frame_sequence import FrameSequence
from dal3d.loop.oracle import LabelStatus, Oracle
from dal3d.loop.storage.schema import RunRecord
from dal3d.loop.storage.writer import Store
from dal3d.loop.units import group_unit_ids


@dataclass(frozen=True)
class FrameSummaries:
    """Summaries of `frames`. `labels` has the status of each labelled unit of `run`, by id."""

    store: Store
    run: RunRecord
    frames: FrameSequence
    oracle: Oracle
    labels: Mapping[str, LabelStatus]

    def find_cells(self, frame_ids: Sequence[str], size: float) -> dict[str, NDArray[np.int32]]:
        """Return the cells [K, 2] of all columns of `size` metres in each of `frame_ids`."""

        def read_cells(missing_ids: list[str]) -> Iterator[bytes]:
            for frame in self.frames.subset(missing_ids):
                yield ops.find_regions(frame.points, size).cell.numpy().astype("<i4").tobytes()

        keys = {i: f"{self.labels.get(i, LabelStatus()).version} {i}" for i in frame_ids}
        contents = self._load_cached(f"cells {size}", keys, read_cells)
        return {i: np.frombuffer(content, "<i4").reshape(-1, 2) for i, content in contents.items()}

    def count_labels(self) -> Counter[str]:
        """Return the number of labelled points of each class, by its name in the data."""
        unit_ids = group_unit_ids(self.labels)

        def read_counts(missing_ids: list[str]) -> Iterator[bytes]:
            frames = self.oracle.labelled([i for key in missing_ids for i in unit_ids[key]])
            for frame in frames:
                labels = frame.point_labels
                counts = [] if labels is None else labels[labels >= 0].bincount().tolist()
                pairs = zip(getattr(frames, "class_names", ()), counts, strict=False)
                yield json.dumps({name: count for name, count in pairs if count}).encode()

        keys = {
            frame_id: compute_digest([json.dumps({i: self.labels[i].version for i in ids})])
            for frame_id, ids in unit_ids.items()
        }
        totals = Counter[str]()
        for content in self._load_cached(f"classes {self.run.number}", keys, read_counts).values():
            totals.update(json.loads(content))
        return totals

    def _load_cached(
        self, name: str, keys: dict[str, str], read: Callable[[list[str]], Iterator[bytes]]
    ) -> dict[str, bytes]:
        """Return the statistic `name` of each frame in `keys`; `read` gives those not cached."""
        cached = self.store.get_frame_statistics(name)
        if missing_ids := [frame_id for frame_id, key in keys.items() if key not in cached]:
            computed = dict(zip(map(keys.__getitem__, missing_ids), read(missing_ids), strict=True))
            self.store.cache_frame_statistics(name, computed)
            cached |= computed
        return {frame_id: cached[key] for frame_id, key in keys.items()}
