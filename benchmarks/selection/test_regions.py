"""Selection of 1% of the points of simulated regions, beside a sort of their scores.

The scans are 1 m apart, with 529 columns each, 20 classes and 16-dimensional embeddings.
"""

from dataclasses import replace
from functools import partial

import pytest

from benchmarks.timing import Method
from dal3d.selection import pick
from tests.selection.regions.region_fixtures import make_region_scores


@pytest.mark.parametrize("scan_count", [2000, 20_000])
def test_select_regions(compare, benchmark, scan_count):
    scores = make_region_scores(scan_count, side=23, step=1.0, class_count=20)
    warm_up_scores, labelled = make_region_scores(step=1.0), scores.ids[::1000]
    columns = scores.to_columns().values()
    benchmark.extra_info["megabytes of scores"] = sum(column.nbytes for column in columns) / 2**20
    methods = {
        strategy: Method(
            partial(pick, budget=0.01, strategy=strategy, labelled=labelled),
            setup=partial(replace, scores),  # Drops what the last strategy cached.
            warm_up=partial(pick, warm_up_scores, 0.01, strategy),
        )
        for strategy in ("balanced", "redal", "top_k")
    }
    methods["a sort"] = scores.values.argsort
    compare(f"1% of {len(scores):,} regions' points", methods, 1, memory=True, warm_up=False)
