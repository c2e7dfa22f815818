"""Planar geometry of boxes [..., 7], and their encoding as regression targets."""

import itertools
import math

import torch
from torch import Tensor

ROI_MARGIN = 1.2  # Metres added to a proposal's length and width for the head's ROI.
_UNIT_CORNERS = list(itertools.product((-0.5, 0.5), repeat=3))
_RESIDUAL_UNIT = 0.1  # Residuals are small, and targets near 1 converge faster.
_MAX_LOG_SIZE = 4.0  # Keeps an untrained network's sizes finite.


def rotate_xy(x: Tensor, y: Tensor, angle: Tensor) -> tuple[Tensor, Tensor]:
    cos, sin = angle.cos(), angle.sin()
    return x * cos - y * sin, x * sin + y * cos


def wrap_angle(angle: Tensor, period: float) -> Tensor:
    """Wrap `angle` into [-`period` / 2, `period` / 2)."""
    return (angle + period / 2) % period - period / 2


def decode_sizes(log_sizes: Tensor) -> Tensor:
    return log_sizes.clamp(-_MAX_LOG_SIZE, _MAX_LOG_SIZE).exp()


def compute_view_distance(x: Tensor, y: Tensor, field_of_view: float) -> Tensor:
    """Return the metres outside `field_of_view` degrees about the x axis; 0 or less inside."""
    half_angle = math.radians(field_of_view / 2)
    return y.abs() * math.cos(half_angle) - x * math.sin(half_angle) - 1e-6


def make_box_grid(
    boxes: Tensor, along: int, across: int, margin: float = 0
) -> tuple[Tensor, Tensor]:
    """Return x and y [..., `along` * `across`] of a grid over `boxes` grown by `margin` metres."""
    u = torch.linspace(-0.5, 0.5, along, device=boxes.device).repeat_interleave(across)
    v = torch.linspace(-0.5, 0.5, across, device=boxes.device).repeat(along)
    x, y, _, length, width, _, yaw = boxes.split(1, -1)
    dx, dy = rotate_xy(u * (length + margin), v * (width + margin), yaw)
    return x + dx, y + dy


def encode_boxes(boxes: Tensor, proposals: Tensor, as_corners: bool) -> Tensor:
    """Encode `boxes` relative to `proposals`: [..., 7], or [..., 24] if `as_corners`.

    The yaw residual is modulo pi, so the heading direction is not encoded.
    """
    shift = boxes - proposals
    x, y = rotate_xy(shift[..., 0], shift[..., 1], -proposals[..., 6])
    centre = torch.stack([x, y, shift[..., 2]], -1)
    yaw = wrap_angle(shift[..., 6:], math.pi)
    scale = proposals[..., 3:6] + ROI_MARGIN
    if not as_corners:
        sizes = (boxes[..., 3:6] / proposals[..., 3:6]).log()
        return torch.cat([centre / scale, sizes, yaw], -1) / _RESIDUAL_UNIT
    signs = boxes.new_tensor(_UNIT_CORNERS)
    x, y, z = (signs * boxes[..., None, 3:6]).unbind(-1)
    corners = torch.stack([*rotate_xy(x, y, yaw), z], -1) + centre[..., None, :]
    offsets = corners - signs * proposals[..., None, 3:6]
    return (offsets / scale[..., None, :]).flatten(-2) / _RESIDUAL_UNIT


def decode_boxes(residuals: Tensor, proposals: Tensor) -> Tensor:
    """Invert `encode_boxes`. Corner `residuals` give the upright box with their mean edges."""
    residuals, scale = residuals.float() * _RESIDUAL_UNIT, proposals[..., 3:6] + ROI_MARGIN
    if residuals.shape[-1] == 7:
        centre, yaw = residuals[..., :3] * scale, residuals[..., 6:]
        sizes = decode_sizes(residuals[..., 3:6]) * proposals[..., 3:6]
    else:
        signs = proposals.new_tensor(_UNIT_CORNERS)
        offsets = residuals.unflatten(-1, (8, 3)) * scale[..., None, :]
        corners = offsets + signs * proposals[..., None, 3:6]
        edges = (signs[:, :, None] * corners[..., None, :]).sum(-3) / 2
        centre, sizes = corners.mean(-2), edges.norm(dim=-1)
        yaw = torch.atan2(edges[..., 0, 1:2], edges[..., 0, :1])
    x, y = rotate_xy(centre[..., :1], centre[..., 1:2], proposals[..., 6:])
    centre = torch.cat([x, y, centre[..., 2:]], -1) + proposals[..., :3]
    return torch.cat([centre, sizes, yaw + proposals[..., 6:]], -1)
