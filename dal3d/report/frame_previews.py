"""Images of a picked frame: the model's input, its prediction and its uncertainty.

The type of image is inferred from the frame and the prediction, so custom learners get one too.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np
import torch
from matplotlib.axes import Axes
from torch import Tensor
from torch.utils.data import default_collate

from dal3d.data import Boxes, Frame, Region
from dal3d.data.scan import Array
from dal3d.learners import Learner, Model, RangeSegmenter
from dal3d.learners.classification.frustum import RefinedBoxes
from dal3d.report.document import PlotFunction
from dal3d.report.plots import plot_image, plot_points
from dal3d.report.plots.scans import CLASS_COLOURMAP, SCORE_COLOURMAP, compute_bev_corners
from dal3d.report.plots.style import PALETTE
from dal3d.scoring import Prediction
from dal3d.scoring.pool.collate import move_to_device

_CLASS_STYLE: dict[str, Any] = {"cmap": CLASS_COLOURMAP, "limits": (-0.5, len(PALETTE) - 0.5)}
_MAX_POLYGONS = 500
_REGION_COLOUR = "#ffd23f"
_RANGE_ASPECT, _FRUSTUM_ASPECT, _BEV_ASPECT = 7, 3, 1.9


@dataclass(frozen=True)
class FramePreview:
    """The images of one frame.

    Attributes:
        aspect: The width of each image divided by its height.
        plots: The function that draws each image, by title.
        legend: The colour of each predicted class.
        cell_scores: The scores that `plot_scores` draws.
        plot_scores: Draws the uncertainty image; it takes the colour scale as `limits`.
    """

    aspect: float
    plots: dict[str, PlotFunction]
    legend: dict[str, str] = field(default_factory=dict)
    cell_scores: Array | None = None
    plot_scores: PlotFunction | None = None


def build_preview(
    frame: Frame, model: Model | None = None, cell_scores: Array | None = None
) -> FramePreview:
    """Build the images of `frame`, with the prediction of `model` and its `cell_scores`."""
    prediction = _predict_labels(model, frame)
    class_names = model.learner.class_names if model else ()
    if (image := frame.image) is not None:
        legend = _make_legend(class_names, [prediction]) if isinstance(prediction, int) else {}
        plot = partial(plot_image, image[0].numpy(), cmap="gray")
        return FramePreview(1, {"image": plot}, legend)
    if model and isinstance(model.learner, RangeSegmenter):
        return _build_range_preview(frame, model, cell_scores)
    if isinstance(prediction, RefinedBoxes):
        return _build_frustum_preview(frame, class_names, prediction, cell_scores)
    return _build_bev_preview(frame, model, prediction, cell_scores)


def make_region_plot(frame: Frame, regions: Sequence[Region]) -> tuple[PlotFunction, float]:
    """Return a bird's-eye view of `frame` that outlines the columns `regions`, and its aspect."""
    bounds = np.array([region.bounds for region in regions])
    outlines = bounds[:, [[0, 1], [2, 1], [2, 3], [0, 3]]]
    extent = _compute_extent(outlines, _BEV_ASPECT, min_height=20)
    points = frame.points[:, :3].numpy()
    options: dict[str, Any] = {"outlines": outlines, "colours": [_REGION_COLOUR], "dilation": 1}
    return partial(plot_points, points, extent, **options), _BEV_ASPECT


def _build_range_preview(frame: Frame, model: Model, cell_scores: Array | None) -> FramePreview:
    ranges = model.learner.input(frame)[0].numpy()
    classes = _run_network(model, frame).logits[0, 1:].argmax(0).cpu().numpy() + 1
    is_valid = ranges > 0
    # Crop to the occupied columns: a front-only scan would leave most of the image empty.
    columns = np.flatnonzero(is_valid.any(0))
    first, last = columns[[0, -1]] if len(columns) else (0, is_valid.shape[1])

    def make_plot(values: Array, **options: Any) -> PlotFunction:
        cropped = np.where(is_valid, values, np.nan)[:, first : last + 1]
        return partial(plot_image, cropped, **options)

    plots = {
        "range": make_plot(np.log(ranges.clip(min=1)), cmap="YlGnBu", limits=(1, 4.4)),
        "prediction": make_plot(classes % len(PALETTE), **_CLASS_STYLE),
    }
    legend = _make_legend(model.learner.class_names, classes[is_valid].tolist())
    if cell_scores is None:
        return FramePreview(_RANGE_ASPECT, plots, legend)
    return FramePreview(_RANGE_ASPECT, plots, legend, cell_scores[is_valid], make_plot(cell_scores))


def _build_frustum_preview(
    frame: Frame, class_names: Sequence[str], prediction: RefinedBoxes, cell_scores: Array | None
) -> FramePreview:
    """Show the image boxes of `frame` in the camera view, and their frustums in bird's-eye view."""
    calibration, image_boxes = frame.calibration, frame.image_boxes
    if calibration is None or image_boxes is None or not len(image_boxes):
        return _build_bev_preview(frame, None, None, None)
    matrix, boxes = calibration.lidar_to_image.numpy(), image_boxes.numpy()
    points = frame.points[:, :3].numpy()
    u, v, depth = matrix[:, :3] @ points.T + matrix[:, 3:]
    homogeneous = np.stack([u, -v, -depth * np.log(depth.clip(min=1))], 1)
    pixels = homogeneous[depth > 1] / depth[depth > 1, None]
    outlines = boxes[:, [[0, 1], [2, 1], [2, 3], [0, 3]]] * [1, -1]
    focal_length = float(calibration.camera_to_image[1, 1])
    extent = _compute_extent(outlines, _FRUSTUM_ASPECT, min_height=0.4 * focal_length)
    legend, colours = _assign_box_colours(class_names, prediction.names)
    plots: dict[str, PlotFunction] = {
        "prediction, camera view": partial(
            plot_points, pixels, extent, outlines=outlines, colours=colours, width=240, dilation=2
        )
    }
    if cell_scores is None:
        return FramePreview(_FRUSTUM_ASPECT, plots, legend)
    # A box's left and right edges define planes, which intersect the ground along these rays.
    normals = matrix[0, :2] - boxes[:, [0, 2], None] * matrix[2, :2]
    rays = normals[..., ::-1] * [-1, 1]
    rays *= (np.sign(rays @ matrix[2, :2]) / np.linalg.norm(rays, axis=-1))[..., None]
    _, _, length, distance = prediction.boxes.numpy().clip(1, 200).T
    far_corners = rays * (distance + length / 2)[:, None, None]
    frustums = np.concatenate([np.zeros_like(far_corners), far_corners], 1)
    bev_extent = _compute_extent(frustums, _FRUSTUM_ASPECT, min_height=24)
    plot_scan, scores = partial(plot_points, points, bev_extent, width=300), cell_scores.ravel()
    plot_scores = _make_polygon_plot(plot_scan, frustums, scores)
    return FramePreview(_FRUSTUM_ASPECT, plots, legend, scores, plot_scores)


def _build_bev_preview(
    frame: Frame, model: Model | None, prediction: Any, cell_scores: Array | None
) -> FramePreview:
    """Show `frame` in bird's-eye view, with a `prediction` of boxes, point classes or one class."""
    points = frame.points[:, :3].numpy()
    finite_xy = points[np.isfinite(points).all(1), :2]
    visible_xy = (
        np.quantile(finite_xy, [0.02, 0.98], axis=0) if len(finite_xy) else np.zeros((1, 2))
    )
    if isinstance(prediction, Boxes):
        outlines = compute_bev_corners(prediction.values.cpu().numpy())
        visible_xy = np.concatenate([visible_xy, outlines.reshape(-1, 2)])
    extent = _compute_extent(visible_xy, _BEV_ASPECT, min_height=10)
    class_names = model.learner.class_names if model else ()
    plot_scan = partial(plot_points, points, extent)
    plots: dict[str, PlotFunction] = {"bird's-eye view": plot_scan}
    legend: dict[str, str] = {}

    def make_point_plot(values: Array, **options: Any) -> PlotFunction:
        return partial(plot_points, np.column_stack([points[:, :2], values]), extent, **options)

    if isinstance(prediction, Boxes):
        legend, colours = _assign_box_colours(class_names, prediction.names)
        plots = {"prediction": partial(plot_scan, outlines=outlines, colours=colours)}
    elif isinstance(prediction, Tensor) and prediction.shape == (len(points),):
        classes = prediction.cpu().numpy().astype(int)
        legend = _make_legend(class_names, np.unique(classes).tolist())
        plots = {"prediction": make_point_plot(classes % len(PALETTE), **_CLASS_STYLE)}
    elif isinstance(prediction, int):
        legend = _make_legend(class_names, [prediction])
    if model is None or cell_scores is None:
        return FramePreview(_BEV_ASPECT, plots, legend)
    if (cell_boxes := _predict_cell_boxes(model, frame, cell_scores.size)) is not None:
        boxes, mask = cell_boxes
        cell_scores = cell_scores.ravel()[mask]
        plot_scores = _make_polygon_plot(plot_scan, compute_bev_corners(boxes), cell_scores)
    elif cell_scores.shape == (len(points),):
        plot_scores = make_point_plot(cell_scores, cmap=SCORE_COLOURMAP)
    elif cell_scores.ndim == 2:
        plot_scores = partial(plot_image, cell_scores)
    else:
        return FramePreview(_BEV_ASPECT, plots, legend)
    return FramePreview(_BEV_ASPECT, plots, legend, cell_scores, plot_scores)


def _predict_labels(model: Model | None, frame: Frame) -> Any:
    if model is None or type(model.learner).predict is Learner.predict:
        return None
    return None if isinstance(model.learner, RangeSegmenter) else model.predict(frame)


def _run_network(model: Model, frame: Frame) -> Any:
    batch = default_collate([model.learner.input(frame)])
    batch = move_to_device(batch, next(model.network.parameters()).device)
    with torch.inference_mode():
        return model.learner.read(model.network(batch), batch)


def _predict_cell_boxes(model: Model, frame: Frame, cell_count: int) -> tuple[Array, Array] | None:
    """Return the unmasked cells' boxes and the mask [`cell_count`]; None if cells are not boxes."""
    output = _run_network(model, frame)
    if not isinstance(output, Prediction) or output.boxes is None:
        return None
    boxes, mask = (
        value[0] if isinstance(value, list | tuple) else value
        for value in (output.boxes, output.mask)
    )
    if boxes.shape[-1] < 7 or boxes.numel() != cell_count * boxes.shape[-1]:
        return None
    mask = np.ones(cell_count, bool) if mask is None else mask.cpu().numpy().ravel().astype(bool)
    return boxes.reshape(cell_count, boxes.shape[-1]).float().cpu().numpy()[mask], mask


def _make_legend(class_names: Sequence[str], class_indices: Iterable[int]) -> dict[str, str]:
    return {
        class_names[i] if i < len(class_names) else f"class {i}": PALETTE[i % len(PALETTE)]
        for i in sorted(set(class_indices))
    }


def _assign_box_colours(
    class_names: Sequence[str], box_classes: Sequence[str]
) -> tuple[dict[str, str], list[str]]:
    """Return the legend for `box_classes`, and the colour of each box."""
    all_names = list(dict.fromkeys([*class_names, *box_classes]))
    legend = _make_legend(all_names, map(all_names.index, box_classes))
    return legend, [legend[name] for name in box_classes]


def _make_polygon_plot(plot_scan: PlotFunction, outlines: Array, scores: Array) -> PlotFunction:
    """Return a function that fills `outlines` [K, 4, 2] by their `scores`, the highest on top."""
    order = np.argsort(scores)[-_MAX_POLYGONS:]

    def plot_polygons(*, limits: tuple[float, float], ax: Axes | None = None) -> Axes:
        colours = SCORE_COLOURMAP(scores[order] / limits[1])
        return plot_scan(outlines=outlines[order], colours=colours, filled=True, ax=ax)

    return plot_polygons


def _compute_extent(
    points: Array, aspect: float, min_height: float
) -> tuple[float, float, float, float]:
    """Return (left, right, bottom, top) of ratio `aspect` around `points` [..., 2], plus 10%."""
    points = points.reshape(-1, 2)
    (x, y), (width, height) = (points.min(0) + points.max(0)) / 2, np.ptp(points, axis=0)
    half_height = max(1.1 * width / aspect, 1.1 * height, min_height) / 2
    return x - half_height * aspect, x + half_height * aspect, y - half_height, y + half_height
