import re
from pathlib import Path

import pytest
import torch

DOCS = Path(__file__).parents[2] / "docs"


@pytest.mark.parametrize(
    "page", ["your-model.md", "how-scoring-works.md", "many-machines.md", "selection.md"]
)
def test_doc_examples_run(page, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    examples = re.findall(r"```python\n(.*?)```", (DOCS / page).read_text("utf-8"), re.DOTALL)
    namespace = {}
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        for example in examples:
            exec(compile(example, page, "exec"), namespace)
    assert "scoring: 100%" in capsys.readouterr().err
