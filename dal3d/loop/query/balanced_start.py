"""A class-balanced initial set: the only selection that reads labels of pool frames."""

from collections import Counter
from collections.abc import Mapping, Sequence

from dal3d.data import Frame
from dal3d.learners import Learner
from dal3d.loop.oracle import Oracle
from dal3d.loop.seeds import shuffle_items
from dal3d.selection import Pick


def pick_balanced(
    pool_ids: list[str], per_class: int, learner: Learner, oracle: Oracle, seed: int
) -> list[Pick]:
    """Pick from `pool_ids` at random until each class of `learner` is in `per_class` frames."""
    frames = oracle.labelled(shuffle_items(pool_ids, seed))
    class_names: Sequence[str] = getattr(frames, "class_names", ())
    groups = getattr(learner, "classes", None)
    if not (groups and isinstance(groups, Mapping)):
        groups = {name: [name] for name in class_names}
    class_map = {member.casefold(): name for name, members in groups.items() for member in members}
    counts: Counter[str] = Counter()
    picks = []
    for frame in frames:
        present = {class_map.get(name.casefold()) for name in _get_classes(frame, class_names)}
        if missing := sorted(name for name in present if name and counts[name] < per_class):
            counts.update(name for name in present if name)
            reason = f"Balances the initial set: the oracle reports {', '.join(missing)}."
            picks.append(Pick(frame.id, 0.0, 1.0, reason))
            if len(counts) == len(groups) and min(counts.values()) >= per_class:
                break
    return picks


def _get_classes(frame: Frame, class_names: Sequence[str]) -> set[str]:
    if (label := frame.label) is not None:
        return {class_names[label]}
    if (boxes := frame.boxes) is not None:
        return set(boxes.names)
    labels = frame.point_labels
    return set() if labels is None else {class_names[i] for i in labels.unique().tolist() if i}
