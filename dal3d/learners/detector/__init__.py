"""The two-stage detector on bird's-eye view maps (thesis 5.1.2)."""

from dal3d.learners.detector.learner import BevDetector
from dal3d.learners.detector.uncertainty import UncertainBoxes, box_uncertainty

__all__ = ["BevDetector", "UncertainBoxes", "box_uncertainty"]
