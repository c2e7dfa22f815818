"""Small synthetic data sets in the layouts of nuScenes, Argoverse 2 and the annotation tools."""

import io
import json
import math

import numpy as np
from PIL import Image

from tests.data.data_fixtures import make_scan, write_file

CAR_BOX = (12.0, -3.0, -0.9, 4.2, 1.8, 1.5, 0.6)
# A fixed point in nuScenes' global coordinates, which every synthetic sweep contains.
LANDMARK = (120.0, 60.0, 1.0)


def write_image(path, size=(8, 6)):
    content = io.BytesIO()
    Image.new("RGB", size).save(content, "PNG" if path.suffix == ".png" else "JPEG")
    return write_file(path, content.getvalue())


def count_points_in_boxes(frame):
    """Count the points of `frame` in each of its boxes, with their full rotations if known."""
    boxes, points, counts = frame.boxes, frame.points[:, :3].double().numpy(), []
    for index, box in enumerate(boxes.values.double().numpy()):
        cos, sin = math.cos(box[6]), math.sin(box[6])
        rotation = np.array([[cos, -sin, 0], [sin, cos, 0], [0, 0, 1]])
        if boxes.rotations is not None:
            rotation = boxes.rotations[index].numpy()
        counts.append(int((abs((points - box[:3]) @ rotation) <= box[3:6] / 2).all(axis=1).sum()))
    return counts


def make_cuboid(box, size_key):
    vectors = {"position": box[:3], size_key: box[3:6], "rotation": (0, 0, box[6])}
    return {key: dict(zip("xyz", vector, strict=True)) for key, vector in vectors.items()}


def make_nuscenes_tables():
    """Return the tables of two scenes, each with a sweep before each of its two keyframes.

    The vehicle heads along global y, 1 m per sweep from (100, 50). Its LiDAR is 2 m up.
    """
    identity, quarter_turn = [1, 0, 0, 0], [math.sqrt(0.5), 0, 0, math.sqrt(0.5)]
    sensors = {"LIDAR_TOP": "lidar", "RADAR_FRONT": "radar", "CAM_FRONT": "camera"}
    categories = "noise", "vehicle.car", "flat.terrain", "animal"
    tables = {
        "sensor": [{"token": n, "channel": n, "modality": m} for n, m in sensors.items()],
        "calibrated_sensor": [
            {"token": name, "sensor_token": name, "translation": [0, 0, 2], "rotation": identity}
            | {"camera_intrinsic": np.eye(3).tolist() if modality == "camera" else []}
            for name, modality in sensors.items()
        ],
        "category": [{"token": n, "name": n, "index": i} for i, n in enumerate(categories)],
        "instance": [{"token": "car", "category_token": "vehicle.car"}],
        "scene": [{"token": name, "name": name} for name in ("scene-0061", "scene-0103")],
        "sample_annotation": [
            {"sample_token": "scene-0061_1", "instance_token": "car", "size": [1.8, 4.2, 1.5]}
            | {"translation": LANDMARK, "rotation": identity}
        ],
        "sample": [],
        "sample_data": [],
        "ego_pose": [],
    }
    for scene in ("scene-0061", "scene-0103"):
        for step in range(4):
            sample, is_keyframe = f"{scene}_{step | 1}", step % 2 == 1
            if is_keyframe:
                tables["sample"].append({"token": sample, "scene_token": scene})
            pose = {"translation": [100, 50 + step, 0], "rotation": quarter_turn}
            tables["ego_pose"].append({"token": f"{scene}{step}"} | pose)
            for name, suffix in zip(sensors, (".pcd.bin", ".pcd", ".jpg"), strict=True):
                directory = "samples" if is_keyframe else "sweeps"
                tables["sample_data"].append(
                    {
                        "token": f"{scene}{name}{step}",
                        "sample_token": sample,
                        "ego_pose_token": f"{scene}{step}",
                        "calibrated_sensor_token": name,
                        "timestamp": 1_600_000_000_000_000 + 250_000 * step,
                        "is_key_frame": is_keyframe,
                        "filename": f"{directory}/{name}/{scene}_{step}{suffix}",
                        "prev": f"{scene}{name}{step - 1}" if step else "",
                    }
                )
    return tables


def write_nuscenes(root, tables=None, version="v1.0-mini"):
    """Write `tables` and their files. Of a scan's 10 points, 0 is `LANDMARK` and 1 the roof."""
    tables = tables or make_nuscenes_tables()
    for name, rows in tables.items():
        write_file(root / version / f"{name}.json", json.dumps(rows, indent=0))
    for row in make_nuscenes_tables()["sample_data"]:
        if row["filename"].endswith(".jpg"):
            write_image(root / row["filename"])
        else:
            points = np.pad(make_scan(10, intensity=255), ((0, 0), (0, 1)))
            points[:2, :3] = (10 - int(row["token"][-1]), -20, -1), (0.5, 0.5, -0.2)
            write_file(root / row["filename"], points)
    return root


def write_feather(path, **columns):
    import pyarrow
    from pyarrow import feather

    path.parent.mkdir(parents=True, exist_ok=True)
    feather.write_feather(pyarrow.table(columns), path)
    return path


def make_transform_columns(x_positions):
    zeros = [0.0] * len(x_positions)
    columns = dict.fromkeys(("ty_m", "tz_m", "qx", "qy", "qz"), zeros)
    return columns | {"tx_m": x_positions, "qw": [1.0] * len(zeros)}


def write_argoverse_log(directory):
    """Write sweeps at 1.0 s and 1.1 s, with their poses and one box in the first."""
    timestamps = [1_000_000_000, 1_100_000_000]
    for timestamp in timestamps:
        columns = dict(zip(("x", "y", "z", "intensity"), make_scan(9).T.astype("f2"), strict=True))
        write_feather(directory / f"sensors/lidar/{timestamp}.feather", **columns)
    poses = make_transform_columns([5.0, 6.0])
    write_feather(directory / "city_SE3_egovehicle.feather", timestamp_ns=timestamps, **poses)
    box = {"length_m": [4.0], "width_m": [2.0], "height_m": [1.5]} | make_transform_columns([9.0])
    labels = {"timestamp_ns": timestamps[:1], "category": ["BUS"], "track_uuid": ["a"]}
    write_feather(directory / "annotations.feather", **labels, **box)
    return directory
