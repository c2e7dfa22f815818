"""The parts of the page. Each `build_*` function turns a `ReportSource` into a `Section`."""
