"""The subsample of a batch's scores that is stored."""

import dataclasses
from collections.abc import Sequence

import numpy as np

from dal3d.scoring import Scores
from dal3d.selection import Pick

MAX_SAMPLE_BYTES = 1 << 20


def subsample_scores(scores: Scores, picks: Sequence[Pick], seed: int) -> Scores:
    """Keep the `scores` of `picks`, and of random other rows up to `MAX_SAMPLE_BYTES`."""
    scores = dataclasses.replace(scores, maps=None)
    byte_count = sum(column.nbytes for column in scores.to_columns().values())
    if (regions := scores.regions) is None:
        byte_count += sum(len(str(name)) for name in (*scores.ids, *(scores.drives or ())))
    else:
        byte_count += regions.frame_indices.nbytes + regions.cells.nbytes
    if byte_count <= MAX_SAMPLE_BYTES:
        return scores
    picked_ids = {pick.id for pick in picks}
    if regions is None:
        is_kept = np.array([frame_id in picked_ids for frame_id in scores.ids])
    else:
        is_kept = np.zeros(len(scores), bool)
        is_kept[regions.find_rows(picked_ids).numpy()] = True
    other_rows = np.random.default_rng(seed).permutation(np.flatnonzero(~is_kept))
    is_kept[other_rows[: len(scores) * MAX_SAMPLE_BYTES // byte_count]] = True
    return scores.take(np.flatnonzero(is_kept).tolist())
