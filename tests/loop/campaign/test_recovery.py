"""Recovery from a kill, a full disk or a truncated file at each step of an export or import."""

import itertools
import re
import shutil
from functools import partial
from pathlib import Path

import pytest

from dal3d.loop.campaign import Campaign
from tests.kills import KILLED, Fork
from tests.loop.campaign.campaign_fixtures import annotate_batch, read_files, read_manifest

DISK_FULL_STATUS = 28
FAULTS = {
    "kill": lambda: ({"step": step} for step in itertools.count()),
    "full disk": lambda: ({"full": step} for step in itertools.count()),
    "half a file": lambda: ({"room": 100 * 4**power} for power in itertools.count()),
}
parametrize_faults = pytest.mark.parametrize("faults", FAULTS.values(), ids=FAULTS)


def run_operation(operation, directory):
    try:
        with Campaign(directory) as campaign:
            operation(campaign)
    except OSError as error:
        return (
            DISK_FULL_STATUS
            if re.search("No space left|disk is full|too large|I/O", str(error))
            else 1
        )
    return 0


def iter_interrupted_copies(campaign, faults, operation):
    """Yield copies of `campaign` in which `operation` failed at successively later `faults`."""
    for number, fault in enumerate(faults()):
        copy = shutil.copytree(campaign.directory, f"copy{number}")
        if (status := Fork(partial(run_operation, operation, copy), **fault).status()) == 0:
            assert number > 2
            return
        assert status == (KILLED if "step" in fault else DISK_FULL_STATUS)
        with Campaign(copy) as opened:
            yield opened


@parametrize_faults
def test_interrupted_export_resumes(campaign, faults):
    with Campaign(shutil.copytree(campaign.directory, "unbroken")) as uninterrupted:
        expected = read_files(uninterrupted.next_batch(3).folder)
    for copy in iter_interrupted_copies(
        campaign, faults, lambda opened: opened.next_batch(3, device="cpu")
    ):
        out = copy.directory / "batches" / "001"
        if not out.exists():
            assert copy.next_batch(3).number == 1
            assert [path.name for path in out.parent.iterdir()] == ["001"]
        assert read_files(out) == expected
        assert set(copy.get_pending_ids()[1]) == {row["id"] for row in read_manifest(out)}
        status = copy.status()
        assert (status.counts["sent"], status.unwritten) == (3, 0)


@parametrize_faults
def test_interrupted_import_is_atomic(campaign, truth, faults):
    out = Path(campaign.next_batch(3, "out").folder)
    ids = annotate_batch(out, "semantic-kitti", truth)
    for copy in iter_interrupted_copies(campaign, faults, lambda opened: opened.import_labels(out)):
        assert copy.status().counts["labelled"] in (0, 3)
        copy.import_labels(out)
        for frame in copy.labelled(ids):
            assert frame.point_labels.equal(truth[frame.id].point_labels)
            assert [event.state for event in copy.get_history()[frame.id]] == ["sent", "labelled"]
