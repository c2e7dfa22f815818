import multiprocessing
import os
import pickle
import shutil
import sqlite3
import tracemalloc
import warnings
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from unittest.mock import Mock

import numpy as np
import pytest
import torch
from mcap.reader import make_reader

from dal3d import score_pool
from dal3d.data import open_dataset
from dal3d.data.recordings.storage import compression, parser, sqlite_file
from tests.data.recordings.recording_fixtures import (
    START,
    WRITERS,
    compute_expected_pose,
    make_clouds,
    make_drive,
    make_points,
    write_bag,
    write_recording,
)
from tests.kills import Fork


@pytest.fixture
def decompressed_chunks(monkeypatch):
    """The list of the stored bytes of each chunk that has been decompressed."""
    chunks = []

    def decompress(data, *arguments):
        chunks.append(bytes(data))
        return compression.decompress(data, *arguments)

    monkeypatch.setattr(parser, "decompress", decompress)
    return chunks


def assert_clouds_match(frames, count):
    assert len(frames) == count
    for index, frame in enumerate(frames):
        np.testing.assert_array_equal(frame.points, make_points(index))


@pytest.mark.parametrize("name", WRITERS)
def test_container_gives_scans_times_and_poses(name, tmp_path):
    frames = open_dataset(write_recording(tmp_path / name, make_drive(6)))
    assert_clouds_match(frames, 6)
    for index, frame in enumerate(frames):
        assert frame.time == pytest.approx(START + index / 10, abs=1e-6)
        np.testing.assert_allclose(frame.pose, compute_expected_pose(index / 10), atol=1e-6)


def test_frames_follow_log_time_when_written_out_of_order(tmp_path):
    assert_clouds_match(open_dataset(write_bag(tmp_path / "a.bag", make_clouds(9)[::-1])), 9)


@pytest.mark.parametrize("name", ["lz4.bag", "zstd.mcap"])
def test_open_decompresses_one_chunk_per_tree(name, tmp_path, decompressed_chunks):
    for directory in "abc":
        write_recording(tmp_path / directory / name, make_clouds(30))
    assert len(open_dataset(tmp_path).ids) == 90
    assert len(decompressed_chunks) == 1  # The field names of one cloud rule out radar.
    assert len(open_dataset(tmp_path, topic="/points").ids) == 90
    assert len(decompressed_chunks) == 1


@pytest.mark.parametrize("suffix", ["bag", "mcap"])
def test_sequential_read_decompresses_chunks_once(
    suffix, tmp_path, decompressed_chunks, monkeypatch
):
    monkeypatch.setattr(compression.CHUNK_CACHE, "max_bytes", 40_000)  # A quarter of the file.
    for part in range(4):
        write_recording(
            tmp_path / f"run_{part}.{suffix}",
            make_drive(25, start_index=25 * part),
            compression="LZ4",
        )
    for frame in open_dataset(tmp_path):
        assert None not in (frame.scan, frame.time, frame.pose)
    assert len(decompressed_chunks) == len(set(decompressed_chunks)) > 50


def test_scoring_decompresses_chunks_once(tmp_path, decompressed_chunks, monkeypatch):
    monkeypatch.setattr(compression.CHUNK_CACHE, "max_bytes", 40_000)
    frames = open_dataset(write_recording(tmp_path / "a.mcap", make_drive(100)))
    model = torch.nn.Sequential(torch.nn.Linear(4, 8), torch.nn.Dropout(), torch.nn.Linear(8, 3))
    scores = score_pool(model, frames, call=lambda model, scans: model(torch.stack(scans)).mT)
    assert len(decompressed_chunks) == len(set(decompressed_chunks)) > 50
    np.testing.assert_allclose(scores.poses[99], compute_expected_pose(9.9), atol=1e-6)


def test_threads_decompress_chunks_once(tmp_path, decompressed_chunks):
    frames = open_dataset(write_recording(tmp_path / "a.mcap", make_clouds(40), chunk_size=8000))
    with ThreadPoolExecutor(8) as executor:
        scans = list(executor.map(lambda frame: frame.points, frames))
    np.testing.assert_array_equal(scans, [make_points(index) for index in range(40)])
    assert len(decompressed_chunks) == len(set(decompressed_chunks))


def test_sqlite_threads_reuse_connections(tmp_path, monkeypatch):
    path = write_recording(tmp_path / "sqlite", make_drive(20))
    os.utime(next(path.glob("*.db3")), (0, 0))  # A file that was just modified is not cached.
    frames = open_dataset(path)
    monkeypatch.setattr(sqlite_file, "_Connection", connect := Mock(wraps=sqlite_file._Connection))
    with ThreadPoolExecutor(4) as executor:
        poses = list(executor.map(lambda frame: frame.pose.numpy(), frames))
    np.testing.assert_allclose(poses, [compute_expected_pose(i / 10) for i in range(20)], atol=1e-3)
    assert 1 <= connect.call_count <= 4


def test_decompressed_copy_of_killed_process_is_removed(tmp_path, monkeypatch):
    path = write_recording(tmp_path / "mcap_file", make_clouds(2))
    (temporary_directory := tmp_path / "tmp").mkdir()
    monkeypatch.setattr("tempfile.tempdir", str(temporary_directory))
    assert Fork(lambda: len(open_dataset(path))).status() == 2  # It runs no exit handlers.
    stale_copies = list(temporary_directory.iterdir())
    assert_clouds_match(open_dataset(path), 2)
    assert stale_copies
    assert not any(copy.exists() for copy in stale_copies)


def test_memory_does_not_grow_with_recording(tmp_path, monkeypatch):
    monkeypatch.setattr(compression.CHUNK_CACHE, "max_bytes", 1 << 20)
    path = write_recording(tmp_path / "a.mcap", make_clouds(100, point_count=10_000))  # 16 MB
    frames = open_dataset(path)
    tracemalloc.start()
    point_count = sum(len(frame.points) for frame in frames)
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert point_count == 1_000_000
    assert peak_bytes < 3 << 20


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
@pytest.mark.parametrize("name", ["zstd.mcap", "sqlite_file"])
def test_frames_survive_pickle_and_fork(name, tmp_path):
    frames = open_dataset(write_recording(tmp_path / name, make_drive(4)))
    assert list(pickle.loads(pickle.dumps(frames))) == list(frames)
    child = multiprocessing.get_context("fork").Process(
        target=assert_clouds_match, args=(frames, 4)
    )
    with compression.CHUNK_CACHE._lock:
        child.start()
    child.join(30)
    assert child.exitcode == 0
    assert_clouds_match(frames, 4)


@pytest.mark.parametrize(
    "name", ["plain.bag", "lz4.bag", "bz2.bag", "zstd.mcap", "plain.mcap", "unchunked.mcap"]
)
def test_truncated_file_gives_complete_messages(name, tmp_path):
    content = write_recording(tmp_path / name, make_clouds(8)).read_bytes()
    counts = []
    for size in [*range(0, len(content), 331), len(content) - 1]:
        (path := tmp_path / f"{size}-{name}").write_bytes(content[:size])
        with warnings.catch_warnings(record=True, action="always") as caught:
            try:
                frames = open_dataset(path)
            except ValueError as error:
                frames, caught = [], [error]
        assert len(frames) == 8 or "is truncated" in str(caught[0])
        assert_clouds_match(frames, len(frames))
        counts.append(len(frames))
        if "plain" in name or "unchunked" in name:
            ends = [content.index(make_points(i).tobytes()) + 801 for i in range(8)]
            assert len(frames) == sum(end <= size for end in ends)
    assert counts == sorted(counts)
    assert (counts[0], counts[-1]) == (0, 8)


def test_active_bag_gives_messages_of_its_open_chunk(tmp_path):
    content = bytearray(
        write_bag(tmp_path / "a.bag", make_clouds(3), chunk_size=10**6).read_bytes()
    )
    # Until `rosbag record` closes them, the index position and the chunk's sizes are 0.
    position = content.index(b"index_pos=") + 10
    content[position : position + 8] = bytes(8)
    position = content.index(b"size=") + 5
    content[position : position + 8] = bytes(8)
    path = tmp_path / "a.bag.active"
    path.write_bytes(content[: content.index(make_points(2).tobytes()) + 400])
    with pytest.warns(UserWarning, match="truncated; using its 2 complete"):
        assert_clouds_match(open_dataset(path), 2)


def test_truncated_database_is_rejected(tmp_path):
    (path,) = write_recording(tmp_path / "sqlite", make_clouds(40)).glob("*.db3")
    path.write_bytes(path.read_bytes()[:-9000])
    with pytest.raises(ValueError, match=r"sqlite\.db3: .* if it is truncated"):
        open_dataset(path)


def test_database_journal_is_read(tmp_path):
    (path,) = write_recording(tmp_path / "sqlite", make_clouds(1)).glob("*.db3")
    with closing(sqlite3.connect(path, isolation_level=None)) as connection:
        connection.execute("PRAGMA journal_mode=WAL")
        connection.execute("INSERT INTO messages SELECT 9, topic_id, timestamp, data FROM messages")
        shutil.copytree(path.parent, tmp_path / "interrupted")
    assert len(open_dataset(tmp_path / "interrupted")) == len(open_dataset(path)) == 2
    assert {file.name for file in path.parent.iterdir()} == {"metadata.yaml", path.name}


def test_corrupt_chunk_is_rejected_by_crc(tmp_path):
    path = write_recording(tmp_path / "lz4.mcap", make_clouds(9))
    content = bytearray(path.read_bytes())
    content[content.index(make_points(8).tobytes()[100:120])] ^= 1
    path.write_bytes(content)
    with pytest.raises(ValueError, match=r"lz4\.mcap, /points message 8: .*corrupt"):
        open_dataset(path)[8].points  # noqa: B018


def test_oversized_chunk_is_rejected(tmp_path):
    path = write_recording(tmp_path / "a.mcap", make_clouds(2))
    with path.open("r+b") as file:
        file.seek(make_reader(file).get_summary().chunk_indexes[0].chunk_start_offset + 25)
        file.write((1 << 40).to_bytes(8, "little"))
    with pytest.raises(ValueError, match="chunk may have up to 1 GiB"):
        open_dataset(path)


@pytest.mark.parametrize("name", ["a.bag", "a.mcap", "a.db3", "a.mcap.zstd"])
def test_other_content_is_rejected(name, tmp_path):
    (tmp_path / name).write_text("version https://git-lfs.github.com/spec/v1\n" * 9)
    with pytest.raises(ValueError, match=f"{name}: (expected|its zstd)"):
        open_dataset(tmp_path)


def test_encrypted_bag_is_rejected(tmp_path):
    path = write_bag(tmp_path / "a.bag", make_clouds(1))
    field = b"encryptor=rosbag/AesCbcEncryptor"
    path.write_bytes(path.read_bytes().replace(b" " * len(field), field, 1))
    with pytest.raises(ValueError, match=r"a\.bag: is encrypted"):
        open_dataset(path)


def test_replaced_file_is_read_again(tmp_path):
    frames = open_dataset(path := write_recording(tmp_path / "a.mcap", make_clouds(5)))
    assert_clouds_match(frames, 5)
    write_recording(path, make_clouds(2, start_index=7))
    np.testing.assert_array_equal(frames[0].points, make_points(7))
    with pytest.raises(ValueError, match="has changed since it was opened"):
        frames[4].points  # noqa: B018
