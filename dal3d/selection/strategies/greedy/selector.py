"""Pick the frame with the highest product of gain terms, and update the terms after each pick."""

import math

import numpy as np

from dal3d.selection.drive_distances import DriveTable
from dal3d.selection.lazy_greedy import fill_greedily
from dal3d.selection.numerics import FloatArray, RowIndices, validate_number
from dal3d.selection.state import Basket
from dal3d.selection.strategies.greedy import terms
from dal3d.selection.strategies.greedy.frame_order import compute_frame_indices
from dal3d.selection.strategies.ranking import sample_gumbel

_MIN_NOISE = 1e-9  # Breaks ties.
_MAX_EXPONENT = 16
# A sample's margin ranks it well, but spans only 0 to 1, so the other terms would outweigh it.
_SINGLE_OBJECT_MARGIN_EXPONENT = 4.0


def select_greedy(
    basket: Basket,
    *,
    uncertainty: float | None = None,
    balance: float = 1.0,
    variety: float = 0.5,
    novelty: float = 1.0,
    spacing: float = 2.0,
    thrift: float | None = None,
    noise: float | None = None,
    seconds: float = 5.0,
    metres: float = 20.0,
) -> None:
    """Fill `basket` by descending gain, a product of terms that each have an exponent.

    A term's scale has no effect. It is skipped if its exponent is 0 or the scores lack its inputs.

    Args:
        uncertainty: Exponent of each object's score. Defaults to 4 for the margins of frames that
            are each a single object, else 1.
        balance: Exponent of the class's rarity among the labelled and picked objects.
        variety: Exponent of the class's rarity among those of the frame's drive.
        novelty: Exponent of the embedding distance to the labelled and picked frames.
        spacing: Exponent of the distance to them in time and position, within the drive.
            Scans with neither use their order.
        thrift: Exponent of 1 / cost. With a budget in frames or clips, predicted boxes add to that
            cost. The default is 1 / cost in the budget's unit alone.
        noise: Exponent of a random factor; at 1, probabilities are proportional to the gain.
            Defaults to 1 if each frame is a single object, else 0: see docs/strategies.md.
        seconds: The time difference at which the spacing term is 0.5.
        metres: The distance at which the spacing term is 0.5.
    """
    counts = basket.scores.histogram
    has_single_objects = counts is not None and bool((counts.sum(1) == 1).all())
    noise = float(has_single_objects) if noise is None else noise
    if uncertainty is None:
        is_margin = basket.scores.settings.get("score") == {"margin": 1.0}
        uncertainty = _SINGLE_OBJECT_MARGIN_EXPONENT if has_single_objects and is_margin else 1.0
    cost_exponent = 1.0 if thrift is None else thrift
    exponents = {"uncertainty": uncertainty, "balance": balance, "variety": variety}
    exponents |= {"novelty": novelty, "spacing": spacing, "thrift": cost_exponent, "noise": noise}
    for name, exponent in exponents.items():
        validate_number(name, exponent)
        if exponent > _MAX_EXPONENT:
            raise ValueError(
                f"{name} must be an exponent from 0 to {_MAX_EXPONENT}, got {exponent}"
            )
    validate_number("seconds", seconds, positive=True)
    validate_number("metres", metres, positive=True)
    drives = DriveTable(basket.scores, basket.labelled)
    # Without times or poses, only the embeddings can keep consecutive scans apart.
    separates_duplicates = drives.times is None and drives.positions is None
    separates_duplicates &= not has_single_objects
    uses_order = spacing and not has_single_objects
    frame_indices = compute_frame_indices(basket, drives) if uses_order else None
    optional_terms = [
        (1.0, terms.build_utility_term(basket, drives, uncertainty, balance, variety)),
        (novelty, terms.build_novelty_term(basket, separates_duplicates) if novelty else None),
        (
            spacing,
            terms.build_spacing_term(drives, frame_indices, seconds, metres) if spacing else None,
        ),
        (cost_exponent, terms.build_cost_term(basket, counts_boxes=thrift is not None)),
    ]
    active_terms = [(exponent, term) for exponent, term in optional_terms if exponent and term]
    log_noise = max(noise, _MIN_NOISE) * sample_gumbel(basket)

    def compute_log_gains(rows: RowIndices) -> FloatArray:
        total = log_noise[rows]
        for exponent, term in active_terms:
            total += exponent * np.log(term.compute_values(rows))
        return np.nan_to_num(total, nan=-1e300, neginf=-1e300, posinf=math.inf)

    def record_pick(row: int) -> str:
        reason = "; ".join(term.record_pick(row) for _, term in active_terms) or "sampled at random"
        return f"{reason[0].upper()}{reason[1:]}."

    fill_greedily(basket, compute_log_gains, record_pick)
