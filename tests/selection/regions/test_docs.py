import re
import tomllib
from pathlib import Path

from dal3d.loop import make_study

PAGE = Path(__file__).parents[3] / "docs" / "regions.md"


def test_regions_page_examples(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    blocks = dict(re.findall(r"```(python|toml)\n(.*?)```", PAGE.read_text("utf-8"), re.DOTALL))
    exec(blocks["python"], {})
    assert re.match(r"00/00000[123] \(.*\)\n.* points with a mean score", capsys.readouterr().out)
    study = make_study(tomllib.loads(blocks["toml"]) | {"learner": {"name": "patch_mlp"}})
    selectors = [config.strategy.select for config in study.loop_configs.values()]
    assert selectors == ["balanced", "random", "random"]
