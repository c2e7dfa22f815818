"""KITTI raw's tracklet_labels.xml: each object's box through a drive, in the LiDAR frame."""

import math
from collections import defaultdict
from pathlib import Path
from xml.etree import ElementTree

import numpy as np

from dal3d.common.paths import prefix_errors_with_path
from dal3d.data.boxes import UNKNOWN_OCCLUSION, Boxes
from dal3d.data.file_cache import cache_by_file_version
from dal3d.data.limits import MAX_TEXT_VALUE
from dal3d.data.text_files import parse_xml, read_text

# In the image, cut by its border, outside it, behind the camera.
_TRUNCATION = {0.0: 0.0, 1.0: 0.5, 2.0: 1.0, 99.0: 1.0}

# A class name; then the box, truncation, occlusion and track.
type _Observation = tuple[str, tuple[float, ...]]


def read_tracklets(path: Path, scan_number: int) -> Boxes:
    """Return the boxes at `scan_number` in the tracklet file `path`."""
    observations = _read_drive(path).get(scan_number, [])
    rows = np.array([row for _, row in observations]).reshape(-1, 10)
    return Boxes.from_arrays(
        rows[:, :7],
        tuple(name for name, _ in observations),
        truncation=rows[:, 7],
        occlusion=rows[:, 8].astype(np.int64),
        tracks=rows[:, 9].astype(np.int64),
    )


@cache_by_file_version
def _read_drive(path: Path) -> dict[int, list[_Observation]]:
    text = read_text(path)
    frames: dict[int, list[_Observation]] = defaultdict(list)
    with prefix_errors_with_path(path):
        for track, item in enumerate(find_items(parse_xml(text), "tracklets")):
            name = " ".join(item.findtext("objectType", "").split()).replace(
                " (sitting)", "_sitting"
            )
            if not name:
                raise ValueError(f"tracklet {track} has no <objectType>")
            length, width, height, first_frame = parse_elements(item, "l", "w", "h", "first_frame")
            if min(length, width, height, first_frame) < 0 or not first_frame.is_integer():
                raise ValueError(
                    f"tracklet {track} must have sizes and an integer <first_frame> of 0 or more"
                )
            for scan_number, pose in enumerate(find_items(item, "poses"), int(first_frame)):
                x, y, bottom, yaw, truncation, raw_occlusion = parse_elements(
                    pose, "tx", "ty", "tz", "rz", "truncation", "occlusion"
                )
                yaw = math.remainder(yaw, math.tau)
                box = x, y, bottom + height / 2, length, width, height, yaw
                occlusion = raw_occlusion if raw_occlusion in (0, 1, 2) else UNKNOWN_OCCLUSION
                frames[scan_number].append(
                    (name, (*box, _TRUNCATION.get(truncation, math.nan), occlusion, track))
                )
    return frames


def find_items(parent: ElementTree.Element, tag: str) -> list[ElementTree.Element]:
    """Return the items of the list `tag` of `parent`, after checking its <count>."""
    if (element := parent.find(tag)) is None:
        raise ValueError(f"expected a <{tag}> element")
    items = element.findall("item")
    # A missing pose would shift all later poses by one frame.
    if element.find("count") is not None and parse_elements(element, "count") != [len(items)]:
        raise ValueError(
            f"<{tag}> has {len(items)} items, but a <count> of {element.findtext('count')}; "
            "restore the items, or correct the count"
        )
    return items


def parse_elements(element: ElementTree.Element, *tags: str) -> list[float]:
    """Parse the finite number in each of the children `tags` of `element`."""
    values = []
    for tag in tags:
        text = element.findtext(tag)
        try:
            value = float(text or "")
        except ValueError:
            value = math.nan
        if not abs(value) < MAX_TEXT_VALUE:
            raise ValueError(f"expected a number in each <{tag}>, got {text and text[:80]!r}")
        values.append(value)
    return values
