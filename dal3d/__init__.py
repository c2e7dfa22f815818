"""Find the LiDAR frames that are worth labelling.

Names load on first use, so that importing the package loads no torch.
"""

import importlib
import os
import pkgutil
from typing import TYPE_CHECKING, Any

# In a checkout's root this directory shadows the installed one, which holds the compiled extension.
__path__ = pkgutil.extend_path(__path__, __name__)

# Kernels run on one thread in any other process: after a fork, OpenMP's threads would hang.
_IMPORTING_PROCESS = os.getpid()

if TYPE_CHECKING:
    from dal3d import data as data
    from dal3d import learners as learners
    from dal3d import loop as loop
    from dal3d import metrics as metrics
    from dal3d import ops as ops
    from dal3d import report as report
    from dal3d.data import read_points as read_points
    from dal3d.scoring import Prediction as Prediction
    from dal3d.scoring import Scores as Scores
    from dal3d.scoring import mc_predict as mc_predict
    from dal3d.scoring import score_pool as score_pool
    from dal3d.scoring import score_predictions as score_predictions
    from dal3d.selection import select as select

_LAYERS = ("ops", "data", "metrics", "scoring", "selection", "learners", "loop", "report")
_LAYER_BY_NAME = {
    "read_points": "data",
    "Prediction": "scoring",
    "Scores": "scoring",
    "mc_predict": "scoring",
    "score_pool": "scoring",
    "score_predictions": "scoring",
    "select": "selection",
}


def __getattr__(name: str) -> Any:
    if name in _LAYERS:
        return importlib.import_module(f"dal3d.{name}")
    if name in _LAYER_BY_NAME:
        return getattr(importlib.import_module(f"dal3d.{_LAYER_BY_NAME[name]}"), name)
    raise AttributeError(f"module 'dal3d' has no attribute {name!r}")


def __dir__() -> list[str]:
    return [*_LAYERS, *_LAYER_BY_NAME]
