"""Find a detector's prediction files, and read them in whichever format they have."""

import os
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from dal3d.common.config import validate_choice
from dal3d.common.paths import PathLike
from dal3d.data.layouts.listing import escape_undecodable, sort_naturally
from dal3d.scoring.predictions.boxes import PredictedBoxes
from dal3d.scoring.predictions.nuscenes_results import read_nuscenes_results
from dal3d.scoring.predictions.text_results import read_text_results

type Source = PathLike | PredictedBoxes

# A box has one score, so "logits" and "sigmoid" both mean that the sigmoid gives its confidence.
KINDS = ("probs", "logits", "sigmoid")


def read_predictions(path: PathLike, kind: str | None = None) -> PredictedBoxes:
    """Read a detector's boxes, in the format that the suffix and the column count identify.

    Args:
        path: A nuScenes result JSON, a text file, or a directory tree of text files: one per frame
            (KITTI object results, or `x y z length width height yaw class score` in LiDAR
            coordinates) or one per sequence (KITTI tracking results).
        kind: "logits" if the scores are logits. By default they must be from 0 to 1 ("probs").
    """
    validate_choice("kind", kind or "probs", KINDS)
    path = Path(path).expanduser()
    if not path.exists():
        raise FileNotFoundError(f"{path}: no such file or directory of predictions")
    if path.is_dir():
        predictions = _read_directory(path)
    elif path.suffix.lower() == ".json":
        predictions = read_nuscenes_results(path)
    elif path.suffix.lower() == ".txt":
        predictions = read_text_results([str(path)], [escape_undecodable(path.stem)])
    else:
        raise ValueError(
            f"{path}: expected a directory, a .txt file or a nuScenes .json file of predictions. "
            "Pickled results are not read; export KITTI text, as OpenPCDet's --save_to_file does"
        )
    scores = predictions.confidences
    if kind in ("logits", "sigmoid"):
        return replace(predictions, confidences=np.exp(-np.logaddexp(0, -scores)))
    if len(scores) and not 0 <= scores.min() <= scores.max() <= 1:
        raise ValueError(
            f"{path}: expected scores from 0 to 1, got {scores.min():g} to {scores.max():g}; if "
            "they are logits, pass kind='logits' (--kind logits)"
        )
    return predictions


def read_detectors(
    path: Source | Sequence[Source], kind: str | Sequence[str | None] | None
) -> list[PredictedBoxes]:
    """Read one or two detectors' predictions, with one `kind` for all of `path`, or one each."""
    sources = [path] if isinstance(path, str | os.PathLike | PredictedBoxes) else list(path)
    if len(sources) not in (1, 2):
        raise ValueError(f"path must name one or two models' predictions, got {len(sources)}")
    kinds = [kind] if kind is None or isinstance(kind, str) else list(kind)
    if len(kinds) not in (1, len(sources)):
        raise ValueError(f"kind must be one name, or one for each of {len(sources)} paths: {kinds}")
    models = [
        source if isinstance(source, PredictedBoxes) else read_predictions(source, source_kind)
        for source, source_kind in zip(sources, kinds * len(sources), strict=False)
    ]
    if len(kinds) < len(sources) and kinds[0] in ("logits", "sigmoid"):
        for source, model in zip(sources, models, strict=True):
            # The sigmoid maps 0 to 1 into this range.
            if len(model.values) and (abs(model.confidences - 0.616) < 0.117).all():
                raise ValueError(
                    f"kind={kinds[0]!r} applies to both paths, but all scores of {source} are from "
                    "0 to 1; give a kind for each path, 'logits' or 'probs'"
                )
    return models


def _read_directory(directory: Path) -> PredictedBoxes:
    # KITTI's devkit keeps the results in `data`, and writes its statistics beside that.
    if (directory / "data").is_dir() and all(
        path.name in ("data", "plot") for path in directory.glob("[!.]*/")
    ):
        directory = directory / "data"
    if files := _list_text_files(directory):
        names = [escape_undecodable(file[:-4]) for file in files]
        return read_text_results([f"{directory}/{file}" for file in files], names)
    json_paths = sorted(directory.glob("[!.]*.json"))
    if len(json_paths) != 1:
        raise ValueError(
            f"{directory}: expected .txt prediction files or one nuScenes .json file, got "
            f"{', '.join(path.name for path in json_paths[:5]) or 'neither'}; name the file"
        )
    return read_nuscenes_results(json_paths[0])


def _list_text_files(directory: Path, ancestors: tuple[Path, ...] = ()) -> list[str]:
    """List the visible .txt files under `directory`, relative to it, in natural order."""
    if (resolved := directory.resolve()) in ancestors:
        return []
    files, subdirectories = [], []
    with os.scandir(directory) as entries:
        for entry in entries:
            if entry.name.startswith((".", "__MACOSX")):
                continue
            if entry.is_dir():
                subdirectories.append(entry.name)
            elif entry.name[-4:].lower() == ".txt":
                files.append(entry.name)
    return sort_naturally(files) + [
        f"{name}/{file}"
        for name in sort_naturally(subdirectories)
        for file in _list_text_files(directory / name, (*ancestors, resolved))
    ]
