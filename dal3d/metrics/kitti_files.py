"""KITTI label and result files as the benchmark reads them: float64, in the camera's frame."""

import itertools
import os
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import numpy as np

from dal3d.data.scan import Array
from dal3d.data.text_files import parse_numbers, read_lines


@dataclass(frozen=True)
class KittiObjectTable:
    """The objects of `frame_count` files, one row per line, in order."""

    frame_count: int
    frame: Array
    name: Array  # In lower case.
    # Truncation, occlusion, alpha, image box, h w l, x y z, rotation_y and, in results, the score.
    table: Array

    @classmethod
    def read(cls, paths: Sequence[Path], *, scored: bool) -> Self:
        column_count = 15 if scored else 14
        lines = [(frame, *line) for frame, path in enumerate(paths) for line in read_lines(path)]
        table = np.empty((len(lines), column_count))
        # Some annotation tools give every label the same score. A detector's scores vary.
        label_score = None
        for row, (frame, line_number, words) in zip(table, lines, strict=True):
            path, problem = paths[frame], "has no score" if scored and len(words) == 15 else ""
            if not scored and len(words) == 16:
                (score,) = parse_numbers([words.pop()], (1,), path, line_number)
                if words[0].lower() != "dontcare":
                    if label_score not in (None, score):
                        problem = f"has the score {score:g}, but earlier labels {label_score:g}"
                    label_score = score
            if problem:
                raise ValueError(
                    f"{path}, line {line_number}: {problem}; are labels and results swapped?"
                )
            row[:] = parse_numbers(words[1:], (column_count,), path, line_number)
        frame_indices = np.array([frame for frame, _, _ in lines], np.intp)
        # Not fixed-width text, in which one long name would set the size of all.
        names = np.array([words[0].lower() for _, _, words in lines], np.dtypes.StringDType())
        return cls(len(paths), frame_indices, names, table)

    def __len__(self) -> int:
        return len(self.frame)

    def __getitem__(self, selection: Array) -> "KittiObjectTable":
        return KittiObjectTable(
            self.frame_count, self.frame[selection], self.name[selection], self.table[selection]
        )

    @property
    def image_boxes(self) -> Array:
        return self.table[:, 3:7]

    @property
    def image_height(self) -> Array:
        return np.abs(self.table[:, 6] - self.table[:, 4])

    @property
    def scores(self) -> Array:
        return self.table[:, 14]

    @property
    def boxes(self) -> Array:
        """[N, 7] in `box_iou`'s format. A 2D result's sizes of -1 become 0, and match nothing."""
        height, width, length = self.table[:, 7:10].clip(min=0).T
        x, bottom, z, rotation = self.table[:, 10:14].T
        return np.stack([x, z, height / 2 - bottom, length, width, height, -rotation], axis=1)

    def split_by_frame(self, rows: Array) -> list[Array]:
        """Split `rows`, which has one row per object, into one array per frame."""
        boundaries = np.searchsorted(self.frame, np.arange(self.frame_count + 1)).tolist()
        return [rows[start:stop] for start, stop in itertools.pairwise(boundaries)]


def read_labels_and_results(
    label_dir: str | os.PathLike[str],
    result_dir: str | os.PathLike[str],
    frames: Iterable[str] | None,
) -> tuple[KittiObjectTable, KittiObjectTable]:
    """Read `frames` from `label_dir` and `result_dir`; by default, those with a result file."""
    labels, results = Path(label_dir), Path(result_dir)
    for directory in (labels, results):
        if not directory.is_dir():
            raise FileNotFoundError(f"{directory}: no such directory")
    if (results / "data").is_dir():  # As the benchmark's own program expects them.
        results /= "data"
    if frames is None:
        names = sorted(path.name for path in results.glob("[!.]*.txt"))
    else:
        # Spreadsheets drop leading zeros.
        stems = {path.stem.lstrip("0"): path.stem for path in sorted(labels.glob("*.txt"))}
        names = list(dict.fromkeys(f"{stems.get(str(f).lstrip('0'), f)}.txt" for f in frames))
    if not names:
        raise ValueError(
            f"{results}: found no frames to evaluate; expected files such as 000123.txt"
        )
    for directory, fix in (
        (labels, "is this the label_2 directory of the same data set?"),
        (results, "a frame without detections needs an empty file"),
    ):
        if missing := sorted(set(names).difference(os.listdir(directory))):  # noqa: PTH208
            raise FileNotFoundError(
                f"{directory} lacks {len(missing)} of the {len(names)} frames, "
                f"such as {missing[0]}; {fix}"
            )
    # Results first: a missing score is the clearest sign that the arguments are swapped.
    result_table = KittiObjectTable.read([results / name for name in names], scored=True)
    return KittiObjectTable.read([labels / name for name in names], scored=False), result_table
