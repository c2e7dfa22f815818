"""Scan paths as aliases of frame ids, in layouts whose ids omit the scan directory and suffix."""

import re
from collections.abc import Collection, Iterable, Iterator

from dal3d.data.formats import FORMATS
from dal3d.data.layouts import LAYOUTS

_SCAN_SUFFIXES = tuple(FORMATS)
_SCAN_DIRECTORIES = {"/".join(layout.scan_directory).removesuffix("/*") for layout in LAYOUTS}
_SCAN_DIRECTORY = re.compile(rf"(?<![^/])({'|'.join(sorted(_SCAN_DIRECTORIES - {''}))})/")
_PUBLISHED_PARENT = re.compile(
    r"(?<![^/])(training|Rellis-3D|(dataset/)?sequences|\d{4}_\d\d_\d\d)/"
)
_NUSCENES_FILE_MARKER = "__LIDAR_TOP__"


def resolve_path_ids[T](names: Iterable[T], known_ids: Collection[T]) -> dict[T, T]:
    """Map each of `names` that is the relative scan path of one of `known_ids` to that id.

    `points/000045.npy` is the frame `000045`. A nuScenes scan's path does not contain its id, so
    it raises ValueError instead of matching nothing.
    """
    paths = {name for name in names if str(name).lower().endswith(_SCAN_SUFFIXES)}
    if paths:
        paths.difference_update(known_ids)
    if not paths:
        return {}
    ids = {
        str(known_id): known_id
        for known_id in known_ids
        if not str(known_id).endswith(_SCAN_SUFFIXES)
    }
    parents = {frame_id.rpartition("/")[0] for frame_id in ids}
    has_scenes = any("scene-" in parent for parent in parents)
    resolved = {}
    for name in paths if ids else ():
        stem = str(name).rpartition(".")[0]
        if has_scenes and _NUSCENES_FILE_MARKER in stem:
            raise ValueError(
                f"expected a nuScenes id such as {next(iter(ids))!r}, got the scan path {name!r}; "
                "convert paths with {frame.path.name: frame.id for frame in open_dataset(DATA)}"
            )
        if frame_id := next(filter(ids.__contains__, _list_candidates(stem, parents)), None):
            resolved[name] = ids[frame_id]
    return resolved


def _list_candidates(stem: str, parents: Collection[str]) -> Iterator[str]:
    """Yield the ids that the path `stem` may have, among ids in the directories `parents`."""
    # An id keeps the directories above the last scan directory, even one with such a name.
    if matches := list(_SCAN_DIRECTORY.finditer(stem)):
        stem = stem[: matches[-1].start()] + stem[matches[-1].end() :]
    yield stem
    yield _PUBLISHED_PARENT.sub("", stem)
    if "/" not in stem and len(parents) == 1:  # A sequence keeps its name when it is opened alone.
        yield f"{next(iter(parents))}/{stem}"
