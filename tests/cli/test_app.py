import subprocess
import sys
from pathlib import Path

import pytest
import typer

from dal3d.cli.app import app
from dal3d.learners import LEARNERS, load_checkpoint


def iter_commands(name, command):
    yield name, command
    for subcommand_name, subcommand in getattr(command, "commands", {}).items():
        yield from iter_commands(f"{name} {subcommand_name}", subcommand)


COMMANDS = dict(iter_commands("dal3d", typer.main.get_command(app)))


def test_help_imports_no_heavy_libraries():
    program = """
import sys
from dal3d.cli import main
assert main(["--help"]) == 0
assert "pydantic" not in sys.modules  # Typer imports it when it parses a subcommand.
for name in sys.argv[1:]:
    assert main([*name.split()[1:], "--help"]) == 0
assert not {"torch", "numpy"} & {*sys.modules}
"""
    process = subprocess.run(
        [sys.executable, "-c", program, *COMMANDS], capture_output=True, text=True, check=True
    )
    assert "--budget" in process.stdout


def test_usage_error_prints_one_line():
    command = [sys.executable, "-m", "dal3d.cli", "score", "scans"]
    process = subprocess.run(command, capture_output=True, text=True, check=False)
    assert (process.returncode, process.stderr) == (
        2,
        "error: Missing DATA and --model FILE, or --predictions PATH.\n",
    )


def test_no_arguments_lists_commands(run):
    assert "score" in run().out
    assert "kitti" in run("evaluate").out


def test_docs_cover_all_commands_and_options():
    pages = Path(__file__).parents[2].glob("docs/*.md")
    docs = {page.name: page.read_text("utf-8") for page in pages}
    for name, command in COMMANDS.items():
        assert hasattr(command, "commands") or f"| `{name}" in docs["command-line.md"]
        for option in (flag for param in command.params for flag in param.opts if flag[0] == "-"):
            assert any(option in text for text in docs.values()), f"{name} {option}"


@pytest.mark.parametrize("name", COMMANDS)
def test_help_is_complete_and_untruncated(name, run, monkeypatch):
    monkeypatch.setenv("COLUMNS", "80")
    assert all(item.help for item in (COMMANDS[name], *COMMANDS[name].params))
    assert "..." not in run(*name.split()[1:], "--help").out.partition("Commands:")[2]


@pytest.mark.parametrize("kind", ["missing", "directory", "file"])
@pytest.mark.parametrize(
    "name", [n for n, c in COMMANDS.items() if any(p.required for p in c.params)]
)
def test_invalid_path_is_named_in_error(name, kind, refused):
    if kind != "missing":
        Path("wrong").mkdir() if kind == "directory" else Path("wrong").write_text("plain text")
    values = {"--tool": "cvat", "--budget": "1", "--level": "1"}
    required = (param.opts[0] for param in COMMANDS[name].params if param.required)
    arguments = [f"{o}={values.get(o, 'wrong')}" if o[0] == "-" else "wrong" for o in required]
    assert "wrong" in refused(
        *name.split()[1:], *arguments, *["--passes=2"] * name.endswith(" set")
    )


def test_info_lists_build_details(run):
    names = {line.split(":")[0] for line in run("info").out.splitlines()}
    assert names >= {"dal3d", "torch", "instruction set", "threads", "CUDA build", "GPU"}


def test_traceback_variable_reraises_errors(refused, monkeypatch):
    monkeypatch.setenv("DAL3D_TRACEBACK", "1")
    with pytest.raises(FileNotFoundError):
        refused("train", "missing")


def test_type_error_of_faulty_program_is_not_reported_as_user_error(refused, monkeypatch):
    assert "has no option 'depth'" in refused("score", "--predictions=p", "--set=depth=1")
    monkeypatch.setattr("dal3d.cli.app.print_table", lambda: None)
    with pytest.raises(TypeError, match="positional argument"):
        refused("info")


def test_plugin_registers_learner(run, refused, drives, monkeypatch):
    Path("my_learner.py").write_text(
        "from dal3d.learners import LEARNERS\n"
        "from tests.learners.centroid import Centroid\n"
        "LEARNERS['mine'] = Centroid\n"
    )
    monkeypatch.setattr(sys, "path", [*sys.path])
    monkeypatch.setitem(LEARNERS, "mine", None)  # Removes the entry after the test.
    run("--plugin", "my_learner", "train", drives, "--learner=mine", "--steps=2", "--set=hidden=5")
    assert load_checkpoint("model.safetensors").learner.hidden == 5
    assert len(run("score", drives, "--model=model.safetensors", "--budget=2").out.split()) == 2
    assert "No module named 'other'" in refused("--plugin", "other", "info")
