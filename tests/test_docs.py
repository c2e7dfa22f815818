import re
from pathlib import Path

import pytest
import torch

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").glob("*.md"))]


def test_readme_example_prints_ten_ids(capsys):
    (example,) = re.findall(r"```python\n(.*?)```", PAGES[0].read_text("utf-8"), re.DOTALL)
    with torch.random.fork_rng(devices=[]):
        exec(example, {})
    assert len(set(re.findall(r"\d+", capsys.readouterr().out))) == 10


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_resolve(page):
    for name, anchor in re.findall(r"\]\(([\w./-]*)(?:#([\w-]+))?\)", page.read_text("utf-8")):
        target = page.parent / name if name else page
        assert target.exists(), name
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text("utf-8").lower(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", h).replace(" ", "-") for h in headings], name


def test_readme_lists_all_pages():
    listed = set(re.findall(r"docs/([\w-]+\.md)", PAGES[0].read_text("utf-8")))
    assert listed == {page.name for page in PAGES[2:]}
