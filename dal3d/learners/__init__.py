"""Built-in networks, their losses and one training routine."""

from dal3d.learners.base import Learner, Loss
from dal3d.learners.checkpoint import load_checkpoint, save_checkpoint
from dal3d.learners.classification.fashion import FashionLearner
from dal3d.learners.classification.frustum import FrustumLearner
from dal3d.learners.config import Recipe
from dal3d.learners.datasets import Lazy
from dal3d.learners.detector import BevDetector
from dal3d.learners.model import Model, choose_device, score_frames
from dal3d.learners.registry import LEARNERS, make_learner
from dal3d.learners.segmentation.patch_mlp import PatchMlpLearner
from dal3d.learners.segmentation.salsanext import SalsaNextLearner
from dal3d.learners.segmentation.segmenter import RangeSegmenter
from dal3d.learners.segmentation.squeezeseg import SqueezeSegLearner
from dal3d.learners.training.trainer import train

# Filled here so that the registry imports no learner, and a learner can load checkpoints.
LEARNERS.update(
    squeezesegv2=SqueezeSegLearner,
    salsanext=SalsaNextLearner,
    patch_mlp=PatchMlpLearner,
    bev_detector=BevDetector,
    frustum=FrustumLearner,
    fashion_cnn=FashionLearner,
)

__all__ = [
    "LEARNERS",
    "Lazy",
    "Learner",
    "Loss",
    "Model",
    "RangeSegmenter",
    "Recipe",
    "choose_device",
    "load_checkpoint",
    "make_learner",
    "save_checkpoint",
    "score_frames",
    "train",
]
