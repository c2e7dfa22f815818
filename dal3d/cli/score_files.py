"""The files that `dal3d score` writes, from which `dal3d select` reproduces its picks.

The settings in a safetensors file hold the name of a second file with the labelled frames' scores.
A CSV file omits classes and embeddings.
"""

import dataclasses
from pathlib import Path
from typing import TYPE_CHECKING

from dal3d.cli.output import find_unused_path, validate_output_path

if TYPE_CHECKING:
    from dal3d.scoring import Scores

SUFFIXES = (".csv", ".safetensors")
_DEFAULT_NAMES = ("scores.csv", "scores.safetensors")


def is_safetensors(path: Path) -> bool:
    return path.suffix.lower() == ".safetensors"


def resolve_output_paths(
    out: Path | None, resume: Path | None, checkpoints: list[Path], overwrite: bool
) -> list[Path]:
    """Validate and return the score files for `out`, except those that `resume` always receives.

    None of them may be one of `checkpoints`, even with `overwrite`.
    """
    if resume and resume.is_file():
        raise NotADirectoryError(f"--resume must name a directory, but {resume} is a file")
    if out and out.suffix.lower() not in SUFFIXES:
        raise ValueError(f"--out must end in .csv or .safetensors, got {out}")
    if resume and (not out or out.resolve() in [(resume / n).resolve() for n in _DEFAULT_NAMES]):
        return []
    paths = [out] if out else list(map(Path, _DEFAULT_NAMES))
    for path in [*paths, *map(_get_labelled_path, filter(is_safetensors, paths))]:
        if path.resolve() in map(Path.resolve, checkpoints):
            raise ValueError(f"--out would replace the checkpoint {path}; choose another name")
        validate_output_path(path, overwrite)
    return paths


def save_scores(
    path: Path,
    scores: "Scores",
    labelled_scores: "Scores | None",
    overwrite: bool,
) -> Path:
    """Save `scores`, and for a safetensors `path` also `labelled_scores`.

    Returns the path used, which differs if `path` exists and `overwrite` is false.
    """
    path = find_unused_path(path, overwrite)
    settings = dict(scores.settings)
    if labelled_scores and is_safetensors(path):
        labelled_path = find_unused_path(_get_labelled_path(path), overwrite)
        labelled_scores.save(labelled_path)
        settings["labelled"] = labelled_path.name
    dataclasses.replace(scores, settings=settings).save(path)
    return path


def find_labelled_file(path: Path, scores: "Scores") -> Path | None:
    """Return the labelled frames' score file that `scores`, loaded from `path`, refers to."""
    if (name := scores.settings.get("labelled")) is None:
        return None
    if not (labelled_path := path.with_name(name)).is_file():
        raise FileNotFoundError(
            f"{path} requires {labelled_path}, the labelled frames' scores; copy both"
        )
    return labelled_path


def _get_labelled_path(path: Path) -> Path:
    return path.with_suffix(".labelled.safetensors")
