"""The default embedding: the features that enter dropout, averaged over each frame."""

import torch
from torch import Tensor

from dal3d.scoring.model.pooling import average_over_cells
from dal3d.scoring.model.provenance import ProvenanceTracker
from dal3d.scoring.sampling.axes.factors import Axis, resolve_factors
from dal3d.scoring.sampling.axes.tracker import AxisTracker
from dal3d.scoring.sampling.sites import find_frame_axis
from dal3d.scoring.sampling.tape import PrefixTensor


class FeatureCollector:
    """Collects the features of one tracked pass.

    They are the input of the first dropout and of each added dropout that no mask has reached.
    Without any, they are the input of the last layer.

    Attributes:
        cell_features: The latest of them before averaging, [B, K, *cells] or [R, K]. They are
            kept with `keeps_cells`, and always if they have three axes, which may hold padding.
    """

    def __init__(
        self, tracker: AxisTracker, provenance: ProvenanceTracker, *, keeps_cells: bool
    ) -> None:
        self.cell_features: Tensor | None = None
        self._keeps_cells = keeps_cells
        self._tracker, self._provenance = tracker, provenance
        self._branches: list[tuple[Tensor, Axis]] = []  # [B or rows, K], with its first axis.
        self._last_layer_input: tuple[Tensor, int] | None = None
        # The latest branch, if only the next layer can tell [B, N, K] from [B, K, N].
        self._unresolved: Tensor | None = None

    def record_layer_input(self, input: Tensor, axis: int) -> None:
        """Record the `input` of a linear layer or convolution, whose features are on `axis`."""
        unresolved, self._unresolved = self._unresolved, None
        if unresolved is not None and unresolved.shape == input.shape:
            self._branches[-1] = self._pool_cells(unresolved, axis)
        if not self._branches and input.ndim > 1:
            self._last_layer_input = input, axis

    def record_dropout_input(self, input: Tensor, *, is_added: bool) -> None:
        """Record the `input` of a dropout, which `is_added` by the `dropout` option or built in."""
        origin = self._provenance.get_origin(input)
        is_attention = origin is not None and origin.has_activation and origin.axis is None
        is_sampled = type(input) not in (Tensor, PrefixTensor) or self._tracker.get_last_site(input)
        if input.ndim > 1 and (is_added or not self._branches) and not (is_attention or is_sampled):
            axis = self._tracker.find_feature_axis(input) or (origin and origin.axis)
            input = self._copy_if_kept(input)
            self._branches.append(self._pool_cells(input, axis or 1))
            self._unresolved = input if not axis and input.ndim == 3 else None
            self._last_layer_input = None

    def record_embedding(self, features: Tensor, axis: int) -> None:
        """Record the output of the module that the `embedding` option names."""
        self._keep_cells(self._copy_if_kept(features), axis)

    def compute_features(self) -> Tensor | None:
        """Return the branches side by side, [B or rows, K], or None if there is none."""
        if self._last_layer_input is not None:
            self._branches = [self._pool_cells(*self._last_layer_input)]
            self._last_layer_input = None
        pooled = [self._pool_rows(*branch) for branch in self._branches]
        if len(pooled) < 2:
            return next(iter(pooled), None)
        return torch.cat([features for features in pooled if len(features) == len(pooled[0])], 1)

    def _is_kept(self, features: Tensor) -> bool:
        return self._keeps_cells or features.ndim == 3

    def _copy_if_kept(self, features: Tensor) -> Tensor:
        """Return `features`, safe from the model's later writes if they outlive the pass."""
        if not self._is_kept(features):
            return features
        copy = features.clone()
        self._tracker.record_alias(features, copy)
        return copy

    def _keep_cells(self, features: Tensor, axis: int) -> None:
        self.cell_features = features.movedim(axis, 1) if self._is_kept(features) else None

    def _pool_cells(self, features: Tensor, axis: int) -> tuple[Tensor, Axis]:
        axes, axis = self._tracker.get_axes(features), axis % features.ndim
        frame_axis = None if _is_batch_axis(axes[0]) else find_frame_axis(axes)
        first_axis = frame_axis[0] if frame_axis and frame_axis[0] != axis else 0
        features = features.transpose(0, first_axis) if first_axis else features
        self._keep_cells(features, axis)
        return average_over_cells(features, axis), axes[first_axis]

    def _pool_rows(self, rows: Tensor, axis: Axis) -> Tensor:
        frame_count = self._tracker.frame_count
        if frame_count == 1:
            return rows.mean(0, keepdim=True) if len(rows) > 1 else rows
        frame_axis = None if _is_batch_axis(axis) else find_frame_axis([axis])
        if frame_axis is None or (
            len(rows) == frame_count and (frame_axis[1] == range(len(rows))).all()
        ):
            return rows
        frames = torch.from_numpy(frame_axis[1]).to(rows.device)
        sums = rows.new_zeros(frame_count, rows.shape[1]).index_add_(0, frames, rows)
        return sums / frames.bincount(minlength=frame_count).clamp(min=1)[:, None]


def _is_batch_axis(axis: Axis) -> bool:
    """Return whether index i of `axis` is frame i."""
    factors = resolve_factors(axis)
    return len(factors) == 1 and factors[0].is_batch and factors[0].frame_indices is None
