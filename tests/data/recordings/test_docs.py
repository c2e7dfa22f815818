import re
import shlex
from pathlib import Path

from dal3d.cli import main

PAGE = Path(__file__).parents[3] / "docs" / "recordings.md"


def read_code(language):
    return "".join(re.findall(rf"```{language}\n(.*?)```", PAGE.read_text("utf-8"), re.DOTALL))


def test_recordings_page_examples_run(tmp_path, monkeypatch, sample_data):
    monkeypatch.chdir(tmp_path)
    Path("bags").mkdir()
    for name in "husky", "livox", "velodyne-camera":
        Path("bags", name).symlink_to(sample_data / "recordings" / name)
    for line in read_code("sh").splitlines():
        assert main(shlex.split(line)[1:]) == 0, line
    first, second = (Path(name, "ids.txt").read_text().split() for name in ("picks", "more-picks"))
    assert len({*first, *second}) == 40
    assert len(list(Path("roads").rglob("*.pcd"))) >= 20
    exec(read_code("python"), namespace := {})
    assert namespace["frame"].pose.shape == (4, 4)
