"""Export of frames to annotation tools, and import of the labels that they return.

    batch = write_batch("cvat", "round-1", frames, class_names, prelabels)
    manifest = batch.to_json()  # read_return needs this; store it outside the batch directory

    returned = read_return("export.zip", [Batch.from_json(manifest)])
    unedited = untouched(returned)
    labels = {frame.id: frame.boxes for frame in returned if frame not in unedited}

`TOOLS[name].labels` is "boxes" or "points". Boxes are always in the coordinates of `frame.points`.
"""

from dal3d.data.labelling.class_names import ClassNames, UnknownClassError
from dal3d.data.labelling.export import Prelabels, write_batch
from dal3d.data.labelling.label_diff import are_boxes_close, untouched
from dal3d.data.labelling.label_import import read_return
from dal3d.data.labelling.manifest import Batch, ImportedLabels, ManifestEntry
from dal3d.data.labelling.tools import TOOLS, get_tool_class
from dal3d.data.labelling.tools.base import Labels, Tool

__all__ = [
    "TOOLS",
    "Batch",
    "ClassNames",
    "ImportedLabels",
    "Labels",
    "ManifestEntry",
    "Prelabels",
    "Tool",
    "UnknownClassError",
    "are_boxes_close",
    "get_tool_class",
    "read_return",
    "untouched",
    "write_batch",
]
