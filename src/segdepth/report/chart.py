"""A figure as plain data."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

# None and NaN leave a gap.
Numbers = Sequence[float | None]
Intervals = Sequence[Sequence[float] | None]


@dataclass(frozen=True)
class Series:
    """Its `name` decides its colour, marker and dashes, which are the same in every chart of a page.

    Attributes:
        x: For bars, the category of each.
        intervals: The low and high end for each y: a band around a line, or error bars.
        x_intervals: The same for each x of points.
        quoted: These are the paper's figures: drawn hollow and dotted, and named as the paper's.
        bound: Names what this is instead of the method's own curve, such as "oracle". It is drawn thin and dotted.
    """

    name: str
    x: Numbers | Sequence[str]
    y: Numbers
    intervals: Intervals | None = None
    x_intervals: Intervals | None = None
    quoted: bool = False
    bound: str = ""

    @property
    def label(self) -> str:
        """In a legend."""
        return self.name + (f", {self.bound}" if self.bound else "") + (" (paper)" if self.quoted else "")


@dataclass(frozen=True)
class Panel:
    """
    Attributes:
        kind: Bars lie on their side, so that their names can be read: `y_label` then stands below them.
        log_x: A logarithmic x axis.
        diagonal: Draws y = x, with both axes from 0 to 1.
        y_range: Default: that of the values.
        note: A line below the panel, such as the areas under its curves.
    """

    title: str
    x_label: str
    y_label: str
    series: Sequence[Series]
    kind: Literal["lines", "points", "bars"] = "lines"
    log_x: bool = False
    diagonal: bool = False
    y_range: tuple[float, float] | None = None
    note: str = ""


@dataclass(frozen=True)
class Chart:
    """Panels with one legend. On the page they wrap; in the PDF file, called `name`, up to three stand in a row."""

    panels: Sequence[Panel]
    caption: str = ""
    name: str = "figure"
