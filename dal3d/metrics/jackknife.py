"""The sampling error of a study's results, from its seeds and its test drives."""

import functools
import math
from dataclasses import dataclass

import numpy as np

from dal3d.data.scan import Array


@dataclass(frozen=True)
class Jackknife:
    """A two-way cluster jackknife (Cameron, Gelbach and Miller, 2011).

    Its methods take `replicates` [rows, K] of K statistics. Row 0 uses all data. The next rows omit
    one seed each, then one drive, then one cell: a seed's evaluation on one drive.

    The variance is that over seeds, plus any excess of that over drives above that over cells. The
    cells' noise is in both, so resampling seeds and drives together would count it repeatedly.
    """

    seed_count: int
    drive_count: int = 0
    cell_count: int = 0

    def average_seeds(self, values: Array) -> Array:
        """Return the replicates of the mean of `values` [seeds, K], which depend on no drive."""
        mean, row_count = values.mean(0), 1 + self.seed_count + self.drive_count + self.cell_count
        replicates = np.tile(mean, (row_count, 1))
        replicates[1 : 1 + self.seed_count] += (mean - values) / max(self.seed_count - 1, 1)
        return replicates

    def compute_standard_error(self, replicates: Array) -> Array:
        """Return [K]; 0 with one seed."""
        return np.sqrt(sum((part**2).sum(0) for part in self._compute_deviations(replicates)))

    def draw(self, replicates: Array, count: int) -> Array:
        """Draw [count, K] from Student's t distributions with the jackknife's covariance.

        Every call uses the same multipliers, so the draws of separate calls are paired.
        """
        seeds, drives = self._compute_deviations(replicates)
        deviations = _draw_multipliers(count, len(seeds), 0) @ seeds
        return np.asarray(
            replicates[0] + deviations + _draw_multipliers(count, len(drives), 1) @ drives
        )

    def compute_interval(self, replicates: Array, resamples: int = 2000) -> Array:
        """Return the ends [2, K] of the 95% interval; NaN with one seed."""
        if self.seed_count < 2:
            return np.full((2, replicates.shape[1]), math.nan)
        radius = np.quantile(abs(self.draw(replicates, resamples) - replicates[0]), 0.95, axis=0)
        return np.stack([replicates[0] - radius, replicates[0] + radius])

    def _compute_deviations(self, replicates: Array) -> tuple[Array, Array]:
        """Return [seeds, K] and [drives, K], whose squares sum to the variance."""
        seeds, drives, cells = (
            (part - part.mean(0)) * math.sqrt(1 - 1 / len(part)) if len(part) else part
            for part in np.split(replicates[1:], np.cumsum([self.seed_count, self.drive_count]))
        )
        drive_variance = (drives**2).sum(0)
        excess = np.maximum(drive_variance - (cells**2).sum(0), 0)
        return seeds, drives * np.sqrt(excess / np.where(excess > 0, drive_variance, 1))


@functools.lru_cache(4)
def _draw_multipliers(count: int, cluster_count: int, stream: int) -> Array:
    """Draw [count, cluster_count] from the multivariate t distribution of that many clusters."""
    rng, degrees = np.random.default_rng(stream), max(cluster_count - 1, 1)
    scales = np.sqrt(degrees / rng.chisquare(degrees, (count, 1)))
    return rng.standard_normal((count, cluster_count)) * scales
