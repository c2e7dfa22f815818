"""The simulator against writing its output alone."""

import shutil
from functools import partial

import pytest

from benchmarks.timing import Method
from dal3d.data import simulate


@pytest.mark.parametrize("layout", ["semantic-kitti", "kitti-object"])
def test_simulate(compare, tmp_path, layout):
    directory = tmp_path / "drives"
    run = partial(simulate, directory, drives=2, frames=20, layout=layout)
    scan_count = len(run())
    files = {path: path.read_bytes() for path in directory.rglob("*") if path.is_file()}

    def write_files(_):
        for path, content in files.items():
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(content)

    remove = partial(shutil.rmtree, directory)
    methods = {
        "dal3d": Method(lambda _: run(), scan_count, remove),
        "writing alone": Method(write_files, scan_count, remove),
    }
    compare(f"simulate a scan, {layout}", methods, warm_up=False)
