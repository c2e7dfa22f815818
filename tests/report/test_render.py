import base64
import html
import json
import os
import re
import shutil
import subprocess
from xml.etree import ElementTree

import pytest

from dal3d.cli import main
from dal3d.report import write_report
from tests.report.report_fixtures import BETTER, RANDOM, read_download, write_study

TAG, FORMULA, MATHTEXT = "<script>x()</script>", '=HYPERLINK("a","b")', "$\\frac{$ \x1b車"
CHROMIUM_FLAGS = [
    *("--headless", "--disable-gpu", "--disable-quic", "--no-first-run", "--disable-sync"),
    *("--disable-background-networking", "--disable-component-update"),
]
# The report forbids scripts, so a wrapper page inspects it in iframes.
INSPECTION_SCRIPT = """
addEventListener("load", () => {
  const results = [...document.querySelectorAll("iframe")].map(({contentDocument: page}) => ({
    headline: page.querySelector("h1").textContent,
    images: [...page.images].map((image) => image.naturalWidth),
    overflow: page.documentElement.scrollWidth - page.documentElement.clientWidth,
    scripts: page.scripts.length,
  }));
  document.body.textContent = JSON.stringify(results);
});
"""


@pytest.fixture(scope="module")
def page(tmp_path_factory):
    ids = [f"{(TAG, FORMULA, MATHTEXT, 'long' * 40)[number % 4]}{number}" for number in range(60)]
    curves = {"random": [RANDOM] * 2, TAG: [BETTER] * 2, FORMULA: [RANDOM] * 2}
    directory = write_study(
        tmp_path_factory.mktemp("study"), curves, ids=ids, classes=(MATHTEXT, TAG)
    )
    assert write_report(directory) == directory / "report.html"
    return (directory / "report.html").read_text("utf-8")


def test_page_is_self_contained(page):
    urls = re.findall(r'(?:src|href)="([^"]*)"', page)
    assert len(urls) > 10
    assert all(url.startswith(("data:", "#")) for url in urls)
    assert not re.search(r"url\(|@import|<script", page)


def test_names_are_escaped(page):
    assert html.escape(TAG) in page
    assert [row["id"] for row in read_download(page, "picks.csv")[:2]] == [
        f"{TAG}40",
        f"'{FORMULA}41",
    ]
    assert {row["strategy"] for row in read_download(page, "curves.csv")} == {
        "random",
        TAG,
        f"'{FORMULA}",
    }
    assert float(read_download(page, "savings.csv")[2]["saved"]) == pytest.approx(0.25)
    charts = map(base64.b64decode, re.findall(r'svg\+xml;base64,([^"]*)"', page))
    texts = {text for chart in charts for text in ElementTree.fromstring(chart).itertext()}
    assert {TAG, MATHTEXT.replace("\x1b", " ")} <= texts


@pytest.mark.skipif(not shutil.which("chromium"), reason="needs chromium on PATH")
def test_page_renders_in_chromium_at_laptop_and_phone_widths(page, tmp_path):
    iframes = (f'<iframe width={n} srcdoc="{html.escape(page)}"></iframe>' for n in (1280, 360))
    wrapper = tmp_path / "wrapper.html"
    wrapper.write_text(
        f"<meta charset=utf-8><script>{INSPECTION_SCRIPT}</script>{''.join(iframes)}", "utf-8"
    )
    sandbox_flags = ["--no-sandbox"] * (hasattr(os, "geteuid") and os.geteuid() == 0)
    profile_flag = f"--user-data-dir={tmp_path / 'profile'}"
    command = [
        "chromium",
        *CHROMIUM_FLAGS,
        *sandbox_flags,
        profile_flag,
        "--dump-dom",
        wrapper.as_uri(),
    ]
    dom = subprocess.run(command, capture_output=True, check=True, timeout=120).stdout.decode()
    laptop, phone = json.loads(html.unescape(re.search("<body>(.*)</body>", dom, re.S)[1]))
    for result in laptop, phone:
        assert result["headline"] == f"“{TAG}” needed 25% fewer labelled frames than random"
        assert len(result["images"]) == page.count("<img") > 0
        assert all(result["images"])
        assert result["overflow"] == result["scripts"] == 0


def test_command_replaces_only_reports(tmp_path, capsys, monkeypatch):
    monkeypatch.delenv("DAL3D_TRACEBACK")
    directory = write_study(tmp_path / "study", {"bald": [[]]}, finished=False)
    command, other_file = ["report", str(directory)], tmp_path / "other_file.html"
    assert main(command) == main(command) == 0
    assert capsys.readouterr().out.splitlines() == [str(directory / "report.html")] * 2
    other_file.write_text("user content")
    for arguments, message in [
        ([*command, "--out", str(other_file)], "is not a dal3d report"),
        ([*command, "--out", str(tmp_path)], "is a directory"),
        ([*command, "--strategy", "bold"], "bald"),
        ([*command, "--pictures", "-1"], "from 0 to 48"),
        (["report", str(tmp_path)], "holds no dal3d results"),
        (["report", str(other_file)], "holds no dal3d results"),
    ]:
        assert main(arguments) == 1
        assert message in capsys.readouterr().err
    assert other_file.read_text() == "user content"
    assert main([*command, "--out", str(other_file), "--overwrite"]) == 0
    assert "unfinished" in other_file.read_text("utf-8")
