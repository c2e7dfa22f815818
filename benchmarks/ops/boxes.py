"""Simulated boxes, and rotated IoU as one would write it in numba or in torch."""

import math

import numba
import numpy as np
import torch


def make_boxes(count, spread=40.0, seed=0, objects=None):
    """Return `count` cars within `spread` metres, or proposals for that many `objects`."""
    generator = torch.Generator().manual_seed(seed)
    low = torch.tensor([-spread, -spread, -1.3, 3.2, 1.4, 1.3, -math.pi])
    high = torch.tensor([spread, spread, -0.7, 4.8, 1.9, 1.9, math.pi])
    boxes = low + (high - low) * torch.rand(count, 7, generator=generator)
    if objects is None:
        return boxes
    noise = torch.tensor([0.3, 0.3, 0.1, 0.2, 0.1, 0.1, 0.1])
    return boxes[torch.arange(count) % objects] + noise * torch.randn(count, 7, generator=generator)


@numba.njit
def compute_corners(boxes):
    """Return the anticlockwise corners [N, 4, 2] and the bounding radii of `boxes`."""
    corners = np.empty((len(boxes), 4, 2), np.float32)
    for i in range(len(boxes)):
        cos, sin = math.cos(boxes[i, 6]), math.sin(boxes[i, 6])
        for k, (along, across) in enumerate(((0.5, 0.5), (-0.5, 0.5), (-0.5, -0.5), (0.5, -0.5))):
            u, v = along * boxes[i, 3], across * boxes[i, 4]
            corners[i, k, 0] = boxes[i, 0] + u * cos - v * sin
            corners[i, k, 1] = boxes[i, 1] + u * sin + v * cos
    return corners, np.hypot(boxes[:, 3], boxes[:, 4]) / np.float32(2)


@numba.njit(error_model="numpy")
def compute_clipped_area(a, i, b, j, workspace):
    """Sutherland-Hodgman clipping of outline a[i] by b[j]. workspace: [2, 16, 2]"""
    count = 4
    for k in range(4):
        workspace[0, k, 0], workspace[0, k, 1] = a[i, k, 0], a[i, k, 1]
    for edge in range(4):
        x0, y0 = b[j, edge, 0], b[j, edge, 1]
        dx, dy = b[j, (edge + 1) % 4, 0] - x0, b[j, (edge + 1) % 4, 1] - y0
        old, new, kept = edge % 2, 1 - edge % 2, 0
        px, py = workspace[old, count - 1, 0], workspace[old, count - 1, 1]
        previous = dx * (py - y0) - dy * (px - x0)
        for k in range(count):
            x, y = workspace[old, k, 0], workspace[old, k, 1]
            side = dx * (y - y0) - dy * (x - x0)
            if side * previous < 0:
                t = previous / (previous - side)
                workspace[new, kept, 0], workspace[new, kept, 1] = (
                    px + t * (x - px),
                    py + t * (y - py),
                )
                kept += 1
            if side >= 0:
                workspace[new, kept, 0], workspace[new, kept, 1] = x, y
                kept += 1
            px, py, previous = x, y, side
        count = kept
        if count < 3:
            return 0.0
    area, x0, y0 = 0.0, workspace[0, 0, 0], workspace[0, 0, 1]
    for k in range(1, count - 1):
        area += (workspace[0, k, 0] - x0) * (workspace[0, k + 1, 1] - y0)
        area -= (workspace[0, k, 1] - y0) * (workspace[0, k + 1, 0] - x0)
    return area / 2


def compute_torch_iou(a, b):
    """Compute BEV IoU [B, N, M] of `a` and `b` by boundary integrals over candidate pairs."""
    diameter_sum = a[..., 3:5].norm(dim=-1)[:, :, None] + b[..., 3:5].norm(dim=-1)[:, None]
    distance = torch.hypot(a[:, :, None, 0] - b[:, None, :, 0], a[:, :, None, 1] - b[:, None, :, 1])
    frame, i, j = (2 * distance < diameter_sum).nonzero(as_tuple=True)
    p, q = a[frame, i, :, None].unbind(1), b[frame, j, :, None].unbind(1)
    along, across = a.new_tensor([[0.5, -0.5, -0.5, 0.5], [0.5, 0.5, -0.5, -0.5]])
    cos, sin, rotation = p[6].cos(), p[6].sin(), q[6] - p[6]
    dx, dy, u, v = q[0] - p[0], q[1] - p[1], along * q[3], across * q[4]
    x = dx * cos + dy * sin + u * rotation.cos() - v * rotation.sin()
    y = dy * cos - dx * sin + u * rotation.sin() + v * rotation.cos()
    dx_dy = ((x.roll(-1, 1) - x) / (y.roll(-1, 1) - y)).nan_to_num(0, 0, 0)
    y0 = y.clamp(-p[4] / 2, p[4] / 2)
    delta_y, x0 = y0.roll(-1, 1) - y0, x + (y0 - y) * dx_dy
    first, last = x0.clamp(-p[3] / 2, p[3] / 2), (x0 + delta_y * dx_dy).clamp(-p[3] / 2, p[3] / 2)
    step = (((first + last) / 2 - x0) / dx_dy).nan_to_num(0, 0, 0)
    intersection = (last * delta_y + (first - last) * step).sum(1, keepdim=True)
    iou = intersection / (p[3] * p[4] + q[3] * q[4] - intersection)
    return torch.zeros_like(diameter_sum).index_put_((frame, i, j), iou[:, 0])
