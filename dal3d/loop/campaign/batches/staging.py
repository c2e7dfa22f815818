"""A resumable batch export: write to a hidden directory, commit the record, then rename.

A batch directory therefore appears only once its labels can be imported. Unlike a plain atomic
write, the hidden directory has a fixed name and survives a crash, so the next call can publish it.
"""

import shutil
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from dal3d.common.atomic_io import publish_directory
from dal3d.loop.campaign.reader import CampaignView, ExportedBatch
from dal3d.loop.storage.writer import Store


def get_batch_name(view: CampaignView, number: int) -> str:
    return f"b{number:03}-{view.config.token}"


def begin_staging(view: CampaignView, store: Store, destination: Path, test_count: int) -> Path:
    """Return a clean staging path for `destination`, failing now if its parent is not writable."""
    discard_staging(view)
    number, stored_path = len(view.get_exported_batches()) + 1, _to_stored_path(view, destination)
    store.set_note("staging", {"folder": stored_path, "tests": test_count, "number": number})
    path = _get_staging_path(view)
    assert path is not None
    path.parent.mkdir(parents=True, exist_ok=True)
    discard_staging(view)
    return path


def discard_staging(view: CampaignView) -> None:
    if path := _get_staging_path(view):
        shutil.rmtree(path.parent, ignore_errors=True)


def record_batch(view: CampaignView, store: Store, batch: ExportedBatch) -> None:
    batches = [*view.get_exported_batches()[: batch.number - 1], batch]
    stored = (replace(b, folder=_to_stored_path(view, Path(b.folder))) for b in batches)
    store.set_note("shipments", list(map(vars, stored)))


def find_unpublished_batch(view: CampaignView) -> Path | None:
    """Return the staging path of a batch of `view` that is recorded but not yet renamed."""
    if (path := _get_staging_path(view)) is None:
        return None
    is_recorded = view.store.get_note("staging")["number"] == len(view.get_exported_batches())
    return path if is_recorded and path.is_dir() else None


def find_unwritten_ids(view: CampaignView) -> Sequence[str]:
    """Return the unit ids of the batch of `view` whose export was interrupted, if any."""
    if find_unpublished_batch(view):
        return view.get_exported_batches()[-1].ids
    return [pick.id for pick in view.get_unexported_picks()]


def publish_batch(
    view: CampaignView, store: Store, staging_path: Path, destination: Path
) -> ExportedBatch:
    """Rename the last recorded batch from `staging_path` to `destination`."""
    if (batch := view.get_exported_batches()[-1]).folder != str(destination):
        record_batch(view, store, batch := replace(batch, folder=str(destination)))
    publish_directory(staging_path, destination)
    discard_staging(view)
    return batch


def _get_staging_path(view: CampaignView) -> Path | None:
    if (note := view.store.get_note("staging")) is None:
        return None
    hidden_name = f".{get_batch_name(view, note['number'])}.partial"
    return (view.directory / str(note["folder"])).with_name(hidden_name) / "batch"


def _to_stored_path(view: CampaignView, path: Path) -> str:
    """Make `path` relative if it is inside the campaign, so that both can move together."""
    root = view.directory.resolve()
    return str(path.relative_to(root) if path.is_relative_to(root) else path)
