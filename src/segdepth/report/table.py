"""A table of results as plain data, and how its cells read."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import Literal, NamedTuple

from segdepth.core.errors import SegdepthError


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
