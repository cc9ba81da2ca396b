"""Every fenced block of the docs is run on stand-ins or, if its page says why it cannot be, checked."""

import ast
import doctest
import importlib
import logging
import re
import runpy
import tomllib
from contextlib import redirect_stdout
from pathlib import Path

import pytest
from docs.commands import parameters
from docs.pages import PAGES, ROOT, blocks
from docs.stand_ins import BROUGHT, MADE_EARLIER, StandIns, blank_drawing, run
from typer import BadParameter

import segdepth
from segdepth.core.config import parse
from segdepth.data.description import Description
from segdepth.data.layouts import LAYOUTS
from segdepth.report import page as report_page
from segdepth.storage import resources as bundle
from segdepth.study.plan import read_plan
from segdepth.training.recipe import read_recipe

BLOCKS = [block for page in PAGES for block in blocks(page)]
RUN = [block for block in BLOCKS if block.language in ("sh", "python") and not block.excuse]
SOURCES = [file for file in sorted((ROOT / "src").rglob("*.py")) if ">>> " in file.read_text(encoding="utf-8")]
BEYOND_A_TEST = {"demo", "fetch", "--gpus", "--slurm", "--install-completion"}
# What torchrun would set for a single process.
TORCHRUN = {"RANK": "0", "WORLD_SIZE": "1", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "0"}


def each(chosen):
    return pytest.mark.parametrize("block", chosen, ids=lambda block: block.place)


@pytest.fixture(scope="module")
def stand_ins(tmp_path_factory, mit):
    return StandIns(tmp_path_factory.mktemp("stand-ins"), mit)


@pytest.fixture
def reader(stand_ins, tmp_path, monkeypatch, caplog):
    """An empty working folder, a cache that may be cleared, and a small bundled model."""
    monkeypatch.setenv("SEGDEPTH_CACHE", str(tmp_path / ".cache"))
    monkeypatch.setattr(bundle, "MODELS", stand_ins.bundled)
    monkeypatch.setattr(report_page, "draw_chart", blank_drawing)
    monkeypatch.setattr(segdepth, "train", stand_ins.train)
    monkeypatch.chdir(tmp_path)
    caplog.set_level(logging.INFO, "segdepth")  # and restores the level, whatever an example sets


def test_every_block_says_what_it_is():
    assert len(RUN) > 20
    assert not [block.place for block in BLOCKS if block.language not in ("sh", "python", "toml", "yaml", "text")]


@pytest.mark.parametrize("page", [page for page in PAGES if set(blocks(page)) & set(RUN)])
def test_a_page_runs_from_top_to_bottom(page, stand_ins, reader, monkeypatch):
    namespace = {"__name__": "__main__"}  # a page's Python blocks continue each other, as in a notebook
    # A guide has to make for itself all that its reader does not bring.
    offered = BROUGHT if "guides/" in page else BROUGHT | MADE_EARLIER
    for block in blocks(page):
        if block.language == "toml" and (named := re.match(r"# (\S+\.toml)\n", block.code)):
            stand_ins.provide([named[1]], offered)
            Path(named[1]).write_text(block.code, encoding="utf-8")
        elif block in RUN and block.language == "sh":
            for words in block.commands():
                run_command(words, block, stand_ins, offered)
        elif block in RUN:
            for name, value in TORCHRUN.items() if block.code.startswith("# torchrun") else ():
                monkeypatch.setenv(name, value)
            stand_ins.provide(re.findall(r'"([^"\n]+)"', block.code), offered)
            exec(compile(block.code, block.place, "exec"), namespace)


def run_command(words, block, stand_ins, offered):
    program, *words = words
    if program != "segdepth" or BEYOND_A_TEST & set(words):
        pytest.fail(f"A test cannot run {block.place}. Put <!-- not run: REASON --> above it.")
    if words[-2:-1] == [">"]:
        with Path(words[-1]).open("w", encoding="utf-8") as file, redirect_stdout(file):
            run(*words[:-2])
        return
    out = parameters(words).get("out")
    stand_ins.provide([word for word in words if word != str(out)], offered)
    run(*stand_ins.shrunk(words))
    assert out is None or "--dry-run" in words or Path(out).exists()


@each([block for block in BLOCKS if block.excuse and block.language == "sh"])
def test_a_command_that_is_not_run_would_start(block):
    for program, *words in block.commands():
        if Path(program).name == "segdepth":
            given = parameters(words)
            if words[0] in ("train", "study"):
                read = read_recipe if words[0] == "train" else read_plan
                read(given.get("recipe") or given["plan"], given["changes"] or ())
        elif program == "make":
            targets = re.findall(r"^([\w-]+):", (ROOT / "Makefile").read_text(), re.MULTILINE)
            assert {word for word in words if "=" not in word} <= set(targets)
        elif program == "pip":
            extras = tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))["project"]["optional-dependencies"]
            assert {name for names in re.findall(r"\[(.*?)]", block.code) for name in names.split(",")} <= set(extras)
        elif Path(program).name == "python" and words[0].endswith(".py"):
            source = (ROOT / words[0]).read_text(encoding="utf-8")
            assert not [word for word in words if word.startswith("--") and f'"{word}"' not in source]


def test_python_that_is_not_run_imports_what_exists():
    for block in BLOCKS:
        for node in ast.walk(ast.parse(block.code)) if block.excuse and block.language == "python" else ():
            if isinstance(node, ast.ImportFrom):
                module = importlib.import_module(node.module)
                assert all(hasattr(module, alias.name) for alias in node.names), block.place


@each([block for block in BLOCKS if block.language == "toml"])
def test_toml_passes_its_reader(block, tmp_path):
    keys, file = tomllib.loads(block.code), tmp_path / "example.toml"
    file.write_text(block.code, encoding="utf-8")
    if "layout" in keys:
        layout = next(layout for layout in LAYOUTS if layout.name == keys["layout"])
        parse(layout.options, {key: keys[key] for key in keys.keys() - {"layout", "root"}}, block.place)
    elif "images" in keys:
        parse(Description, keys, block.place)
    else:
        (read_plan if "recipe" in keys else read_recipe)(file)


@pytest.mark.parametrize("script", sorted(ROOT.glob("docs/pictures/*.py")), ids=lambda script: script.stem)
def test_the_script_of_a_picture_imports_what_exists(script):
    assert callable(runpy.run_path(str(script))["main"])


def test_a_wrong_command_is_noticed():
    for words in (["studdy"], ["study", "demo", "--out=x", "--gpu=all"], ["data", "check"]):
        with pytest.raises((AssertionError, BadParameter.__base__)):  # click's UsageError, which typer may vendor
            parameters(words)


@pytest.mark.parametrize("file", SOURCES, ids=lambda file: file.stem)
def test_the_examples_in_docstrings_run(file):
    failed, tried = doctest.testmod(
        importlib.import_module(".".join(file.relative_to(ROOT / "src").with_suffix("").parts))
    )
    assert tried and not failed
