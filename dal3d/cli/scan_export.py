"""The scan files that `dal3d select --export` writes."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from dal3d.common.atomic_io import create_directory_atomically
from dal3d.common.paths import check_empty_directory

if TYPE_CHECKING:
    from dal3d.data import Frame

_MAX_ID_CHARACTERS = 48  # Up to four bytes each, within a file name's 255.


def validate_export_directory(directory: Path, data_path: Path) -> None:
    """Require `directory` to be new or empty, and outside `data_path`. Call before long work."""
    if check_empty_directory(directory).is_relative_to(data_path.resolve()):
        raise ValueError(
            f"--export {directory} is inside {data_path}, where its scans would be opened as "
            "more frames; choose a directory outside it"
        )


def export_scans(frames: Sequence["Frame"], directory: Path) -> None:
    """Write each of `frames` as RANK_ID.pcd with its camera images, and their ids as ids.txt."""
    from dal3d.data.labelling.tools.cuboids import encode_pcd

    with create_directory_atomically(directory) as output_directory:
        output_directory.mkdir()
        for rank, frame in enumerate(frames, 1):
            name = re.sub(r"\W+", "_", frame.id)[-_MAX_ID_CHARACTERS:]
            stem = f"{rank:0{len(str(len(frames)))}}_{name}"
            (output_directory / f"{stem}.pcd").write_bytes(encode_pcd(frame.points.numpy()))
            for camera in frame.cameras:
                image_path = output_directory / f"{stem}.{camera.name}{camera.suffix}"
                image_path.write_bytes(camera.read_image())
        lines = "".join(f"{frame.id}\n" for frame in frames)
        (output_directory / "ids.txt").write_text(lines, "utf-8")
