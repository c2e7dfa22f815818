"""The loop with regions, and with propagation."""

from dataclasses import replace

import pytest
import torch

from dal3d.data import AnnotatedFrame, Annotation, LabelOrigin, Region
from dal3d.data.region import compute_region_mask
from dal3d.loop import GroundTruthOracle, LabelStatus, Loop, Store, make_study, training_set
from dal3d.loop.units import group_by_frame
from tests.loop.study_fixtures import REGION_TABLES


def make_loop(store, frames, oracle=None, held_out=(), **tables):
    config = make_study(REGION_TABLES | tables).loop_configs["default"]
    store.add_frames(frames)
    store.add_held_out(0, dict.fromkeys(held_out, "test"))
    run = store.add_run("a", 0, config.to_settings())
    oracle = oracle or GroundTruthOracle(frames)
    return Loop(store, run, config, frames, oracle, measure_on=None, device="cpu")


@pytest.fixture
def store(tmp_path):
    with Store(tmp_path) as store:
        yield store


def test_loop_trains_on_picked_regions_alone(store, drives):
    loop = make_loop(store, drives)
    assert loop.run_until(make_study(REGION_TABLES).stop) == "rounds"
    picks, record = store.picks(loop.run), store.rounds(loop.run)[-1]
    assert "labelled points" in picks[-1].reason
    assert set(store.get_states(loop.run).values()) == {"pool"}
    assert store.get_region_states(loop.run) == {pick.id: "labelled" for pick in picks}
    assert store.get_training_ids(loop.run, record) == loop.get_unit_ids("labelled")
    assert store.load_scores(loop.run, 1).get_region(picks[-1].id) == picks[-1].region

    groups, segments = group_by_frame(pick.id for pick in picks), 0
    for frame in loop.get_training_frames():
        labels, points = drives[frame.id].point_labels, frame.points
        assert frame.point_labels.equal(
            labels.where(compute_region_mask(groups[frame.id], points), -1)
        )
        for region in groups[frame.id]:
            segments += len(set(labels[region.contains(points)].tolist()) - {0})
    assert (record.frames, record.regions, record.segments) == (len(groups), len(picks), segments)
    assert 1990 <= record.points == sum(pick.cost for pick in picks) <= 2000


def test_region_query_reads_each_acquired_frame_once(store, drives, monkeypatch):
    loop = make_loop(store, drives[:3])
    whole, partial = drives.ids[:2]
    loop.record(loop.oracle.answers([whole, region_id := Region(partial, (3, 0), 2).id]))
    summaries = loop._make_query(drives.ids[1:3], 0).summaries
    labels = torch.cat([f.point_labels for f in loop.oracle.labelled([whole, region_id])])
    counts = {drives.class_names[i]: int((labels == i).sum()) for i in labels.unique() if i >= 0}
    cells = (drives[whole].points[:, :2] / 2).floor().unique(dim=0).tolist()
    for _ in range(2):
        assert summaries.count_labels() == counts
        assert sorted(summaries.find_cells([whole], 2)[whole].tolist()) == cells
        monkeypatch.setattr(type(drives[whole]), "scan", None)
        monkeypatch.setattr(loop.oracle, "labelled", None)
    monkeypatch.undo()
    loop.record(loop.oracle.answers([partial]))
    point_count = loop._make_query(drives.ids[2:3], 0).summaries.count_labels().total()
    assert point_count == sum(len(frame.points) for frame in drives[:2])


def test_frame_states_apply_to_their_regions(store, drives):
    loop = make_loop(store, drives[:3])
    whole, rejected, partial = drives.ids[:3]
    region_ids = [Region(frame_id, (3, 0), 2).id for frame_id in (whole, rejected, partial)]
    assert [pick.id for pick in loop.ask(5000, listed_ids=region_ids[::-1])] == region_ids[::-1]
    loop.collect()
    first = loop.learn()
    loop.record({rejected: LabelStatus("rejected")})
    assert loop.learn().regions == first.regions - 1 == 2
    loop.record(loop.oracle.answers([whole]))
    record = loop.learn()
    region_points = int(Region.parse_id(region_ids[2]).contains(drives[partial].points).sum())
    assert (record.frames, record.regions) == (2, 1)
    assert record.points == len(drives[whole].points) + region_points
    assert store.get_training_ids(loop.run, record) == loop.get_unit_ids("labelled")
    assert {pick.region.frame_id for pick in loop.ask(10**6)} == {partial}
    with pytest.raises(ValueError, match="'nowhere' is not a frame"):
        loop.record({"nowhere@2m:0:0": LabelStatus()})


def test_propagation_follows_corrections_and_skips_held_out(store, drives, monkeypatch):
    source, held_out, *neighbours = drives.ids[:4]
    annotations = {source: Annotation.from_frame(drives[source])}

    class CorrectingOracle(GroundTruthOracle):
        def labelled(self, ids):
            frames = [AnnotatedFrame.wrap(drives[i], labels=annotations[i]) for i in ids]
            return type(self.frames)(frames, drives.class_names)

    tables = {"query": {"size": 1, "propagate": True}}
    loop = make_loop(store, drives, CorrectingOracle(drives), [held_out], **tables)
    loop.record({source: LabelStatus()})
    first, frames = loop.learn(), loop.get_training_frames()
    assert (first.frames, frames.ids) == (1, [source, *neighbours])
    annotation, truth = frames[1].annotation, drives[neighbours[0]].point_labels
    assert annotation.origins.max() == LabelOrigin.PROPAGATED
    assert (annotation.point_labels == truth)[annotation.coverage].float().mean() > 0.95

    annotations[source] = replace(annotations[source], classes=annotations[source].classes * 0 + 3)
    loop.record({source: LabelStatus(version="corrected")})
    assert loop.learn().models != first.models
    assert torch.unique(loop.get_training_frames()[1].point_labels).tolist() == [-1, 3]
    monkeypatch.setattr(training_set, "MIN_NEIGHBOUR_LIMIT", 1)
    loop.record({source: LabelStatus(version="corrected again")})
    assert len(loop.get_training_frames()) == 2


@pytest.mark.parametrize(
    ("tables", "message"),
    [
        ({"query": {"size": 5, "region_size": 2}}, "it must be 'points' or 'regions'"),
        ({"query": {"size": 5, "cost": "points"}}, "with region_size"),
        ({"query": {"size": 5, "region_size": 0, "cost": "points"}}, "number of metres"),
        ({"query": {"size": 5, "region_size": 2, "clip_frames": 2}}, "not both"),
        ({"start": {"per_class": 2}}, "per_class draws whole frames"),
        ({"strategies": {"badge": {}}}, "cannot pick regions"),
        ({"query": {"size": 5}, "strategies": {"redal": {}}}, "cannot pick frames"),
    ],
)
def test_config_rejects_conflicting_region_settings(tables, message):
    with pytest.raises(ValueError, match=message):
        make_study(REGION_TABLES | tables)
