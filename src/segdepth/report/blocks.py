"""The blocks that a page is made of, as plain data. Every string is text, never markup."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Literal

from segdepth.evaluation.examples import ViewerExample
from segdepth.report.table import Table

# None and NaN leave a gap.
Numbers = Sequence[float | None]
Intervals = Sequence[Sequence[float] | None]


@dataclass(frozen=True)
class Series:
    """A curve, a point or a set of bars. Its `name` decides its style, which is the same throughout a page.

    Attributes:
        x: For bars, the category of each.
        intervals: The low and high end for each y: a band around a line, or error bars.
        x_intervals: The same for each x of points.
        quoted: These are the paper's figures: drawn hollow and dotted, and named as the paper's.
        bound: The name of the reference curve that this is, such as "oracle". It is drawn thin and dotted.
    """

    name: str
    x: Numbers | Sequence[str]
    y: Numbers
    intervals: Intervals | None = None
    x_intervals: Intervals | None = None
    quoted: bool = False
    bound: str = ""


@dataclass(frozen=True)
class Panel:
    """One pair of axes.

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


@dataclass(frozen=True)
class Finding:
    """A short claim, the figures behind it, a verdict as its `tag`, and the smaller claims that it rests on."""

    claim: str
    evidence: str = ""
    tag: str = ""
    parts: Sequence["Finding"] = ()


@dataclass(frozen=True)
class Findings:
    items: Sequence[Finding]


@dataclass(frozen=True)
class Caution:
    """A warning box."""

    title: str
    lines: Sequence[str]


@dataclass(frozen=True)
class Facts:
    """Names and their values, such as settings. Nested mappings are flattened to dotted names."""

    entries: Mapping[str, object]

    def flat(self) -> Iterator[tuple[str, str]]:
        """Yield each dotted name with its value as text."""
        for name, value in self.entries.items():
            if isinstance(value, Mapping) and value:
                yield from ((f"{name}.{inner}", text) for inner, text in Facts(value).flat())
            else:
                yield name, _text(value)


@dataclass(frozen=True)
class Viewer:
    """The interactive viewer, with the examples of each named result."""

    examples: Mapping[str, Sequence[ViewerExample]]


@dataclass(frozen=True)
class Details:
    """Blocks that are collapsed under a `title`."""

    title: str
    blocks: Sequence["Block"]


# A string is a paragraph.
Block = str | Findings | Caution | Facts | Table | Chart | Viewer | Details


@dataclass(frozen=True)
class Section:
    """A titled part of a page. It is left out if it has no blocks.

    Attributes:
        in_paper: The paper's tables or figure that it corresponds to, such as "Table 5".
    """

    title: str
    blocks: Sequence[Block]
    in_paper: str = ""


@dataclass(frozen=True)
class Page:
    title: str
    sections: Sequence[Section]
    subtitle: str = ""
    introduction: str = ""
    notes: Sequence[str] = ()  # repeated in the files of every table

    def blocks(self) -> Iterator[Block]:
        """Yield all blocks in reading order, including those that are collapsed."""
        return _unfolded([block for section in self.sections for block in section.blocks])


def _unfolded(blocks: Sequence[Block]) -> Iterator[Block]:
    for block in blocks:
        yield from _unfolded(block.blocks) if isinstance(block, Details) else [block]


def _text(value: object) -> str:
    """Format a setting's value for display, with a dash for an empty one."""
    if isinstance(value, list | tuple):
        return ", ".join(map(_text, value)) or "–"
    if isinstance(value, bool):
        return "yes" if value else "no"
    return "–" if value is None or value in ("", {}) else str(value)
