from pathlib import Path

import pytest

from dal3d.data import Frame
from dal3d.data.frame_sequence import FrameSequence
from dal3d.loop.splits import SplitConfig

FRAMES = FrameSequence(
    Frame(f"{d}/{n}", str(d), Path()) for d in range(12) for n in range(3 + d % 3)
)
PUBLISHED = {"train": FRAMES.ids[:20], "val": FRAMES.ids[20:40]}


def split_frames(seed=0, on="test", frames=FRAMES, **settings):
    held_out = SplitConfig(**settings).assign_held_out(frames, seed, on, PUBLISHED.__getitem__)
    ids_by_part = {"pool": set(), "test": set(), "validation": set(), "unused": set()}
    for name in frames.ids:
        ids_by_part[held_out.get(name, "pool")].add(name)
    return ids_by_part


def get_drives(ids):
    return {name.partition("/")[0] for name in ids}


@pytest.mark.parametrize(("fixed", "on"), [("validation", "test"), ("test", "validation")])
def test_folds_partition_drives_outside_fixed_part(fixed, on):
    seeds = [split_frames(seed, on, folds=3, **{fixed: 0.25}) for seed in range(6)]
    assert 12 <= len(seeds[0][fixed]) < 17
    for parts in seeds:
        assert parts[fixed] == seeds[0][fixed]
        assert sum(len(get_drives(part)) for part in parts.values()) == 12
    for repeat in seeds[:3], seeds[3:]:
        measured = sorted(name for parts in repeat for name in parts[on])
        assert measured == sorted({*FRAMES.ids} - seeds[0][fixed])
    assert len({frozenset(parts[on]) for parts in seeds}) == 6


def test_version_1_repeats_share_folds():
    first, repeated = (
        SplitConfig().assign_held_out(FRAMES, s, "test", dict, False) for s in (1, 6)
    )
    assert first == repeated == SplitConfig().assign_held_out(FRAMES, 1, "test", dict)


def test_stride_thins_test_frames_only():
    dense, thinned = split_frames(), split_frames(stride=3)
    assert thinned["pool"] == dense["pool"]
    assert thinned["test"] == set([i for i in FRAMES.ids if i in dense["test"]][::3])


def test_train_drives_stay_in_pool():
    seeds = [split_frames(seed, train=("0", "7")) for seed in range(5)]
    assert all({"0", "7"} < get_drives(parts["pool"]) for parts in seeds)
    assert sum(len(get_drives(parts["test"])) for parts in seeds) == 10


def test_test_drives_ignore_seed_and_evaluation_part():
    assert split_frames(1, "validation", test=0.3)["test"] == split_frames(7, test=0.3)["test"]


def test_parts_accept_count_name_and_drives():
    sizes = {
        k: len(v) for k, v in split_frames(by="random", test=10, validation=5, pool=20).items()
    }
    assert sizes == {"pool": 20, "test": 10, "validation": 5, "unused": 13}
    published = split_frames(by="published")
    assert (published["pool"], published["test"]) == tuple(map(set, PUBLISHED.values()))
    assert get_drives(split_frames(test=("3", "10"))["test"]) == {"3", "10"}


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"test": "train"}, "the drive '5' is in both the pool and test"),
        ({"test": ("3",), "validation": ("3",)}, "share frames"),
        ({"test": ("13",)}, "there is no drive '13'"),
        ({"test": 48}, "leaves none of the 48 frames"),
        ({"test": [8]}, "a list of drives in quotes"),
        ({"frames": FRAMES[:3]}, "only one is left"),
    ],
)
def test_invalid_split_raises(settings, message):
    with pytest.raises(ValueError, match=message):
        split_frames(**settings)
