"""A campaign's steps, beside copying the same scans or scoring the same predictions."""

import itertools
import shutil
from contextlib import ExitStack
from functools import partial

import pytest

from benchmarks.timing import Method
from dal3d import score_predictions
from dal3d.data import open_dataset, simulate
from dal3d.data.kitti_text import write_lines
from dal3d.loop.campaign import Campaign
from tests.learners.scenes import make_tiny_learner, write_drive
from tests.loop.campaign.box_campaign import CAR, write_scans
from tests.loop.campaign.campaign_fixtures import annotate_batch, annotate_regions

FRAME_COUNT = 20
LAYOUTS = {"semantic-kitti": "semantic-kitti", "kitti": "kitti-object"}
LAYOUTS |= {"cvat": "kitti-object", "sustechpoints": "kitti-object"}


@pytest.fixture
def start_campaign(tmp_path):
    """Return `Campaign.start` in a new directory, without imported labels."""
    directories = (tmp_path / f"campaign{index}" for index in itertools.count())
    with ExitStack() as stack:
        yield lambda *args, **options: stack.enter_context(
            Campaign.start(next(directories), *args, labels=False, **options)
        )


@pytest.mark.parametrize("case", [*LAYOUTS, "regions"])
def test_campaign_file_io(compare, start_campaign, tmp_path_factory, tmp_path, case):
    """Each round exports and imports a new campaign's scans, or 20 regions of each."""
    tool = "semantic-kitti" if case == "regions" else case
    data = tmp_path_factory.getbasetemp() / f"campaign-{LAYOUTS[tool]}"
    frames = simulate(data, 2, FRAME_COUNT // 2, stride=10, layout=LAYOUTS[tool])
    ids = [f"{i}@2m:{x}:{y}" for i in frames.ids for x in range(2, 7) for y in range(-2, 2)]
    campaigns, directory = [], tmp_path / "round"
    batch = directory / "batch"

    def start():
        shutil.rmtree(directory, ignore_errors=True)
        directory.mkdir()
        campaigns.append(start_campaign(data, tool, "none", test_frames=0))

    def annotate():
        if case == "regions":
            annotate_regions(batch, frames, ids)
        else:
            annotate_batch(batch, tool, frames)

    def copy_scans():
        for index, frame in enumerate(frames):
            shutil.copy(frame.path, directory / str(index))

    selection = {"frames": ids} if case == "regions" else {"budget": FRAME_COUNT}
    methods = {
        "dal3d next": Method(
            lambda _: campaigns[-1].next_batch(out=batch, **selection), FRAME_COUNT, start
        ),
        "import": Method(
            lambda _: campaigns[-1].import_labels(batch, accept_untouched=True),
            FRAME_COUNT,
            annotate,
        ),
        "export": Method(lambda: campaigns[-1].export(directory / "export"), FRAME_COUNT),
        "copying the scans": Method(copy_scans, FRAME_COUNT),
    }
    compare(f"a campaign, {case}, a scan", methods, warm_up=False)


def test_campaign_next_from_predictions(compare, start_campaign, tmp_path):
    scans, results = tmp_path / "scans", tmp_path / "results"
    for drive in range(10):
        write_scans(scans / str(drive), range(200), 200 * drive)
        for index in range(200):
            line = f"{' '.join(map(str, CAR))} Car {0.3 + index % 7 / 10}"
            write_lines(results / f"{drive}/{index:06}.txt", [line])
    campaign = start_campaign(scans, "kitti", "none")
    methods = {
        "dal3d next --predictions": partial(campaign.next_batch, 20, predictions=results),
        "score_predictions alone": partial(score_predictions, results),
    }
    compare("a batch of 20 from 2,000 frames' predictions", methods)


def test_campaign_next_by_round(compare, start_campaign, tmp_path):
    """Train a tiny model, and pick 2 of 90 tiny scans, early and late in a campaign."""
    for drive in range(6):
        write_drive(tmp_path / "data", f"{drive:02}", 15)
    truth = open_dataset(tmp_path / "data")
    directories = (tmp_path / f"batch{index}" for index in itertools.count())

    def make_method(round_count):
        learner = make_tiny_learner("patch_mlp")
        campaign = start_campaign(tmp_path / "data", "semantic-kitti", learner, test_frames=5)
        pending = []

        def import_pending():
            while pending:
                annotate_batch(batch := pending.pop(), "semantic-kitti", truth)
                campaign.import_labels(batch)

        def export_batch(_):
            pending.append(next(directories))
            campaign.next_batch(2, pending[-1], device="cpu")

        method = Method(export_batch, setup=import_pending)
        for _ in range(round_count):
            method.measure()
        return method

    methods = {"dal3d, rounds 3 to 5": make_method(2), "rounds 24 to 26": make_method(23)}
    compare("campaign next", methods, warm_up=False)
