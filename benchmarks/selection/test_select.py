"""Selection at scale, and k-centre against scikit-activeml's, on simulated scores."""

from dataclasses import replace
from functools import partial

import numpy as np
import pytest
import torch

from benchmarks.timing import Method
from dal3d import Scores, select
from dal3d.selection import get_strategy_names
from tests.selection.score_fixtures import make_simulated_scores

FRAME_COUNT, LABELLED_COUNT, PICK_COUNT = 50_000, 100, 500


@pytest.mark.parametrize("frame_count", [100_000, 1_000_000])
def test_select_1000_frames(compare, frame_count):
    """The frames have 128-dimensional embeddings, poses, 5 classes and 10 passes."""
    options = {"embedding_size": 128, "class_count": 5, "pass_count": 10, "drive_length": 1000}
    scores, warm_up_scores = (make_simulated_scores(n, **options) for n in (frame_count, 2000))
    labelled = scores.ids[::1000]

    def make_method(strategy, fields=None, **options):
        return Method(
            partial(select, budget=1000, strategy=strategy, labelled=labelled, **options),
            setup=partial(replace, scores, **fields or {}),  # Drops what the last one cached.
            warm_up=partial(select, warm_up_scores, 20, strategy, **options),
        )

    methods = {"a sort": scores.values.argsort}
    methods |= {strategy: make_method(strategy) for strategy in get_strategy_names("frames")}
    methods["greedy, clips of 10"] = make_method("greedy", clip_frames=10)
    methods["greedy, no metadata"] = make_method(
        "greedy", dict.fromkeys(["drives", "times", "poses"])
    )
    one_drive = {"drives": ["0"] * frame_count, "times": torch.arange(frame_count).double() / 10}
    methods["greedy, one drive"] = make_method("greedy", one_drive)
    compare(f"1,000 of {frame_count:,} frames", methods, 1, memory=True, warm_up=False)


@pytest.mark.parametrize("pool", ["drives", "noise"])
def test_k_centre(compare, pool):
    """A `pool` of noise is the worst case: distances are similar, so few bounds prune."""
    peer = pytest.importorskip("skactiveml.pool").CoreSet(random_state=0)
    embedding = make_simulated_scores(
        FRAME_COUNT, embedding_size=128, drive_length=500, pass_count=0
    ).embedding
    if pool == "noise":
        embedding.normal_(generator=torch.Generator().manual_seed(0))
    scores = Scores(list(range(FRAME_COUNT)), torch.zeros(FRAME_COUNT), embedding=embedding)
    labelled = scores.ids[:: FRAME_COUNT // LABELLED_COUNT]
    labels = np.full(FRAME_COUNT, np.nan)
    labels[labelled] = 0
    run_dal3d = partial(select, scores, PICK_COUNT, "k_centre", labelled=labelled)
    expected = run_dal3d()

    def run_peer():
        assert peer.query(embedding.numpy(), labels, batch_size=PICK_COUNT).tolist() == expected

    methods = {"dal3d": run_dal3d, "scikit-activeml": run_peer}
    compare(
        f"k-centre, {PICK_COUNT} of {FRAME_COUNT:,} frames of {pool}", methods, 1, warm_up=False
    )
