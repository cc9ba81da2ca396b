"""A page as one HTML file that needs nothing beside it, with its tables and figures as files of their own."""

import base64
import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import asdict
from functools import cache
from pathlib import Path
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined, Template

from segdepth.core.progress import track
from segdepth.evaluation.examples import REPORT_FILE
from segdepth.report.blocks import Chart, Page, Viewer
from segdepth.report.figures import Drawing, draw_chart, styles_for
from segdepth.report.table import Table, write_table_csv, write_table_latex
from segdepth.storage.files import atomic, write_text
from segdepth.storage.run_dir import RunDir

FORMAT = 1


def write_report(page: Page, out: RunDir) -> Path:
    """Writes report.html, tables/ and figures/, and removes what only an earlier report had. Returns its path."""
    tables = _named([block for block in page.blocks() if isinstance(block, Table)])
    charts = _named([block for block in page.blocks() if isinstance(block, Chart)])
    styles, drawings = styles_for(charts.values()), dict[str, Drawing]()
    for name, table in tables.items():
        write_table_csv(out.file(f"tables/{name}.csv"), table)
        write_table_latex(out.file(f"tables/{name}.tex"), table)
    for name, chart in track(charts.items(), "Drawing the report"):
        drawings[name] = draw_chart(chart, styles, f"figure-{len(drawings)}")
        with atomic(out.file(f"figures/{name}.pdf")) as temporary:
            temporary.write_bytes(drawings[name].pdf)
    _remove_others(out, "tables", set(tables))
    _remove_others(out, "figures", set(charts))

    names = {id(block): name for named in (tables, charts) for name, block in named.items()}
    html = _template().render(
        page=page,
        sections=[section for section in page.sections if section.blocks],
        format=FORMAT,
        name_of=lambda block: names[id(block)],
        drawings=drawings,
        has_viewer=any(isinstance(block, Viewer) for block in page.blocks()),
    )
    write_text(out.file(REPORT_FILE), html)
    return out.path / REPORT_FILE


def _named(blocks: Sequence[Any]) -> dict[str, Any]:
    """By names that are distinct, and safe on any file system and in \\input."""
    named: dict[str, Any] = {}
    for block in {id(block): block for block in blocks}.values():
        name = stem = re.sub(r"[^a-z0-9]+", "-", block.name.lower())[:60].strip("-") or "unnamed"
        number = 1
        while name in named:
            name = f"{stem}-{(number := number + 1)}"
        named[name] = block
    return named


def _remove_others(out: RunDir, folder: str, names: set[str]) -> None:
    for path in (out.path / folder).glob("*"):
        if path.stem not in names and out.has(f"{folder}/{path.name}"):
            path.unlink()
    with suppress(OSError):  # it holds something, or never existed
        (out.path / folder).rmdir()


@cache
def _template() -> Template:
    loader = PackageLoader("segdepth.report")
    templates = Environment(loader=loader, autoescape=True, undefined=StrictUndefined, trim_blocks=True)
    templates.filters["kind"] = lambda block: type(block).__name__
    templates.filters["plain"] = lambda viewer: [[name, [*map(asdict, each)]] for name, each in viewer.exhibits.items()]
    templates.policies["json.dumps_kwargs"] = {"separators": (",", ":"), "default": _base64}
    return templates.get_template("page.html.jinja")


def _base64(content: bytes) -> str:
    return base64.b64encode(content).decode()
