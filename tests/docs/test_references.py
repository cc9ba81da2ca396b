"""What the docs point to exists, and the reference leaves nothing out."""

import inspect
import re
import tomllib
from urllib.parse import unquote, urlsplit

import pytest
from docs.commands import PROGRAM, every_command, find, flags
from docs.pages import PAGES, ROOT, anchors, links, spans

import segdepth
from segdepth.data.description import Description
from segdepth.study.plan import Plan
from segdepth.training.recipe import Recipe


def text(name):
    return (ROOT / name).read_text(encoding="utf-8")


def code(page):
    return [span.content for span in spans(page, "code_inline")]


def keys(settings, prefix=""):
    for name, field in settings.model_fields.items():
        if hasattr(field.annotation, "model_fields"):
            yield from keys(field.annotation, f"{prefix}{name}.")
        else:
            yield prefix + name


@pytest.mark.parametrize("page", PAGES)
def test_every_link_and_anchor_exists(page):
    for link in links(page):
        parts = urlsplit(link)
        if not parts.scheme:
            target = (ROOT / page).parent / unquote(parts.path) if parts.path else ROOT / page
            assert target.exists(), link
            assert not parts.fragment or unquote(parts.fragment) in anchors(target), link


@pytest.mark.parametrize("page", PAGES)
def test_commands_and_files_in_the_text_exist(page):
    for span in code(page):
        if span.startswith("segdepth ") and span != "segdepth format":
            command, words = find(span.split()[1:])
            assert {word for word in words if word.startswith("--")} <= {*flags(command), "--help"}, span
            assert not hasattr(command, "commands") or not words or not words[0][0].islower(), span
        for path in re.findall(r"(?<![\w/])(?:benchmarks|docs|src|tests)/[\w/.-]*(?![\w/.*<-])", span):
            assert (ROOT / path).exists() or "NAME" in path, span


def test_every_page_has_a_name_and_a_title_of_its_own():
    titles = [text(page).partition("\n")[0] for page in PAGES]
    assert all(title.startswith("# ") for title in titles)
    assert len(set(titles)) == len({page.rpartition("/")[2] for page in PAGES}) == len(PAGES)


def test_the_readme_leads_to_every_page():
    assert set(PAGES) - {"README.md"} <= {link.partition("#")[0] for link in links("README.md")}


def test_the_table_of_commands_is_the_program_s():
    page = text("docs/commands.md")
    scoring = re.search(r"The \[scoring flags].*?\n\n", page, re.DOTALL)[0]
    table = page.partition("## The commands")[2].partition("## ")[0]
    listed = {}
    for name, row in re.findall(r"^\| `([a-z ]*[a-z])(.*)", table, re.MULTILINE):
        row = row.replace("the scoring flags", scoring) + " `--overwrite`" * ("`--out`" in row)
        listed[name] = set(re.findall(r"`(--[\w-]+)`", row))
    assert listed == {name: flags(command) for name, command in every_command().items()}
    assert all(flag in page for flag in flags(PROGRAM))


def test_every_public_name_is_listed_with_its_arguments():
    listed = {span.partition("(")[0]: span for span in sorted(code("docs/python.md"), key=len)}
    assert set(segdepth.__all__) <= set(listed)
    for name in ("load", "build", "Predictor"):
        assert all(argument in listed[name] for argument in inspect.signature(getattr(segdepth, name)).parameters)


@pytest.mark.parametrize(("page", "settings"), [("training", Recipe), ("datasets", Description), ("studies", Plan)])
def test_every_key_is_explained(page, settings):
    explained = {span.strip("[]") for span in code(f"docs/{page}.md")}
    # The format number has a page of its own, fog and rain are shifts, and the last two tables have their own pages.
    elsewhere = ("format", "fog.", "rain.", "scoring.", "slurm.")
    assert not [key for key in keys(settings) if key not in explained and not key.startswith(elsewhere)]


def test_the_citation_and_the_extras_are_this_release_s():
    assert f"\nversion: {segdepth.__version__}\n" in text("CITATION.cff")
    extras = tomllib.loads(text("pyproject.toml"))["project"]["optional-dependencies"]
    assert set(extras) - {"dev"} <= set(code("docs/commands.md"))
