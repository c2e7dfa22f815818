"""The entry point: registers the commands, loads plugins and reports errors."""

import importlib
import importlib.metadata
import os
import platform
import sys
import traceback
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated

import typer

from dal3d.cli import campaign, demo, evaluate, predict, report, results, run, score, select, train
from dal3d.cli.output import log_message, print_table

app = typer.Typer(add_completion=False, pretty_exceptions_enable=False, rich_markup_mode=None)


@app.callback(help="Active learning for LiDAR: select the frames to annotate.")
def _import_plugins(
    plugin: Annotated[
        list[str] | None,
        typer.Option(
            metavar="MODULE",
            envvar="DAL3D_PLUGIN",
            help="Import a module that registers learners or selectors. Repeatable.",
        ),
    ] = None,
) -> None:
    for name in plugin or ():
        sys.path.append(str(Path.cwd()))
        name = name.removesuffix(".py")
        if not all(map(str.isidentifier, name.split("."))):
            raise ValueError(f"--plugin must be a module name, such as my_learner, got {name!r}")
        try:
            importlib.import_module(name)
        except ModuleNotFoundError as error:
            raise ValueError(
                f"--plugin {name}: {error} in the working directory or on sys.path"
            ) from error


def show_info() -> None:
    """Show the versions, instruction set, threads, CUDA build and GPU."""
    import torch

    from dal3d.ops import get_build_info

    distributions = importlib.metadata.distributions(name="dal3d")
    versions = {
        "dal3d": next((distribution.version for distribution in distributions), "not installed"),
        "Python": platform.python_version(),
        "torch": torch.__version__,
    }
    print_table([[f"{name}:", value] for name, value in (versions | get_build_info()).items()], "<")


# Typer shows a command's docstring as its help text, and derives option names from its parameters.
app.command("info")(show_info)
app.command("demo")(demo.run_demo_study)
app.command("train")(train.train_model)
app.command("score")(score.score_dataset)
app.command("predict")(predict.predict_dataset)
app.command("select")(select.select_frames)
app.command("run")(run.run_study_file)
app.command("results")(results.show_results)
app.command("distil")(results.distil_subset)
app.command("report")(report.write_html_report)
app.add_typer(evaluate.app, name="evaluate")
app.add_typer(campaign.app, name="campaign")


def main(arguments: Sequence[str] | None = None) -> int:
    """Run the command in `arguments`, by default `sys.argv[1:]`, and return its exit status.

    A user error is printed as one line on stderr, with status 2 for a usage error and otherwise 1.
    """
    arguments = sys.argv[1:] if arguments is None else arguments
    if list(arguments) in ([], ["evaluate"], ["campaign"]):
        arguments = [*arguments, "--help"]
    try:
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *_, **__: log_message(f"warning: {message}")
            return int(app(arguments, "dal3d", standalone_mode=False) or 0)
    except (KeyboardInterrupt, typer.Abort):
        return 130
    except Exception as error:
        # Typer's usage errors have no base class that is public in all its versions.
        format_usage = getattr(error, "format_message", None)
        is_user_error = format_usage or _is_input_error(error)
        if not is_user_error or os.environ.get("DAL3D_TRACEBACK"):
            raise
        lines = [format_usage() if format_usage else str(error), *getattr(error, "__notes__", ())]
        print("error:", " ".join("\n".join(lines).splitlines()), file=sys.stderr)
        return 2 if format_usage else 1


def _is_input_error(error: Exception) -> bool:
    """Test whether `error` rejects the user's input, and is not a fault in a program.

    A TypeError counts only from a `raise` statement in dal3d, not from a call or an operator.
    """
    if not isinstance(error, TypeError):
        return isinstance(error, ValueError | OSError)
    *_, (frame, _) = traceback.walk_tb(error.__traceback__)
    source_line = traceback.extract_tb(error.__traceback__)[-1].line or ""
    module_name = str(frame.f_globals.get("__name__"))
    return module_name.startswith("dal3d.") and source_line.startswith("raise ")
