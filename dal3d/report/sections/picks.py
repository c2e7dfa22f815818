"""The table of picks, with their scores and reasons."""

from dal3d.common.formatting import format_count
from dal3d.report.document import Download, Section, Table
from dal3d.report.formatting import format_strategy
from dal3d.report.sources.base import ReportSource
from dal3d.report.sources.study import StudySource

_MAX_TABLE_ROWS = 10
_MAX_CSV_ROWS = 10_000


def build_picks(source: ReportSource) -> Section:
    picks = source.get_current_picks()
    unit_name, spans_batches = source.get_unit_name(picks[0]), picks[0].batch != picks[-1].batch
    size = format_count(len(picks), unit_name)
    title = "The last batch"
    if source.has_pending_picks:
        title = "What to label next"
        text = f"{size}, best first{' within each batch' * spans_batches}."
    elif isinstance(source, StudySource):
        text = f"Picked by {format_strategy(source.strategy)} with seed {source.run.seed}: {size}."
    else:
        text = f"{size}, none of which awaits annotation."
    scored_batches = {number for number, batch in source.batches.items() if batch.scored}
    csv_rows = [
        (
            source.get_display_number(pick.batch),
            pick.rank,
            pick.id,
            source.frame_drives[pick.frame_id],
            pick.score if pick.batch in scored_batches else None,
            pick.reason,
        )
        for pick in picks[:_MAX_CSV_ROWS]
    ]
    table_rows = [
        (
            f"{batch}.{rank}" if spans_batches else str(rank),
            frame_id,
            "" if score is None else f"{score:.4g}",
            reason,
        )
        for batch, rank, frame_id, _, score, reason in csv_rows[:_MAX_TABLE_ROWS]
    ]
    caption = ""
    if len(picks) > _MAX_TABLE_ROWS:
        csv_size = "all of them" if len(csv_rows) == len(picks) else f"the first {len(csv_rows):,}"
        caption = f"The first {_MAX_TABLE_ROWS} are shown; the file has {csv_size}."
    rank_header = "batch.rank" if spans_batches else "rank"
    header = rank_header, unit_name, "score" * bool(scored_batches), "reason"
    table = Table(header, table_rows, ("number", "name", "number", "text"), caption)
    download = Download("picks.csv", ("batch", "rank", "id", "drive", "score", "reason"), csv_rows)
    return Section(title, text, table=table, downloads=[download])
