"""A table of results: its cells as text, and its columns for a CSV file."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import groupby
from typing import Literal, NamedTuple


@dataclass(frozen=True)
class Measured:
    """A value that is shown as "value ± spread", above its 95 % `interval` and a `remark` such as "within noise"."""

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
    """A row that starts a part of the table. Each part is ranked by itself."""

    title: str


Row = Sequence[Value] | Heading


@dataclass(frozen=True)
class Column:
    """
    Attributes:
        group: A heading shared with its neighbours of the same group.
        better: The direction in which the best cell lies. With None, no cell is highlighted.
        digits: After the decimal point. An int has none.
        signed: Whether positive numbers get a plus, as differences do.
    """

    title: str
    group: str = ""
    better: Literal["higher", "lower"] | None = None
    digits: int = 3
    signed: bool = False


class Cell(NamedTuple):
    """A value as text. It is `best` if its interval lies wholly beyond those of the other rows."""

    text: str
    interval: str
    remark: str
    best: bool


class Line(NamedTuple):
    """A row, with the title of the part that it is in."""

    part: str
    quoted: bool
    values: Sequence[Value]
    cells: Sequence[Cell]


@dataclass(frozen=True)
class Table:
    """The first column names the rows. `name` is that of its CSV and LaTeX files."""

    columns: Sequence[Column]
    rows: Sequence[Row]
    caption: str = ""
    name: str = "table"

    def groups(self) -> list[tuple[str, int]]:
        """Return the heading and the length of each run of columns in one group."""
        return [(group, len(list(run))) for group, run in groupby(column.group for column in self.columns)]

    def holds_text(self, index: int) -> bool:
        return all(isinstance(row[index], str | None) for row in self.rows if not isinstance(row, Heading))

    def with_columns(self, indices: Sequence[int]) -> "Table":
        """Return the table with only these columns."""

        def narrowed(row: Sequence[Value]) -> Sequence[Value]:
            values = [row[index] for index in indices]
            return Quoted(values) if isinstance(row, Quoted) else values

        rows = [row if isinstance(row, Heading) else narrowed(row) for row in self.rows]
        return replace(self, columns=[self.columns[index] for index in indices], rows=rows)

    def without_empty_columns(self) -> "Table":
        """Return the table without the columns in which none of our own rows has a value."""
        ours = [row for row in self.rows if not isinstance(row, Heading | Quoted)]
        return self.with_columns([i for i in range(len(self.columns)) if any(_is_defined(row[i]) for row in ours)])

    def lines(self) -> list[Line]:
        """Return the rows with their formatted cells."""
        parts: list[tuple[str, list[Sequence[Value]]]] = [("", [])]
        for row in self.rows:
            if isinstance(row, Heading):
                parts.append((row.title, []))
            else:
                parts[-1][1].append(row)
        lines = []
        for title, rows in parts:
            by_column = [_cells(column, [row[i] for row in rows]) for i, column in enumerate(self.columns)]
            for row, cells in zip(rows, zip(*by_column, strict=True), strict=True):
                lines.append(Line(title, isinstance(row, Quoted), row, cells))
        return lines


def format_value(value: Value, digits: int = 3, signed: bool = False) -> str:
    """Return a value as it stands in a cell or a sentence, without its interval."""
    if isinstance(value, str):
        return value
    if (number := _number(value)) is None:
        return "–"
    sign = "+" if signed else ""
    text = f"{number:{sign},}" if isinstance(number, int) else f"{number:{sign}z,.{digits}f}"
    if isinstance(value, Measured) and _number(value.spread) is not None:
        text += f" ± {format_value(value.spread, digits)}"
    return text.replace("-", "−")


def percent(share: float) -> str:
    return f"{100 * share:.1f} %"


def _number(value: Value) -> float | None:
    """Return a cell's numeric value, or None if it is text or undefined."""
    number = value.value if isinstance(value, Measured) else value
    return None if number is None or isinstance(number, str) or math.isnan(number) else number


def _is_defined(value: Value) -> bool:
    return isinstance(value, str) or _number(value) is not None


def _cells(column: Column, values: Sequence[Value]) -> list[Cell]:
    """Format a column's values, and mark the one that is clearly best."""
    best, cells = _clear_leader(column, values), []
    for index, value in enumerate(values):
        interval, remark = "", ""
        if isinstance(value, Measured) and _is_defined(value):
            interval = " to ".join(format_value(end, column.digits, column.signed) for end in value.interval or ())
            remark = value.remark
        cells.append(Cell(format_value(value, column.digits, column.signed), interval, remark, index == best))
    return cells


def _clear_leader(column: Column, values: Sequence[Value]) -> int | None:
    """Return the index of the value whose interval lies wholly on the better side of all the others."""
    ours = {i: value for i, value in enumerate(values) if isinstance(value, Measured) and _is_defined(value)}
    sign = 1 if column.better == "higher" else -1
    merits = {i: sorted(sign * end for end in value.interval) for i, value in ours.items() if value.interval}
    if column.better is None or len(merits) < 2 or len(merits) < len(ours):
        return None
    leader, *others = sorted(merits, key=lambda index: merits[index][0], reverse=True)
    return leader if all(merits[leader][0] > merits[other][1] for other in others) else None


def csv_columns(table: Table) -> list[tuple[str, list[object]]]:
    """Return each CSV column's title and unrounded values. Spreads, intervals and remarks get columns of their own."""
    lines = table.lines()
    columns: list[tuple[str, list[object]]] = []
    if any(line.part for line in lines):
        columns.append(("part", [line.part for line in lines]))
    for index, column in enumerate(table.columns):
        title = f"{column.group}: {column.title}" if column.group else column.title
        fields = [_csv_fields(line.values[index]) for line in lines]
        for place, suffix in enumerate(("", " spread", " low", " high", " remark")):
            if not suffix or any(each[place] is not None for each in fields):
                columns.append((title + suffix, [each[place] for each in fields]))
    if any(line.quoted for line in lines):
        columns.append(("source", ["paper" if line.quoted else "measured" for line in lines]))
    return columns


def _csv_fields(value: Value) -> tuple[object, ...]:
    if isinstance(value, Measured):
        return value.value, value.spread, *(value.interval or (None, None)), value.remark or None
    return value, None, None, None, None
