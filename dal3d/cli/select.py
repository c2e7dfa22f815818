"""`dal3d select`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from dal3d.cli import scan_export, score_files
from dal3d.cli.options import dataset, general, selection
from dal3d.cli.output import log_message
from dal3d.common.formatting import format_count

if TYPE_CHECKING:
    from dal3d.scoring.frame_ids import FrameId


def select_frames(
    path: Annotated[
        Path,
        typer.Argument(
            metavar="SCORES",
            help="scores.safetensors from `dal3d score`, or unscored scans or recordings.",
        ),
    ],
    budget: selection.BudgetOption = 10,
    strategy: selection.StrategyOption = None,
    cost: selection.CostOption = "frames",
    settings: selection.StrategySettingsOption = None,
    labelled: Annotated[
        Path | None,
        typer.Option(
            metavar="FILE",
            help="Labelled or pending frames, which picks should differ from: a score file, or "
            "one id per line.",
        ),
    ] = None,
    exclude: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Frames to exclude, one id per line.")
    ] = None,
    export: Annotated[
        Path | None,
        typer.Option(metavar="DIR", help="Write the picks to DIR as .pcd files and camera images."),
    ] = None,
    reasons: selection.ReasonsFlag = False,
    split: dataset.SplitOption = None,
    drives: dataset.DrivesOption = None,
    id_file: dataset.IdFileOption = None,
    topic: dataset.TopicOption = None,
    label_map: dataset.LabelMapOption = None,
    columns: dataset.ColumnsOption = None,
    seed: general.SeedOption = 0,
) -> None:
    """Print the frames to label, from saved scores or from scans."""
    from dal3d.data.recordings.storage import get_storage_suffix
    from dal3d.scoring import Scores
    from dal3d.scoring.results.scores import concatenate_scores
    from dal3d.selection import COLD_START_STRATEGY, DEFAULT_STRATEGY, unscored

    is_dataset = path.is_dir() or bool(get_storage_suffix(path.name))
    strategy = strategy or (COLD_START_STRATEGY if is_dataset else DEFAULT_STRATEGY)
    request = selection.SelectionRequest(budget, strategy, cost, settings, seed, reasons)
    labelled_parts: list[Scores] = []
    if is_dataset:
        if export:
            scan_export.validate_export_directory(export, path)
        frames = dataset.open_frames(
            path, split, drives, id_file, columns, topic=topic, label_map=label_map
        )
        pool, labelled_frames = dataset.split_pool_and_labelled(frames)
        scores = unscored(pool)
        labelled_parts.append(unscored(labelled_frames))
    elif export or topic or columns or label_map:
        raise ValueError(
            "--export, --topic, --columns and --label-map require scans or recordings, got "
            f"{path}; to export its picks, save them to a file and run "
            "`dal3d select DATA --frames FILE --export DIR`"
        )
    elif split or drives or id_file:
        raise ValueError(
            f"--split, --drive and --frames require a directory, got {path}; use --exclude"
        )
    else:
        scores = Scores.load(path)
        if strategy == "greedy" and not score_files.is_safetensors(path):
            log_message(
                f"{path} has no classes or embeddings, so selection uses only score, spacing and "
                "cost; pass the .safetensors file to reproduce the picks of `dal3d score`."
            )
        labelled_path = score_files.find_labelled_file(path, scores)
        if labelled_path and labelled_path != labelled:
            labelled_parts.append(Scores.load(labelled_path))
    known_ids = [i for part in (scores, *labelled_parts) for i in (*part.ids, *part.failed)]
    if labelled and labelled.suffix.lower() in score_files.SUFFIXES:
        labelled_parts.append(Scores.load(labelled))
    elif labelled:
        labelled_ids = set(_read_known_ids(labelled, known_ids, path))
        rows = [row for row, frame_id in enumerate(scores.ids) if frame_id in labelled_ids]
        labelled_parts.append(scores.take(rows))
    excluded_ids = _read_known_ids(exclude, known_ids, path) if exclude else []
    picked_ids = request.print_picks(
        scores,
        labelled=concatenate_scores(labelled_parts),
        exclude=excluded_ids,
    )
    if export:
        scan_export.export_scans([frames[str(frame_id)] for frame_id in picked_ids], export)
        log_message(f"Wrote {format_count(len(picked_ids), 'scan')} to {export}.")


def _read_known_ids(id_file: Path, known_ids: list["FrameId"], source: Path) -> list["FrameId"]:
    """Read `id_file`, and warn of and drop ids that are not among the `known_ids` of `source`."""
    from dal3d.data.path_ids import resolve_path_ids

    ids_by_text = {" ".join(str(frame_id).split()): frame_id for frame_id in known_ids}
    lines = dataset.read_ids(id_file, ids_by_text)
    aliases = resolve_path_ids(lines, ids_by_text)
    lines = [aliases.get(line, line) for line in lines]
    if unknown := [line for line in lines if line not in ids_by_text]:
        missing = format_count(len(unknown), "frame")
        log_message(f"{source} lacks {missing} of {id_file}, such as {unknown[0]!r}.")
    return [ids_by_text[line] for line in lines if line in ids_by_text]
