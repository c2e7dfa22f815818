"""One query of the pool, with a sample of candidates."""

from pathlib import Path

import torch

from dal3d import Scores
from dal3d.data import Frame
from dal3d.data.frame_sequence import FrameSequence
from dal3d.loop import Scorer, Strategy
from dal3d.loop.config import QueryConfig
from dal3d.loop.query.frames import PoolQuery


class RecordingScorer(Scorer):
    """Gives all frames equal scores, and records the number of frames in each call."""

    def __init__(self):
        self.frame_counts = []

    def score(self, frames, options):
        self.frame_counts.append(count := len(frames))
        histogram = torch.full((count, 1), 9)
        embedding = torch.randn(count, 64, generator=torch.Generator().manual_seed(count))
        return Scores(frames.ids, torch.ones(count), histogram=histogram, embedding=embedding)


def make_query(drives, acquired_count, **config):
    frames = FrameSequence(Frame(f"{i:04}", d, Path(f"{i}.bin")) for i, d in enumerate(drives))
    return PoolQuery(
        config=QueryConfig(**config),
        frames=frames,
        pool_ids=frames.ids[acquired_count:],
        acquired_ids=frames.ids[:acquired_count],
        mean_boxes=1,
        seed=0,
        progress=False,
    )


def test_candidates_bound_scoring_of_acquired_frames_and_keep_their_drives():
    """Each of 600 drives has a labelled frame, and only the last frame's drive has none."""
    drives = [*map(str, range(600)), *map(str, range(0, 600, 30)), "new"]
    query, scorer = make_query(drives, 600, candidates=21), RecordingScorer()
    picks, _ = query.pick_by_strategy(1, Strategy(options={"novelty": 0.1}), scorer)
    assert scorer.frame_counts == [21, 256]
    assert [picked.id for picked in picks] == ["0620"]


def test_clips_do_not_span_frames_outside_the_candidates():
    query = make_query(["a", "b"] * 50, 3, candidates=48, clip_frames=4)
    picks, _ = query.pick_by_strategy(48, Strategy(select="top_k"), RecordingScorer())
    clips = [list(map(int, picked.unit.frame_ids)) for picked in picks]
    assert max(map(len, clips)) > 1
    assert all(clip == list(range(clip[0], clip[-1] + 1, 2)) for clip in clips)
