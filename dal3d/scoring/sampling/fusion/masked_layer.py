"""A linear layer behind a channel dropout, evaluated for all passes without running either."""

import functools
import math

from torch import Tensor

from dal3d import ops
from dal3d.ops.head import MAX_ANCHORS
from dal3d.scoring.sampling.masks import DropoutMask
from dal3d.scoring.sampling.tape import NotReusableError


class MaskedLayer:
    """The layer of `weight` [O, K] or [O, K, 3, 3] and `bias`, on K features under `mask`."""

    def __init__(self, weight: Tensor, bias: Tensor | None, mask: DropoutMask) -> None:
        self.weight, self._bias, self.mask = weight, bias, mask
        self._kernels: dict[int, ops.LinearHead] = {}  # By anchor count.

    def compute_scores(
        self,
        features: Tensor,
        class_count: int,
        score: str,
        kind: str,
        mask: Tensor | None,
        probabilities: Tensor | None,
    ) -> ops.Cells:
        """Score each group of `class_count` outputs of each position of `features` [B, K, *cells].

        `mask`, and the output `probabilities` for the mean prediction, may have any shape with
        the elements in the order [B, *cells, anchors, classes].
        """
        anchor_count = len(self.weight) // class_count
        if anchor_count not in self._kernels:
            if anchor_count > MAX_ANCHORS:
                raise NotReusableError(f"the head has more than {MAX_ANCHORS} anchors")
            self._kernels[anchor_count] = ops.LinearHead(
                self.weight, self._bias, self.mask.keep, self.mask.scale, anchor_count
            )
        shape = features.shape[0], *features.shape[2:]
        if mask is not None:
            mask = mask.reshape(*shape, anchor_count)
        if probabilities is not None:
            probabilities = probabilities.view(*shape, len(self.weight))
        kernel = self._kernels[anchor_count]
        return kernel.cells(features, score, kind=kind, mask=mask, probabilities=probabilities)

    def compute_outputs(self, features: Tensor, cells: Tensor, width: int) -> Tensor:
        """Return the outputs [T, n, `width`] of a pointwise layer at the n `cells`.

        `cells` are flat indices into [B, *cells, anchors] for `features` [B, K, *cells].
        """
        anchor_count = len(self.weight) // width
        position_shape = features.shape[0], *features.shape[2:]
        rows = features.movedim(1, -1)[unravel_indices(cells // anchor_count, position_shape)]
        weights = self._masked_weights.unflatten(0, (anchor_count, width))
        outputs = weights.new_empty(len(cells), width, self.mask.pass_count)
        for anchor, weight in enumerate(weights):
            (indices,) = (cells % anchor_count == anchor).nonzero(as_tuple=True)
            products = rows[indices].float() @ weight.flatten(0, 1).T
            outputs[indices] = products.view(-1, *outputs.shape[1:])
        if self._bias is not None:
            outputs += self._bias.view(anchor_count, width, 1)[cells % anchor_count]
        permuted: Tensor = outputs.permute(2, 0, 1)
        return permuted.to(features.dtype).contiguous()

    @functools.cached_property
    def _masked_weights(self) -> Tensor:
        """Each pass's weights [O, T, K], in float32."""
        return self.weight.float()[:, None] * self.mask.keep * self.mask.scale


def unravel_indices(indices: Tensor, shape: tuple[int, ...]) -> tuple[Tensor, ...]:
    """Do what `torch.unravel_index` does, without copying `shape` to the device."""
    return tuple(indices // math.prod(shape[i + 1 :]) % length for i, length in enumerate(shape))
