"""Registered acquisition functions and aggregates run by name in studies and campaigns."""

import pytest

from dal3d.loop import Results, Strategy
from dal3d.loop.campaign import Campaign
from dal3d.scoring.acquisition.registry import AGGREGATES, SCORES
from tests.loop.campaign.campaign_fixtures import annotate_batch, read_manifest, start_campaign
from tests.loop.study_fixtures import run_small_study

SCORING = {"score": "two", "aggregate": "triple_max", "passes": 2}


@pytest.fixture(autouse=True)
def register_functions(monkeypatch):
    monkeypatch.setattr(SCORES, "_functions", {"two": lambda passes: 2 * passes[0].sum(1)})
    monkeypatch.setattr(AGGREGATES, "_functions", {"triple_max": lambda cells: 3 * cells.max()})


def test_study_uses_registered_functions(images, tmp_path):
    strategies = {"own": {"select": "top_k", **SCORING}}
    run_small_study(images, tmp_path, strategies=strategies, stop={"rounds": 1})
    SCORES._functions.clear()  # Results open without the functions.
    with Results(tmp_path) as results:
        values = results.load_scores(results.run("own", 0), 1).values
    assert values.tolist() == pytest.approx([6] * 24, rel=1e-4)


def test_campaign_uses_registered_functions(data, truth, tmp_path):
    directory, strategy = tmp_path / "campaign", Strategy(select="top_k", scoring=SCORING)
    with start_campaign(directory, data, strategy=strategy, test_drives=["04"]) as campaign:
        campaign.next_batch(3, device="cpu")
        annotate_batch(directory / "batches/001", "semantic-kitti", truth)
        campaign.import_labels(directory / "batches/001")
        campaign.next_batch(3, device="cpu")
    scores = [row["score"] for row in read_manifest(directory / "batches/002") if row["score"]]
    assert scores
    assert list(map(float, scores)) == pytest.approx([6] * len(scores), rel=1e-4)
    SCORES._functions.clear()
    with Campaign(directory) as campaign:
        annotate_batch(directory / "batches/002", "semantic-kitti", truth)
        campaign.import_labels(directory / "batches/002")
        assert campaign.status()
        with pytest.raises(ValueError, match="register_score"):
            campaign.next_batch(3, device="cpu")
