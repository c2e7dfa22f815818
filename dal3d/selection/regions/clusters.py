"""k-means clustering of up to tens of millions of regions, fitted on a sample."""

import warnings
from collections.abc import Callable, Iterator

import numpy as np
import numpy.typing as npt

from dal3d.selection.numerics import FloatArray, RowIndices

type Features = npt.NDArray[np.float32]

_SAMPLES_PER_CLUSTER = 40
_ITERATION_COUNT = 8
_CHUNK_SIZE = 1 << 13


def iter_chunks(row_count: int) -> Iterator[slice]:
    """Yield slices of `row_count` rows that are small enough for the CPU cache."""
    return (slice(start, start + _CHUNK_SIZE) for start in range(0, row_count, _CHUNK_SIZE))


def assign_clusters(
    get_features: Callable[[RowIndices | slice], Features],
    weights: FloatArray,
    cluster_count: int,
    rng: np.random.Generator,
) -> npt.NDArray[np.int32]:
    """Return the cluster, below `cluster_count`, of each of the N rows of `get_features(rows)`.

    The centres are fitted on rows that are sampled in proportion to `weights` [N].
    """
    # Unlike scikit-learn's, this k-means gives the same result with any number of threads.
    from scipy.cluster.vq import kmeans2, vq

    sample_size = min(_SAMPLES_PER_CLUSTER * cluster_count, max(len(weights), cluster_count))
    sample = get_features(rng.choice(len(weights), sample_size, p=weights / weights.sum()))
    with warnings.catch_warnings(action="ignore", category=UserWarning):  # An empty cluster.
        centres, _ = kmeans2(sample, sample[:cluster_count], _ITERATION_COUNT, minit="matrix")
    chunks = (vq(get_features(chunk), centres, False)[0] for chunk in iter_chunks(len(weights)))
    return np.concatenate(list(chunks), dtype=np.int32)
