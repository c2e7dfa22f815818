"""Synthetic frames of boxes and images, in the KITTI object and Fashion-MNIST layouts."""

import os
import struct

import numpy as np

from tests.data.data_fixtures import CALIBRATION, write_file

SIZES = {"Car": (4.0, 1.8, 1.5), "Pedestrian": (0.6, 0.6, 1.8), "Truck": (8.0, 2.5, 3.0)}


def write_objects(root, frame_count, seed=0):
    """Write `frame_count` frames. Frame n has n % 4 objects, scanned on their near faces."""
    rng = np.random.default_rng(seed)
    for frame_index in range(frame_count):
        points, lines = [np.zeros((0, 4))], []
        for object_index in range(frame_index % 4):
            name = rng.choice(list(SIZES))
            (length, width, height), near = SIZES[name], rng.uniform(25, 45)
            y = (object_index - 1) * near / 4
            low, high = (near, y - width / 2, -1.7, 0), (near, y + width / 2, height - 1.7, 1)
            points.append(rng.uniform(low, high, (200, 4)))
            scale = 700 / (near - 1)
            box = np.array([-high[1], -high[2], -low[1], -low[2]]) * scale + [600, 180, 600, 180]
            fields = [0, 0, 0, *box, height, width, length, -y, 1.7, near - 1 + length / 2, -1.57]
            lines.append(f"{name} {' '.join(f'{value:.2f}' for value in fields)}\n")
        for directory, suffix, content in (
            ("velodyne", "bin", np.concatenate(points).astype(np.float32).tobytes()),
            ("label_2", "txt", "".join(lines)),
            ("calib", "txt", CALIBRATION),
        ):
            # A recently modified file is not cached.
            os.utime(
                write_file(root / directory / f"{frame_index:06}.{suffix}", content), (1e9, 1e9)
            )
    return root


def format_result_line(box):
    """Format the image `box` as a 2D detector does, with placeholders for the 3D fields."""
    return f"Car -1 -1 -10 {' '.join(map(str, box))} -1 -1 -1 -1000 -1000 -1000 -10 0.9\n"


def write_images(root, count):
    """Write `count` noisy images per split. Class c has a bright band from row 8 * c."""
    rng = np.random.default_rng(0)
    for split in ("train", "t10k"):
        labels = (np.arange(count) % 3).astype(np.uint8)
        images = rng.integers(100, size=(count, 28, 28), dtype=np.uint8)
        images[np.arange(28) // 8 == labels[:, None]] += 150
        header = struct.pack(">4I", 0x803, count, 28, 28)
        write_file(root / f"{split}-images-idx3-ubyte", header + images.tobytes())
        write_file(
            root / f"{split}-labels-idx1-ubyte", struct.pack(">2I", 0x801, count) + bytes(labels)
        )
    return root
