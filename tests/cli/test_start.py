"""What the program does before any work: help, its version, and completion."""

import os
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path
from typing import get_args

import pytest

import segdepth
from segdepth.metrics import settings

HEAVY = {"matplotlib", "numpy", "PIL", "rich", "torch", "transformers"}
SHOW_EVERY_HELP = """
import typer
def walk(command, words):
    run([*words, "--help"])
    for name, child in getattr(command, "commands", {}).items():
        walk(child, [*words, name])
walk(typer.main.get_command(app), [])
"""


def modules_after(code, **environment):
    script = (
        "import contextlib, sys\nfrom segdepth.cli.app import app, main\n"
        "def run(arguments):\n    with contextlib.suppress(SystemExit):\n        main(arguments)\n"
        f"{code}\nprint(*sys.modules, file=sys.stderr)"
    )
    done = subprocess.run(
        [sys.executable, "-c", script], capture_output=True, text=True, check=True, env=os.environ | environment
    )
    return done.stdout, set(done.stderr.split())


def test_the_commands_are_listed_without_pydantic():
    # typer itself imports it, but only to read a value.
    assert "pydantic" not in modules_after("run(['--help'])")[1]


def test_help_and_the_version_import_nothing_heavy():
    shown, modules = modules_after(SHOW_EVERY_HELP + "run(['--version'])")
    assert "Usage: segdepth data fetch" in shown and shown.endswith(f"segdepth {segdepth.__version__}\n")
    assert "typer" in modules and not HEAVY & modules


def test_completion_imports_nothing_heavy():
    shown, modules = modules_after(
        "run([])", _SEGDEPTH_COMPLETE="complete_bash", COMP_WORDS="segdepth train ow", COMP_CWORD="2"
    )
    assert shown == "own-data\n" and not HEAVY & modules


def test_show_imports_only_what_it_prints_with():
    assert HEAVY & modules_after("run(['show'])")[1] == {"rich"}


def test_scoring_and_comparing_need_no_transformers():
    assert "transformers" not in modules_after("import segdepth.api.evaluation")[1]


def test_no_command_s_summary_is_cut_off(cli, monkeypatch):
    monkeypatch.setenv("COLUMNS", "80")
    for group in ([], ["data"], ["cache"]):
        assert "..." not in cli(*group, "-h").out.partition("Commands:")[2]


@pytest.fixture
def offers(cli, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)

    def complete(line):
        monkeypatch.setenv("_SEGDEPTH_COMPLETE", "complete_bash")
        monkeypatch.setenv("COMP_WORDS", f"segdepth {line}")
        monkeypatch.setenv("COMP_CWORD", str(len(line.split(" "))))
        return cli().out.split()

    return complete


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("c", ["calibrate", "compare", "cache"]),
        ("train paper", ["paper-cityscapes", "paper-nyuv2"]),
        ("distill a --recipe t", ["tiny"]),
        ("study ny", ["nyuv2-cpu-study"]),
        ("show ny", ["nyuv2-cpu", "nyuv2-lenses", "nyuv2-lenses-base", "nyuv2-cpu-study"]),
        ("evaluate in", ["indoor", "indoor-fast"]),
        ("predict a.jpg --model in", ["indoor", "indoor-fast"]),
        ("predict --no", ["--no-overview"]),
        ("export --device c", ["cpu", "cuda"]),
        ("data fetch ", ["nyuv2"]),
        ("train own-data --data ", []),
    ],
)
def test_names_complete(offers, line, expected):
    assert offers(line) == expected


def test_no_name_hides_a_file_of_the_user_s(offers):
    Path("inputs").mkdir()
    Path("tight.toml").touch()
    assert offers("evaluate in") == offers("evaluate ") == offers("train tig") == []  # the shell's turn
    assert offers("train ti") == ["tiny", "tight.toml"]


def test_the_choices_are_those_of_the_scores(offers):
    for line, choices in {
        "score p --protocol ": settings.Protocol,
        "compare a b --protocol ": settings.Protocol,
        "evaluate --class-uncertainty ": settings.ClassMeasure,
        "evaluate --depth-uncertainty ": settings.DepthMeasure,
    }.items():
        assert set(offers(line)) == set(get_args(choices))


@pytest.mark.skipif(not shutil.which("bash"), reason="needs bash")
def test_bash_completes_with_the_script_that_is_shown():
    script = """
        eval "$(segdepth --show-completion)"
        COMP_WORDS=(segdepth study de) COMP_CWORD=2
        _segdepth_completion segdepth
        echo "${COMPREPLY[@]}"
    """
    path = sysconfig.get_path("scripts") + os.pathsep + os.environ["PATH"]
    done = subprocess.run(["bash", "-c", script], capture_output=True, text=True, env=os.environ | {"PATH": path})
    assert done.stdout == "demo\n", done.stderr


def test_ctrl_c_before_a_command_starts_is_no_traceback(cli, monkeypatch):
    def interrupted(*_, **__):
        raise KeyboardInterrupt

    monkeypatch.setattr("segdepth.cli.app.app", interrupted)
    try:
        assert cli("show").code == 130
    except KeyboardInterrupt:
        pytest.fail("Ctrl-C was not caught")
