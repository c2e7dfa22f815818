import runpy
from pathlib import Path


def test_docs_tables_equal_those_generated_from_results():
    script = runpy.run_path(str(Path(__file__).parents[1] / "studies/make_docs.py"))
    texts = [page.read_text("utf-8") for page in script["PAGES"]]
    assert list(map(script["fill_tables"], texts)) == texts, "run python studies/make_docs.py"
    tabulated = {match[3] for text in texts for match in script["BLOCK"].finditer(text)}
    paths = script["RESULTS_DIRECTORY"].glob("*-jackknife.csv")
    assert tabulated >= {path.name.removesuffix("-jackknife.csv") for path in paths}
