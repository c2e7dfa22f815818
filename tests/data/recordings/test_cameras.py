import io

import numpy as np
import pytest
from PIL import Image

from dal3d.data import open_dataset
from tests.data.recordings.recording_fixtures import (
    Message,
    make_clouds,
    make_header,
    make_image,
    make_static_transform,
    write_recording,
)

COLOUR = (200, 100, 50)
RGB = np.full((4, 6, 3), COLOUR, np.uint8)
INTRINSICS = np.array([[10.0, 0, 3], [0, 11, 2], [0, 0, 1]])
PROJECTION = np.array([[8.0, 0, 3.5, -4], [0, 8, 2.5, 0], [0, 0, 1, 0]])


def read_cameras(directory, messages, name="a.mcap"):
    return open_dataset(write_recording(directory / name, [*make_clouds(3), *messages]))[2].cameras


def read_pixels(camera):
    return np.asarray(Image.open(io.BytesIO(camera.read_image())))


def make_calibration(**overrides):
    fields = {"header": make_header(-30, "optical"), "width": 6, "height": 4, "k": INTRINSICS}
    fields |= {"p": PROJECTION, "r": np.diag([-1, -1, 1]), "d": [0.1, 0.2, 0, 0, 0]}
    fields |= {"distortion_model": "plumb_bob"} | overrides
    return [
        Message("/front/camera_info", "sensor_msgs/msg/CameraInfo", -30, fields),
        make_static_transform("base_link", "lidar", z=2),
        make_static_transform("base_link", "optical", x=1, yaw=np.pi / 2),
    ]


@pytest.mark.parametrize("name", ["a.bag", "a.mcap"])
def test_camera_has_calibration(name, tmp_path):
    (camera,) = read_cameras(tmp_path, [make_image(0.2, RGB), *make_calibration()], name)
    assert (camera.name, camera.suffix, camera.size) == ("front_image_raw", ".png", (6, 4))
    assert (camera.distortion, camera.distortion_model) == ((0.1, 0.2, 0, 0, 0), "plumb_bob")
    np.testing.assert_array_equal(camera.intrinsics, INTRINSICS)
    np.testing.assert_allclose(
        camera.lidar_to_camera.numpy() @ [4, 0, 0, 1], [0, -3, 2, 1], atol=1e-9
    )


def test_rectified_image_uses_projection(tmp_path):
    image = make_image(0.2, RGB, topic="/front/image_rect_color")
    (camera,) = read_cameras(tmp_path, [image, *make_calibration()])
    assert camera.distortion == ()
    np.testing.assert_array_equal(camera.intrinsics, PROJECTION[:, :3])
    np.testing.assert_allclose(
        camera.lidar_to_camera.numpy() @ [4, 0, 0, 1], [0, 3, 2, 1], atol=1e-9
    )


@pytest.mark.parametrize("topic", ["image_rect", "image_raw"])
def test_second_stereo_camera_in_frame_of_first_is_offset_by_baseline(topic, tmp_path):
    first = make_calibration(p=PROJECTION * [1, 1, 1, 0], r=np.eye(3))[0]
    first.topic = "/left/camera_info"
    image = make_image(0.2, RGB, topic=f"/front/{topic}")
    (camera,) = read_cameras(tmp_path, [image, first, *make_calibration()])
    # The baseline is 4 / 8 m, and this camera's rectification is a half turn.
    expected = [-0.5, -3, 2, 1] if topic == "image_rect" else [0.5, 3, 2, 1]
    np.testing.assert_allclose(camera.lidar_to_camera.numpy() @ [4, 0, 0, 1], expected, atol=1e-9)


def test_body_frame_is_converted_to_optical_axes(tmp_path):
    mounting = make_static_transform("lidar", "camera_link", x=1)
    (camera,) = read_cameras(tmp_path, [make_image(0.2, RGB, frame="camera_link"), mounting])
    np.testing.assert_allclose(camera.lidar_to_camera.numpy() @ [5, 2, 1, 1], [-2, -1, 4, 1])


def test_fisheye_with_zero_coefficients_keeps_model(tmp_path):
    calibration = make_calibration(d=[0, 0, 0, 0], distortion_model="equidistant")
    image = make_image(0.2, RGB, topic="/front/image_corrected")
    (camera,) = read_cameras(tmp_path, [image, *calibration])
    assert (camera.distortion, camera.distortion_model) == ((0, 0, 0, 0), "equidistant")


def test_binned_image_scales_intrinsics(tmp_path):
    (camera,) = read_cameras(
        tmp_path, [make_image(0.2, RGB), *make_calibration(width=12, height=8)]
    )
    np.testing.assert_array_equal(camera.intrinsics, INTRINSICS * [[0.5], [0.5], [1]])


def test_uncalibrated_camera_has_no_intrinsics(tmp_path):
    (camera,) = read_cameras(tmp_path, [make_image(0.2, RGB), make_calibration(k=None)[0]])
    assert camera.intrinsics is camera.lidar_to_camera is None


def test_image_is_nearest_by_stamp(tmp_path):
    images = [make_image(index / 30, RGB * 0 + index) for index in range(30)]
    for image in images:
        image.time += 0.15
    assert read_pixels(read_cameras(tmp_path, images)[0])[0, 0, 0] == 6


def test_compressed_image_is_preferred_and_unchanged(tmp_path):
    Image.fromarray(RGB).save(jpeg := io.BytesIO(), "JPEG")
    fields = {"header": make_header(0.2, "optical"), "data": list(jpeg.getvalue())}
    topic, message_type = "/front/image_raw/compressed", "sensor_msgs/msg/CompressedImage"
    messages = [make_image(0.2, RGB), Message(topic, message_type, 0.2, fields)]
    (camera,) = read_cameras(tmp_path, [*messages, *make_calibration()])
    assert (camera.suffix, camera.size, camera.read_image()) == (".jpg", (6, 4), jpeg.getvalue())
    np.testing.assert_array_equal(camera.intrinsics, INTRINSICS)


@pytest.mark.parametrize(
    ("encoding", "pixels"),
    [
        ("bgr8", RGB[..., ::-1].copy()),
        ("rgba8", np.pad(RGB, ((0, 0), (0, 0), (0, 1)))),
        ("bayer_rggb8", np.tile(np.uint8([[200, 100], [100, 50]]), (2, 3))),
        ("bayer_gbrg16", np.tile(np.uint16([[100, 50], [200, 100]]), (2, 3)) << 8),
        ("yuv422", np.tile(np.uint8([[86, 124], [182, 124]]), (4, 3, 1))),
        ("yuyv", np.tile(np.uint8([[124, 86], [124, 182]]), (4, 3, 1))),
    ],
)
def test_raw_encoding_gives_same_colour(encoding, pixels, tmp_path):
    (camera,) = read_cameras(tmp_path, [make_image(0.2, pixels, encoding)])
    np.testing.assert_allclose(read_pixels(camera).astype(int), RGB, atol=1)


def test_depth_panoramas_and_old_images_are_no_cameras(tmp_path):
    images = [
        make_image(0.2, np.ones((4, 6), np.float32), "32FC1", "/stereo/image"),
        make_image(0.2, np.ones((4, 6), np.uint16), "mono16", "/ouster/signal_image"),
        make_image(-2, RGB),
    ]
    assert read_cameras(tmp_path, images) == ()
