"""The table of labels needed and saved, per level and strategy."""

import dataclasses
import math

from dal3d.metrics import LabelSavings
from dal3d.report.document import ColumnType, Download, PartUnavailableError, Section, Table
from dal3d.report.formatting import format_level, format_metric, format_strategy
from dal3d.report.sources.base import ReportSource
from dal3d.report.sources.study import StudySource

_CSV_HEADER = "level", "value", "strategy", "baseline", "cost", *LabelSavings.__dataclass_fields__


def build_savings(source: ReportSource) -> Section:
    if not isinstance(source, StudySource):
        raise PartUnavailableError("a campaign has no random baseline to compare with")
    if not source.savings:
        raise PartUnavailableError("this requires a level, and a finished run with its baseline")
    table_rows, csv_rows, extra_rows = [], [], source.extra_savings
    areas = {(row.strategy, row.baseline): row.areas for row in source.results.compute_areas()}
    for row in source.savings + extra_rows:
        cells = [row.strategy]
        has_baseline = row.baseline not in (None, row.strategy)
        for cost, unit in source.cost_units.items():
            savings: LabelSavings = getattr(row, cost)
            needed, saved, interval = savings.format_cells()
            saved = saved or ("unknown" if math.isnan(savings.saved) else "none")
            cells += [needed, (saved + f"\n({interval})" * bool(interval)) * has_baseline]
            values = [None if math.isnan(v) else v for v in dataclasses.astuple(savings)]
            csv_rows.append((row.level, row.value, row.strategy, row.baseline, unit, *values))
        gain = interval = ""
        if row.baseline and (area := areas.get((row.strategy, row.baseline))):
            gain, interval = area[source.main_cost].format_cells()
        cells.append(gain + f"\n({interval})" * bool(interval))
        table_rows.append([*cells, f"{row.frames.reached} of {row.frames.seeds}"])
    header = ["strategy"]
    for unit in source.cost_units.values():
        header += [f"{unit} needed", f"{unit} saved"]
    header += ["mean gain", "seeds reaching"]
    caption = (
        "Needed: from where the mean curve over seeds stays at the level. Saved: the fraction of "
        "the baseline's labels, with its 95% interval; > if the baseline never reached the level. "
        "Mean gain: the area between the two curves, in hundredths of the metric."
    )
    if any(row.level.endswith("full") for row in source.savings):
        caption += " Full: the same learner with the whole pool labelled."
    metric = format_metric(source.metric or "")
    row_groups = [f"To reach {metric} {format_level(row)}" for row in source.savings]
    row_groups += [
        f"To reach {metric} {format_level(row)}, against {format_strategy(row.baseline or '')}"
        for row in extra_rows
    ]
    column_types: list[ColumnType] = ["number" if i else "name" for i in range(len(header))]
    table = Table(header, table_rows, column_types, caption, row_groups)
    download = Download("savings.csv", _CSV_HEADER, csv_rows)
    return Section("Labels saved", table=table, downloads=[download])
