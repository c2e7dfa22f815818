"""`dal3d demo`."""

import os
import re
from pathlib import Path
from typing import Annotated

import typer

from dal3d.cli.allocator import configure_allocator
from dal3d.cli.options import general
from dal3d.cli.output import log_message, print_table
from dal3d.cli.results import print_savings

_LINE_WIDTH = 100
_MAX_PRINTED_PICKS = 10
_FRAMES_INTRODUCTION = """\
Simulating drives in {}, and training a network that classifies each box in the
camera image from its LiDAR points. The default strategy and random sampling each pick
frames to label, round by round, and are evaluated on held-out drives.
"""
_REGIONS_INTRODUCTION = """\
Simulating drives in {}, and training a network for semantic segmentation.
Round by round, the default strategy picks 2 m regions of scans to label, and the
baseline picks whole scans at random. Both are evaluated on held-out drives.
"""


def run_demo_study(
    out: Annotated[
        Path | None,
        typer.Option(
            metavar="DIR", help="A new directory; by default dal3d-demo, or dal3d-demo-regions."
        ),
    ] = None,
    regions: Annotated[
        bool, typer.Option("--regions", help="Compare regions with whole scans, for segmentation.")
    ] = False,
    quiet: general.QuietFlag = False,
) -> None:
    """Run a small study on simulated drives, and pick what to label."""
    out = out.expanduser() if out else Path("dal3d-demo" + "-regions" * regions)
    log_message((_REGIONS_INTRODUCTION if regions else _FRAMES_INTRODUCTION).format(out))
    # This network gains little from threads, and their barriers make it many times slower if
    # another process occupies a core. The libraries read the variable at import.
    os.environ["OMP_NUM_THREADS"] = "1"
    configure_allocator()
    from dal3d.loop import Results
    from dal3d.loop.study.demo import run_demo
    from dal3d.report import write_report

    picks = run_demo(out, regions=regions, progress=not quiet)
    log_message("")
    with Results(out) as results:
        print_savings(results)
        frame_drives = results.get_frame_drives()
    print("A study this small shows how dal3d works, and not what it would save on your data.")
    print(f"\nLabel these {'regions' if regions else 'frames'} next:")
    header = ["region" if regions else "frame", "drive"]
    rows = [[pick.id, frame_drives[pick.frame_id], pick.reason] for pick in picks]
    _print_picks(header, rows[:_MAX_PRINTED_PICKS])
    if omitted_rows := rows[_MAX_PRINTED_PICKS:]:
        print(f"The report's picks.csv has {len(omitted_rows)} more.")
    print(f"\nThe report is {write_report(out)}")
    if not regions:
        print("`dal3d demo --regions` labels parts of scans instead, for semantic segmentation.")


def _print_picks(header: list[str], picks: list[list[str]]) -> None:
    """Print `picks`, each the cells under `header` and a reason, which wraps between clauses."""
    widths = [max(map(len, column)) + 2 for column in zip(header, *picks, strict=False)]
    # As many clauses as fit, and at least one.
    line_pattern = re.compile(rf"\S(?:.{{,{_LINE_WIDTH - sum(widths) - 2}}}|.*?)(?:;|$)")
    rows = [[*header, "reason"]]
    for *cells, reason in picks:
        first_line, *other_lines = line_pattern.findall(reason)
        rows += [[*cells, first_line], *([*[""] * len(cells), line] for line in other_lines)]
    print_table(rows, "<")
