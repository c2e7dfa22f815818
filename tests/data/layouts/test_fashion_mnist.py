import gzip
import struct
from collections import Counter
from pathlib import Path

import numpy as np
import pytest

from dal3d.data import open_dataset
from tests.data.data_fixtures import write_file

IMAGES = np.arange(24, dtype=np.uint8).reshape(3, 2, 4)
DEBIAN_COPY = Path("/usr/share/datasets/fashion-mnist")


def encode_idx(values, shape=None):
    values = np.asarray(values, np.uint8)
    header = struct.pack(f">{values.ndim + 1}I", 0x800 + values.ndim, *(shape or values.shape))
    return header + values.tobytes()


@pytest.fixture
def directory(tmp_path):
    write_file(tmp_path / "train-images-idx3-ubyte", encode_idx(IMAGES))
    write_file(tmp_path / "train-images-idx3-ubyte.gz", gzip.compress(encode_idx(IMAGES)))
    write_file(tmp_path / "train-labels-idx1-ubyte.gz", gzip.compress(encode_idx([9, 0, 1])))
    write_file(tmp_path / "t10k-images-idx3-ubyte.gz", gzip.compress(encode_idx(IMAGES[2:])))
    return tmp_path


def test_fashion_mnist_reads_images_and_labels(directory):
    frames = open_dataset(directory)
    assert frames.ids == ["train/00000", "train/00001", "train/00002", "test/00000"]
    assert [frame.label for frame in frames] == [9, 0, 1, None]
    assert [frame.labelled for frame in frames] == [True, True, True, False]
    assert frames.class_names[9] == "Ankle boot"
    frames[1].image.zero_()
    np.testing.assert_array_equal(frames[1].image, IMAGES[1:2])
    np.testing.assert_array_equal(open_dataset(directory, split="test")[0].image, IMAGES[2:])
    with pytest.raises(ValueError, match="an image, not a scan"):
        _ = frames[0].points


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("train-images-idx3-ubyte", encode_idx(IMAGES)[:-1], "truncated"),
        ("train-images-idx3-ubyte", encode_idx(IMAGES, (10**9, 28, 28)), "limits"),
        ("train-images-idx3-ubyte", b"<html>not found</html>", "signature"),
        ("train-labels-idx1-ubyte.gz", gzip.compress(encode_idx([9, 0, 1]))[:-9], "truncated"),
        ("train-labels-idx1-ubyte", encode_idx([9, 0]), "3 labels"),
        ("train-labels-idx1-ubyte", encode_idx([9, 0, 10]), "0 to 9"),
    ],
    ids=["short", "huge", "html", "short archive", "few labels", "unknown class"],
)
def test_fashion_mnist_rejects_invalid_file(directory, name, content, message):
    write_file(directory / name, content)
    with pytest.raises(ValueError, match=f"{name}.*{message}"):
        [(frame.image, frame.label) for frame in open_dataset(directory)]


@pytest.mark.skipif(not DEBIAN_COPY.exists(), reason="needs Debian's dataset-fashion-mnist")
def test_fashion_mnist_real_files():
    assert len(open_dataset(DEBIAN_COPY)) == 70_000
    test = open_dataset(DEBIAN_COPY, split="test")
    assert Counter(frame.label for frame in test) == dict.fromkeys(range(10), 1000)
    assert test[-1].image.shape == (1, 28, 28)
