import re
import subprocess
import sys
from pathlib import Path

import numpy as np

from tests.data.data_fixtures import encode_pcd, make_scan, to_records, write_file, write_las

PAGE = Path(__file__).parents[2] / "docs" / "formats.md"


def test_formats_page_examples(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    points, offset = make_scan(), np.array([456_789.0, 5_432_100.0, 115.0, 0])
    write_file(Path("SemanticKITTI/sequences/08/velodyne/000003.bin"), points)
    write_file(
        Path("SemanticKITTI/sequences/08/labels/000003.label"), np.full(len(points), 40, "<u4")
    )
    write_file(Path("scan.pcd"), encode_pcd(to_records(points), "binary"))
    for name in "sweep.bin", "sweeps/0.bin":
        write_file(Path(name), np.pad(points, ((0, 0), (0, 1))))
    write_las(Path("tile.laz"), points + offset)
    names = {}
    exec("".join(re.findall(r"```python\n(.*?)```", PAGE.read_text("utf-8"), re.DOTALL)), names)
    np.testing.assert_allclose(names["world"], (points + offset)[:, :3], rtol=0, atol=1e-3)


def test_limits_page_fuzzer_command():
    line = re.search(r"python (.*)# one input", PAGE.with_name("limits.md").read_text("utf-8"))[1]
    output = subprocess.check_output([sys.executable, *line.split()], cwd=PAGE.parents[1])
    assert b"1 inputs, 0 findings" in output
