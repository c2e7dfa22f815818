"""Hold-out: which frames are excluded from the pool so that models can be evaluated on them.

Every part is drawn by `_pop_groups` from seeded, shuffled drives, and stored as a `HeldOut`. A
study has labels for every frame, so it can also cross-validate (`SplitConfig`). A campaign pays for
each test frame, so it limits the size of its one part (`hold_out_drives`).
"""

import heapq
import math
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence, Set
from dataclasses import dataclass
from typing import Literal

from dal3d.common.config import validate_choice
from dal3d.data.frame_sequence import FrameSequence
from dal3d.loop.leakage import GAP_FRAMES, find_identical_scans, find_leaking_frames
from dal3d.loop.seeds import derive_seed, shuffle_items

# The part of each frame id outside the pool: "test", "validation" or "unused".
type HeldOut = dict[str, str]
# A published split's name, a list of drives, a frame count, or a fraction of all frames.
type PartSpec = str | tuple[str, ...] | int | float | None

# A campaign holds out at most this fraction of the frames, and spends it of each budget on them.
TEST_FRACTION = 0.2
_MAX_SINGLE_DRIVE_FRACTION = 0.35  # Of the frames or labels, if no drive fits TEST_FRACTION.
_TARGET_DRIVE_COUNT = 5
_MAX_UNLABELLED_FRACTION = 0.5  # Of the unlabelled frames, which are the future pool.


@dataclass(frozen=True, kw_only=True)
class SplitConfig:
    """The `[split]` table of a study.

    by: "drive" draws entire drives, and "random" single frames. "published" draws like "random",
        but `pool` defaults to the split "train" and `test` to "val".
    folds: if the evaluation part is not set, run seed s uses fold s % `folds` of the remainder.
        Each repeat, s // `folds`, draws new folds.
    train: drives that are in every seed's pool, such as those that settings were tuned on.
    stride: evaluate on every n-th held-out frame, since neighbouring scans add little but time.
    test, validation, pool: parts that are the same for all seeds. `pool` defaults to the remainder.
    """

    by: Literal["drive", "random", "published"] = "drive"
    folds: int = 5
    seed: int = 0
    test: PartSpec = None
    validation: PartSpec = None
    pool: PartSpec = None
    train: tuple[str, ...] = ()
    stride: int = 1

    def __post_init__(self) -> None:
        if self.folds < 2:
            raise ValueError(f"folds must be 2 or more, got {self.folds}")
        if self.stride < 1:
            raise ValueError(f"stride must be 1 or more, got {self.stride}")
        for name in ("test", "validation", "pool"):
            spec = getattr(self, name)
            is_drive_list = isinstance(spec, list | tuple) and {*map(type, spec)} == {str}
            is_size = (type(spec) is int and spec > 0) or (type(spec) is float and 0 < spec < 1)
            if not (spec is None or isinstance(spec, str) or is_drive_list or is_size):
                raise ValueError(
                    f"{name} must be a published split's name, a list of drives in quotes, a "
                    f"frame count or a fraction below 1, got {spec!r}"
                )

    def assign_held_out(
        self,
        frames: FrameSequence,
        seed: int,
        evaluation_part: str,
        get_published_ids: Callable[[str], Iterable[str]],
        redraw_folds: bool = True,
    ) -> HeldOut:
        """Split `frames` for the run seed `seed`, which is evaluated on `evaluation_part`.

        Without `redraw_folds`, all repeats share their folds, as in format version 1.
        """
        frame_drives = dict(zip(frames.ids, frames.drives, strict=True))
        specs = {"test": self.test, "validation": self.validation, "pool": self.pool}
        if self.by == "published":
            specs |= {"test": self.test or "val", "pool": self.pool or "train"}
        explicit_ids = {
            name: _resolve_published(name, spec, get_published_ids)
            if isinstance(spec, str)
            else set(get_drive_frame_ids(frame_drives, spec))
            for name, spec in specs.items()
            if isinstance(spec, str | list | tuple)
        }
        parts = dict.fromkeys(explicit_ids.get("test", ()), "test")
        if not parts.keys().isdisjoint(explicit_ids.get("validation", ())):
            raise ValueError("[split] test and validation share frames")
        parts |= dict.fromkeys(explicit_ids.get("validation", ()), "validation")
        allowed_ids = explicit_ids.get("pool")
        train_ids = dict.fromkeys(get_drive_frame_ids(frame_drives, self.train))
        if not parts.keys().isdisjoint(train_ids):
            raise ValueError("[split] train shares frames with test or validation")
        group_keys = {
            frame.id: frame.drive if self.by == "drive" else frame.id
            for frame in frames
            if frame.id not in parts
            and frame.id not in train_ids
            and (allowed_ids is None or frame.id in allowed_ids)
        }
        groups = shuffle_items([*_group_ids(group_keys).values()], derive_seed(self.seed, "split"))

        def count_frames(size: float) -> int:
            return max(1, round(size * len(frames))) if size < 1 else int(size)

        for name in ("test", "validation"):
            if isinstance(size := specs[name], int | float):
                parts |= dict.fromkeys(_pop_groups(groups, _PartSize(count_frames(size))), name)
        if specs[evaluation_part] is None and groups:
            parts |= dict.fromkeys(self._pop_fold(groups, seed, redraw_folds), evaluation_part)
        pool_ids = [frame_id for group in (*groups, train_ids) for frame_id in group]
        if isinstance(size := specs["pool"], int | float):
            pool_ids = shuffle_items(pool_ids, derive_seed(self.seed, "pool"))[: count_frames(size)]
        if not (pool := set(pool_ids)):
            raise ValueError(f"[split] leaves none of the {len(frames)} frames for the pool")
        held_out = {i: parts.get(i, "unused") for i in frames.ids if i not in pool}
        if self.by == "drive":
            _validate_disjoint_drives(frames, held_out)
        evaluated_ids = [i for i, part in held_out.items() if part == evaluation_part]
        return held_out | {i: "unused" for n, i in enumerate(evaluated_ids) if n % self.stride}

    def _pop_fold(self, groups: list[list[str]], seed: int, redraw_folds: bool) -> list[str]:
        """Remove the fold of `seed` from `groups`. Each group joins the smallest fold so far."""
        if len(groups) < 2:
            raise ValueError(
                "[split] holds out entire drives, but only one is left; give each drive its "
                'own directory, or set by = "random", which inflates the metrics'
            )
        fold_count = min(self.folds, len(groups))
        if redraw_folds and (repeat := seed // fold_count):
            groups[:] = shuffle_items(groups, derive_seed(self.seed, "folds", repeat))
        sizes = [(0, fold) for fold in range(fold_count)]
        selected: list[list[str]] = []
        remaining: list[list[str]] = []
        for group in groups:
            _, fold = heapq.heapreplace(sizes, (sizes[0][0] + len(group), sizes[0][1]))
            (selected if fold == seed % fold_count else remaining).append(group)
        groups[:] = remaining
        return [frame_id for group in selected for frame_id in group]


def hold_out_drives(
    frame_drives: Mapping[str, str],
    labelled_ids: Collection[str],
    test_drives: Sequence[str],
    test_frame_count: int,
    seed: int,
    partial_ids: Collection[str] = (),
) -> HeldOut:
    """Choose the frames that a campaign samples its `test_frame_count` test frames from.

    These are `test_drives`, or else random drives of `frame_drives` (drive by frame id). If every
    drive is too large, they are one end of the largest, behind a gap of "unused" frames. Unless
    `test_drives` are given, at most half of the unlabelled frames are held out.

    partial_ids: those of `labelled_ids` that are labelled only in part. Holding one out removes
        its labels from training and gains no test frame, so they are drawn last.
    """
    groups = _group_ids(frame_drives)
    for drive in test_drives:
        validate_choice("drive", drive, groups)
    if groups.keys() <= set(test_drives):
        raise ValueError(f"test_drives leaves none of the {len(groups)} drives for the pool")
    if not (test_drives or test_frame_count):
        return {}
    labels = _LabelledIds({*labelled_ids} - {*partial_ids}, {*partial_ids})
    if test_ids := (
        [frame_id for drive in test_drives for frame_id in groups[drive]]
        or _draw_test_drives([*groups.values()], labels, test_frame_count, seed)
    ):
        return dict.fromkeys(test_ids, "test")
    for drives in [*filter(labels.partial.isdisjoint, groups.values())], groups.values():
        ids = max(drives, key=len, default=[])
        if held_out := _hold_out_end(ids, labels, len(frame_drives), test_frame_count):
            return held_out
    return {}


def exclude_copies(
    frames: FrameSequence, splits: Iterable[HeldOut], gap_frames: int = GAP_FRAMES
) -> None:
    """In each of `splits`, mark copies of evaluated `frames` unused, with `gap_frames` around."""
    if frames[0].image is not None:
        return
    parents = {frame.id: getattr(frame, "parent", frame) for frame in frames}
    scans = {parent.id: parent for parent in parents.values()}
    if not (identical_scans := find_identical_scans(scans.values())):
        return
    drives = {frame_id: scan.drive for frame_id, scan in scans.items()}
    for held_out in splits:
        parts = {parents[i].id: part for i, part in held_out.items() if part != "unused"}
        leaking_ids = set(find_leaking_frames(drives, parts, identical_scans, (), gap_frames))
        held_out |= {i: "unused" for i, parent in parents.items() if parent.id in leaking_ids}


def find_held_out_drives(frame_drives: Mapping[str, str], held_out: HeldOut) -> set[str]:
    """Return the drives of `frame_drives` whose frames are all in `held_out`."""
    pool_drives = {drive for frame_id, drive in frame_drives.items() if frame_id not in held_out}
    return set(frame_drives.values()) - pool_drives


def get_drive_frame_ids(frame_drives: Mapping[str, str], drives: Iterable[str]) -> list[str]:
    """Return the ids in `frame_drives` that belong to `drives`, all of which must exist."""
    known_drives, requested_drives = dict.fromkeys(frame_drives.values()), dict.fromkeys(drives)
    for drive in requested_drives:
        validate_choice("drive", drive, known_drives)
    return [frame_id for frame_id, drive in frame_drives.items() if drive in requested_drives]


def _group_ids(group_keys: Mapping[str, str]) -> dict[str, list[str]]:
    groups: dict[str, list[str]] = {}
    for frame_id, key in group_keys.items():
        groups.setdefault(key, []).append(frame_id)
    return groups


@dataclass(frozen=True)
class _PartSize:
    """A part is complete when it has both minimums, and never exceeds a maximum."""

    min_frames: int
    min_groups: int = 1
    max_frames: float = math.inf
    max_labelled: float = math.inf
    max_unlabelled: float = math.inf


@dataclass(frozen=True)
class _LabelledIds:
    """The frames with labels. A `partial` one counts as both labelled and unlabelled in limits."""

    whole: Set[str] = frozenset()
    partial: Set[str] = frozenset()

    def count_whole(self, ids: Iterable[str]) -> int:
        return sum(frame_id in self.whole for frame_id in ids)

    def count_partial(self, ids: Iterable[str]) -> int:
        return sum(frame_id in self.partial for frame_id in ids)


_NO_LABELS = _LabelledIds()


def _pop_groups(
    groups: list[list[str]], size: _PartSize, labels: _LabelledIds = _NO_LABELS
) -> list[str]:
    """Pop `groups` until a part of `size` is complete, and return its ids.

    A group that would exceed a maximum is discarded.
    """
    ids, group_count, whole_count, partial_count = list[str](), 0, 0, 0
    while groups and (len(ids) < size.min_frames or group_count < size.min_groups):
        group = groups.pop()
        new_frame_count = len(ids) + len(group)
        new_whole_count = whole_count + labels.count_whole(group)
        new_partial_count = partial_count + labels.count_partial(group)
        if (
            new_frame_count <= size.max_frames
            and new_whole_count + new_partial_count <= size.max_labelled
            and new_frame_count - new_whole_count <= size.max_unlabelled
        ):
            ids += group
            group_count += 1
            whole_count, partial_count = new_whole_count, new_partial_count
    return ids


def _resolve_published(
    part: str, split: str, get_published_ids: Callable[[str], Iterable[str]]
) -> set[str]:
    try:
        return set(get_published_ids(split))
    except ValueError as error:
        raise ValueError(
            f'[split] {part}: {error}. A fraction is written 0.2, and drives ["00", "01"]'
        ) from error


def _validate_disjoint_drives(frames: FrameSequence, held_out: HeldOut) -> None:
    pool_drives = {frame.drive for frame in frames if frame.id not in held_out}
    for frame in frames:
        if frame.drive in pool_drives and (part := held_out.get(frame.id, "unused")) != "unused":
            raise ValueError(
                f"[split] the drive {frame.drive!r} is in both the pool and {part}; "
                'set by = "published" to use the published split unchanged'
            )


def _hold_out_end(
    ids: list[str], labels: _LabelledIds, total_count: int, test_frame_count: int
) -> HeldOut:
    """Hold out the longest end of the drive `ids` that is within the limits, behind a gap."""
    max_unlabelled = _MAX_UNLABELLED_FRACTION * (total_count - len(labels.whole))
    max_partial = TEST_FRACTION * (len(labels.whole) + len(labels.partial))
    max_count = min(int(TEST_FRACTION * len(ids)), _TARGET_DRIVE_COUNT * test_frame_count)
    for count in range(max_count, 0, -1):
        gap = min(GAP_FRAMES, count // 2)
        ends = ids[-count - gap :], ids[count + gap - 1 :: -1]
        for end in sorted(ends, key=labels.count_partial):
            unlabelled_count = len(end) - labels.count_whole(end)
            if unlabelled_count <= max_unlabelled and labels.count_partial(end) <= max_partial:
                return dict.fromkeys(end[:gap], "unused") | dict.fromkeys(end[gap:], "test")
    return {}


def _draw_test_drives(
    groups: list[list[str]], labels: _LabelledIds, test_frame_count: int, seed: int
) -> list[str]:
    """Return the ids of several of the drives `groups`, or else of one larger drive, if any.

    Drives with partial labels are drawn only if the others give fewer than `test_frame_count`.
    """
    total_count, label_count = sum(map(len, groups)), len(labels.whole) + len(labels.partial)
    groups = shuffle_items(groups, derive_seed(seed, "test"))[::-1]
    # Drives with whole-frame labels alone are popped first, since their test frames cost nothing.
    groups.sort(key=lambda ids: (labels.partial.isdisjoint(ids), not labels.whole.isdisjoint(ids)))
    max_unlabelled = _MAX_UNLABELLED_FRACTION * (total_count - len(labels.whole))

    def make_size(min_frames: int, min_groups: int, fraction: float) -> _PartSize:
        maximums = fraction * total_count, fraction * label_count, max_unlabelled
        return _PartSize(min_frames, min_groups, *maximums)

    def draw_part(drives: list[list[str]]) -> list[str]:
        size = make_size(_TARGET_DRIVE_COUNT * test_frame_count, _TARGET_DRIVE_COUNT, TEST_FRACTION)
        ids = _pop_groups(drives.copy(), size, labels)
        return ids or _pop_groups(
            drives.copy(), make_size(1, 1, _MAX_SINGLE_DRIVE_FRACTION), labels
        )

    ids = draw_part([*filter(labels.partial.isdisjoint, groups)])
    return ids if len(ids) >= test_frame_count else max(ids, draw_part(groups), key=len)
