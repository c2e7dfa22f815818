import re
from pathlib import Path

from matplotlib import pyplot

from dal3d.report import plots
from tests.report.report_fixtures import BETTER, write_study

PAGE = (Path(__file__).parents[2] / "docs" / "report.md").read_text(encoding="utf-8")


def test_docs_examples_run(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    pyplot.switch_backend("agg")
    write_study(tmp_path / "runs" / "study", {"bald": [BETTER[:2]]})
    for code in re.findall(r"```python\n(.*?)```", PAGE, re.S):
        exec(code, {})
    pyplot.close("all")
    assert "Gallery" in capsys.readouterr().out
    assert Path("curves.png").is_file()
    assert Path("runs/study/report.html").is_file()


def test_docs_list_every_plot():
    assert set(re.findall(r"`(plot_\w+)", PAGE)) == set(plots.__all__)
