"""Options for the device, the seed and the output."""

from typing import Annotated

import typer

DeviceOption = Annotated[
    str | None,
    typer.Option(metavar="NAME", help="cpu, cuda or cuda:N; by default a GPU if available."),
]
SeedOption = Annotated[int, typer.Option(metavar="N", help="The random seed.")]
OverwriteFlag = Annotated[bool, typer.Option("--overwrite", help="Replace --out if it exists.")]
QuietFlag = Annotated[bool, typer.Option("--quiet", help="Hide the progress output.")]
JsonFlag = Annotated[bool, typer.Option("--json", help="Print JSON, at full precision.")]
