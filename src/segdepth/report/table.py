"""A table of results: its cells, and its CSV and LaTeX files."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby
from pathlib import Path
from typing import Literal, NamedTuple

from segdepth.core.errors import SegdepthError
from segdepth.report.labels import ARROWS
from segdepth.storage.files import write_csv, write_text
from segdepth.viz.canvas import printable


@dataclass(frozen=True)
class Measured:
    """Reads as "value ± spread" above its 95 % `interval`, with whichever it has, and is ranked by its value.

    A `remark`, such as "within noise", stands below it on the page.
    """

    value: float | None
    spread: float | None = None
    interval: Sequence[float] | None = None
    remark: str = ""


# None and NaN stand for what is undefined.
Value = str | float | Measured | None


class Quoted(tuple[Value, ...]):
    """A row with the paper's figures. It is set apart, and takes no part in the ranking."""


@dataclass(frozen=True)
class Heading:
    """Among the rows, it starts a part of the table. Each part has its own best cells."""

    title: str


Row = Sequence[Value] | Heading


@dataclass(frozen=True)
class Column:
    """
    Attributes:
        group: A heading shared with its neighbours of the same group.
        better: The direction in which the best cell lies; None marks no cell.
        digits: After the decimal point. An int has none.
        signed: Whether positive numbers get a plus, as differences do.
    """

    title: str
    group: str = ""
    better: Literal["higher", "lower"] | None = None
    digits: int = 3
    signed: bool = False


class Cell(NamedTuple):
    text: str
    interval: str
    best: bool


class Line(NamedTuple):
    """A row, with the title of the part that it is in."""

    part: str
    quoted: bool
    values: Sequence[Value]
    cells: Sequence[Cell]


@dataclass(frozen=True)
class Table:
    """The first column names the rows. `name` is that of its CSV and LaTeX files, as far as a file name allows."""

    columns: Sequence[Column]
    rows: Sequence[Row]
    caption: str = ""
    name: str = "table"

    def __post_init__(self) -> None:
        for row in self._values():
            if len(row) != len(self.columns):
                raise SegdepthError(f"The row {row!r} has {len(row)} cells. Give one per column: {len(self.columns)}.")

    def groups(self) -> list[tuple[str, int]]:
        """Each run of columns in one group, as its heading and its length."""
        return [(group, len(list(run))) for group, run in groupby(column.group for column in self.columns)]

    def holds_text(self, index: int) -> bool:
        return all(row[index] is None or isinstance(row[index], str) for row in self._values())

    def without_empty_columns(self) -> "Table":
        """Leaves out the columns in which only quoted rows have a value, or none has."""
        ours = [row for row in self._values() if not isinstance(row, Quoted)]
        kept = [index for index in range(len(self.columns)) if any(_is_defined(row[index]) for row in ours)]
        rows = [
            row if isinstance(row, Heading) else (Quoted if isinstance(row, Quoted) else list)(row[i] for i in kept)
            for row in self.rows
        ]
        return Table([self.columns[index] for index in kept], rows, self.caption, self.name)

    def lines(self) -> list[Line]:
        """Values that read the same share the mark, and a column in which all do has none."""
        parts: list[tuple[str, list[Sequence[Value]]]] = [("", [])]
        for row in self.rows:
            if isinstance(row, Heading):
                parts.append((row.title, []))
            else:
                parts[-1][1].append(row)
        lines = []
        for title, rows in parts:
            cells = zip(*(_cells(column, rows, index) for index, column in enumerate(self.columns)), strict=True)
            lines += [Line(title, isinstance(row, Quoted), row, each) for row, each in zip(rows, cells, strict=True)]
        return lines

    def _values(self) -> list[Sequence[Value]]:
        return [row for row in self.rows if not isinstance(row, Heading)]


def number_of(value: Value) -> float | None:
    """None for text and for what is undefined."""
    number = value.value if isinstance(value, Measured) else value
    return None if number is None or isinstance(number, str) or math.isnan(number) else number


def written(value: Value, digits: int = 3, signed: bool = False) -> str:
    """As it stands in a cell or a sentence, without its interval."""
    if isinstance(value, str):
        return value
    if (number := number_of(value)) is None:
        return "–"
    sign = "+" * signed
    text = (f"{number:{sign},}" if isinstance(number, int) else f"{number:{sign}z,.{digits}f}").replace("-", "−")
    spread = number_of(value.spread) if isinstance(value, Measured) else None
    return text if spread is None else f"{text} ± {written(spread, digits)}"


def percent(share: float) -> str:
    return f"{100 * share:.1f} %"


def _is_defined(value: Value) -> bool:
    return isinstance(value, str) or number_of(value) is not None


def _cells(column: Column, rows: list[Sequence[Value]], index: int) -> list[Cell]:
    numbers = [None if isinstance(row, Quoted) else number_of(row[index]) for row in rows]
    ranks = [None if number is None else round(float(number), column.digits) for number in numbers]
    distinct = {rank for rank in ranks if rank is not None}
    best = (max if column.better == "higher" else min)(distinct) if column.better and len(distinct) > 1 else math.nan
    return [
        Cell(written(row[index], column.digits, column.signed), _interval(row[index], column), rank == best)
        for row, rank in zip(rows, ranks, strict=True)
    ]


def _interval(value: Value, column: Column) -> str:
    if not isinstance(value, Measured) or value.interval is None or number_of(value) is None:
        return ""
    return " to ".join(written(end, column.digits, column.signed) for end in value.interval)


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
