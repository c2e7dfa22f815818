"""The two stages: a region proposal network, then a head that classifies and refines each ROI."""

import math
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.utils.rnn import pad_sequence

from dal3d import ops
from dal3d.learners.detector import geometry
from dal3d.learners.detector.backbone import Backbone
from dal3d.learners.detector.region import Region

_PROPOSAL_HEIGHT = 2.0
_PROPOSAL_IOU = 0.5
_CANDIDATES_PER_PROPOSAL = 6  # Cells that enter NMS.
_MAX_VIEW_DISTANCE = 4.0  # Metres that a partly visible box's centre may lie outside the view.
# ROI grid points along and across a proposal, in the feature map and in the input map.
_FEATURE_GRID, _MAP_GRID = (5, 3), (11, 7)
_BOX_FEATURE_COUNT = 6


class Proposals(NamedTuple):
    """The first stage's output, for C cells of the feature map and N proposals."""

    cells: Tensor  # [B, C, 2]: each cell's x and y.
    view_distance: Tensor  # [B, C]: metres outside the field of view.
    dense: Tensor  # [B, C, 7]: objectness, dx, dy, log length, log width, cos and sin of 2 yaw.
    boxes: Tensor  # [B, N, 7]
    objectness: Tensor  # [B, N], from 0 to 1.
    valid: Tensor  # [B, N]: False where NMS left too few.


class DetectorOutput(NamedTuple):
    """The head's output for each of N proposals. Class 0 is the background."""

    logits: Tensor  # [B, N, classes]
    residuals: Tensor  # [B, N, 7 or 24], as from `geometry.encode_boxes`.
    direction_logits: Tensor  # [B, N]: positive if the heading is opposite to the decoded yaw.
    embedding: Tensor  # [B, hidden]
    proposals: Proposals

    @property
    def boxes(self) -> Tensor:
        """The decoded boxes, ignoring `direction_logits`: flips would dominate their variance."""
        return geometry.decode_boxes(self.residuals, self.proposals.boxes)


class TwoStageDetector(nn.Module):
    """Takes maps [B, slices + 2, X, Y] of the region, as `bev_encode` returns them.

    Training passes windows instead, with `poses` [B, 3]: the x and y of each window's minimum
    corner, and the angle by which its scan was rotated.
    """

    floors: Tensor
    gains: Tensor

    def __init__(
        self,
        region: Region,
        class_count: int,
        *,
        channels: tuple[int, int, int],
        stride: int,
        proposal_count: int,
        hidden: int,
        drop_rate: float,
        corners: bool,
    ) -> None:
        super().__init__()
        self.region, self.proposals = region, proposal_count
        self.cell = region.resolution * stride
        in_channels, slices = region.slices + 2, region.slices
        # Normalises the heights in every occupied slice to the range 0.5 to 1.5.
        thickness = (region.bounds[5] - region.bounds[2]) / slices
        floors = torch.tensor([*((k - 0.5) * thickness for k in range(slices)), 0, 0])
        gains = torch.tensor([1 / thickness] * slices + [2, 2])
        self.register_buffer("floors", floors[:, None, None], persistent=False)
        self.register_buffer("gains", gains[:, None, None], persistent=False)

        self.backbone = Backbone(in_channels, channels, stride)
        self.rpn = nn.Conv2d(channels[1], 7, 1)
        with torch.no_grad():  # Objects are rare, and most are cars that lie along the road.
            self.rpn.weight.mul_(0.1)
            self.rpn.get_parameter("bias").copy_(torch.tensor([-3, 0, 0, 1.3, 0.5, 0.5, 0]))
        roi_size = channels[1] * math.prod(_FEATURE_GRID) + in_channels * math.prod(_MAP_GRID)
        self.first = nn.Sequential(
            nn.Linear(roi_size + _BOX_FEATURE_COUNT, hidden), nn.LayerNorm(hidden)
        )
        layers: list[nn.Module] = [nn.Dropout(drop_rate)]
        for _ in range(2):
            layers += [nn.Linear(hidden, hidden), nn.ReLU(), nn.Dropout(drop_rate)]
        self.refine = nn.Sequential(*layers)
        self.widths = [class_count, 24 if corners else 7, 1]
        self.heads = nn.Linear(hidden, sum(self.widths))

    def get_first_stage(self) -> nn.Module:
        return nn.ModuleList([self.backbone, self.rpn])

    def forward(
        self, maps: Tensor, poses: Tensor | None = None, proposal_count: int = 0
    ) -> DetectorOutput:
        if poses is None:
            poses = maps.new_tensor([*self.region.bounds[:2], 0]).expand(len(maps), 3)
        maps = ((maps - self.floors) * self.gains).mul_(maps.sign())
        features = self.backbone(maps.contiguous(memory_format=torch.channels_last))
        dense = self.rpn(features).float()
        proposals = self._propose(dense, poses, proposal_count or self.proposals)
        boxes = proposals.boxes
        roi_features = [
            _sample_rois(features, self.cell, poses, boxes, _FEATURE_GRID),
            _sample_rois(maps, self.region.resolution, poses, boxes, _MAP_GRID),
            _compute_box_features(boxes, proposals.objectness),
        ]
        hidden = self.first(torch.cat(roi_features, -1)).relu()
        # Weighted by objectness, so that background proposals do not dominate the embedding.
        weights = (proposals.objectness.square() * proposals.valid)[..., None]
        embedding = (hidden * weights).sum(1) / weights.sum(1).clamp(min=1e-6)
        logits, residuals, direction_logits = (
            self.heads(self.refine(hidden)).float().split(self.widths, -1)
        )
        return DetectorOutput(logits, residuals, direction_logits[..., 0], embedding, proposals)

    def _propose(self, dense: Tensor, poses: Tensor, proposal_count: int) -> Proposals:
        axes = [(torch.arange(n, device=dense.device) + 0.5) * self.cell for n in dense.shape[2:]]
        cells = torch.cartesian_prod(*axes) + poses[:, None, :2]
        view_distance = self._compute_view_distance(cells[..., 0], cells[..., 1], poses[:, 2:])
        dense = dense.flatten(2).mT
        logits = dense[..., 0].detach().masked_fill(view_distance > _MAX_VIEW_DISTANCE, -math.inf)
        logits, top_cells = logits.topk(
            min(proposal_count * _CANDIDATES_PER_PROPOSAL, logits.shape[1])
        )
        rows = torch.arange(len(dense), device=dense.device)[:, None]
        boxes = self._decode_proposals(dense.detach()[rows, top_cells], cells[rows, top_cells])
        corner_distances = self._compute_view_distance(
            *geometry.make_box_grid(boxes, 2, 2), poses[:, 2:, None]
        )
        logits = logits.masked_fill(corner_distances.amin(-1) > 0, -math.inf)
        survivors = ops.nms(boxes, logits, _PROPOSAL_IOU)
        kept = pad_sequence([top_cells.new_zeros(proposal_count), *survivors], True, -1)[
            1:, :proposal_count
        ]
        # NaN must propagate to the scores, or a diverged network would look like an empty frame.
        valid = (kept >= 0) | logits.isnan().any(1, keepdim=True)
        kept = kept.clamp(min=0)
        objectness = logits[rows, kept].sigmoid()
        return Proposals(cells, view_distance, dense, boxes[rows, kept], objectness, valid)

    def _compute_view_distance(self, x: Tensor, y: Tensor, angle: Tensor) -> Tensor:
        x, y = geometry.rotate_xy(x, y, -angle)
        return geometry.compute_view_distance(x, y, self.region.field_of_view)

    def _decode_proposals(self, dense: Tensor, cells: Tensor) -> Tensor:
        yaw = torch.atan2(dense[..., 6:], dense[..., 5:6]) / 2
        z = torch.full_like(yaw, (self.region.bounds[2] + self.region.bounds[5]) / 2)
        sizes = geometry.decode_sizes(dense[..., 3:5]), torch.full_like(yaw, _PROPOSAL_HEIGHT)
        return torch.cat([cells + dense[..., 1:3], z, *sizes, yaw], -1)


def _sample_rois(
    image: Tensor, cell_size: float, poses: Tensor, boxes: Tensor, grid_shape: tuple[int, int]
) -> Tensor:
    """Sample `image` [B, channels, X, Y] on a grid over `boxes`: [B, N, channels * grid points]."""
    x, y = geometry.make_box_grid(boxes, *grid_shape, geometry.ROI_MARGIN)
    x = (x - poses[:, 0, None, None]) * (2 / (cell_size * image.shape[2])) - 1
    y = (y - poses[:, 1, None, None]) * (2 / (cell_size * image.shape[3])) - 1
    values = functional.grid_sample(image.float(), torch.stack([y, x], -1), align_corners=False)
    return values.transpose(1, 2).flatten(2)


def _compute_box_features(boxes: Tensor, objectness: Tensor) -> Tensor:
    """Encode the size, viewing angle, distance and `objectness` of `boxes`, which the ROI lacks."""
    x, y, _, length, width, _, yaw = boxes.unbind(-1)
    viewing_angle = torch.atan2(y, x) - yaw
    sizes = 2 * length.log() - 2, 2 * width.log() - 1
    viewpoint = 2 * viewing_angle.cos(), 2 * viewing_angle.sin(), torch.hypot(x, y) / 15 - 2
    return torch.stack([*sizes, *viewpoint, 8 * objectness - 3], -1)
