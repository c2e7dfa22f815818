"""Images of the highest-ranked picks."""

from functools import partial

import numpy as np

from dal3d.common.formatting import format_count
from dal3d.data import Frame
from dal3d.loop import PickRecord
from dal3d.report.document import Chart, GalleryCard, PartUnavailableError, Section
from dal3d.report.frame_previews import FramePreview, build_preview, make_region_plot
from dal3d.report.limits import iterate_with_timeout
from dal3d.report.sources.base import ReportSource

MAX_CARDS = 48
_DEFAULT_CARDS = 6
_TIMEOUT_SECONDS = 4
_WIDE_IMAGE_INCHES, _SQUARE_IMAGE_INCHES = 5.12, 1.12
_FAILED_FRAMES_PART = "Some frames of the gallery"


def build_gallery(source: ReportSource, card_count: int | None) -> Section:
    """Show the first `card_count` picked frames; by default 6, or as few as 2 with a slow model."""
    picks_by_frame: dict[str, list[PickRecord]] = {}
    for pick in source.get_current_picks():
        picks_by_frame.setdefault(pick.frame_id, []).append(pick)
    picks = [group[0] for group in picks_by_frame.values()][: card_count or _DEFAULT_CARDS]
    frames = source.open_frames().without_labels()

    def build_pick_preview(pick: PickRecord) -> FramePreview:
        frame = frames[pick.frame_id]
        with source.omit_on_error("Predictions and uncertainty in the gallery"):
            return build_preview(frame, *source.rescore_pick(pick))
        return build_preview(frame)

    previews = {}
    for pick in iterate_with_timeout(picks, _TIMEOUT_SECONDS, min_count=card_count or 2):
        with source.omit_on_error(_FAILED_FRAMES_PART):
            previews[pick] = build_pick_preview(pick)
    if not previews:
        raise PartUnavailableError(source.omitted_parts.pop(_FAILED_FRAMES_PART))
    score_arrays = [p.cell_scores for p in previews.values() if p.cell_scores is not None]
    scores = np.concatenate([[], *score_arrays])
    # With many cells, a few outliers would dominate the colour scale.
    max_score = float(np.quantile(scores, 0.995 if len(scores) > 1000 else 1)) if len(scores) else 0
    cards = [
        _build_card(frames[pick.frame_id], picks_by_frame[pick.frame_id], preview, max_score or 1)
        for pick, preview in previews.items()
    ]
    has_predictions = any(preview.legend for preview in previews.values())
    text = "The first picks" + ", with the scoring model's predictions" * has_predictions + "."
    if any(pick.region for pick in previews):
        text += " The picked regions of each frame are outlined."
    if len(scores):
        text += f" Uncertainty ranges from 0 (dark) to {max_score:.2g} (bright)."
    is_square = all(preview.aspect == 1 for preview in previews.values())
    return Section("Gallery", text, cards=cards, column_count=6 if is_square else 2)


def _build_card(
    frame: Frame, picks: list[PickRecord], preview: FramePreview, max_score: float
) -> GalleryCard:
    plots = dict(preview.plots)
    if preview.plot_scores:
        plots["uncertainty"] = partial(preview.plot_scores, limits=(0, max_score))
    width = _WIDE_IMAGE_INCHES if preview.aspect > 1 else _SQUARE_IMAGE_INCHES
    height = width / preview.aspect
    images = [Chart(name, name, "", plot, width, height) for name, plot in plots.items()]
    reason = picks[0].reason
    if regions := [region for pick in picks if (region := pick.region)]:
        plot, aspect = make_region_plot(frame, regions)
        chart = Chart("regions", "regions, bird's-eye view", "", plot, width, width / aspect)
        images = [chart, *images] if preview.legend else [chart]
        reason = f"{format_count(len(regions), 'region')}. The first: {reason}"
    return GalleryCard(frame.id, reason, images, preview.legend)
