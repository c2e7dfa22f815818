"""The registry of annotation tools. A tool is one module here and one line of `TOOLS`."""

from dal3d.data.labelling.tools.base import Tool
from dal3d.data.labelling.tools.cvat import CvatTool
from dal3d.data.labelling.tools.kitti import KittiTool
from dal3d.data.labelling.tools.semantic_kitti import SemanticKittiTool
from dal3d.data.labelling.tools.sustechpoints import SustechPointsTool

TOOLS: dict[str, type[Tool]] = {
    "cvat": CvatTool,
    "sustechpoints": SustechPointsTool,
    "kitti": KittiTool,
    "semantic-kitti": SemanticKittiTool,
}


def get_tool_class(name: str) -> type[Tool]:
    """Look up `name` in `TOOLS`, or raise a ValueError that lists the choices."""
    if name not in TOOLS:
        raise ValueError(f"tool must be one of {', '.join(TOOLS)}, got {name!r}")
    return TOOLS[name]


def validate_region_support(name: str) -> None:
    """Raise a ValueError unless the tool `name` can be sent regions of a scan."""
    if not get_tool_class(name).supports_regions:
        choices = " or ".join(key for key, tool in TOOLS.items() if tool.supports_regions)
        raise ValueError(
            f"the tool {name} labels {TOOLS[name].labels} in whole frames, and cannot take "
            f"regions; regions require the tool {choices}"
        )
