"""Import a framework's checkout on a CPU, with plain versions of its compiled operators."""

import contextlib
import importlib.abc
import importlib.machinery
import os
import sys
import types
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F


class _StubModule(types.ModuleType):
    """Has every attribute, as a class that cannot be called."""

    def __getattr__(self, name):
        if name.startswith("__"):
            raise AttributeError(name)

        def refuse_call(*args, **kwargs):
            raise NotImplementedError(f"{self.__name__}.{name} has no CPU stub")

        return type(name, (torch.nn.Module,), {"__init__": refuse_call})


class _StubFinder(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    def __init__(self, stubs):
        self._stubs = stubs

    def find_spec(self, name, path, target=None):
        if any(name == stub or name.startswith(f"{stub}.") for stub in self._stubs):
            return importlib.machinery.ModuleSpec(name, self, is_package=True)
        return None

    def create_module(self, spec):
        return _StubModule(spec.name)

    def exec_module(self, module):
        vars(module).update(self._stubs.get(module.__name__, {}))


@contextlib.contextmanager
def enter_checkout(variable, stubs):
    """Yield the checkout that the environment `variable` names, importable and on the CPU.

    `stubs` maps the name of each module to replace to the attributes that must work.
    """
    if variable not in os.environ:
        pytest.skip(f"set {variable} to a checkout of the framework")
    root, thread_count = Path(os.environ[variable]).resolve(), torch.get_num_threads()
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(root)
        patch.setattr(sys, "meta_path", [_StubFinder(stubs), *sys.meta_path])
        patch.setattr(torch.Tensor, "cuda", lambda tensor, *args, **kwargs: tensor)
        patch.setattr(torch.cuda, "IntTensor", torch.IntTensor, raising=False)
        patch.setattr(torch.cuda, "FloatTensor", torch.FloatTensor, raising=False)
        patch.setattr("spconv.pytorch.ops.indice_conv", _make_biased_convolution())
        torch.set_num_threads(1)  # spconv's CPU convolution is wrong with more.
        try:
            yield root
        finally:
            torch.set_num_threads(thread_count)


def _make_biased_convolution():
    """Return spconv's convolution with a bias, which in eval mode it adds only on a GPU."""
    from spconv.pytorch.ops import indice_conv

    def convolve(*args, bias=None, **options):
        features = indice_conv(*args, **options)
        return features if bias is None else features + bias

    return convolve


def suppress_boxes(boxes, threshold):
    """Return the indices that greedy NMS keeps of the sorted `boxes` [N, 5]: x, y, l, w, yaw."""
    import shapely

    x, y, length, width, yaw = boxes.double().numpy().T[..., None]
    corners = length * [0.5, 0.5, -0.5, -0.5] + 1j * width * [0.5, -0.5, -0.5, 0.5]
    corners = corners * np.exp(1j * yaw) + x + 1j * y
    polygons = shapely.polygons(np.stack([corners.real, corners.imag], -1))
    tree, areas = shapely.STRtree(polygons), shapely.area(polygons)
    is_kept = np.ones(len(polygons), bool)
    for index, polygon in enumerate(polygons):
        if is_kept[index]:
            others = tree.query(polygon)
            others = others[(others > index) & is_kept[others]]
            overlap = shapely.area(shapely.intersection(polygon, polygons[others]))
            is_kept[others] = overlap <= threshold * (areas[index] + areas[others] - overlap)
    return torch.from_numpy(is_kept.nonzero()[0])


def _nms_gpu(boxes, kept, threshold):
    indices = suppress_boxes(boxes[:, [0, 1, 3, 4, 6]], threshold)
    kept[: len(indices)] = indices
    return len(indices)


def _query_voxels(_, depth, height, width, count, radius, *arguments):
    *ranges, centers, points, coords, voxel_points, indices = arguments
    offsets = torch.cartesian_prod(*(torch.arange(-r, r + 1) for r in ranges))
    limits = torch.tensor([depth, height, width])
    for rows in torch.arange(len(coords)).split(1024):
        cells = coords[rows, None, 1:] + offsets
        is_inside = ((cells >= 0) & (cells < limits)).all(2)
        cells = torch.minimum(cells.clamp(min=0), limits - 1)
        neighbours = voxel_points[coords[rows, :1].long(), *cells.unbind(2)]
        row, column = (is_inside & (neighbours >= 0)).nonzero(as_tuple=True)
        found = neighbours[row, column]
        is_near = (points[found] - centers[rows][row]).norm(dim=1) <= radius
        row, found = row[is_near], found[is_near]
        rank = torch.arange(len(row)) - torch.searchsorted(row, row)
        indices[rows] = -1
        indices[rows[row[rank == 0]]] = found[rank == 0, None]
        indices[rows[row[rank < count]], rank[rank < count]] = found[rank < count]


def _group_points(*arguments):
    features, feature_counts, indices, index_counts, output = arguments[4:]
    starts = (feature_counts.cumsum(0) - feature_counts).repeat_interleave(index_counts)
    output.copy_(features[indices + starts[:, None]].mT)


OPENPCDET_STUBS = {
    "pcdet.version": {"__version__": "0.6.0"},
    "pcdet.ops.iou3d_nms.iou3d_nms_cuda": {"nms_gpu": _nms_gpu},
    "pcdet.ops.pointnet2.pointnet2_stack.pointnet2_stack_cuda": {
        "voxel_query_wrapper": _query_voxels,
        "group_points_wrapper": _group_points,
    },
    "pcdet.ops.pointnet2.pointnet2_batch.pointnet2_batch_cuda": {},
    "pcdet.ops.roiaware_pool3d.roiaware_pool3d_cuda": {},
    "pcdet.ops.roipoint_pool3d.roipoint_pool3d_cuda": {},
    "pcdet.ops.ingroup_inds.ingroup_inds_cuda": {},
    "pcdet.ops.bev_pool.bev_pool_ext": {},
    "pcdet.datasets.argo2": {},
}


def _voxelize_points(points, size, bounds, voxels, coords, counts, voxel_count, **options):
    from spconv.pytorch.utils import PointToVoxel

    limits = options["max_voxels"], options["max_points"]
    results = PointToVoxel(size.tolist(), bounds.tolist(), points.shape[1], *limits)(points)
    for output, result in zip((voxels, coords, counts), results, strict=True):
        output[: len(result)] = result
    voxel_count.fill_(len(results[0]))


def _nms_rotated(boxes, scores, threshold):
    order = scores.argsort(descending=True, stable=True)
    return None, order[suppress_boxes(boxes[order], threshold)]


MMDETECTION3D_STUBS = {
    "mmcv.ops": {"nms_rotated": _nms_rotated},
    "mmcv._ext": {"hard_voxelize_forward": _voxelize_points},
    "lyft_dataset_sdk": {},
    "nuscenes": {},
    "open3d": {},
}


def _reduce_segments(values, pointers, reduce):
    return torch.segment_reduce(values, reduce, offsets=pointers)


def _attend_patches(qkv, ends, max_seqlen, dropout_p, softmax_scale):
    patches = qkv.float().tensor_split(ends[1:-1].long())
    return torch.cat(
        [
            F.scaled_dot_product_attention(
                *patch.permute(1, 2, 0, 3)[:, None], dropout_p=dropout_p, scale=softmax_scale
            )[0].transpose(0, 1)
            for patch in patches
        ]
    )


POINTCEPT_STUBS = {
    "torch_scatter": {"segment_csr": _reduce_segments},
    "flash_attn": {"flash_attn_varlen_qkvpacked_func": _attend_patches},
    "torch_geometric": {},
    "torch_cluster": {},
    "pointops": {},
    "pointgroup_ops": {},
    "peft": {},
    "open3d": {},
    "h5py": {},
    "transformers": {},
    "wandb": {},
}
