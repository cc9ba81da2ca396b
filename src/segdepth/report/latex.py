"""A table as LaTeX that fits the page of an article and needs no package but booktabs."""

import textwrap
from collections.abc import Iterator, Sequence
from itertools import groupby, zip_longest
from typing import NamedTuple

from segdepth.report.labels import ARROWS
from segdepth.report.table import Cell, Column, Line, Table
from segdepth.viz.canvas import printable

FORMAT = 1
_TEXT_WIDTH, _COLUMN_GAP = 345, 5  # points: the text of the class `article` at 10 pt, and twice our \tabcolsep
_LINES_PER_PAGE = 48
_WRAP_TITLE, _WRAP_TEXT, _WRAP_HEADING = 10, 15, 30  # ems
_GREEK = {"α": "alpha", "β": "beta", "δ": "delta", "σ": "sigma", "Δ": "Delta"}
_MATHS = {"±": "pm", "×": "times", "÷": "div", "↑": "uparrow", "↓": "downarrow", "≤": "leq", "≥": "geq", "≈": "approx"}
_WORDS = {"\\": "backslash", "~": "asciitilde", "^": "asciicircum", "<": "less", ">": "greater", "|": "bar"}
_ESCAPES = str.maketrans(
    {letter: f"\\{letter}" for letter in "#$%&_{}"}
    # After \\ a bracket or a star would be an argument, and the others form ligatures.
    | {letter: f"{{{letter}}}" for letter in "[]*`'"}
    | {letter: f"\\text{name}{{}}" for letter, name in _WORDS.items()}
    | {letter: f"$\\{name}$" for letter, name in (_GREEK | _MATHS).items()}
    | {"-": "-{}", "−": "$-$", "–": "--", "²": "$^2$", '"': '\\texttt{"}'}
)


class _Text(NamedTuple):
    """One printed line of a cell, and the command that styles it."""

    words: str
    command: str = ""

    def latex(self) -> str:
        escaped = self.words.translate(_ESCAPES)
        return f"{{\\{self.command} {escaped}}}" if self.command and escaped else escaped

    def width(self) -> float:
        """Return an estimate of the width in points, on the high side for Computer Modern."""
        return {"tiny": 6.2, "bfseries": 9.2}.get(self.command, 8) * _ems(self.words)


def table_latex(table: Table) -> str:
    """Return the table for \\input. One that is too wide or too long for a page becomes several tabulars."""
    output = [
        f"% segdepth table, format {FORMAT}. Needs \\usepackage{{booktabs}}.",
        f"% {printable(table.caption).translate(_ESCAPES)}",
        "% Pages can break between its tabulars, so input a long table outside a float.",
        "\\begingroup\\footnotesize\\setlength{\\tabcolsep}{2.5pt}%",
    ]
    for part in map(table.with_columns, _split_columns(table)):
        for lines in _split_lines(part):
            output += _tabular(part, lines)
    return "\n".join([*output, "\\endgroup", ""])


def _split_columns(table: Table) -> list[list[int]]:
    """Return the columns of each tabular. Each repeats the first column, and a group stays whole if it can."""
    rows = [[_title(column) for column in table.columns], *map(_cells, table.lines())]
    widths = [
        _COLUMN_GAP + max((text.width() for cell in cells for text in cell), default=0)
        for cells in zip(*rows, strict=True)
    ]

    def fits(indices: Sequence[int]) -> bool:
        return sum(widths[index] for index in indices) - _COLUMN_GAP <= _TEXT_WIDTH

    parts = [[0]]
    for _, run in groupby(range(1, len(widths)), lambda index: table.columns[index].group):
        group = list(run)
        for indices in [group] if fits([0, *group]) else [[index] for index in group]:
            if len(parts[-1]) > 1 and not fits(parts[-1] + indices):
                parts.append([0])
            parts[-1] += indices
    return parts


def _split_lines(table: Table) -> list[list[Line]]:
    pages: list[list[Line]] = [[]]
    height = 0
    for line in table.lines():
        if all(value is None for value in line.values[1:]):  # such as a depth model under the columns of the classes
            continue
        starts_part = not pages[-1] or line.part != pages[-1][-1].part
        needed = max(map(len, _cells(line))) + (2 if starts_part else 0)
        if height + needed > _LINES_PER_PAGE:
            pages.append([])
            height = 2
        pages[-1].append(line)
        height += needed
    return pages


def _tabular(table: Table, lines: Sequence[Line]) -> Iterator[str]:
    """Yield the lines of LaTeX for one tabular."""
    alignment = "".join("l" if table.holds_text(index) else "r" for index in range(len(table.columns)))
    yield f"\\noindent\\begin{{tabular}}{{@{{}}{alignment}@{{}}}}"
    yield "\\toprule"
    if any(column.group for column in table.columns):
        yield " & ".join(_spanning(span, "c", _Text(printable(group))) for group, span in table.groups()) + " \\\\"
        end = 0
        for group, span in table.groups():
            end += span
            if group:
                yield f"\\cmidrule(lr){{{end - span + 1}-{end}}}"
    yield from _rows([_title(column) for column in table.columns])
    for part, run in groupby(lines, lambda line: line.part):
        yield "\\midrule"
        for text in _wrapped(part, _WRAP_HEADING, "scshape"):
            yield _spanning(len(table.columns), "@{}l", text) + " \\\\"
        for line in run:
            yield from _rows(_cells(line))
    yield "\\bottomrule"
    yield "\\end{tabular}\\par\\medskip"


def _title(column: Column) -> list[_Text]:
    return _wrapped(column.title + ARROWS[column.better], _WRAP_TITLE)


def _cells(line: Line) -> list[list[_Text]]:
    """Return the lines of text in each cell of a row."""
    first, *others = line.cells
    if line.quoted:
        first = first._replace(text=f"{first.text} (paper)")
    return [_cell(cell, line.quoted) for cell in (first, *others)]


def _cell(cell: Cell, quoted: bool) -> list[_Text]:
    """Return a cell's lines of text, with its interval last."""
    words = f"{cell.text} ({cell.remark})" if cell.remark else cell.text
    bold = cell.best or cell.remark == "worse"
    texts = _wrapped(words, _WRAP_TEXT, "itshape" if quoted else "bfseries" if bold else "")
    return [*texts, _Text(cell.interval, "tiny")] if cell.interval else texts


def _wrapped(words: str, ems: float, command: str = "") -> list[_Text]:
    """Wrap text to a width of about `ems`, with each line in the LaTeX font `command`."""
    words = printable(words)
    if not words.strip():
        return []
    return [_Text(line, command) for line in textwrap.wrap(words, int(ems * len(words) / _ems(words)))]


def _rows(cells: Sequence[Sequence[_Text]]) -> Iterator[str]:
    """Yield the LaTeX rows for one table row, whose cells may have several lines."""
    rows = list(zip_longest(*cells, fillvalue=_Text("")))
    for texts, following in zip_longest(rows, rows[1:], fillvalue=()):
        only_intervals_follow = {text.command for text in following if text.words} == {"tiny"}
        yield " & ".join(text.latex() for text in texts) + (" \\\\[-4pt]" if only_intervals_follow else " \\\\")


def _spanning(columns: int, alignment: str, text: _Text) -> str:
    return f"\\multicolumn{{{columns}}}{{{alignment}}}{{{text.latex()}}}"


def _ems(words: str) -> float:
    """Estimate the width of a text in ems."""

    def width(letter: str) -> float:
        if letter in " .,()|fijlt":
            return 0.4
        if letter in "MW":
            return 1.1
        return 0.9 if letter.isupper() or letter in "mw+%&#@=<>" or not letter.isascii() else 0.56

    return sum(map(width, words))
