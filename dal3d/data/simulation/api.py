"""The simulator's entry point: validate the settings and write a data set."""

import numbers
import os
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch

from dal3d.common.paths import normalise_path
from dal3d.common.progress import make_progress_bar
from dal3d.data.dataset import FrameDataset, open_dataset
from dal3d.data.simulation.output_directory import populate_directory
from dal3d.data.simulation.route import SCAN_RATE_HZ
from dal3d.data.simulation.writers import WRITERS

if TYPE_CHECKING:
    from dal3d.data.simulation.drive import SimulatedDrive

# Increment whenever the same settings produce different scans.
SIMULATOR_VERSION = 1
_MAX_DRIVE_TICKS = 3600 * SCAN_RATE_HZ
_MAX_STOPPED_FRACTION = 0.9
_BYTES_PER_COLUMN = 64 * 20


def simulate(
    folder: str | os.PathLike[str],
    drives: int = 4,
    frames: int = 50,
    *,
    seed: int = 0,
    layout: str = "semantic-kitti",
    stride: int = 1,
    stopped: float = 0.013,
    width: int = 2112,
    progress: bool = False,
) -> FrameDataset:
    """Write `drives` simulated drives of `frames` 64-beam scans each, and open them.

    Args:
        folder: A new or empty directory. One that holds the same simulation is reopened.
        drives: The number of drives.
        frames: The number of scans per drive.
        seed: The random seed.
        layout: "semantic-kitti" for point labels and poses, or "kitti-object" for boxes.
        stride: Keep every n-th scan of the 10 Hz sensor.
        stopped: The expected fraction of scans at a standstill; by default, that of real drives.
        width: Rays per beam and revolution.
        progress: Show a progress bar.
    """
    drives, frames = (
        _validate_integer("drives", drives, 1, 10_000),
        _validate_integer("frames", frames, 1, _MAX_DRIVE_TICKS),
    )
    seed, stride = (
        _validate_integer("seed", seed, 0, 2**64 - 1),
        _validate_integer("stride", stride, 1, _MAX_DRIVE_TICKS),
    )
    width = _validate_integer("width", width, 16, 16_384)
    if frames * stride > _MAX_DRIVE_TICKS:
        raise ValueError(
            f"frames * stride must be at most {_MAX_DRIVE_TICKS} (an hour), got {frames * stride}; "
            "use more drives"
        )
    if not isinstance(stopped, numbers.Real) or isinstance(stopped, bool):
        raise TypeError(f"stopped must be a fraction such as 0.05, got {stopped!r}")
    if not 0 <= (stopped := float(stopped)) <= _MAX_STOPPED_FRACTION:
        raise ValueError(
            f"stopped must be a fraction from 0 to {_MAX_STOPPED_FRACTION}, got {stopped}"
        )
    if layout not in WRITERS:
        raise ValueError(f"layout must be one of {', '.join(WRITERS)}, got {layout!r}")
    if not os.fspath(folder):
        raise ValueError("folder must name a new or empty directory, got ''")

    root = normalise_path(folder)
    settings = {"version": SIMULATOR_VERSION, "layout": layout, "drives": drives, "frames": frames}
    settings |= {"seed": seed, "stride": stride, "stopped": stopped, "width": width}

    def write_scans(staging: Path) -> None:
        ticks = range(0, frames * stride, stride)
        writer = WRITERS[layout](staging, drives, ticks)
        with (
            ThreadPoolExecutor(torch.get_num_threads()) as pool,
            make_progress_bar(total=drives * frames, unit="scan", disable=not progress) as bar,
        ):
            for drive_index in range(drives):
                os.utime(staging)  # Other hosts remove a staging directory that is a day old.
                drive = build_drive(settings, drive_index)
                writer.write_drive(drive)
                for _ in pool.map(partial(writer.write_scan, drive), ticks):
                    bar.update()

    populate_directory(root, settings, drives * frames * width * _BYTES_PER_COLUMN, write_scans)
    dataset = open_dataset(root)
    if len(dataset) != drives * frames or not all(frame.labelled for frame in dataset):
        raise FileExistsError(
            f"{root}: holds this simulation, but scans or labels have been added or removed; "
            "choose a new or empty directory, or read this one with open_dataset"
        )
    return dataset


def build_drive(settings: dict[str, Any], drive_index: int) -> "SimulatedDrive":
    """Build the drive `drive_index` of the simulation whose simulation.json holds `settings`."""
    from dal3d.data.simulation.drive import SimulatedDrive

    tick_count = (settings["frames"] - 1) * settings["stride"] + 1
    return SimulatedDrive(
        settings["seed"], drive_index, tick_count, settings["stopped"], settings["width"]
    )


def _validate_integer(name: str, value: object, low: int, high: int) -> int:
    if not isinstance(value, numbers.Integral) or isinstance(value, bool):
        raise TypeError(f"{name} must be an integer, got {value!r}")
    if not low <= int(value) <= high:
        raise ValueError(f"{name} must be from {low} to {high}, got {value}")
    return int(value)
