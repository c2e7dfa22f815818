"""`status`, and the summary that `start` and `train` print too."""

import dataclasses
import time
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from dal3d.cli.campaign.arguments import CampaignArgument
from dal3d.cli.options import general
from dal3d.cli.output import format_truncated_list, print_json, print_table
from dal3d.common.formatting import format_count

if TYPE_CHECKING:
    from dal3d.loop import EventRecord
    from dal3d.loop.campaign import CampaignStatus

# Keyed like `CampaignStatus.costs`.
_COST_TITLES = {"training": "for training", "test": "for testing", "given": "from the data set"}
_COST_UNITS = {"boxes": "boxes", "points": "instances"}


def show_status(
    directory: CampaignArgument,
    metric: Annotated[
        str | None, typer.Option(metavar="NAME", help="The curve's metric, such as iou.car.")
    ] = None,
    frame: Annotated[
        str | None, typer.Option(metavar="ID", help="Show this frame's history instead.")
    ] = None,
    as_json: general.JsonFlag = False,
) -> None:
    """Show frame counts, annotation cost and the learning curve."""
    from dal3d.loop.campaign import CampaignView, compute_status

    with CampaignView(directory) as view:
        if frame is not None:
            history, (unit_id,) = view.load_history(), view.resolve_frame_ids([frame])
            unit_ids = history.unit_ids.get(unit_id, [unit_id])
            events = sorted(event for i in unit_ids for event in history.events.get(i, ()))
            if as_json:
                print_json([event._asdict() for event in events])
            else:
                _print_history(view.directory, events, view.config.labels)
        elif as_json:
            print_json(dataclasses.asdict(compute_status(view)))
        else:
            print_status(compute_status(view), view.config.labels, metric)


def print_status(status: "CampaignStatus", label_kind: str, metric: str | None = None) -> None:
    """Print `status` as tables, with a curve of `metric`. `label_kind` is "boxes" or "points"."""
    from dal3d.loop import MetricConfig

    merged = {name: value for record in status.rounds for name, value in record.metrics.items()}
    metric = MetricConfig(metric=metric).resolve_name(merged) if merged else None
    unit = _COST_UNITS[label_kind]
    rows = [["state", "frames"], *([k, f"{n:,}"] for k, n in status.counts.items())]
    if has_regions := any(status.region_counts.values()):
        counts = (_format_number(status.region_counts.get(state)) for state in status.counts)
        rows = [[*row, cell] for row, cell in zip(rows, ["regions", *counts], strict=True)]
    print_table(rows)
    if status.held_drives:
        drives = format_truncated_list([drive or "the directory" for drive in status.held_drives])
        if status.whole_drives:
            print(f"Test frames come from {drives}.")
        else:
            print(f"Test frames come from one end of {drives}. Other drives will score lower.")
    # The attributes of a cost or a round to show, by their titles.
    columns = {"frames": "frames", unit: "boxes"} | ({"regions": "regions"} if has_regions else {})
    if label_kind == "points":
        columns["points"] = "points"
    if costs := [(use, cost) for use, cost in status.costs.items() if cost.frames]:
        rows = [[_COST_TITLES[use], *_format_costs(cost, columns)] for use, cost in costs]
        _print_section(["labels", *columns], rows)
    if status.propagated:
        points = format_count(status.propagated.points, "point")
        frames = format_count(status.propagated.frames, "frame")
        print(f"Propagation labelled a further {points} in {frames}, at no cost.")
    elif status.propagate:
        print("Labels are propagated at the next training or export.")
    if status.batches:
        columns_by_title = {"frames": "frames", "pending": "waiting"}
        if has_regions:
            columns_by_title |= {"regions": "regions", "pending regions": "waiting_regions"}
        rows = [
            [str(b.number), b.folder, *_format_costs(b, columns_by_title)] for b in status.batches
        ]
        _print_section(["batch", "directory", *columns_by_title], rows, left_columns=2)
    if status.unwritten:
        frames = format_count(status.unwritten, "frame")
        print(f"The export of {frames} was interrupted; `next` resumes it.")
    if status.rounds:
        _print_curve(status, columns, metric)
    if status.behind:
        is_outside = status.rounds and not status.model
        command = "`next --predictions` or `evaluate`" if is_outside else "`next` or `train`"
        print(f"There are new labels; {command} updates the curve.")


def _print_curve(status: "CampaignStatus", columns: dict[str, str], metric: str | None) -> None:
    from dal3d.loop import flatten_metrics

    rows = []
    for record in status.rounds:
        rows.append([str(record.number), *_format_costs(record, columns)])
        if metric:
            value = flatten_metrics(record.metrics).get(metric)
            rows[-1].append("" if value is None else f"{value:.3f}")
    _print_section(["round", *columns, *([metric] if metric else [])], rows)
    if metric in status.user_metric_names:
        print(f"The values of {metric} are your own.")
    elif metric:
        test_frames = format_count(status.test_frames, "test frame")
        print(f"Every round is evaluated on the same {test_frames}.")
        if status.deferred_test_frames:
            deferred = format_count(status.deferred_test_frames, "newer test frame")
            print(f"`train` adds {deferred} at once; `next` does so over several batches.")
        if status.omitted_test_frames:
            omitted = format_count(status.omitted_test_frames, "test frame")
            print(
                f"Omitted {omitted} that a round has no prediction for. Write an empty file "
                "where nothing is detected, and run `evaluate --round N`."
            )
    if status.fault or not (metric or status.behind):
        print(f"Not evaluated: {status.fault or 'no test frame is labelled'}.")
    if status.model:
        print(f"The latest model is {status.model}")


def _print_history(directory: Path, events: Sequence["EventRecord"], label_kind: str) -> None:
    from dal3d.data.region import is_region_id
    from dal3d.loop.campaign import get_labels_path

    rows = [
        [
            time.strftime("%Y-%m-%d %H:%M", time.localtime(event.time)),
            event.state + (f" {event.id}" if is_region_id(event.id) else ""),
            str(get_labels_path(directory, event.version)) if event.version else "",
            f"{event.boxes:,}" if event.version else "",
        ]
        for event in events
    ]
    print_table([["time", "state", "labels", _COST_UNITS[label_kind]], *rows], left_columns=3)


def _format_costs(record: object, columns: dict[str, str]) -> list[str]:
    return [_format_number(getattr(record, name)) for name in columns.values()]


def _format_number(number: int | None) -> str:
    return "" if number is None else f"{number:,}"


def _print_section(header: list[str], rows: list[list[str]], left_columns: int = 1) -> None:
    print()
    print_table([header, *rows], left_columns=left_columns)
