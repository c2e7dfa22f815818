"""Choose each dropout site's mask layout, so that a frame gets the mask that it would get alone.

The right layout depends on what follows the site. A batch's first pass therefore runs on a
prediction, which `verify_layouts` checks against the tracked axes.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import numpy.typing as npt
from torch import Tensor, nn

from dal3d.scoring.sampling.axes.factors import Axis, AxisFactor, resolve_factors
from dal3d.scoring.sampling.axes.tracker import AxisTracker
from dal3d.scoring.sampling.masks import MaskLayout


class LayoutChangedError(Exception):
    """The first pass used a wrong mask layout. It has been corrected, so repeat the pass."""


class SingleFrameRequiredError(ValueError):
    """The frame of each element at a random `site` is unknown, so frames must run one at a time."""

    def __init__(self, site: str, operation: str = "dropout") -> None:
        self.module_name = site.rpartition("#")[0] or "forward"
        super().__init__(
            f"the {operation} in {self.module_name!r} needs one frame per batch, because the frame "
            "of each element is unknown"
        )


@dataclass(frozen=True)
class _SiteCall:
    """A dropout call in a tracked pass."""

    number: int  # Counted from 1.
    shape: tuple[int, ...]
    axes: Sequence[Axis]
    mask_ndim: int  # The mask varies only along this many leading axes.
    feature_axis: int
    has_rows: bool  # Whether the other axes may index points or ROIs.
    is_weight: bool
    input_site: int  # The number of the latest site that the input depends on.

    def get_row_axes(self) -> list[int]:
        return [i for i in range(self.mask_ndim) if i != self.feature_axis]

    def get_row_factors(self) -> list[AxisFactor]:
        return resolve_factors(f for i in self.get_row_axes() for f in self.axes[i])


class SiteLayouts:
    """The mask layouts of the current batch, and the predictions for the next."""

    def __init__(self) -> None:
        self._previous: dict[str, tuple[tuple[int, ...], MaskLayout]] = {}
        self._mixed_sites: set[str] = set()
        self.start_batch()

    def start_batch(self) -> None:
        """Forget the layouts of the previous batch."""
        self._verified: dict[str, tuple[tuple[int, ...], MaskLayout]] = {}
        self.start_tracking()

    def start_tracking(self) -> None:
        """Forget the calls of the previous tracked pass."""
        self._calls: dict[str, tuple[_SiteCall, MaskLayout]] = {}

    def predict_layout(
        self, site: str, input: Tensor, channel_ndim: int | None, tracker: AxisTracker
    ) -> MaskLayout:
        """Return the layout for `input` at `site` in a tracked pass.

        `channel_ndim` is the number of leading axes that channel dropout samples, else None.
        """
        shape, axes = tuple(input.shape), tracker.get_axes(input)
        feature_axis = None if channel_ndim else tracker.find_feature_axis(input)
        is_weight = isinstance(input, nn.Parameter)
        call = _SiteCall(
            number=tracker.site_count + 1,
            shape=shape,
            axes=axes,
            mask_ndim=min(channel_ndim or len(shape), len(shape)),
            feature_axis=int(len(shape) > 1) if feature_axis is None else feature_axis,
            has_rows=not is_weight
            and (bool(channel_ndim) or feature_axis is not None or len(shape) == 2),
            is_weight=is_weight,
            input_site=tracker.get_last_site(input),
        )
        layout = _get_if_same_shape(self._verified, site, shape)
        shares_rows = call.has_rows and site not in self._mixed_sites
        layout = layout or _compute_layout(call, shares_rows, tracker.frame_count)
        layout = layout or _get_if_same_shape(self._previous, site, shape)
        if layout is None:
            shared = {0} if shape[:1] == (tracker.frame_count,) else set()
            layout = _make_layout(
                shape, call.feature_axis, shared | {*range(call.mask_ndim, len(shape))}
            )
        self._calls[site] = call, layout
        return layout

    def verify_layouts(self, tracker: AxisTracker) -> None:
        """Derive the layouts from the finished pass of `tracker`, and compare its predictions.

        Raises:
            LayoutChangedError: If a prediction was wrong.
            SingleFrameRequiredError: If a layout cannot be derived.
        """
        is_changed = False
        previous_calls: dict[str, _SiteCall] = {}
        for site, (call, predicted) in self._calls.items():
            previous_call = previous_calls.setdefault(site.rpartition("#")[0], call)
            previous_calls[site.rpartition("#")[0]] = call
            if tracker.frame_count > 1 and not _has_same_frames(previous_call, call):
                raise SingleFrameRequiredError(site)
            if 0 in call.shape or _get_if_same_shape(self._verified, site, call.shape):
                self._verified[site] = call.shape, predicted
                continue
            rows = [factor for factor in call.get_row_factors() if not factor.is_batch]
            mixed_at = max((max(f.mixed_at, tracker.opaque_at) for f in rows), default=0)
            shares_rows = call.has_rows and mixed_at < call.number
            layout = _compute_layout(call, shares_rows, tracker.frame_count)
            if layout is None:
                raise SingleFrameRequiredError(site)
            self._verified[site] = self._previous[site] = call.shape, layout
            (self._mixed_sites.discard if shares_rows else self._mixed_sites.add)(site)
            is_changed |= layout != predicted
        if is_changed:
            raise LayoutChangedError

    def get_layout(
        self, site: str, input: Tensor, channel_ndim: int | None, frame_count: int
    ) -> MaskLayout:
        """Return the layout for `input` at `site` in a later pass, whose shapes may differ."""
        shape = tuple(input.shape)
        first_shape, layout = self._verified.get(site, ((), None))
        if layout and first_shape == shape:
            return layout
        if layout and len(first_shape) == len(shape) and layout.row_axis is None:
            return _make_layout(shape, layout.feature_axis, set(layout.shared_axes))
        if frame_count > 1:
            raise SingleFrameRequiredError(site)
        shared_axes = set(range(channel_ndim or len(shape), len(shape)))
        return _make_layout(shape, int(len(shape) > 1), shared_axes)


def find_frame_axis(axes: Sequence[Axis]) -> tuple[int, npt.NDArray[np.int64]] | None:
    """Return the only one of `axes` that spans frames, with the frame of each position on it."""
    resolved = [resolve_factors(axis) for axis in axes]
    matches = [
        (i, j) for i, axis in enumerate(resolved) for j, f in enumerate(axis) if f.has_frames
    ]
    if len(matches) != 1:
        return None
    position, index = matches[0]
    lengths, factor = [f.length for f in resolved[position]], resolved[position][index]
    if factor.frame_indices is None:
        frames = np.arange(factor.length)
    else:
        frames = factor.frame_indices.cpu().numpy().astype(np.int64)
    frames = frames.repeat(math.prod(lengths[index + 1 :]))
    return position, np.tile(frames, math.prod(lengths[:index]))


def _compute_layout(call: _SiteCall, shares_rows: bool, frame_count: int) -> MaskLayout | None:
    """Return the layout of `call`, or None if that needs frames and they are unknown."""
    shape = call.shape
    shared_axes = {
        *range(call.mask_ndim, len(shape)),
        *(call.get_row_axes() if shares_rows else ()),
    }
    layout = _make_layout(shape, call.feature_axis, shared_axes)
    if frame_count == 1 or call.is_weight or 0 in shape:
        return layout
    varying = [() if i in shared_axes else axis for i, axis in enumerate(call.axes)]
    if (frame_axis := find_frame_axis(varying)) is None:
        # Features that are merged with other indices may be merged with the frames.
        features = resolve_factors(call.axes[call.feature_axis]) if shares_rows else []
        shares_rows &= len({factor.is_feature for factor in features}) < 2
        return layout if shares_rows or math.prod(layout.shape) == 1 else None
    position, frames = frame_axis
    order = frames.argsort(kind="stable")
    row_indices = np.empty_like(frames)
    row_indices[order] = np.arange(len(frames)) - frames[order].searchsorted(frames[order])
    if not row_indices.any():
        return _make_layout(shape, call.feature_axis, shared_axes | {position})
    return MaskLayout(layout.shape, call.feature_axis, position, row_indices.tobytes())


def _make_layout(shape: tuple[int, ...], feature_axis: int, shared_axes: set[int]) -> MaskLayout:
    mask_shape = tuple(1 if i in shared_axes else length for i, length in enumerate(shape))
    return MaskLayout(mask_shape, feature_axis, shared_axes=frozenset(shared_axes))


def _get_if_same_shape(
    layouts: dict[str, tuple[tuple[int, ...], MaskLayout]], site: str, shape: tuple[int, ...]
) -> MaskLayout | None:
    return layouts[site][1] if site in layouts and layouts[site][0] == shape else None


def _has_same_frames(first: _SiteCall, second: _SiteCall) -> bool:
    """Return whether two calls by one module are shown not to be steps of a loop over frames."""
    factors = [resolve_factors(f for axis in call.axes for f in axis) for call in (first, second)]
    if first is second or all(any(f.has_frames for f in group) for group in factors):
        return True
    return second.input_site >= first.number and first.get_row_factors() == second.get_row_factors()
