"""`dal3d run`."""

import dataclasses
from pathlib import Path
from typing import Annotated, Any

import typer

from dal3d.cli.allocator import configure_allocator
from dal3d.cli.options import general
from dal3d.cli.output import log_message
from dal3d.cli.results import print_savings


def run_study_file(
    path: Annotated[Path, typer.Argument(metavar="STUDY", help="A study's TOML file.")],
    out: Annotated[
        Path | None,
        typer.Option(
            metavar="DIR", help="The output directory; by default runs/ and STUDY's stem."
        ),
    ] = None,
    data: Annotated[
        Path | None, typer.Option(metavar="DIR", help="The data set; by default the one in STUDY.")
    ] = None,
    seeds: Annotated[
        list[int] | None,
        typer.Option("--seed", metavar="N", help="Run only this seed of the study. Repeatable."),
    ] = None,
    jobs: Annotated[
        int, typer.Option(metavar="N", help="Seeds to run in parallel, with one thread each.")
    ] = 1,
    device: general.DeviceOption = None,
    quiet: general.QuietFlag = False,
) -> None:
    """Measure the labels that strategies save on labelled data.

    Run it again to resume, or to add strategies, seeds or rounds.
    """
    configure_allocator()
    from dal3d.loop import read_study, run_study

    study = read_study(path)
    if data is not None:
        data_config = dataclasses.replace(study.data, folder=str(data.expanduser().absolute()))
        study = dataclasses.replace(study, data=data_config)
    out = out or Path("runs", path.stem)
    options: dict[str, Any] = {"jobs": jobs, "device": device, "setup": configure_allocator}
    try:
        results = run_study(study, out, seeds=seeds or None, progress=not quiet, **options)
    except KeyboardInterrupt:
        log_message(f"Interrupted. The finished rounds are in {out}; run again to resume.")
        raise
    with results:
        print_savings(results)
    log_message(f"The results are in {out}; `dal3d report` plots them.")
