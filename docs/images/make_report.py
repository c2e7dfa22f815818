"""Make report.png from the demo's output: `python docs/images/make_report.py dal3d-demo`.

It shows the report's header, its first curve and its first pick. It needs chromium on PATH.
"""

import os
import subprocess
import sys
import tempfile
from dataclasses import replace
from pathlib import Path

from PIL import Image

from dal3d.report import read_report
from dal3d.report.render import render_html

WIDTH, HEIGHT = 1080, 945
CHROMIUM_FLAGS = [
    *("--headless", "--disable-gpu", "--disable-quic", "--no-first-run", "--disable-sync"),
    *("--disable-background-networking", "--disable-component-update", "--hide-scrollbars"),
    "--disable-lcd-text",
    *["--no-sandbox"] * (os.geteuid() == 0),
]

report = read_report(sys.argv[1])
curves, gallery = report.sections["Learning curves"], report.sections["Gallery"]
sections = {
    "curve": replace(
        curves,
        text="",
        charts=[replace(curves.charts[0], height=4.38)],
        downloads=(),
        column_count=1,
    ),
    "pick": replace(gallery, title="Label next", text="", cards=gallery.cards[:1], column_count=1),
}
page = render_html(replace(report, sections=sections, left_out={}))
with tempfile.TemporaryDirectory() as directory:
    source, screenshot = Path(directory, "page.html"), Path(directory, "page.png")
    source.write_text(f"{page}<style>nav {{ display: none }}</style>", "utf-8")
    options = f"--user-data-dir={directory}/profile", f"--window-size={WIDTH},{2 * HEIGHT}"
    subprocess.run(
        ["chromium", *CHROMIUM_FLAGS, *options, f"--screenshot={screenshot}", source.as_uri()],
        check=True,
    )
    Image.open(screenshot).crop((0, 0, WIDTH, HEIGHT)).save(
        Path(__file__).with_name("report.png"), optimize=True
    )
