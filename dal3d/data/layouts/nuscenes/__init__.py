"""nuScenes: the keyframes of `LIDAR_TOP`, by scene."""

from dal3d.data.layouts.nuscenes.listing import NuScenes, NuScenesScans

__all__ = ["NuScenes", "NuScenesScans"]
