"""The HTML report of a study or a campaign.

`sources` read the results, `sections` turn them into the dataclasses of `document`, and `render`
draws those. `build` has the entry points. `plots` takes plain arrays and needs none of the rest.
"""

from dal3d.report import plots
from dal3d.report.build import read_report, write_report
from dal3d.report.document import Chart, Report

__all__ = ["Chart", "Report", "plots", "read_report", "write_report"]
