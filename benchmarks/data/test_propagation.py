"""Label propagation between two real scans, against a nearest-neighbour search with SciPy.

The peer checks neither poses nor motion. Both read the target's scan, and prepare the source once.
"""

import numpy as np
import pytest
from scipy.spatial import KDTree

from dal3d.data import AnnotatedFrame, Annotation, open_dataset
from dal3d.data.propagation import LabelPropagator


@pytest.mark.parametrize("coverage", ["whole scan", "one column"])
@pytest.mark.parametrize("implementation", ["dal3d", "scipy"])
def test_propagate(timed, sample_data, implementation, coverage):
    frames = open_dataset(sample_data / "semantic-kitti")
    source, target = frames[0], frames[4]
    points, annotation = source.points[:, :3], Annotation.from_frame(source)
    if coverage == "one column":
        annotation = annotation.restrict(((points[:, :2] / 2).floor() == 2).all(1))
    propagator = LabelPropagator([AnnotatedFrame.wrap(source, labels=annotation)])
    tree = KDTree(points[annotation.coverage].numpy())
    classes, source_pose = np.append(annotation.classes[annotation.coverage], -1), source.pose

    def search_tree():
        matrix = (source_pose.inverse() @ target.pose).float()
        queries = target.points[:, :3] @ matrix[:3, :3].T + matrix[:3, 3]
        return classes[tree.query(queries.numpy(), distance_upper_bound=0.2, workers=-1)[1]]

    def propagate():
        return propagator.propagate(target).classes

    run = propagate if implementation == "dal3d" else search_tree
    assert (timed(run, group=f"propagate, {coverage}") > 0).any()
