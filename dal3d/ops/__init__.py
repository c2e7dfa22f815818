"""Fused kernels. Each takes CPU or CUDA tensors, or NumPy arrays, and returns tensors."""

from dal3d.ops._native import get_build_info
from dal3d.ops.bev import bev_encode
from dal3d.ops.cells import AGGREGATES, Cells
from dal3d.ops.containment import points_in_boxes
from dal3d.ops.downsample import Centroids, voxel_downsample
from dal3d.ops.frustum import frustum_crop
from dal3d.ops.head import LinearHead
from dal3d.ops.overlap import box_iou, nms
from dal3d.ops.projection import RangeImage, spherical_projection
from dal3d.ops.reduction import KINDS, SCORES, PassStream, score_cells, uncertainty
from dal3d.ops.regions import RegionIndex, RegionSums, find_regions, reduce_regions
from dal3d.ops.variance import VarianceStream, total_variance
from dal3d.ops.voxels import Voxels, voxelize

__all__ = [
    "AGGREGATES",
    "KINDS",
    "SCORES",
    "Cells",
    "Centroids",
    "LinearHead",
    "PassStream",
    "RangeImage",
    "RegionIndex",
    "RegionSums",
    "VarianceStream",
    "Voxels",
    "bev_encode",
    "box_iou",
    "find_regions",
    "frustum_crop",
    "get_build_info",
    "nms",
    "points_in_boxes",
    "reduce_regions",
    "score_cells",
    "spherical_projection",
    "total_variance",
    "uncertainty",
    "voxel_downsample",
    "voxelize",
]
