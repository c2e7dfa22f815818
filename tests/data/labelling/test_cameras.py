"""An object's simulated image is a dot, which each tool's calibration must project onto."""

import io
import json
import math
from dataclasses import dataclass, replace

import numpy as np
import pytest
import torch
from PIL import Image, ImageDraw

from dal3d.data import Frame, read_calibration
from dal3d.data.camera import Camera
from dal3d.data.labelling import write_batch
from dal3d.data.labelling.camera_images import encode_image
from tests.data.labelling.batch_fixtures import BOX_TOOLS, CLASSES, POINT_CLASSES, create_frames

CENTRE = np.array([10.0, -5.0, -2.0, 1.0])


@dataclass(frozen=True)
class CameraFrame(Frame):
    camera: Camera | None = None

    @property
    def cameras(self):
        return (self.camera,)


def create_camera_frames(directory, cameras):
    frames = create_frames(directory, len(cameras))
    return [
        CameraFrame(frame.id, frame.drive, frame.path, camera=camera)
        for frame, camera in zip(frames, cameras, strict=True)
    ]


def make_camera(yaw=0.0, offset=0.0, focal_length=200.0, distortion=(), model=""):
    cos, sin = math.cos(yaw), math.sin(yaw)
    extrinsics = np.array([[sin, -cos, 0, offset], [0, 0, -1, 0], [cos, sin, 0, 0], [0, 0, 0, 1]])
    intrinsics = np.array([[focal_length, 0, 160], [0, focal_length, 120], [0, 0, 1]])
    x, y, z, _ = extrinsics @ CENTRE
    x, y = x / z, y / z
    r2 = x * x + y * y
    if model == "equidistant":
        angle = math.atan(math.sqrt(r2))
        x, y = np.array([x, y]) * angle * (1 + distortion[0] * angle**2) / math.sqrt(r2)
    elif distortion:
        k1, k2, p1, p2 = distortion
        radial = 1 + k1 * r2 + k2 * r2 * r2
        x, y = (
            x * radial + 2 * p1 * x * y + p2 * (r2 + 2 * x * x),
            y * radial + p1 * (r2 + 2 * y * y) + 2 * p2 * x * y,
        )
    u, v, _ = np.round(intrinsics @ [x, y, 1])
    image = Image.new("RGB", (320, 240))
    ImageDraw.Draw(image).rectangle([u - 2, v - 2, u + 2, v + 2], "white")
    image.save(buffer := io.BytesIO(), "PNG")
    return Camera(
        name="front",
        read_image=buffer.getvalue,
        suffix=".png",
        size=image.size,
        intrinsics=torch.from_numpy(intrinsics),
        lidar_to_camera=torch.from_numpy(extrinsics),
        distortion=distortion,
        distortion_model=model,
    )


def read_projection(tool, root, name):
    """Return the image of frame `name` under `root`, and the [3, 4] matrix that `tool` uses."""
    if tool == "kitti":
        calibration = read_calibration(root / "calib" / f"{name}.txt")
        matrix = calibration.camera_to_image @ calibration.lidar_to_camera
        return root / "image_2" / f"{name}.png", matrix.numpy()
    if tool == "cvat":
        path = root / "ds0" / "related_images" / f"{name}_pcd" / "front.png"
        content = json.loads(path.with_name("front.png.json").read_text())["meta"]["sensorsData"]
        intrinsics, extrinsics = content["intrinsicMatrix"], content["extrinsicMatrix"]
    else:
        (path,) = root.glob(f"camera/*/{name}.jpg")
        content = json.loads((root / "calib" / "camera" / f"{path.parent.name}.json").read_text())
        intrinsics, extrinsics = content["intrinsic"], content["extrinsic"][:12]
    return path, np.reshape(intrinsics, (3, 3)) @ np.reshape(extrinsics, (3, 4))


@pytest.mark.parametrize("tool", BOX_TOOLS)
def test_exported_calibration_projects_onto_object(tool, tmp_path):
    cameras = [
        make_camera(),
        make_camera(yaw=0.04, offset=0.01, focal_length=180.0),
        make_camera(offset=0.5),
        make_camera(distortion=(-0.3, 0.1, 0.02, -0.03), model="plumb_bob"),
        make_camera(distortion=(-0.1, 0, 0, 0), model="equidistant"),
    ]
    frames = create_camera_frames(tmp_path / "scans", cameras)
    for entry in write_batch(tool, tmp_path / "out", frames, CLASSES).frames:
        path, matrix = read_projection(tool, tmp_path / "out", entry.name)
        rows, columns = np.nonzero(np.array(Image.open(path).convert("L")) > 128)
        u, v, depth = matrix @ CENTRE
        assert [columns.mean(), rows.mean()] == pytest.approx([u / depth, v / depth], abs=1.2)
    if tool == "sustechpoints":
        assert sorted(path.name for path in tmp_path.glob("out/camera/*")) == ["front", "front-2"]


@pytest.mark.parametrize("tool", ["cvat", "sustechpoints", "semantic-kitti"])
def test_uncalibrated_image_is_exported_without_calibration(tool, tmp_path):
    camera = replace(make_camera(), intrinsics=None, lidar_to_camera=None)
    frames = create_camera_frames(tmp_path / "scans", [camera])
    write_batch(tool, tmp_path / "out", frames, POINT_CLASSES)
    paths = list((tmp_path / "out").rglob("*.*"))
    (image_path,) = (path for path in paths if path.suffix in (".png", ".jpg"))
    assert Image.open(image_path).size == camera.size
    assert not any("intrinsic" in path.read_text() for path in paths if path.suffix == ".json")


def test_encode_image_scales_16_bit_values():
    Image.fromarray(np.array([[0, 2000, 4000]], np.uint16)).save(buffer := io.BytesIO(), "PNG")
    camera = Camera(name="mono", read_image=buffer.getvalue, suffix=".png", size=(3, 1))
    image = Image.open(io.BytesIO(encode_image(camera, ".jpg")))
    assert np.array(image)[0, :, 0].tolist() == pytest.approx([0, 127, 255], abs=6)


def test_encode_image_rejects_unknown_distortion_model():
    camera = replace(make_camera(), distortion=(0.9,), distortion_model="fov")
    with pytest.raises(ValueError, match=r"cannot undistort camera 'front'.*'fov'"):
        encode_image(camera, ".png")
