"""Writing a page as one self-contained HTML file, with its tables and figures also as files of their own."""

import base64
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import asdict, replace
from functools import cache
from pathlib import Path

from jinja2 import Environment, PackageLoader, StrictUndefined, Template

from segdepth.core.progress import track
from segdepth.evaluation.examples import REPORT_FILE
from segdepth.report.blocks import Chart, Page, Viewer
from segdepth.report.figures import draw_chart, styles_for
from segdepth.report.latex import table_latex
from segdepth.report.table import Table, csv_columns
from segdepth.storage.files import atomic, csv_text, write_text
from segdepth.storage.run_dir import RunDir

FORMAT = 1


def write_report(page: Page, out: RunDir) -> Path:
    """Write report.html, tables/ and figures/, and return the page's path.

    All is rendered before any file is replaced, and what only an earlier report had is removed last.
    """
    charts = [block for block in page.blocks() if isinstance(block, Chart)]
    styles = styles_for(charts)
    drawings = {chart.name: draw_chart(chart, styles) for chart in track(charts, "Drawing the report")}
    files = {f"figures/{name}.pdf": drawing.pdf for name, drawing in drawings.items()}
    for table in (block for block in page.blocks() if isinstance(block, Table)):
        columns = csv_columns(table)
        if page.notes:
            columns.append(("note", [" ".join(page.notes)] * len(table.lines())))
        header, values = zip(*columns, strict=True)
        files[f"tables/{table.name}.csv"] = csv_text(header, zip(*values, strict=True)).encode()
        files[f"tables/{table.name}.tex"] = table_latex(
            replace(table, caption=" ".join([table.caption, *page.notes]).strip())
        ).encode()
    html = _template().render(
        page=page,
        sections=[section for section in page.sections if section.blocks],
        format=FORMAT,
        drawings=drawings,
        files={name: _base64(content) for name, content in files.items()},
        has_viewer=any(isinstance(block, Viewer) for block in page.blocks()),
    )

    paths = {name: out.file(name) for name in (*files, REPORT_FILE)}  # refuses the names of a user's own files
    for name, content in files.items():
        with atomic(paths[name]) as temporary:
            temporary.write_bytes(content)
    write_text(paths[REPORT_FILE], html)
    _remove_outdated(out, current=files)
    return paths[REPORT_FILE]


def _remove_outdated(out: RunDir, current: Iterable[str]) -> None:
    for folder in ("tables", "figures"):
        found = {f"{folder}/{path.name}" for path in (out.path / folder).glob("*")}
        for name in filter(out.has, found.difference(current)):
            out.file(name).unlink()
        with suppress(OSError):  # it holds something, or never existed
            (out.path / folder).rmdir()


@cache
def _template() -> Template:
    loader = PackageLoader("segdepth.report")
    templates = Environment(loader=loader, autoescape=True, undefined=StrictUndefined, trim_blocks=True)
    templates.filters["kind"] = lambda block: type(block).__name__
    templates.filters["viewer_data"] = _viewer_data
    templates.policies["json.dumps_kwargs"] = {"separators": (",", ":"), "default": _base64}
    return templates.get_template("page.html.jinja")


def _viewer_data(viewer: Viewer) -> list[object]:
    # Pairs, since JavaScript would reorder the keys of an object that look like numbers.
    return [[name, [asdict(example) for example in examples]] for name, examples in viewer.examples.items()]


def _base64(content: bytes) -> str:
    return base64.b64encode(content).decode()
