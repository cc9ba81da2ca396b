"""A table as CSV and as LaTeX."""

from collections.abc import Iterator
from itertools import groupby
from pathlib import Path

from segdepth.core.files import write_text
from segdepth.core.spreadsheet import write_csv
from segdepth.report.compose import printable
from segdepth.report.labels import ARROWS
from segdepth.report.table import Cell, Line, Measured, Table, Value

FORMAT = 1
_GREEK = {"α": "alpha", "β": "beta", "δ": "delta", "σ": "sigma", "Δ": "Delta"}
_MATHS = {"±": "pm", "×": "times", "↑": "uparrow", "↓": "downarrow", "≤": "leq", "≥": "geq", "≈": "approx"}
_WORDS = {"\\": "backslash", "~": "asciitilde", "^": "asciicircum", "<": "less", ">": "greater", "|": "bar"}
_LATEX = str.maketrans(
    {letter: f"\\{letter}" for letter in "#$%&_{}"}
    # After \\ a bracket or a star would be an argument, and the others form ligatures.
    | {letter: f"{{{letter}}}" for letter in "[]*`'"}
    | {letter: f"\\text{name}{{}}" for letter, name in _WORDS.items()}
    | {letter: f"$\\{name}$" for letter, name in (_GREEK | _MATHS).items()}
    | {"-": "-{}", "−": "$-$", "–": "--", "²": "$^2$", '"': '\\texttt{"}'}
)


def write_table_csv(path: Path, table: Table) -> None:
    """Unrounded, with columns of their own for spreads and intervals, the parts' titles and what is the paper's."""
    lines, columns = table.lines(), list[tuple[str, list[object]]]()
    if any(line.part for line in lines):
        columns.append(("part", [line.part for line in lines]))
    for index, column in enumerate(table.columns):
        title = f"{column.group}: {column.title}" if column.group else column.title
        pieces = [_pieces(line.values[index]) for line in lines]
        for place, ending in enumerate(("", " spread", " low", " high", " remark")):
            if not ending or any(each[place] is not None for each in pieces):
                columns.append((title + ending, [each[place] for each in pieces]))
    if any(line.quoted for line in lines):
        columns.append(("source", ["paper" if line.quoted else "measured" for line in lines]))
    write_csv(path, [title for title, _ in columns], zip(*(values for _, values in columns), strict=True))


def write_table_latex(path: Path, table: Table) -> None:
    """A tabular for the package booktabs, to be put in a table with \\input."""
    alignment = "".join("l" if table.holds_text(index) else "r" for index in range(len(table.columns)))
    head = [f"% segdepth table, format {FORMAT}. Needs \\usepackage{{booktabs}}.", f"% {_escaped(table.caption)}"]
    body = [f"\\begin{{tabular}}{{{alignment}}}", "\\toprule", *_header(table), *_body(table), "\\bottomrule"]
    write_text(path, "\n".join([*head, *body, "\\end{tabular}", ""]))


def _pieces(value: Value) -> tuple[object, ...]:
    if isinstance(value, Measured):
        return value.value, value.spread, *(value.interval or (None, None)), value.remark or None
    return value, None, None, None, None


def _escaped(text: str) -> str:
    return printable(text).translate(_LATEX)


def _header(table: Table) -> Iterator[str]:
    if any(column.group for column in table.columns):
        yield _row([f"\\multicolumn{{{span}}}{{c}}{{{_escaped(group)}}}" for group, span in table.groups()])
        end = 0
        for group, span in table.groups():
            end += span
            if group:
                yield f"\\cmidrule(lr){{{end - span + 1}-{end}}}"
    # The braces keep a bracket from being read as an argument of \cmidrule.
    yield _row([f"{{{_escaped(column.title + ARROWS[column.better])}}}" for column in table.columns])


def _body(table: Table) -> Iterator[str]:
    for part, lines in groupby(table.lines(), lambda line: line.part):
        yield "\\midrule"
        if part:
            yield _row([f"\\multicolumn{{{len(table.columns)}}}{{l}}{{\\textsc{{{_escaped(part)}}}}}"])
        for line in lines:
            has_intervals = any(cell.interval for cell in line.cells)
            yield _row([_cell(cell, line, index) for index, cell in enumerate(line.cells)]) + "[-4pt]" * has_intervals
            if has_intervals:
                yield _row([f"{{\\tiny {_escaped(cell.interval)}}}" if cell.interval else "" for cell in line.cells])


def _cell(cell: Cell, line: Line, index: int) -> str:
    text = _escaped(cell.text + (" (paper)" if line.quoted and index == 0 else ""))
    return f"\\textit{{{text}}}" if line.quoted else f"\\textbf{{{text}}}" if cell.best else text


def _row(cells: list[str]) -> str:
    return " & ".join(cells) + " \\\\"
