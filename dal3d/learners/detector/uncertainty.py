"""Per-box uncertainty of a detector on one frame."""

from typing import NamedTuple

import torch
from torch import Tensor

from dal3d import ops
from dal3d.data import Boxes, Frame
from dal3d.learners.detector.learner import BevDetector
from dal3d.learners.model import Model
from dal3d.scoring import mc_predict


class UncertainBoxes(NamedTuple):
    """The boxes of `Model.predict`, and their scores [K], as `score_pool` defines them."""

    boxes: Boxes
    bald: Tensor
    entropy: Tensor
    total_variance: Tensor


def box_uncertainty(model: Model, frame: Frame, passes: int = 20, seed: int = 0) -> UncertainBoxes:
    """Score each box that `model` detects in `frame` by Monte Carlo dropout.

    The dropout masks equal those of `score_frames` with the same `passes` and `seed`.
    """
    learner, network = model.learner, model.network
    if not isinstance(learner, BevDetector):
        raise ValueError(f"model must be a bev_detector, got a {type(learner).__name__}")
    if passes < 2:
        raise ValueError(f"passes must be 2 or more, to compare them, got {passes}")
    with torch.no_grad():
        boxes, proposal_indices = learner.detect(network, frame, learner.min_confidence)
        sampled = mc_predict(network, learner.input(frame)[None], passes, seed)
        logits, decoded = sampled.logits.movedim(-1, 2), sampled.boxes
    scores = [ops.uncertainty(logits, name) for name in ("bald", "entropy")]
    scores.append(ops.total_variance(decoded, angles=(6,)))
    return UncertainBoxes(boxes, *(score[0, proposal_indices].cpu() for score in scores))
