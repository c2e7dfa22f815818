import numpy as np
import pytest

from dal3d.data import open_dataset, read_points
from tests.data.data_fixtures import make_scan, write_file


def resize_columns(points, column_count):
    """Pad `points` with ring, time and flag columns, and keep the first `column_count`."""
    index = np.arange(len(points))
    extra = np.stack([index % 32, index * 1e-6, 0 * index], axis=1)
    return np.hstack([points, extra])[:, :column_count].astype(np.float32)


def test_nuscenes_suffix_reads_five_columns(tmp_path):
    points = make_scan(400)
    path = write_file(tmp_path / "a.pcd.bin", resize_columns(points, 5))
    np.testing.assert_array_equal(read_points(path), points)


@pytest.mark.parametrize("column_count", [3, 5, 6, 7])
@pytest.mark.parametrize("count", [300, 1000, 100_000])
def test_other_column_count_requires_argument(tmp_path, column_count, count):
    points = make_scan(count)
    path = write_file(tmp_path / "a.bin", resize_columns(points, column_count))
    with pytest.raises(ValueError, match=rf"a\.bin.*columns={column_count}"):
        read_points(path)
    points[:, column_count:] = 0
    np.testing.assert_array_equal(read_points(path, columns=column_count), points)
    np.testing.assert_array_equal(open_dataset(tmp_path, columns=column_count)[0].points, points)


def make_extra_columns(count):
    """Return the column lists that follow x, y, z and intensity in common wide files."""
    rng, index = np.random.default_rng(0), np.arange(count)
    normals = rng.normal(size=(count, 3))
    normals /= np.linalg.norm(normals, axis=1, keepdims=True)
    colours, zeros = rng.integers(0, 256, (count, 3)), np.zeros(count)
    return [
        [rng.random(count) / 4, zeros + 1.55e15],
        [index % 64, zeros + 1.7e18],
        [index % 32, index / 20_000, rng.uniform(5, 70, count), rng.random(count)],
        [normals, rng.random(count) / 3],
        [colours, index % 7],
        [normals, colours],
        [normals, colours, index % 32, index * 1e-6],
        [normals, colours, index % 32, zeros, zeros, zeros + 1, index * 1e-6, index % 3],
    ]


def check_wide_files(points, directory):
    for extra_columns in make_extra_columns(len(points)):
        rows = np.column_stack([points, *extra_columns]).astype("<f4")
        path = write_file(directory / "a.bin", rows)
        with pytest.raises(ValueError, match=rf"pass columns={rows.shape[1]}$"):
            read_points(path)
        np.testing.assert_array_equal(read_points(path, columns=rows.shape[1]), points)


@pytest.mark.parametrize("count", [300, 2000])
def test_wide_file_suggests_its_column_count(tmp_path, count):
    check_wide_files(make_scan(count), tmp_path)


@pytest.mark.parametrize("name", ["kitti-untouched.bin", "binary-xyzi.pcd", "ouster-rellis.ply"])
def test_real_wide_file_suggests_its_column_count(sample_data, tmp_path, name):
    check_wide_files(read_points(sample_data / "formats" / name).numpy(), tmp_path)


@pytest.mark.parametrize("name", ["compressed-no-intensity.pcd", "nuscenes.pcd.bin"])
def test_real_three_column_scans_detected(sample_data, tmp_path, name):
    xyz = read_points(sample_data / "formats" / name).numpy()[:, :3]
    with pytest.raises(ValueError, match="columns=3"):
        read_points(write_file(tmp_path / "a.bin", xyz.copy()))


def make_room(count):
    """Return shuffled x, y, z on a floor and a ceiling, with equal means and spreads per axis."""
    rng = np.random.default_rng(0)
    return np.column_stack([rng.uniform(-4, 4, (count, 2)), rng.choice([-1.8, 1.8], count)])


@pytest.mark.parametrize("count", [480, 100_000])
@pytest.mark.parametrize("name", ["a.bin", "a.pcd.bin"])
def test_shuffled_xyz_cloud_requires_argument(tmp_path, name, count):
    with pytest.raises(ValueError, match="pass columns=3"):
        read_points(write_file(tmp_path / name, make_room(count).astype("<f4")))


@pytest.mark.parametrize("count", [480, 12_000])
@pytest.mark.parametrize("name", ["formats/compressed-no-intensity.pcd", "recordings/husky"])
def test_real_shuffled_scan_reveals_column_count(sample_data, tmp_path, name, count):
    path = sample_data / name
    points = open_dataset(path)[0].points if path.is_dir() else read_points(path)
    rows = np.random.default_rng(0).permutation(points.numpy())[:count]
    np.testing.assert_array_equal(read_points(write_file(tmp_path / "a.bin", rows)), rows)
    with pytest.raises(ValueError, match="pass columns=3"):
        read_points(write_file(tmp_path / "a.bin", rows[:, :3].copy()))


def test_real_interleaved_beams_and_returns_accepted(sample_data, tmp_path):
    for path in [*sample_data.glob("formats/*"), *sample_data.glob("astyx/points/*00.npy")]:
        points = read_points(path).numpy()
        second_returns = points * np.float32(1.5) * (np.arange(len(points)) % 11 == 0)[:, None]
        for rows in (points, np.stack([points, second_returns], axis=1).reshape(-1, 4)):
            assert len(read_points(write_file(tmp_path / "a.bin", rows))) == len(rows)


@pytest.mark.parametrize("column_count", [8, 12, 16])
@pytest.mark.parametrize("fourth_float", [0, 1])
def test_zero_padded_points_are_not_read_as_missing_returns(tmp_path, column_count, fourth_float):
    rows = np.zeros((2000, column_count), "<f4")
    rows[:, :3], rows[:, 3] = make_scan(2000)[:, :3], fourth_float
    with pytest.raises(ValueError, match=f"pass columns={column_count}$"):
        read_points(write_file(tmp_path / "a.bin", rows))


def test_nuscenes_suffix_rejects_four_columns(tmp_path):
    with pytest.raises(ValueError, match="columns=4"):
        read_points(write_file(tmp_path / "a.pcd.bin", make_scan(500)))


@pytest.mark.parametrize("shuffled", [False, True])
@pytest.mark.parametrize("count", [40, 400, 4000, 34_688])
def test_real_five_column_scans_detected(sample_data, tmp_path, shuffled, count):
    nuscenes = np.fromfile(sample_data / "formats/nuscenes.pcd.bin", "f4").reshape(-1, 5)
    others = [read_points(path).numpy() for path in sample_data.glob("formats/*.bin")]
    for rows in (nuscenes, *(np.pad(points, ((0, 0), (0, 1))) for points in others)):
        rows = rows[rows[:, 0] != 0]
        rows = np.random.default_rng(0).permutation(rows) if shuffled else rows
        with pytest.raises(ValueError, match="columns=5"):
            read_points(write_file(tmp_path / "a.bin", rows[:count].tobytes()))


def test_four_columns_accepted(tmp_path):
    rng = np.random.default_rng(0)
    for count in (*range(1, 120), 420, 5000):
        shape = (count, 4)
        degenerate = np.zeros(shape), np.full(shape, 0.1), np.arange(4 * count).reshape(shape)
        missing = np.where(rng.random((count, 1)) < 0.5, np.nan, make_scan(count))
        for points in (
            *degenerate,
            missing,
            rng.random(shape),
            rng.normal(size=shape),
            make_scan(count),
        ):
            points = points.astype(np.float32)
            np.testing.assert_array_equal(
                read_points(write_file(tmp_path / "a.bin", points)), points
            )


def test_real_object_crops_accepted(sample_data):
    sizes = [len(frame.points) for frame in open_dataset(sample_data / "kitti-objects-only")]
    assert (len(sizes), sizes.count(0)) == (3712, 9)


@pytest.mark.parametrize(
    "content",
    [
        make_scan().astype("f8"),
        make_scan().astype("f8") * 1.1,
        make_scan().astype(">f4"),
        b"not a scan file " * 8,
    ],
    ids=["widened", "float64", "big-endian", "text"],
)
def test_bin_rejects_other_dtypes(tmp_path, content):
    with pytest.raises(ValueError, match="float32"):
        read_points(write_file(tmp_path / "a.bin", content))


def test_columns_rejects_small_value(tmp_path):
    with pytest.raises(ValueError, match=r"columns.*got 0"):
        read_points(write_file(tmp_path / "a.bin", make_scan()), columns=0)


@pytest.mark.parametrize("start", [b"version https://git-lfs.github.com/spec/v1\n", b"\x93NUMPY"])
def test_bin_rejects_other_formats(tmp_path, start):
    with pytest.raises(ValueError, match="expected bare float32 values"):
        read_points(write_file(tmp_path / "a.bin", start.ljust(128)))
