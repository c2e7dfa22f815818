"""Options that read a detector's prediction files."""

from typing import Annotated

import typer

KindsOption = Annotated[
    list[str] | None,
    typer.Option(
        "--kind",
        metavar="NAME",
        help="The predictions' scores: probs (0 to 1) or logits. Repeat for each path.",
    ),
]
MinConfidenceOption = Annotated[
    float, typer.Option(metavar="X", help="The confidence from which a predicted box counts.")
]
