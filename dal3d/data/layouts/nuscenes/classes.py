"""The classes of nuScenes' detection and segmentation benchmarks."""

from collections.abc import Mapping

from dal3d.data.label_files.label_map import LabelMap

# Each benchmark class, in the order of the benchmark's indices, with its categories.
_BOX_CATEGORIES = {
    "barrier": ("movable_object.barrier",),
    "bicycle": ("vehicle.bicycle",),
    "bus": ("vehicle.bus.bendy", "vehicle.bus.rigid"),
    "car": ("vehicle.car",),
    "construction_vehicle": ("vehicle.construction",),
    "motorcycle": ("vehicle.motorcycle",),
    "pedestrian": tuple(
        f"human.pedestrian.{kind}"
        for kind in ("adult", "child", "construction_worker", "police_officer")
    ),
    "traffic_cone": ("movable_object.trafficcone",),
    "trailer": ("vehicle.trailer",),
    "truck": ("vehicle.truck",),
}
_POINT_CATEGORIES = _BOX_CATEGORIES | {
    "driveable_surface": ("flat.driveable_surface",),
    "other_flat": ("flat.other",),
    "sidewalk": ("flat.sidewalk",),
    "terrain": ("flat.terrain",),
    "manmade": ("static.manmade",),
    "vegetation": ("static.vegetation",),
}
_CLASS_BY_CATEGORY = {
    category: name for name, categories in _POINT_CATEGORIES.items() for category in categories
}


def get_class_name(category: str) -> str:
    """Return the benchmark class of `category`; one that the benchmarks omit keeps its name."""
    return _CLASS_BY_CATEGORY.get(category, category)


def build_label_map(categories: Mapping[int, str]) -> LabelMap:
    """Group the lidarseg `categories`, names by index, into the segmentation benchmark's classes.

    Where none has a published name, each is a class of its own, and index 0 is ignored.
    """
    is_custom = _CLASS_BY_CATEGORY.keys().isdisjoint(categories.values())
    groups = dict.fromkeys(
        ("ignored", *(() if is_custom else _POINT_CATEGORIES)), tuple[int, ...]()
    )
    for index, category in sorted(categories.items()):
        name = category if is_custom and index else _CLASS_BY_CATEGORY.get(category, "ignored")
        groups[name] = (*groups.get(name, ()), index)
    return LabelMap.from_dict(groups)
