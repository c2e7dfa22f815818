"""`dal3d report`."""

from pathlib import Path
from typing import Annotated

import typer

from dal3d.cli.options import general


def write_html_report(
    directory: Annotated[
        Path, typer.Argument(metavar="DIR", help="The directory of a study or a campaign.")
    ],
    out: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="The file to write; by default DIR/report.html."),
    ] = None,
    strategy: Annotated[
        str | None,
        typer.Option(metavar="NAME", help="The strategy to analyse; by default the best."),
    ] = None,
    data: Annotated[
        Path | None, typer.Option(metavar="DIR", help="The data directory, if it has moved.")
    ] = None,
    pictures: Annotated[
        int | None,
        typer.Option(
            metavar="N", help="Picks in the gallery; by default 6, or fewer with a slow model."
        ),
    ] = None,
    device: general.DeviceOption = None,
    overwrite: Annotated[
        bool, typer.Option("--overwrite", help="Replace --out even if it is not a dal3d report.")
    ] = False,
) -> None:
    """Write a self-contained HTML report of a study or a campaign."""
    from dal3d.report import write_report

    options = {"strategy": strategy, "data": data, "pictures": pictures, "device": device}
    print(write_report(directory, out, overwrite=overwrite, **options))
