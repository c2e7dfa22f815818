"""`dal3d train`."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from dal3d.cli.allocator import configure_allocator
from dal3d.cli.options import dataset, general, training
from dal3d.cli.output import find_unused_path, is_rank_zero, log_message, validate_output_path
from dal3d.common.distributed import get_rank_and_world_size
from dal3d.common.formatting import format_count

if TYPE_CHECKING:
    import torch


def train_model(
    directory: dataset.DataArgument,
    out: Annotated[Path, typer.Option(metavar="FILE", help="The checkpoint to write.")] = Path(
        "model.safetensors"
    ),
    learner_name: Annotated[
        str,
        typer.Option(
            "--learner",
            metavar="NAME",
            help="squeezesegv2, salsanext, patch_mlp, bev_detector, frustum, fashion_cnn, "
            "or a plugin's.",
        ),
    ] = "squeezesegv2",
    preset: training.PresetOption = None,
    sensor: training.SensorOption = None,
    steps: Annotated[
        int | None, typer.Option(metavar="N", help="Optimiser steps; by default the preset's.")
    ] = None,
    settings: training.LearnerSettingsOption = None,
    split: dataset.SplitOption = None,
    drives: dataset.DrivesOption = None,
    id_file: dataset.IdFileOption = None,
    columns: dataset.ColumnsOption = None,
    proposals: dataset.ProposalsOption = None,
    objects: dataset.ObjectsFlag = False,
    topic: dataset.TopicOption = None,
    sweeps: dataset.SweepsOption = None,
    label_map: dataset.LabelMapOption = None,
    seed: general.SeedOption = 0,
    device: general.DeviceOption = None,
    overwrite: general.OverwriteFlag = False,
    quiet: general.QuietFlag = False,
) -> None:
    """Train on the labelled frames in DATA, and write a checkpoint."""
    validate_output_path(out, overwrite)
    overrides = training.parse_learner_settings(settings, sensor)
    if steps is not None:
        overrides = {"epochs": None} | overrides | {"steps": steps}
    configure_allocator()
    from dal3d import learners
    from dal3d.data import SensorMismatchError

    learner = learners.make_learner(learner_name, preset, **overrides)
    torch_device = learners.choose_device(device)
    frames = dataset.open_frames(
        directory,
        split,
        drives,
        id_file,
        columns,
        proposals,
        objects,
        topic=topic,
        sweeps=sweeps,
        label_map=label_map,
        labelled_only=True,
    )
    frame_count = format_count(len(frames), "labelled frame")
    log_message(f"Training {learner_name} on {frame_count} ({torch_device}).")
    learner = learner.fit_sensor(frames, verbose=is_rank_zero())
    try:
        with _enter_process_group(torch_device):
            model = learners.train(
                learner, frames, seed=seed, device=torch_device, progress=not quiet
            )
    except SensorMismatchError as error:
        error.add_note("To train for another sensor, pass --sensor; by default it is estimated.")
        raise
    if is_rank_zero():
        out = find_unused_path(out, overwrite)
        learners.save_checkpoint(model, out, overwrite=overwrite)
        last = model.history[-1]
        step_count = format_count(last.step, "step")
        metric, value = ("loss", last.loss) if last.metric == "-loss" else (last.metric, last.value)
        print(f"Wrote {out} after {step_count}; training {metric} {value:.3f}.")


@contextmanager
def _enter_process_group(device: "torch.device") -> Iterator[None]:
    """Join torchrun's process group, with the back end for `device`, if there are several ranks."""
    import torch

    if get_rank_and_world_size()[1] == 1:
        yield
        return
    if device.type == "cuda":
        torch.cuda.set_device(device)
    torch.distributed.init_process_group("nccl" if device.type == "cuda" else "gloo")
    yield
    torch.distributed.destroy_process_group()
