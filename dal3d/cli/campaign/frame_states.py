"""`release`, `reject` and `restore`: manual changes of frames' states."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from dal3d.cli.campaign.arguments import CampaignArgument, format_unit_count, open_campaign
from dal3d.cli.options import dataset
from dal3d.cli.output import log_message

if TYPE_CHECKING:
    from dal3d.loop.campaign import CampaignView

FrameNamesArgument = Annotated[
    list[str] | None,
    typer.Argument(metavar="FRAME", help="Frame or region ids, or exported files' names."),
]
PendingBatchOption = Annotated[
    int | None, typer.Option(metavar="N", help="Use the pending frames and regions of this batch.")
]


def release_frames(
    directory: CampaignArgument,
    names: FrameNamesArgument = None,
    id_file: dataset.IdFileOption = None,
    drives: dataset.DrivesOption = None,
    batch: PendingBatchOption = None,
) -> None:
    """Return sent or rejected frames and regions to the pool."""
    from dal3d.loop.units import get_frame_id

    with open_campaign(directory) as campaign:
        ids = _resolve_ids(campaign, names, id_file, drives, batch)
        released_ids, history = campaign.release(ids), campaign.get_history()
    print(f"Released {format_unit_count(released_ids)}.")
    if labelled_count := sum(any(event.version for event in history[i]) for i in released_ids):
        log_message(
            f"{labelled_count:,} had labels, and may be annotated again; `restore` recovers them."
        )
    if skipped_ids := set(ids).difference(released_ids, map(get_frame_id, released_ids)):
        log_message(f"Skipped {format_unit_count(skipped_ids)}: labelled or in the pool.")


def reject_frames(
    directory: CampaignArgument,
    names: FrameNamesArgument = None,
    id_file: dataset.IdFileOption = None,
    drives: dataset.DrivesOption = None,
    batch: PendingBatchOption = None,
) -> None:
    """Exclude frames or regions from selection, training and testing."""
    with open_campaign(directory) as campaign:
        rejected_ids = campaign.reject(_resolve_ids(campaign, names, id_file, drives, batch))
    print(f"Rejected {format_unit_count(rejected_ids)}.")


def restore_frames(
    directory: CampaignArgument,
    names: FrameNamesArgument = None,
    id_file: dataset.IdFileOption = None,
    drives: dataset.DrivesOption = None,
) -> None:
    """Restore the last labels of rejected frames or regions."""
    with open_campaign(directory) as campaign:
        restored_ids = campaign.restore(_resolve_ids(campaign, names, id_file, drives, None))
    print(f"Restored the labels of {format_unit_count(restored_ids)}.")


def _resolve_ids(
    view: "CampaignView",
    names: list[str] | None,
    id_file: Path | None,
    drives: list[str] | None,
    batch: int | None,
) -> list[str]:
    """Return the ids of the frames in `names`, `id_file` or `drives`, or pending in `batch`."""
    if not (names or id_file or drives or batch is not None):
        raise ValueError("no frames specified; pass their ids, --frames or --drive")
    pending_ids = view.get_pending_ids()
    if unexported_picks := view.get_unexported_picks():
        pending_ids[len(pending_ids) + 1] = [pick.id for pick in unexported_picks]
    if batch is not None and batch not in pending_ids:
        raise ValueError(
            f"--batch must be from 1 to the batch count, {len(pending_ids)}; got {batch}"
        )
    names = [*(names or ()), *(dataset.read_ids(id_file) if id_file else ())]
    drive_frame_ids = view.get_drive_frame_ids(drives or ())
    return view.resolve_frame_ids([*names, *drive_frame_ids, *pending_ids.get(batch or 0, ())])
