"""Supply the arguments of `score_pool` for the models and data sets of a framework.

Each framework has one module, which alone knows its keys and never imports it.
"""

from dal3d.scoring.adapters.base import Adapter, FrameInfo, Head
from dal3d.scoring.adapters.labels import predict_labels
from dal3d.scoring.adapters.registry import get_adapter_defaults, register_adapter

__all__ = [
    "Adapter",
    "FrameInfo",
    "Head",
    "get_adapter_defaults",
    "predict_labels",
    "register_adapter",
]
