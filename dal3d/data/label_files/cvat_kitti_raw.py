"""CVAT's "Kitti Raw Format 1.0" export: one file with the boxes of all frames.

It has the file name and elements of KITTI's tracklets, but not their meaning: <w>, <h> and <l> are
the extents along x, y and z, <tz> is the centre, and frame_list.txt maps frame numbers to names.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from xml.etree import ElementTree

from dal3d.common.paths import prefix_errors_with_path
from dal3d.data.boxes import Boxes
from dal3d.data.label_files.cvat_sly import TRACK_ADVICE
from dal3d.data.label_files.json_cuboids import collect_boxes, compute_upright_box
from dal3d.data.label_files.tracklets import find_items, parse_elements
from dal3d.data.text_files import parse_xml, read_lines, read_text

TRACKLET_FILE = "tracklet_labels.xml"
FRAME_LIST_FILE = "frame_list.txt"
# The values of <truncation> for the frames in which a track is switched off.
_OUTSIDE_STATES = (2, 99)


@dataclass(frozen=True)
class _Cuboid:
    class_name: str
    box: list[float]
    is_keyframe: bool


def read_kitti_raw_export(
    tracklet_path: Path, *, allow_interpolated: bool = False
) -> dict[str, Boxes]:
    """Read `tracklet_path` and the frame list beside it; return the boxes by frame name.

    Names are in lower case. Without `allow_interpolated`, a track's interpolation is an error.
    """
    frame_names = _read_frame_list(tracklet_path.with_name(FRAME_LIST_FILE))
    text = read_text(tracklet_path)
    frames: dict[int, list[_Cuboid]] = {number: [] for number in sorted(frame_names)}
    with prefix_errors_with_path(tracklet_path):
        for tracklet in find_items(parse_xml(text), "tracklets"):
            for number, cuboid in _parse_tracklet(tracklet):
                if number not in frames:
                    raise ValueError(f"has a box in frame {number}, which {FRAME_LIST_FILE} lacks")
                frames[number].append(cuboid)
        if not allow_interpolated:
            _check_tracks(frames, frame_names)
    return {
        frame_names[number]: collect_boxes((item.class_name, item.box) for item in items)
        for number, items in frames.items()
    }


def _read_frame_list(path: Path) -> dict[int, str]:
    frame_names: dict[int, str] = {}
    listed_names = set()
    for line_number, (number, *words) in read_lines(path):
        if not (number.isdecimal() and len(number) < 10 and words):
            raise ValueError(f"{path}, line {line_number}: expected a frame number and a name")
        name = " ".join(words).rpartition("/")[2].lower()
        if int(number) in frame_names or name in listed_names:
            raise ValueError(f"{path}, line {line_number}: repeats a frame number or a name")
        frame_names[int(number)] = name
        listed_names.add(name)
    return frame_names


def _parse_tracklet(tracklet: ElementTree.Element) -> Iterator[tuple[int, _Cuboid]]:
    """Yield the frame number and the cuboid of each pose of `tracklet` that is switched on."""
    *sides, first_frame = parse_elements(tracklet, "w", "h", "l", "first_frame")
    if not first_frame.is_integer():
        raise ValueError(f"expected an integer in each <first_frame>, got {first_frame}")
    class_name = tracklet.findtext("objectType", "")
    for number, pose in enumerate(find_items(tracklet, "poses"), int(first_frame)):
        truncation, keyframe = parse_elements(pose, "truncation", "occlusion_kf")
        if truncation not in _OUTSIDE_STATES:
            centre = parse_elements(pose, "tx", "ty", "tz")
            box = compute_upright_box(centre, parse_elements(pose, "rx", "ry", "rz"), sides)
            yield number, _Cuboid(class_name, box, keyframe == 1)


def _check_tracks(frames: dict[int, list[_Cuboid]], frame_names: dict[int, str]) -> None:
    """Reject `frames` if a track may have interpolated one of their boxes.

    The format marks keyframes, but writes an interpolated box exactly like a shape. The first
    interpolated box of a track is always in the frame after a keyframe of its class.
    """
    tracked_classes: set[str] = set()
    for number, items in frames.items():
        for item in items:
            if not item.is_keyframe and item.class_name in tracked_classes:
                raise ValueError(
                    f"a track may have interpolated a {item.class_name[:80]} into "
                    f"{frame_names[number]}, and this format does not say; export as "
                    f"'Sly Point Cloud Format 1.0', or {TRACK_ADVICE}"
                )
        tracked_classes = {item.class_name for item in items if item.is_keyframe}
