"""Boxes in LiDAR coordinates, one per line, as in OpenPCDet's custom layout."""

from pathlib import Path

import numpy as np
import torch

from dal3d.data.boxes import Boxes
from dal3d.data.text_files import parse_numbers, read_lines


def read_lidar_boxes(path: Path) -> Boxes:
    """Read the lines `x y z length width height yaw class` of `path`. DontCare is skipped."""
    values, names = [], []
    for line, tokens in read_lines(path):
        if len(tokens) != 8:
            raise ValueError(
                f"{path}, line {line}: expected the 8 columns x y z length width height yaw class, "
                f"separated by spaces, got {len(tokens)}"
            )
        if tokens[7] != "DontCare":
            row = parse_numbers(tokens[:7], (7,), path, line)
            if min(row[3:6]) < 0:
                raise ValueError(f"{path}, line {line}: expected sizes from 0, got {row[3:6]}")
            values += row
            names.append(tokens[7])
    return Boxes(torch.from_numpy(np.array(values, np.float32).reshape(-1, 7)), tuple(names))


def format_lidar_boxes(boxes: Boxes) -> list[str]:
    """Return the lines that `read_lidar_boxes` reads as `boxes`, with `format_class_name` names."""
    return [
        " ".join([*map(str, row), format_class_name(name)])
        for row, name in zip(boxes.values.detach().cpu().float().numpy(), boxes.names, strict=True)
    ]


def format_class_name(name: str) -> str:
    """Make `name` one column, and valid in the file names of OpenPCDet's object database."""
    return "_".join(name.replace("/", " ").replace("\\", " ").split())
