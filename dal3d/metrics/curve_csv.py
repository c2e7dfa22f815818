"""Read learning curves from a CSV file."""

import re
from collections import Counter
from pathlib import Path

from dal3d.common.csv_io import CsvTable, normalise_text
from dal3d.common.paths import PathLike
from dal3d.data.limits import MAX_TEXT_BYTES, MAX_TEXT_VALUE, check_file_size

_match_count = re.compile(r"(\d{1,15})([.,]0{1,2})?", re.ASCII).fullmatch  # 1.000 may be 1,000.
_search_summary_word = re.compile(r"\b((sub)?totals?|sum|average|avg|mean|median|std)\b").search


def read_curves(path: PathLike) -> dict[str, tuple[list[int], list[float]]]:
    """Read each strategy's ascending label counts and values from the CSV file at `path`.

    It has one row per round, and the columns strategy, labels and value. Rows with the same
    strategy and label count are averaged, and names are converted to lower case. A row of totals or
    means raises ValueError.
    """
    check_file_size(Path(path), MAX_TEXT_BYTES)
    table = CsvTable.read(Path(path), ("strategy", "labels", "value"))
    if not table.rows:
        raise ValueError(f"{path}: expected a row for each round, got none")
    strategies = [normalise_text(name).lower() for name in table.get_column("strategy")]
    rounds = zip(
        strategies, table.get_column("labels"), table.parse_numbers(["value"])["value"], strict=True
    )
    values_by_strategy: dict[str, dict[int, list[float]]] = {}
    for index, (strategy, labels, value) in enumerate(rounds):
        count = _match_count(normalise_text(labels))
        if not (strategy and count and abs(value) < MAX_TEXT_VALUE):
            table.reject_row(index, "a strategy, labels such as 1200 and a value such as 0.85")
        values_by_strategy.setdefault(strategy, {}).setdefault(int(count[1]), []).append(value)
    _reject_summary_rows(table, strategies)
    return {
        name: (sorted(curve), [sum(values) / len(values) for _, values in sorted(curve.items())])
        for name, curve in values_by_strategy.items()
    }


def _reject_summary_rows(table: CsvTable, strategies: list[str]) -> None:
    """Raise if a row of `table` is a summary, which would be read as a strategy or an extra seed.

    A strategy may be named "sum" or "total variance" too, but then it has several rounds.
    """
    round_counts = Counter(strategies)
    integer_columns = [column for column, cell in enumerate(table.rows[0]) if cell.isdecimal()]
    for index, (name, row) in enumerate(zip(strategies, table.rows, strict=True)):
        markers = [row[column].lower() for column in integer_columns]
        if round_counts[name] == 1 or name == "total":
            markers.append(name)
        if any(map(_search_summary_word, markers)):
            table.reject_row(index, "a round, not a summary of other rows (delete or rename it)")
