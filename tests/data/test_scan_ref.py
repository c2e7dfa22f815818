import shutil

import numpy as np

from dal3d.data import open_dataset
from tests.data.data_fixtures import write_file


def test_fingerprint_covers_whole_file_and_follows_links(tmp_path):
    points = np.random.default_rng(0).uniform(1, 20, (10_000, 4)).astype(np.float32)
    write_file(tmp_path / "a.bin", points)
    shutil.copy(tmp_path / "a.bin", tmp_path / "b.bin")
    (tmp_path / "c.bin").symlink_to("a.bin")
    write_file(tmp_path / "d.bin", np.vstack([points[:-1], points[:1]]))
    references = [frame.scan_ref for frame in open_dataset(tmp_path)]
    original, copy, link, changed = (each.compute_fingerprint() for each in references)
    assert original == copy == link != changed
    assert str(references[0]) == str(tmp_path / "a.bin")
