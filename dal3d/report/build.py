"""The entry points: build a `Report` from a results directory, and write it as HTML."""

from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any

import torch

from dal3d.common.atomic_io import write_atomically
from dal3d.common.paths import PathLike
from dal3d.learners import choose_device
from dal3d.loop import Results
from dal3d.loop.campaign import CampaignView
from dal3d.report.document import Report, Section
from dal3d.report.render import is_report_file, render_html
from dal3d.report.sections.class_metrics import build_class_metrics
from dal3d.report.sections.curves import build_learning_curves
from dal3d.report.sections.drives import build_timeline, build_trajectories
from dal3d.report.sections.embedding import build_embedding
from dal3d.report.sections.gallery import MAX_CARDS, build_gallery
from dal3d.report.sections.picks import build_picks
from dal3d.report.sections.queries import build_queried_classes, build_queried_objects
from dal3d.report.sections.savings import build_savings
from dal3d.report.sources.base import ReportSource
from dal3d.report.sources.campaign import CampaignSource
from dal3d.report.sources.study import StudySource

type SectionBuilders = dict[str, Callable[[ReportSource], Section]]

_RESULT_SECTIONS: SectionBuilders = {
    "Learning curves": build_learning_curves,
    "Labels saved": build_savings,
}
_ANALYSIS_SECTIONS: SectionBuilders = {
    "Drives": build_timeline,
    "t-SNE": build_embedding,
    "Trajectories": build_trajectories,
    "Classes queried": build_queried_classes,
    "Objects queried": build_queried_objects,
    "Classes learnt": build_class_metrics,
}


def read_report(
    folder: PathLike,
    *,
    strategy: str | None = None,
    data: PathLike | None = None,
    pictures: int | None = None,
    device: str | torch.device | None = None,
) -> Report:
    """Build the summary, tables and charts of a study or a campaign, finished or not.

    Args:
        folder: The results directory.
        strategy: The study's strategy to analyse; by default the one with the highest saving.
        data: The directory of a study's scans, if they have moved.
        pictures: The number of picks in the gallery; by default 6, or fewer with a slow model.
        device: The device for inference.
    """
    if pictures is not None and not 0 <= pictures <= MAX_CARDS:
        raise ValueError(f"pictures must be from 0 to {MAX_CARDS}, got {pictures}")
    device = choose_device(device)
    pick_sections: SectionBuilders = {"Picks": build_picks}
    if pictures != 0:
        pick_sections["Gallery"] = partial(build_gallery, card_count=pictures)
    source: ReportSource
    with ExitStack() as stack:
        results = stack.enter_context(Results(folder))
        if results.get_note("campaign") is None:
            source, kind = StudySource(results, device, strategy, data), "study"
            builders = _RESULT_SECTIONS | pick_sections | _ANALYSIS_SECTIONS
        elif strategy is None and data is None:
            view = stack.enter_context(CampaignView(folder))
            source, kind = CampaignSource(results, device, view), "campaign"
            builders = pick_sections | _RESULT_SECTIONS | _ANALYSIS_SECTIONS
        else:
            raise ValueError(
                f"strategy and data apply only to a study, but {folder} contains a campaign; if "
                "its scans have moved, use `dal3d campaign move`"
            )
        sections = {}
        for name, build_section in builders.items():
            with source.omit_on_error(name):
                sections[name] = build_section(source)
        learner_name = source.run.settings.get("learner.name")
        tags = [tag for tag in (kind, learner_name, "simulated data" * source.is_simulated) if tag]
        summary = source.build_summary()
        return Report(results.directory.name, tags, summary, sections, source.omitted_parts)


def write_report(
    folder: PathLike, out: PathLike | None = None, *, overwrite: bool = False, **options: Any
) -> Path:
    """Write the report of a study or a campaign as one HTML file, and return its path.

    Args:
        folder: The results directory.
        out: The output path; by default `folder/report.html`. An earlier report is replaced.
        overwrite: Whether to replace a file that is not a report.
        **options: Passed to `read_report`.
    """
    path = Path(folder, "report.html") if out is None else Path(out)
    path = path.expanduser()
    if path.is_dir():
        raise IsADirectoryError(f"out must be a file path, but {path} is a directory")
    if path.is_file() and not overwrite and not is_report_file(path):
        raise FileExistsError(
            f"{path} exists and is not a dal3d report; choose another path with --out, "
            "or pass --overwrite"
        )
    html = render_html(read_report(folder, **options))
    with write_atomically(path) as temporary_path:
        temporary_path.write_text(html, "utf-8", errors="replace")
    return path
