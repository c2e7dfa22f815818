import re
from pathlib import Path

from dal3d import learners
from dal3d.data import open_dataset
from tests.learners.objects import write_objects
from tests.learners.scenes import TINY, write_drive

PAGE = Path(__file__).parents[2] / "docs" / "learners.md"


def test_docs_examples_run(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    for drive in ("00", "08"):
        write_drive(tmp_path / "DATA", drive, 2)
    write_objects(tmp_path / "KITTI", 8)
    make = learners.make_learner
    monkeypatch.setattr(learners, "make_learner", lambda *names: make(*names, **TINY))
    monkeypatch.setitem(learners.LEARNERS, "shallow", None)  # Removed again after the test.
    for code in re.findall(r"```python\n(.*?)```", PAGE.read_text(encoding="utf-8"), re.S):
        code = code.replace("6000", "6").replace('train("frustum"', "train(frustum_model")
        exec(code, {"frustum_model": make("frustum", steps=2, batch_size=4), "__name__": __name__})
    printed = capsys.readouterr().out
    assert "08/000001" in printed
    assert "box_mse" in printed

    model = learners.train(make("shallow", hidden=4, **TINY), open_dataset("DATA"))
    assert (learners.score_frames(model, open_dataset("DATA")).values > 0).all()


def test_transforms_examples_run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_drive(tmp_path / "DATA", "00", 2)
    text, variables = PAGE.with_name("transforms.md").read_text(encoding="utf-8"), {}
    exec("".join(re.findall(r"```python\n(.*?)```", text, re.S)), variables)
    assert variables["scores"].ids == ["00/000000", "00/000001"]
    assert variables["model"][0].weight.grad.any()
