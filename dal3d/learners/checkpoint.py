"""A model in one safetensors file: the weights, and the learner's settings as JSON."""

import dataclasses
import json
import textwrap
from pathlib import Path
from typing import Any

import safetensors
import safetensors.torch
import torch

from dal3d.common.atomic_io import write_atomically
from dal3d.common.config import build_config
from dal3d.common.paths import PathLike, check_format_version, check_overwrite
from dal3d.learners.model import Model, TrainingPeriod, choose_device
from dal3d.learners.registry import LEARNERS, get_learner_name

FORMAT_VERSION = 1
# One entry only: safetensors orders several at random, and equal models must give equal files.
_METADATA_KEY = "dal3d_checkpoint"


def save_checkpoint(model: Model, path: PathLike, *, overwrite: bool = False) -> None:
    """Write `model` to `path` atomically; an existing file is an error unless `overwrite`."""
    header = {
        "version": FORMAT_VERSION,
        "learner": get_learner_name(model.learner),
        "settings": dataclasses.asdict(model.learner),
        "history": model.history,
    }
    weights = {
        name: tensor.to("cpu", memory_format=torch.contiguous_format, copy=True).contiguous()
        for name, tensor in model.network.state_dict().items()
    }
    with write_atomically(path) as temporary_path:
        temporary_path.write_bytes(
            safetensors.torch.save(weights, {_METADATA_KEY: json.dumps(header)})
        )
        check_overwrite(path, overwrite)


def load_checkpoint(path: PathLike, device: str | torch.device | None = None) -> Model:
    """Load the model at `path` onto `device`, by default a GPU if any. Run no code from it."""
    device = choose_device(device)
    if not Path(path).is_file():
        raise FileNotFoundError(f"{path}: no such file; `dal3d train` writes a checkpoint")
    try:
        with safetensors.safe_open(path, "pt") as file:
            header_json = (file.metadata() or {}).get(_METADATA_KEY)
            weights = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
    except safetensors.SafetensorError as error:
        raise ValueError(
            f"{path} is not a dal3d checkpoint, or is truncated ({error}); "
            "to score with a network of your own, call dal3d.score_pool from Python"
        ) from None
    if header_json is None:
        raise ValueError(f"{path} is a safetensors file, but not a checkpoint from `dal3d train`")
    try:
        model = _restore_model(json.loads(header_json), weights)
    except ValueError as error:
        raise ValueError(f"{path}: {error}") from error
    except (AttributeError, KeyError, OverflowError, TypeError) as error:
        raise ValueError(f"{path}: the checkpoint's header is corrupt ({error!r})") from error
    model.network.to(device).eval()
    return model


def _restore_model(header: dict[str, Any], weights: dict[str, torch.Tensor]) -> Model:
    check_format_version("the checkpoint", header["version"], FORMAT_VERSION)
    name = header["learner"]
    if name not in LEARNERS:
        raise ValueError(
            f"the checkpoint's learner {name!r} is not among {', '.join(LEARNERS)}; import the "
            "module that registers it (`dal3d --plugin MODULE ...`), or upgrade dal3d"
        )
    learner = build_config(LEARNERS[name], header["settings"])
    with torch.random.fork_rng([]), torch.inference_mode(False):
        network = learner.network()
    try:
        network.load_state_dict(weights)
    except RuntimeError as error:
        cause = textwrap.shorten(str(error), 300)
        raise ValueError(f"the weights do not fit the learner {name!r}: {cause}") from None
    return Model(learner, network, tuple(TrainingPeriod(*period) for period in header["history"]))
