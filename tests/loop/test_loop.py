"""The loop, which gets labels only through the oracle."""

import dataclasses

import numpy as np
import pytest

from dal3d.data import Frame, open_dataset, single_objects
from dal3d.data.frame_sequence import FrameSequence
from dal3d.learners import make_learner, train
from dal3d.learners.classification import crops
from dal3d.loop import GroundTruthOracle, LabelStatus, Loop, StopConfig, Store, make_study
from tests.learners.objects import write_objects
from tests.learners.scenes import BUILDING, CAR, ROAD, SENSOR, TINY, write_drive
from tests.loop.study_fixtures import make_study_tables, run_small_study

STRATEGIES = {"greedy": {"passes": 3}}


def scramble_points(frame, rng):
    path = frame.path.parents[1] / "labels" / f"{frame.path.stem}.label"
    names = rng.choice([ROAD, BUILDING, CAR], len(frame.points))
    (names | rng.integers(9, size=len(names)) << 16).astype("<u4").tofile(path)


def scramble_boxes(frame, rng):
    """Randomise the classes, sizes and count of the boxes of `frame`, but not its proposals."""
    path = frame.path.parents[1] / "label_2" / f"{frame.path.stem}.txt"
    lines = [line.split() for line in path.read_text().splitlines()] * rng.integers(3)
    path.write_text("".join(f"Tram {' '.join(w[1:8])} 9 9 9 {' '.join(w[11:])}\n" for w in lines))


def write_segmenter_study(root):
    for drive in ("00", "01"):
        write_drive(root, drive, 6)
    learner = TINY | {"name": "salsanext", "channels": 2, "sensor": dataclasses.asdict(SENSOR)}
    return {"learner": learner | {"augmentations": ["cut_paste"]}, "split": {"test": ["01"]}}


def write_frustum_study(root, unit="frames"):
    write_objects(root, 16)
    (root / "proposals").mkdir()
    for path in (root / "label_2").iterdir():
        (root / "proposals" / path.name).write_bytes(path.read_bytes())
    return {
        "data": {"folder": str(root), "unit": unit},
        "learner": {"name": "frustum", "channels": 1, "hidden": 8, "steps": 3, "batch_size": 8},
        "split": {"by": "random", "test": 4},
        "start": {"size": 4},
    }


@pytest.mark.parametrize(
    ("write", "scramble", "cost"),
    [
        (write_segmenter_study, scramble_points, "frames"),
        (write_frustum_study, scramble_boxes, "boxes"),
    ],
)
def test_picks_ignore_scrambled_pool_labels(tmp_path, write, scramble, cost):
    data = tmp_path / "data"
    tables = {"start": {"size": 2}, "query": {"size": 1 + 2 * (cost == "boxes"), "cost": cost}}
    tables |= write(data) | {"strategies": STRATEGIES, "measure": {"full": False}}
    before = run_small_study(data, tmp_path / "before", **tables)["greedy", 0]
    with Store(tmp_path / "before") as store:
        states = store.get_states(store.run("greedy"))
    # The last batch was still unlabelled when it was picked.
    last_batch_ids = [pick.id for pick in before["picks"] if pick.batch == 2]
    pool_ids = [name for name, state in states.items() if state == "pool"]
    assert last_batch_ids
    assert pool_ids
    for frame in open_dataset(data).subset(pool_ids + last_batch_ids):
        scramble(frame, np.random.default_rng(1))
    after = run_small_study(data, tmp_path / "after", **tables)["greedy", 0]
    assert after["picks"] == before["picks"]
    assert after["metrics"][:2] == before["metrics"][:2]


def test_single_objects_cost_one_box(tmp_path):
    tables = write_frustum_study(tmp_path / "data", "objects") | {"strategies": STRATEGIES}
    run_small_study(tmp_path / "data", tmp_path / "results", **tables)
    with Store(tmp_path / "results") as store:
        rounds = [*store.rounds(greedy := store.run("greedy")), greedy.full]
    assert [(r.frames, r.boxes) for r in rounds] == [(4, 4), (8, 8), (12, 12), (20, 20)]


def test_pool_frames_hide_labels(tmp_path):
    objects = single_objects(open_dataset(write_objects(tmp_path, 2)))
    (hidden,) = FrameSequence(objects).without_labels()
    assert (objects[0].label, len(objects[0].parent.boxes)) != (None, 0)
    assert [hidden.label, hidden.boxes, hidden.parent.boxes, hidden.point_labels] == [None] * 4
    assert hidden.points.equal(objects[0].points)


def test_crop_cache_is_shared_with_unlabelled_frames(tmp_path, monkeypatch):
    frames, learner = (
        FrameSequence(open_dataset(write_objects(tmp_path, 2))),
        make_learner("frustum"),
    )
    hidden = learner.input(frames.without_labels()[1])
    monkeypatch.delattr(crops.Cropper, "_compute_crops")
    assert learner.input(frames[1]).equal(hidden)


def test_detector_rejects_single_objects(tmp_path):
    with pytest.raises(ValueError, match="needs whole frames"):
        train("bev_detector", single_objects(open_dataset(write_objects(tmp_path, 3))))


class DelayedOracle(GroundTruthOracle):
    """Answers only for the frames in `statuses`, and asserts that no other label is read."""

    def __init__(self, frames):
        super().__init__(frames)
        self.statuses = {}

    def answers(self, sent):
        return {name: self.statuses[name] for name in sent if name in self.statuses}

    def labelled(self, ids):
        assert all(self.statuses[name].state == "labelled" for name in ids)
        return super().labelled(ids)


def test_loop_handles_late_partial_and_corrected_labels(images, tmp_path):
    config, frames = (
        make_study(make_study_tables(images)).loop_configs["bald"],
        open_dataset(images, split="train"),
    )
    oracle = DelayedOracle(frames)
    with Store(tmp_path) as store:
        store.add_frames(frames)
        loop = Loop(
            store, store.add_run("a", 0, config.to_settings()), config, frames, oracle, device="cpu"
        )
        assert loop.run_until(StopConfig()) == "waiting"
        rejected, released, late, *finished = loop.get_frame_ids("sent")
        oracle.statuses = dict.fromkeys(finished, LabelStatus(boxes=2))
        oracle.statuses |= {rejected: LabelStatus("rejected"), released: LabelStatus("pool")}
        assert len(loop.collect()) == 5
        first = loop.learn()
        assert (first.frames, first.boxes, first.metrics, loop.learn()) == (3, 6, {}, None)
        assert {pick.id for pick in loop.ask(100)} == {*frames.ids} - {rejected, late, *finished}

        assert loop.record({finished[0]: LabelStatus(boxes=2)}) == {}
        with pytest.raises(ValueError, match="'nowhere' is not a frame"):
            loop.record({late: LabelStatus(), "nowhere": LabelStatus()})
        assert loop.learn() is None
        loop.record({finished[0]: LabelStatus(boxes=2, version="corrected")})
        assert loop.learn().models != first.models


class TimedFrame(Frame):
    @property
    def time(self):
        return float(self.id)


def test_initial_batches_avoid_sent_frames(images, tmp_path):
    config = make_study(
        make_study_tables(images, start={"size": 1, "select": "spread"})
    ).loop_configs["bald"]
    frames = [TimedFrame(str(second), "drive", tmp_path) for second in range(100)]
    with Store(tmp_path) as store:
        store.add_frames(frames)
        loop = Loop(
            store, store.add_run("a", 0, {}), config, frames, DelayedOracle(frames), device="cpu"
        )
        seconds = sorted(int(loop.ask()[0].id) for _ in range(8))
    assert min(np.diff(seconds)) >= 6
