"""A sequence of frames with class names and lookup by id."""

from __future__ import annotations

import operator
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property
from typing import Self, overload

from dal3d.data.frame import Frame
from dal3d.data.frame_wrapper import UnlabelledFrame
from dal3d.data.path_ids import resolve_path_ids


class FrameSequence(Sequence[Frame]):
    """Frames indexed by integer, slice or id. `FrameDataset` is the lazy subclass."""

    def __init__(self, frames: Iterable[Frame], class_names: Sequence[str] | None = None) -> None:
        """Store `frames` in a list. `class_names` defaults to `frames.class_names`, if any."""
        self._frames = list(frames)
        names = getattr(frames, "class_names", ()) if class_names is None else class_names
        self.class_names = tuple(names)

    @cached_property
    def ids(self) -> list[str]:
        """The id of each frame."""
        return [frame.id for frame in self]

    @cached_property
    def drives(self) -> list[str]:
        """The drive of each frame."""
        return [frame.drive for frame in self]

    def subset(self, ids: Iterable[str]) -> Self:
        """Return the frames with `ids`, in that order; an unknown id raises ValueError."""
        if isinstance(ids, str):
            raise TypeError(f"ids must be a list of ids, got the string {ids!r}; use [{ids!r}]")
        return self._take(self._find_indices(ids))

    def without_labels(self) -> FrameSequence:
        """Return each frame as an `UnlabelledFrame`. The result is cached."""
        return self._unlabelled

    def __len__(self) -> int:
        return len(self._frames)

    @overload
    def __getitem__(self, key: int | str) -> Frame: ...
    @overload
    def __getitem__(self, key: slice) -> Self: ...
    def __getitem__(self, key: int | str | slice) -> Frame | Self:
        if isinstance(key, slice):
            return self._take(key)
        index = self._find_indices([key])[0] if isinstance(key, str) else operator.index(key)
        try:
            return self._get_frame(index)
        except (IndexError, OverflowError):
            raise IndexError(f"index {index} is out of range for {len(self)} frames") from None

    def __iter__(self) -> Iterator[Frame]:
        return iter(self._frames)

    def __contains__(self, item: object) -> bool:
        if isinstance(item, Frame):
            return item.id in self._index_by_id and self[item.id] == item
        return item in self._index_by_id

    def __repr__(self) -> str:
        span = f": {self[0].id} to {self[-1].id}" if self else ""
        return f"<{type(self).__name__} of {len(self)} frames{span}>"

    def _get_frame(self, index: int) -> Frame:
        return self._frames[index]

    def _take(self, indices: list[int] | slice) -> Self:
        if isinstance(indices, slice):
            return type(self)(self._frames[indices], self.class_names)
        return type(self)(map(self._frames.__getitem__, indices), self.class_names)

    def _find_indices(self, ids: Iterable[str]) -> list[int]:
        names = list(ids)
        if not all(map(self._index_by_id.__contains__, names)):
            aliases = resolve_path_ids(names, self.ids)
            names = [aliases.get(name, name) for name in names]
        try:
            return list(map(self._index_by_id.__getitem__, names))
        except KeyError as error:
            raise ValueError(f"no frame has the id {error} in {self!r}") from None

    @cached_property
    def _index_by_id(self) -> dict[str, int]:
        return dict(zip(self.ids, range(len(self)), strict=True))

    @cached_property
    def _unlabelled(self) -> FrameSequence:
        return FrameSequence(map(UnlabelledFrame.wrap, self), self.class_names)


def as_frame_sequence(frames: Iterable[Frame]) -> FrameSequence:
    """Return `frames` as an in-memory `FrameSequence`; if it is one, keep it and its caches."""
    return frames if type(frames) is FrameSequence else FrameSequence(frames)
